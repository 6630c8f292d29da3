//! `GET /v1/models`.

use std::collections::HashSet;

use futures_util::future::join_all;
use http::{HeaderMap, Request, Response, StatusCode, Uri, header};
use kvgate_protocol::{
    ApiError, Leg,
    http::{Body, Pieces, collect, json_response, set_header},
};
use kvgate_scheduler::Role;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{config::Config, dispatch::WorkerRegistry, upstream::Worker};

const REPLY_BYTES_MAX: usize = 1 << 20;

/// Merges the lists of the decode workers. Of those with equal lists, only one is asked.
pub(super) async fn list_models(
    registry: &WorkerRegistry,
    config: &Config,
    headers: &HeaderMap,
) -> Result<Response<Body>, ApiError> {
    let mut lists = HashSet::new();
    let mut workers = registry.available(Role::Decode);
    workers.retain(|worker| lists.insert(worker.info.read().models.clone()));
    let ask = |worker| timeout(config.timeouts.connect, ask(worker, config, headers));
    let asks: Vec<_> = workers.iter().map(|worker| ask(&**worker)).collect();
    let replies: Vec<_> = join_all(asks).await.into_iter().flatten().flatten().collect();

    let mut seen = HashSet::new();
    let entries = replies.iter().filter_map(|(_, list)| list["data"].as_array()).flatten();
    let merged: Vec<_> = entries.filter(|entry| seen.insert(entry["id"].as_str())).collect();
    match replies.first() {
        _ if !merged.is_empty() => {
            Ok(json_response(StatusCode::OK, &json!({"object": "list", "data": merged})))
        }
        Some((status, refusal)) if status.is_client_error() => Ok(json_response(*status, refusal)),
        _ => {
            let status = StatusCode::SERVICE_UNAVAILABLE;
            Err(ApiError::new(status, "no_worker", "no worker lists a model").on(Leg::Decode))
        }
    }
}

/// Asks with the key that the client's requests would carry.
async fn ask(worker: &Worker, config: &Config, headers: &HeaderMap) -> Option<(StatusCode, Value)> {
    let mut request = Request::new(Pieces::default());
    *request.uri_mut() = Uri::from_static("/v1/models");
    set_header(request.headers_mut(), header::AUTHORIZATION, headers.get(header::AUTHORIZATION));
    config.keys.swap_for_workers(request.headers_mut());
    let (head, body) = worker.client.send(request).await.ok()?.into_parts();
    let body = collect(body, REPLY_BYTES_MAX).await.ok()?;
    Some((head.status, serde_json::from_slice(&body).ok()?))
}

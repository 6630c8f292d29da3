//! The gateway's HTTP routes, and those that it answers itself.

use std::{collections::HashSet, sync::Arc};

use futures_util::future::join_all;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, header};
use hyper::body::Incoming;
use kvgate_protocol::{
    ApiError, Leg, Route,
    http::{Body, Pieces, collect, json_response, set_header},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{Gateway, Shared, admin, exchange, fleet::Worker};

const MODELS_BYTES_MAX: usize = 1 << 20;

pub(crate) async fn handle(gateway: Gateway, request: Request<Incoming>) -> Response<Body> {
    let (shared, path) = (gateway.current(), request.uri().path());
    let route = Route::of(path).filter(|_| request.method() == Method::POST);
    if (route.is_some() || path == "/v1/models")
        && let Some(refusal) = shared.clients.refusal(request.headers())
    {
        return refusal;
    }
    match route {
        Some(route) => exchange::serve(shared, route, request).await,
        // Boxed, so that the future of every generation request does not carry it.
        None => Box::pin(own(&gateway, &shared, request)).await.unwrap_or_else(|it| it.response()),
    }
}

async fn own(
    gateway: &Gateway,
    shared: &Shared,
    request: Request<Incoming>,
) -> Result<Response<Body>, ApiError> {
    let reply = match (request.method().as_str(), request.uri().path()) {
        ("GET" | "HEAD", "/health" | "/liveness") => json!({"status": "ok"}),
        ("GET" | "HEAD", "/readiness") => readiness(shared)?,
        ("GET", "/v1/models") => return models(shared, request.headers()).await,
        _ => admin::handle(gateway, shared, request).await?,
    };
    Ok(json_response(StatusCode::OK, &reply))
}

fn readiness(shared: &Shared) -> Result<Value, ApiError> {
    let [prefill, decode] = [Leg::Prefill, Leg::Decode].map(|it| shared.fleet.available(it).len());
    if decode == 0 || (prefill == 0 && !shared.config.routing.decode_without_prefill) {
        let message = format!("{prefill} prefill and {decode} decode workers are available");
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message));
    }
    Ok(json!({"status": "ready", "prefill": prefill, "decode": decode}))
}

/// Asks one decode worker of each kind, with the key that its requests would carry.
async fn models(shared: &Shared, headers: &HeaderMap) -> Result<Response<Body>, ApiError> {
    let ask = async |worker: &Arc<Worker>| {
        let mut request = Request::new(Pieces::default());
        *request.uri_mut() = Uri::from_static("/v1/models");
        set_header(
            request.headers_mut(),
            header::AUTHORIZATION,
            headers.get(header::AUTHORIZATION),
        );
        shared.config.keys.swap_for_workers(request.headers_mut());
        let (head, body) = worker.client.send(request).await.ok()?.into_parts();
        let body = collect(body, MODELS_BYTES_MAX).await.ok()?;
        Some((head.status, serde_json::from_slice::<Value>(&body).ok()?))
    };
    let mut kinds = HashSet::new();
    let available = shared.fleet.available(Leg::Decode);
    let workers = available.iter().filter(|it| kinds.insert(it.facts.read().models.clone()));
    let asks: Vec<_> =
        workers.map(|worker| timeout(shared.config.timeouts.connect, ask(worker))).collect();
    let replies: Vec<_> = join_all(asks).await.into_iter().flatten().flatten().collect();

    let mut seen = HashSet::new();
    let entries = replies.iter().filter_map(|(_, list)| list["data"].as_array()).flatten();
    let merged: Vec<_> = entries.filter(|entry| seen.insert(entry["id"].as_str())).collect();
    match replies.first() {
        _ if !merged.is_empty() => {
            Ok(json_response(StatusCode::OK, &json!({"object": "list", "data": merged})))
        }
        Some((status, refusal)) if status.is_client_error() => Ok(json_response(*status, refusal)),
        _ => Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "no_worker",
            "no worker lists a model",
        )
        .on(Leg::Decode)),
    }
}

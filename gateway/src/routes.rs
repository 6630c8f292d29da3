//! The gateway's HTTP routes, and those that it answers itself.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::future::join_all;
use http::{HeaderMap, Request, Response, StatusCode, Uri, header};
use hyper::body::Incoming;
use kvgate_protocol::{
    ApiError, Leg, Route,
    http::{Body, Origin, Pieces, collect, json_response, receive, set_header},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{Shared, exchange, fleet::Worker};

const SMALL_BODY_BYTES_MAX: usize = 1 << 20;

pub(crate) async fn handle(shared: Arc<Shared>, request: Request<Incoming>) -> Response<Body> {
    match Route::of(request.uri().path()).filter(|_| request.method() == http::Method::POST) {
        Some(route) => exchange::serve(shared, route, request).await,
        // Boxed, so that the future of every generation request does not carry it.
        None => Box::pin(own(&shared, request)).await.unwrap_or_else(|error| error.response()),
    }
}

async fn own(shared: &Shared, request: Request<Incoming>) -> Result<Response<Body>, ApiError> {
    let reply = match (request.method().as_str(), request.uri().path()) {
        ("GET" | "HEAD", "/health" | "/liveness") => json!({"status": "ok"}),
        ("GET" | "HEAD", "/readiness") => {
            let [prefill, decode] =
                [Leg::Prefill, Leg::Decode].map(|role| shared.fleet.available(role).count());
            if prefill == 0 || decode == 0 {
                let message =
                    format!("{prefill} prefill and {decode} decode workers are available");
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message));
            }
            json!({"status": "ready", "prefill": prefill, "decode": decode})
        }
        ("GET", "/workers") => {
            json!({"workers": shared.fleet.workers().map(|it| it.describe()).collect::<Vec<_>>()})
        }
        ("GET", "/v1/models") => return models(shared, request.headers()).await,
        ("POST", "/workers/drain") => set_draining(shared, request, true).await?,
        ("POST", "/workers/resume") => set_draining(shared, request, false).await?,
        _ => return Err(ApiError::no_route()),
    };
    Ok(json_response(StatusCode::OK, &reply))
}

/// Asks one decode worker of each kind, with the client's key, so that the engines' own check holds.
async fn models(shared: &Shared, headers: &HeaderMap) -> Result<Response<Body>, ApiError> {
    let ask = async |worker: &Arc<Worker>| {
        let mut request = Request::new(Pieces::default());
        *request.uri_mut() = Uri::from_static("/v1/models");
        set_header(
            request.headers_mut(),
            header::AUTHORIZATION,
            headers.get(header::AUTHORIZATION),
        );
        let (head, body) = worker.client.send(request).await.ok()?.into_parts();
        let body = collect(body, SMALL_BODY_BYTES_MAX).await.ok()?;
        Some((head.status, serde_json::from_slice::<Value>(&body).ok()?))
    };
    let mut kinds = HashSet::new();
    let workers = shared
        .fleet
        .available(Leg::Decode)
        .filter(|it| kinds.insert(it.facts.read().models.clone()));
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

async fn set_draining(
    shared: &Shared,
    request: Request<Incoming>,
    draining: bool,
) -> Result<Value, ApiError> {
    check_admin_key(shared.config.admin_key.as_deref(), request.headers())?;
    let body =
        receive(request.into_body(), SMALL_BODY_BYTES_MAX, shared.config.timeouts.client, |_| {
            Ok(())
        })
        .await?;
    let origin = serde_json::from_slice::<Value>(&body)
        .ok()
        .and_then(|it| it["url"].as_str()?.parse::<Origin>().ok());
    let origin = origin
        .ok_or_else(|| ApiError::invalid(r#"the body must be {"url": "http://HOST:PORT"}"#))?;
    let named = shared.fleet.workers().filter(|worker| *worker.client.origin() == origin);
    let changed: Vec<_> =
        named.inspect(|it| it.draining.store(draining, Relaxed)).map(|it| it.describe()).collect();
    if changed.is_empty() {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            "unknown_worker",
            "there is no such worker",
        ));
    }
    Ok(json!({"workers": changed}))
}

fn check_admin_key(key: Option<&str>, headers: &HeaderMap) -> Result<(), ApiError> {
    let key = key.ok_or_else(|| {
        ApiError::new(
            StatusCode::FORBIDDEN,
            "admin_off",
            "admin routes are off: set KVGATE_ADMIN_KEY",
        )
    })?;
    let given =
        headers.get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    // Digests, so that the time of the comparison tells nothing of the key.
    let digest = |bytes| kvtransfer::Digest::of([bytes]);
    if given.map(digest) != Some(digest(key.as_bytes())) {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "bad_key",
            "the admin key is missing or wrong",
        ));
    }
    Ok(())
}

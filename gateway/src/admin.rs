//! The routes under `/workers`.

use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, Request, StatusCode};
use hyper::body::Incoming;
use kvgate_protocol::{
    ApiError,
    http::{Origin, receive},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    Gateway, Shared,
    discovery::{ADDED, Member},
    fleet::WORKERS_MAX,
};

const BODY_BYTES_MAX: usize = 64 << 10;

#[derive(Deserialize)]
struct Named {
    url: Origin,
}

pub(crate) async fn handle(
    gateway: &Gateway,
    shared: &Shared,
    request: Request<Incoming>,
) -> Result<Value, ApiError> {
    let origin = match (request.method().as_str(), request.uri().path()) {
        ("GET", "/workers") => {
            // Where clients are strangers, the workers' addresses are none of their business.
            if shared.clients.need_keys() {
                check_key(shared, request.headers())?;
            }
            return Ok(shared.fleet.describe());
        }
        ("POST", "/workers") => add(gateway, shared, read(shared, request).await?).await?,
        ("DELETE", "/workers") => remove(gateway, read(shared, request).await?)?,
        ("POST", "/workers/drain") => set_draining(shared, read(shared, request).await?, true)?,
        ("POST", "/workers/resume") => set_draining(shared, read(shared, request).await?, false)?,
        _ => return Err(ApiError::no_route()),
    };
    let workers = shared.fleet.at(&origin);
    Ok(json!({"workers": Vec::from_iter(workers.iter().map(|it| it.describe(&shared.fleet)))}))
}

fn check_key(shared: &Shared, headers: &HeaderMap) -> Result<(), ApiError> {
    let message = "admin routes are off: set KVGATE_ADMIN_KEY";
    let off = || ApiError::new(StatusCode::FORBIDDEN, "admin_off", message);
    shared.config.keys.admin.as_ref().ok_or_else(off)?.check("admin", headers)
}

async fn read<T: DeserializeOwned>(
    shared: &Shared,
    request: Request<Incoming>,
) -> Result<T, ApiError> {
    check_key(shared, request.headers())?;
    let patience = shared.config.timeouts.client;
    let body = receive(request.into_body(), BODY_BYTES_MAX, patience, |_| Ok(())).await?;
    serde_json::from_slice(&body).map_err(|error| ApiError::invalid(format!("the body: {error}")))
}

/// Answers after the worker's first check, so that the caller may then remove the one it replaces.
async fn add(gateway: &Gateway, shared: &Shared, member: Member) -> Result<Origin, ApiError> {
    if shared.fleet.workers().len() >= WORKERS_MAX {
        let message = format!("there are {WORKERS_MAX} workers already");
        return Err(ApiError::new(StatusCode::CONFLICT, "too_many_workers", message));
    }
    let origin = member.url.clone();
    gateway.edit_members(ADDED, |members| {
        members.retain(|other| !other.is_same_server(&member));
        members.push(member);
    });
    for worker in shared.fleet.at(&origin) {
        worker.checked.cancelled().await;
    }
    Ok(origin)
}

fn remove(gateway: &Gateway, Named { url }: Named) -> Result<Origin, ApiError> {
    let was_added = gateway.edit_members(ADDED, |members| {
        members.extract_if(.., |member| member.url == url).count() > 0
    });
    let message =
        "no such worker was added through this route: remove it at its source, or drain it";
    was_added.then_some(url).ok_or_else(|| unknown(message))
}

fn set_draining(shared: &Shared, Named { url }: Named, draining: bool) -> Result<Origin, ApiError> {
    let workers = shared.fleet.at(&url);
    workers.iter().for_each(|worker| worker.draining.store(draining, Relaxed));
    (!workers.is_empty()).then_some(url).ok_or_else(|| unknown("there is no such worker"))
}

fn unknown(message: &'static str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "unknown_worker", message)
}

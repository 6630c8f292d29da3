//! Stored responses, each of which lives on the worker that generated it.
//!
//! The gateway chooses a response's id and writes the worker's tag into it, so that any replica
//! finds the worker with no shared state. For any other id the workers are asked. A tenant's ids
//! also end in its seal, by which any replica knows whose they are.

use std::{io, sync::Arc};

use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, request::Parts};
use http_body_util::BodyExt;
use kvgate_http::{Body, strip_hop_by_hop};
use kvgate_protocol::{ApiError, ClientRequest, Leg, Pieces, Route, unsealed_response_id};
use kvgate_scheduler::{Upload, WorkerId};
use tokio::time::timeout;

use crate::{
    config::Config,
    dispatch::{Caller, Dispatcher, RequestPermit},
    handoff::{Inbound, headers_for_workers},
    upstream::{Worker, tag_of_response},
};

const PREFIX: &str = "/v1/responses/";
const PREVIOUS_ID: &str = "previous_response_id";
const ID_BYTES_MAX: usize = 128;
const WORKERS_ASKED_AT_ONCE: usize = 64;

/// The response's id, if this is a call to fetch, delete or cancel one.
pub(crate) fn stored_response_id<'a>(method: &Method, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(PREFIX)?;
    let (id, action) = rest.split_once('/').unwrap_or((rest, ""));
    let is_call = matches!(
        (method.as_str(), action),
        ("GET", "" | "input_items") | ("DELETE", "") | ("POST", "cancel")
    );
    (is_call && is_plain_id(id)).then_some(id)
}

/// An id goes into a worker's path, where `..` or an escape could name another route.
fn is_plain_id(id: &str) -> bool {
    (1..=ID_BYTES_MAX).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

pub(super) fn is_follow_up(request: &ClientRequest) -> bool {
    request.route == Route::Responses && request.body.get(PREVIOUS_ID).is_some()
}

/// The id of the response that a request follows up.
pub(super) fn previous_response_id(request: &ClientRequest) -> Option<String> {
    let id = request.body.get(PREVIOUS_ID).filter(|_| request.route == Route::Responses)?;
    serde_json::from_slice::<String>(id).ok()
}

fn unknown_response() -> ApiError {
    let message = "no worker has a response with this id";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_response", message)
}

/// The engines' id of the response that this caller calls `id`.
async fn resolve(
    dispatcher: &Dispatcher,
    config: &Config,
    caller: &Caller,
    id: &str,
) -> Result<String, ApiError> {
    let Some(tenant) = caller.namespace() else { return Ok(id.to_owned()) };
    let own = tenant.stored_response_id(id).ok_or_else(unknown_response)?;
    // A response that was stored without a key has no seal. Among several tenants, it is nobody's.
    if own != id && caller.is_only_tenant {
        let headers = headers_for_workers(config, HeaderMap::new());
        if find_owner(dispatcher, config, &own, &headers).await.is_none() {
            return Ok(id.to_owned());
        }
    }
    Ok(own)
}

/// A tenant's follow-up, with the engines' id of the response that it follows.
pub(super) async fn resolve_follow_up(
    dispatcher: &Dispatcher,
    config: &Config,
    caller: &Caller,
    request: ClientRequest,
) -> Result<ClientRequest, ApiError> {
    let id = previous_response_id(&request)
        .ok_or_else(|| ApiError::invalid("previous_response_id: expected a string"))?;
    let stored_id = resolve(dispatcher, config, caller, &id).await?;
    Ok(if stored_id == id { request } else { request.with_text(PREVIOUS_ID, &stored_id) })
}

/// The worker that a follow-up of this response must go to. `None` if no worker is known to have it.
pub(super) async fn worker_for_follow_up(
    dispatcher: &Arc<Dispatcher>,
    inbound: &Inbound,
    id: &str,
) -> Result<Option<WorkerId>, ApiError> {
    let Some(owner) = find_owner(dispatcher, &inbound.config, id, &inbound.headers).await else {
        return Ok(None);
    };
    if serves_model(dispatcher, &owner, inbound) {
        return Ok(Some(owner.id));
    }
    let message = "previous_response_id: that response is stored with another model";
    Err(ApiError::new(StatusCode::BAD_REQUEST, "wrong_model", message))
}

/// SGLang answers with its own model whichever is named, so the engine cannot be left to check.
fn serves_model(dispatcher: &Arc<Dispatcher>, owner: &Worker, inbound: &Inbound) -> bool {
    let Some(name) = inbound.request.model() else { return true };
    let lists = |worker: &Worker| worker.info.read().model(&name).is_some();
    // The scheduler sends nothing to a worker with no list while other workers have one.
    if lists(owner) || owner.info.read().models.is_empty() {
        return true;
    }
    // A name that no worker lists is passed on if there is only one model, as in any request.
    !dispatcher.generating_workers().iter().any(|worker| lists(worker))
        && !dispatcher.workers_for(inbound.model(), owner.role()).is_empty()
}

/// The worker that has this response. `headers` are as the workers get them.
async fn find_owner(
    dispatcher: &Dispatcher,
    config: &Config,
    id: &str,
    headers: &HeaderMap,
) -> Option<Arc<Worker>> {
    if !is_plain_id(id) {
        return None;
    }
    let mut workers = dispatcher.generating_workers();
    let tag = tag_of_response(unsealed_response_id(id));
    if workers.iter().any(|worker| Some(worker.tag) == tag) {
        workers.retain(|worker| Some(worker.tag) == tag);
        // In a large fleet, two workers may have one tag.
        if workers.len() == 1 {
            return workers.pop();
        }
    }
    let asks = Vec::from_iter(workers.into_iter().map(|worker| async move {
        let mut request = Request::get(format!("{PREFIX}{id}")).body(Pieces::default()).ok()?;
        request.headers_mut().clone_from(headers);
        let reply =
            timeout(config.timeouts.connect, worker.client.send(request)).await.ok()?.ok()?;
        reply.status().is_success().then_some(worker)
    }));
    let mut owners =
        stream::iter(asks).buffer_unordered(WORKERS_ASKED_AT_ONCE).filter_map(std::future::ready);
    timeout(config.timeouts.first_token, owners.next()).await.ok()?
}

/// Passes a call about a stored response to its worker, and streams the reply back.
pub(crate) async fn forward_stored(
    dispatcher: &Arc<Dispatcher>,
    config: &Config,
    caller: &Caller,
    id: &str,
    mut head: Parts,
) -> Result<Response<Body>, ApiError> {
    let mut permit = RequestPermit::new(dispatcher, caller);
    permit.buffer(Upload { received: 0, expected: 0 }, |_| ()).await?;
    head.headers = headers_for_workers(config, head.headers);
    let stored_id = resolve(dispatcher, config, caller, id).await?;
    let asked = head.uri.path_and_query().map_or("", |asked| asked.as_str());
    let after_id = asked.get(PREFIX.len() + id.len()..).unwrap_or_default();
    head.uri = Uri::try_from(format!("{PREFIX}{stored_id}{after_id}"))
        .map_err(|_| ApiError::no_route())?;
    let owner = find_owner(dispatcher, config, &stored_id, &head.headers).await;
    let worker = owner.ok_or_else(unknown_response)?;

    let request = Request::from_parts(head, Pieces::default());
    let reply = timeout(config.timeouts.first_token, worker.client.send(request)).await;
    let reply = reply.ok().and_then(Result::ok).filter(|reply| !reply.status().is_server_error());
    let message = "the worker that has this response failed";
    let mut reply = reply.ok_or_else(|| {
        ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", message).on(Leg::Decode)
    })?;
    strip_hop_by_hop(reply.headers_mut());
    // The request stays open until the reply's last byte.
    Ok(reply.map(|body| {
        body.inspect_frame(move |_| _ = &permit).map_err(io::Error::other).boxed_unsync()
    }))
}

//! Stored responses, each of which lives on the worker that generated it.
//!
//! The gateway chooses a response's id and writes the worker's tag into it, so that any replica
//! finds the worker with no shared state. For any other id the workers are asked.

use std::{io, sync::Arc};

use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method, Request, Response, StatusCode, request::Parts};
use http_body_util::BodyExt;
use kvgate_protocol::{
    ApiError, ClientRequest, Leg, Route,
    http::{Body, Pieces, strip_hop_by_hop},
};
use tokio::time::timeout;

use super::caller::Caller;
use crate::{
    config::Config,
    dispatch::{Dispatcher, RequestPermit},
    handoff::headers_for_workers,
    upstream::{Worker, tag_of_response},
};

const PREFIX: &str = "/v1/responses/";
const ID_BYTES_MAX: usize = 128;
const WORKERS_ASKED_MAX: usize = 64;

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

/// The id of the response that a request follows up.
pub(super) fn previous_response_id(request: &ClientRequest) -> Option<String> {
    let id =
        request.body.get("previous_response_id").filter(|_| request.route == Route::Responses)?;
    serde_json::from_slice::<String>(id).ok().filter(|id| is_plain_id(id))
}

/// The worker that has this response. `headers` are as the workers get them.
pub(super) async fn find_owner(
    dispatcher: &Dispatcher,
    config: &Config,
    id: &str,
    headers: &HeaderMap,
) -> Option<Arc<Worker>> {
    let mut workers = dispatcher.generating_workers();
    let tag = tag_of_response(id);
    if let Some(index) = workers.iter().position(|worker| Some(worker.tag) == tag) {
        return Some(workers.swap_remove(index));
    }
    workers.truncate(WORKERS_ASKED_MAX);
    let asks = Vec::from_iter(workers.into_iter().map(|worker| async move {
        let mut request = Request::get(format!("{PREFIX}{id}")).body(Pieces::default()).ok()?;
        request.headers_mut().clone_from(headers);
        let reply =
            timeout(config.timeouts.connect, worker.client.send(request)).await.ok()?.ok()?;
        reply.status().is_success().then_some(worker)
    }));
    let mut owners =
        stream::iter(asks).buffer_unordered(WORKERS_ASKED_MAX).filter_map(std::future::ready);
    owners.next().await
}

/// Passes a call about a stored response to its worker, and streams the reply back.
pub(super) async fn forward(
    dispatcher: &Arc<Dispatcher>,
    config: &Config,
    caller: &Caller,
    id: &str,
    head: Parts,
) -> Result<Response<Body>, ApiError> {
    let permit = RequestPermit::arrive(dispatcher, caller.sender(), caller.quota())?;
    let headers = headers_for_workers(config, head.headers);
    let unknown = || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "unknown_response",
            "no worker has a response with this id",
        )
    };
    let worker = find_owner(dispatcher, config, id, &headers).await.ok_or_else(unknown)?;

    let mut request = Request::new(Pieces::default());
    *request.method_mut() = head.method;
    *request.uri_mut() = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    *request.headers_mut() = headers;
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

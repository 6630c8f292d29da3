//! The gRPC services of an endpoint picker: Envoy sends each request here, and is told its worker.

use std::{
    future::{pending, ready},
    io,
    pin::pin,
    sync::{Arc, OnceLock},
};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use kvgate_http::{Body, BodyReader, REQUEST_ID, error_response, set_header};
use kvgate_protocol::{ApiError, Route};
use kvgate_scheduler::WorkerId;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming, codegen::Service};

use super::{
    body::EnvoyBody,
    messages::{
        End, ExternalProcessor, ExternalProcessorServer, Health, HealthCheckRequest,
        HealthCheckResponse, HealthServer, HttpHeaders, Part, ProcessingRequest,
        ProcessingResponse, SERVICE_NAME, ServingStatus,
    },
    pick::{Outbound, pick},
};
use crate::{
    frontend::Frontend,
    request::{OpenRequest, SERVER_TIMING, before, respond},
};

/// The largest message from Envoy, and the largest page that the picker answers with itself.
const MESSAGE_BYTES_MAX: usize = 32 << 20;

type Messages = Streaming<ProcessingRequest>;
type Parts = BoxStream<'static, Part>;
type Replies = BoxStream<'static, Result<ProcessingResponse, Status>>;

/// Serves one request on the picker's port. Probes and the admin routes are plain HTTP.
pub(crate) async fn handle_for_proxy(
    frontend: Arc<Frontend>,
    request: Request<Incoming>,
) -> Response<Body> {
    let Ok(response) = match request.uri().path().split('/').nth(1) {
        Some(SERVICE_NAME) => {
            let server = ExternalProcessorServer::new(Picker(frontend));
            server.max_decoding_message_size(MESSAGE_BYTES_MAX).call(request).await
        }
        Some("grpc.health.v1.Health") => HealthServer::new(Picker(frontend)).call(request).await,
        _ if Route::of(request.uri().path()).is_some() => {
            let message = "this is an endpoint picker: send requests to the proxy before it";
            return error_response(ApiError { message: message.into(), ..ApiError::no_route() });
        }
        _ => return frontend.handle(request).await,
    };
    response.map(|body| body.map_err(io::Error::other).boxed_unsync())
}

struct Picker(Arc<Frontend>);

#[tonic::async_trait]
impl Health for Picker {
    /// The port is served only once the workers are known, and replicas need no leader. With no
    /// worker the picker is still ready, so that clients get its 503.
    async fn check(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        match &*request.get_ref().service {
            "" | "liveness" | "readiness" | SERVICE_NAME => {
                Ok(HealthCheckResponse { status: ServingStatus::Serving.into() }.into())
            }
            _ => Err(Status::not_found("there is no such service")),
        }
    }
}

#[tonic::async_trait]
impl ExternalProcessor for Picker {
    type ProcessStream = Replies;

    /// All that a request holds lives in the returned stream, which ends if its client leaves.
    async fn process(
        &self,
        request: tonic::Request<Messages>,
    ) -> Result<tonic::Response<Replies>, Status> {
        let has_left = CancellationToken::new();
        let replies = begin(Arc::clone(&self.0), request.into_inner(), has_left.clone());
        let replies = stream::once(replies).try_flatten();
        let replies = replies.take_until(has_left.clone().cancelled_owned());
        let last =
            async move { stream::iter(has_left.is_cancelled().then(|| Err(out_of_order()))) };
        Ok(replies.chain(last.flatten_stream()).boxed().into())
    }
}

async fn begin(
    frontend: Arc<Frontend>,
    mut messages: Messages,
    has_left: CancellationToken,
) -> Result<Replies, Status> {
    let first = timeout(frontend.config().limits.client_timeout, messages.message()).await;
    let first = first.map_err(|_| Status::deadline_exceeded("no request came"))??;
    let first = first.ok_or_else(out_of_order)?;
    let Some(Part::RequestHeaders(head)) = &first.part else { return Err(out_of_order()) };
    // If Envoy ends the call, the client has left. The stream of parts must not end then, or a
    // worker would be blamed for a broken reply.
    let parts = messages.scan((), |(), message| ready(message.ok().and_then(|it| it.part)));
    let parts = parts.chain(stream::once(async move {
        has_left.cancel();
        pending().await
    }));
    let subset = first.subset().map(|addresses| workers_at(&frontend, addresses));
    let routed = match first.check_body_modes() {
        Ok(()) => route(&frontend, head, subset, parts.boxed()).await,
        Err(error) => Err(error_response(error)),
    };
    Ok(routed.unwrap_or_else(|answer| stream::once(immediate(answer)).boxed()))
}

async fn immediate(answer: Response<Body>) -> Result<ProcessingResponse, Status> {
    let (head, body) = answer.into_parts();
    let body = Limited::new(body, MESSAGE_BYTES_MAX).collect().await.map_err(Status::from_error)?;
    Ok(ProcessingResponse::immediate(Response::from_parts(head, body.to_bytes())))
}

/// An error, since after a clean end of the call Envoy would forward the request unchecked.
fn out_of_order() -> Status {
    Status::failed_precondition("expected a request's headers and body, and then its response")
}

/// An address without a port stands for every worker of that host.
fn workers_at(frontend: &Frontend, mut addresses: Vec<&str>) -> Box<[WorkerId]> {
    addresses.sort_unstable();
    let mut workers = frontend.registry.workers();
    workers.retain(|worker| {
        let url = &worker.spec.url;
        let authority = url.authority();
        let names = [&*authority, url.host().trim_matches(['[', ']'])];
        names.iter().any(|name| addresses.binary_search(name).is_ok())
    });
    workers.sort_unstable_by_key(|worker| worker.id);
    workers.iter().map(|worker| worker.id).collect()
}

/// The error is an answer that needs no worker: a refusal, or a page such as `/v1/models`.
async fn route(
    frontend: &Frontend,
    envoys_head: &HttpHeaders,
    subset: Option<Box<[WorkerId]>>,
    mut parts: Parts,
) -> Result<Replies, Response<Body>> {
    let config = frontend.config();
    let mut head = envoys_head.to_request().map_err(error_response)?;
    let original = head.headers.clone();
    let (route, caller) = frontend.admit_head(&config, &mut head).map_err(error_response)?;
    let Some(route) = route else {
        let page = frontend.clients_page(&config, &caller, head).await;
        return Err(page.unwrap_or_else(error_response));
    };
    let mut open = OpenRequest::new(&frontend.services, route, caller, &mut head.headers);
    let end = Arc::default();
    let body = EnvoyBody::new(envoys_head, &mut parts, &end);
    let body = BodyReader::new(body, config.limits.max_payload_size, config.limits.client_timeout);
    let deadline = open.record.arrived + config.timeouts.request;
    let request = Request::from_parts(head, body);
    let picked = before(deadline, pin!(pick(&config, &mut open, request, subset))).await;
    let (Outbound { destination, headers, body, budget }, picked, keep_alive) = match picked {
        Ok(picked) => picked,
        Err(failure) => return Err(respond(&config, open, Err(failure), None).into_response()),
    };

    let headers = ProcessingResponse::route(&destination, &original, headers);
    let mut body = ProcessingResponse::request_body(body, end.get() == Some(&End::Trailers));
    // The body stays in the budget until its last piece has gone.
    let body = std::iter::from_fn(move || body.next().inspect(|_| _ = &budget));
    let request = stream::iter([headers].into_iter().chain(body).map(Ok));
    let end = Arc::default();
    let answer = picked.answer(config, open, workers_reply(parts, Arc::clone(&end)));
    let response = keep_alive.run(answer).map(|answer| pass_on(answer, end));
    Ok(request.chain(response.flatten_stream()).boxed())
}

async fn workers_reply(mut parts: Parts, end: Arc<OnceLock<End>>) -> Response<Body> {
    let head = match parts.next().await {
        Some(Part::ResponseHeaders(head)) => head,
        _ => HttpHeaders::default(),
    };
    head.to_response(Body::new(EnvoyBody::new(&head, parts, &end)))
}

/// Envoy keeps the worker's status and headers, so a good answer only adds to them.
fn pass_on(answer: Response<Body>, end: Arc<OnceLock<End>>) -> Replies {
    if !answer.status().is_success() {
        return stream::once(immediate(answer)).boxed();
    }
    let mut added = HeaderMap::new();
    for name in [REQUEST_ID, SERVER_TIMING] {
        set_header(&mut added, name.clone(), answer.headers().get(name));
    }
    let pieces = answer.into_body().into_data_stream().try_filter(|piece| ready(!piece.is_empty()));
    let pieces = pieces.map_ok(ProcessingResponse::response_body).map_err(Status::from);
    let last =
        async move { stream::iter(ProcessingResponse::response_end(end.get().copied()).map(Ok)) };
    let head = stream::iter([Ok(ProcessingResponse::response_headers(&added))]);
    head.chain(pieces).chain(last.flatten_stream()).boxed()
}

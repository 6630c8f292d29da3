//! The gRPC services of an endpoint picker: Envoy sends each request here, and is told its worker.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{Request, Response, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Frame, Incoming, SizeHint};
use kvgate_http::{Body, BodyReader, error_response};
use kvgate_protocol::{ApiError, Route};
use kvgate_scheduler::WorkerId;
use tokio::time::timeout;
use tonic::{Status, Streaming, codegen::Service};

use super::routes::Frontend;
use crate::{
    picker::messages::{
        ExternalProcessor, ExternalProcessorServer, Health, HealthCheckRequest,
        HealthCheckResponse, HealthServer, HttpBody, Part, ProcessingRequest, ProcessingResponse,
        SERVICE_NAME, ServingStatus,
    },
    proxy::{Arrival, Outbound, Picked},
};

/// The largest message from Envoy, and the largest page that the picker answers with itself.
const MESSAGE_BYTES_MAX: usize = 32 << 20;

type Messages = Streaming<ProcessingRequest>;
type Replies = BoxStream<'static, Result<ProcessingResponse, Status>>;

/// Serves one request on the picker's port. Probes and the admin routes are plain HTTP, as ever.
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

    /// All that a request holds lives in the returned stream, which is dropped if its client leaves.
    async fn process(
        &self,
        request: tonic::Request<Messages>,
    ) -> Result<tonic::Response<Replies>, Status> {
        let replies = stream::once(begin(Arc::clone(&self.0), request.into_inner()));
        Ok(replies.try_flatten().boxed().into())
    }
}

async fn begin(frontend: Arc<Frontend>, mut messages: Messages) -> Result<Replies, Status> {
    let first = timeout(frontend.config().timeouts.client, messages.message()).await;
    let first = first.map_err(|_| Status::deadline_exceeded("no request came"))??;
    let first = first.ok_or_else(out_of_order)?;
    let Some(Part::RequestHeaders(headers)) = &first.part else { return Err(out_of_order()) };
    let head = first.check_body_modes().and_then(|()| headers.to_request());
    let routed = match head {
        Ok(head) => {
            let subset = first.subset().map(|addresses| workers_at(&frontend, addresses));
            route(&frontend, head, subset, headers.end_of_stream, messages).await
        }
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

fn workers_at(frontend: &Frontend, mut addresses: Vec<&str>) -> Box<[WorkerId]> {
    addresses.sort_unstable();
    let mut workers = frontend.registry().workers();
    workers.retain(|worker| addresses.binary_search(&&*worker.spec.url.authority()).is_ok());
    workers.sort_unstable_by_key(|worker| worker.id);
    workers.iter().map(|worker| worker.id).collect()
}

/// The error is an answer that needs no worker: a refusal, or a page such as `/v1/models`.
async fn route(
    frontend: &Frontend,
    head: Parts,
    subset: Option<Box<[WorkerId]>>,
    has_ended: bool,
    mut messages: Messages,
) -> Result<Replies, Response<Body>> {
    let config = frontend.config();
    let (route, caller) = frontend.admit_head(&head).map_err(error_response)?;
    let Some(route) = route else {
        let page = frontend.clients_page(&config, &caller, head).await;
        return Err(page.unwrap_or_else(error_response));
    };
    let original = head.headers.clone();
    let length = original.get(header::CONTENT_LENGTH);
    let unread = length.and_then(|length| length.to_str().ok()?.parse().ok());
    let mut upload = Upload { messages: &mut messages, unread, has_ended, has_trailers: false };
    let body = BodyReader::new(&mut upload, config.payload_bytes, config.timeouts.client);
    let arrival = Arrival { route, caller, request: Request::from_parts(head, body), subset };
    let picking = frontend.proxy().pick(&config, arrival);
    let (outbound, picked) = picking.await.map_err(error_response)?;

    let Outbound { destination, request, budget } = outbound;
    let (head, body) = request.into_parts();
    let headers = ProcessingResponse::route(&destination, &original, head.headers);
    // The body stays in the budget until its last piece has gone.
    let body = ProcessingResponse::request_body(body, upload.has_trailers);
    let body = body.inspect(move |_| _ = &budget);
    let request = stream::iter([headers].into_iter().chain(body).map(Ok));
    Ok(request.chain(watch_response(messages, picked)).boxed())
}

/// Passes the response on unless it may rest on a late read, and lets go of the workers at its end.
fn watch_response(
    messages: Messages,
    picked: Picked,
) -> impl Stream<Item = Result<ProcessingResponse, Status>> {
    stream::try_unfold(Some((messages, picked)), async |state| {
        let Some((mut messages, mut picked)) = state else { return Ok(None) };
        let Some(message) = messages.message().await? else { return Ok(None) };
        let (reply, has_ended) = match message.part {
            Some(Part::ResponseHeaders(head)) => {
                match picked.on_head(head.status(), head.is_event_stream()).await {
                    Ok(added) => (ProcessingResponse::response_headers(&added), head.end_of_stream),
                    Err(error) => (immediate(error_response(error)).await?, true),
                }
            }
            Some(Part::ResponseBody(piece)) => {
                let (body, end_of_stream) = match picked.on_piece(piece.body).await {
                    Ok(body) => (body, piece.end_of_stream),
                    Err(last_event) => (last_event, true),
                };
                (ProcessingResponse::response_body(HttpBody { body, end_of_stream }), end_of_stream)
            }
            Some(Part::ResponseTrailers(_)) => (ProcessingResponse::response_trailers(), true),
            _ => return Err(out_of_order()),
        };
        if has_ended {
            picked.on_end();
            return Ok(Some((reply, None)));
        }
        Ok(Some((reply, Some((messages, picked)))))
    })
}

/// Envoy's messages, as the body of the request.
struct Upload<'a> {
    messages: &'a mut Messages,
    /// What is left of its `content-length`.
    unread: Option<u64>,
    has_ended: bool,
    has_trailers: bool,
}

impl hyper::body::Body for Upload<'_> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let message = ready!(self.messages.poll_next_unpin(cx)).transpose()?;
        Poll::Ready(match message.and_then(|message| message.part) {
            Some(Part::RequestBody(piece)) => {
                self.has_ended = piece.end_of_stream;
                let length = piece.body.len() as u64;
                self.unread = self.unread.and_then(|unread| unread.checked_sub(length));
                Some(Ok(Frame::data(piece.body)))
            }
            Some(Part::RequestTrailers(_)) => {
                self.has_ended = true;
                self.has_trailers = true;
                None
            }
            _ => Some(Err(out_of_order())),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended
    }

    fn size_hint(&self) -> SizeHint {
        self.unread.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

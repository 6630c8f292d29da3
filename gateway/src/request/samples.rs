//! Makes one response of the responses to a request's samples.

use std::io;

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream, FuturesUnordered},
};
use http::{Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kvgate_http::{Body, error_response, full, is_event_stream};
use kvgate_protocol::{ApiError, Leg, Route, Samples, StreamMerger, reply, sse};

use crate::{dispatch::KeptGuard, handoff::UNCHARGED_BYTES_MAX};

/// The responses that have not come yet, each with its sample's number.
type Awaited = FuturesUnordered<BoxFuture<'static, (usize, Response<Body>)>>;

/// If any sample fails, the request fails, and the other samples are dropped.
pub(super) async fn merge_samples(
    samples: Samples,
    route: Route,
    responses: Vec<BoxFuture<'static, Response<Body>>>,
    mut budget: KeptGuard,
) -> Response<Body> {
    let numbered = responses.into_iter().enumerate();
    let mut pending: Awaited = numbered
        .map(|(sample, response)| response.map(move |response| (sample, response)).boxed())
        .collect();
    let mut replies = vec![Bytes::new(); samples.count()];
    let mut bytes = 0;
    let mut first_head = None;
    while let Some((sample, response)) = pending.next().await {
        if !response.status().is_success() {
            return response;
        }
        let (head, body) = response.into_parts();
        // The stream begins with the first sample. Others may be waiting for the slot that it holds.
        if is_event_stream(&head.headers) {
            let merger = StreamMerger::new(samples, route);
            return Response::from_parts(head, merge_streams(merger, sample, body, pending));
        }
        replies[sample] = body.collect().await.unwrap_or_default().to_bytes();
        bytes += replies[sample].len();
        // Waiting for room could deadlock: other requests' samples may hold it while they wait for
        // more.
        if bytes > UNCHARGED_BYTES_MAX && !budget.cover(2 * bytes) {
            let message = "the buffer has no room for the replies to this request's samples";
            let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message);
            return error_response(error);
        }
        first_head = first_head.or((sample == 0).then_some(head));
    }
    match first_head.zip(samples.merge_replies(route, &replies)) {
        Some((head, merged)) => Response::from_parts(
            head,
            full(Bytes::from_owner(Merged { reply: merged, _budget: budget })),
        ),
        None => error_response(unmergeable()),
    }
}

/// A merged reply, which stays charged to the budget until the client has it.
#[derive(derive_more::AsRef)]
struct Merged {
    #[as_ref([u8])]
    reply: Vec<u8>,
    _budget: KeptGuard,
}

fn unmergeable() -> ApiError {
    let message = "the decode workers' replies to the samples cannot be merged";
    ApiError::new(StatusCode::BAD_GATEWAY, "bad_reply", message).on(Leg::Decode)
}

fn merge_streams(merger: StreamMerger, first: usize, body: Body, pending: Awaited) -> Body {
    let later =
        pending.into_iter().map(|response| stream::once(response).flat_map(events_of).boxed());
    let all = stream::select_all(later.chain([chunks_of(first, body)]));
    let frames = stream::unfold(Some((all, merger)), async |state| {
        let (mut all, mut merger) = state?;
        let Some((sample, events)) = all.next().await else {
            return Some((merger.finish().flat_map(|data| event(&data)).collect(), None));
        };
        let mut out = Vec::new();
        for data in sse::data(&events) {
            if reply::failure(data).is_some_and(|failure| failure.is_explicit) {
                out.extend(event(data));
                return Some((out, None));
            }
            out.extend(merger.push(sample, data).iter().flat_map(|data| event(data)));
        }
        // Keep-alive comments pass as they are.
        let is_comment = sse::data(&events).next().is_none();
        Some((if is_comment { events.into() } else { out }, Some((all, merger))))
    });
    Body::new(StreamBody::new(frames.map(|chunk| io::Result::Ok(Frame::data(Bytes::from(chunk))))))
}

/// A sample that fails before its stream begins becomes an error event.
fn events_of((sample, response): (usize, Response<Body>)) -> BoxStream<'static, (usize, Bytes)> {
    if is_event_stream(response.headers()) {
        return chunks_of(sample, response.into_body());
    }
    let error = async move {
        let body = response.into_body().collect().await.unwrap_or_default().to_bytes();
        let is_event = reply::failure(&body).is_some() && !body.contains(&b'\n');
        (sample, if is_event { event(&body).into() } else { unmergeable().event() })
    };
    stream::once(error).boxed()
}

/// A relay's chunks are whole events, and its failures are events too.
fn chunks_of(sample: usize, body: Body) -> BoxStream<'static, (usize, Bytes)> {
    body.into_data_stream().map(move |chunk| (sample, chunk.unwrap_or_default())).boxed()
}

fn event(data: &[u8]) -> Vec<u8> {
    [b"data: ", data, b"\n\n"].concat()
}

//! Turns the outcome of a request's attempts into its response.

use std::{pin::Pin, time::Instant};

use http::{HeaderName, HeaderValue, Response, StatusCode};
use kvgate_http::{Body, REQUEST_ID, error_response, full, set_header};
use kvgate_protocol::ApiError;
use tokio::time::sleep_until;

use super::{
    attempt::{Answer, PrefillOutcome},
    life::OpenRequest,
    relay::{DecodeLeg, Relay},
    resuming::{ResumingRelay, Resumption},
    whole::LargeReply,
};
use crate::{
    config::Config,
    handoff::{Content, Failure},
    resume::Obstacle,
};

pub(crate) const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

/// Runs `work` until the request's deadline. `work` is borrowed, since an `async fn` holds two
/// copies of a future that it owns.
pub(crate) async fn before<T, E: From<ApiError>>(
    deadline: Instant,
    work: Pin<&mut impl Future<Output = Result<T, E>>>,
) -> Result<T, E> {
    let message = "the request had no answer within --request-timeout-secs";
    tokio::select! {
        // If a leg's timeout has passed as well, the request's is reported, and no worker is blamed.
        biased;
        () = sleep_until(deadline.into()) => {
            Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "request_timeout", message).into())
        }
        outcome = work => outcome,
    }
}

/// What a request has come to: an answer that has begun, or a failure.
pub(crate) struct Served {
    pub(super) outcome: Result<Response<Body>, Failure>,
    id: HeaderValue,
    timing: String,
}

impl Served {
    pub(crate) fn into_response(self) -> Response<Body> {
        let mut response = self.outcome.unwrap_or_else(|failure| match failure {
            Failure::Rejected(response) => (*response).map(full),
            Failure::Error(error, _) => error_response(error),
        });
        response.headers_mut().insert(REQUEST_ID, self.id);
        set_header(response.headers_mut(), SERVER_TIMING, Some(self.timing));
        response
    }
}

/// `resumption` is `None` unless the request is streamed and `--resume-max` is above 0.
pub(crate) fn respond(
    config: &Config,
    mut open: Box<OpenRequest>,
    outcome: Result<Answer, Failure>,
    resumption: Option<Result<Box<Resumption>, Obstacle>>,
) -> Served {
    let record = &mut open.record;
    let (id, timing) = (record.id.clone(), record.server_timing());
    match &outcome {
        Ok(answer) => record.status = Some(answer.reply.status()),
        Err(Failure::Rejected(response)) => {
            record.status = Some(response.status());
            record.outcome = "rejected";
        }
        Err(Failure::Error(error, _)) => {
            record.status = Some(error.status);
            record.on_error(error);
        }
    }
    Served { outcome: outcome.map(|answer| pass_on(config, open, answer, resumption)), id, timing }
}

fn pass_on(
    config: &Config,
    mut open: Box<OpenRequest>,
    Answer { reply, slot, prefill }: Answer,
    resumption: Option<Result<Box<Resumption>, Obstacle>>,
) -> Response<Body> {
    let (head, content) = reply.into_parts();
    let body = match content {
        Content::Stream(stream) => {
            open.on_stream_begun(slot);
            let leg = DecodeLeg::new(config, stream, prefill, open.may_hide_output);
            let relay = Relay::new(open, leg);
            match resumption {
                None => Body::new(relay),
                Some(resumption) => ResumingRelay::body(relay, resumption),
            }
        }
        Content::Whole(reply, guard) => {
            let pieces = match prefill {
                PrefillOutcome::Done(mut correction) => {
                    open.record.tokens.by_prefill = correction.usage();
                    correction.reply(&reply)
                }
                PrefillOutcome::Pending(_) => reply.bytes.clone().into(),
            };
            let guard = guard.filter(|_| !reply.bytes.is_empty());
            open.on_reply(slot, reply.usage, guard.is_some());
            match guard {
                Some(guard) => Body::new(LargeReply { unsent: pieces, open, _guard: guard }),
                None => full(pieces.into_bytes()),
            }
        }
    };
    Response::from_parts(head, body)
}

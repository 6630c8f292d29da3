//! A worker's stream, in whole events.

use std::{
    future::poll_fn,
    mem::{replace, take},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use http::{HeaderValue, Response, header};
use hyper::body::Body as _;
use kvgate_http::{Body, BodyError, strip_hop_by_hop};
use kvgate_protocol::{
    Leg,
    reply::Events,
    sse::{self, Framer},
};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{aborts::AbortCheck, failure::Failure};

/// An engine sends a few events before it has read any block. After this many it is generating,
/// though its tokens have no text.
const OPENING_EVENTS_MAX: u64 = 256;
/// Opening events can repeat the request twice.
const OPENING_BYTES_MAX: usize = 256 << 20;

pub(crate) struct EventStream {
    /// The events up to the first token.
    first: Bytes,
    download: Body,
    framer: Framer,
    ending: Ending,
}

/// What becomes of the event that completes the answer.
enum Ending {
    Pass,
    Check(Box<AbortCheck>),
    Checking(BoxFuture<'static, Result<Bytes, Failure>>),
}

impl EventStream {
    /// Reads up to the first token, which must come by `deadline`. Until then the client is sent
    /// nothing, so a failure can be retried.
    pub(super) async fn begin(
        reply: Response<Body>,
        aborts: Option<Box<AbortCheck>>,
        mut deadline: Option<Instant>,
        mut hidden_output: Duration,
        keep_alive: Option<watch::Sender<Bytes>>,
    ) -> Result<Response<Self>, Failure> {
        let (mut head, download) = reply.into_parts();
        strip_hop_by_hop(&mut head.headers);
        let ending = aborts.map_or(Ending::Pass, Ending::Check);
        let mut stream = Self { first: Bytes::new(), download, framer: Framer::default(), ending };
        let mut opening = Vec::new();
        let mut count = 0;
        loop {
            let (events, found) =
                by(deadline, poll_fn(|cx| stream.poll_events(cx))).await?.ok_or_else(|| {
                    Failure::bad_reply(Leg::Decode, "ended its stream before any token")
                })??;
            if let Some(failed) = found.failure {
                head.status = failed.failure.status;
                head.headers
                    .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
                let error =
                    events.slice_ref(sse::data(&events[failed.at]).last().unwrap_or_default());
                return Err(Failure::answered(Leg::Decode, Response::from_parts(head, error)));
            }
            count += found.count;
            if count >= OPENING_EVENTS_MAX || found.has_token {
                stream.first =
                    if opening.is_empty() { events } else { [&opening, &*events].concat().into() };
                return Ok(Response::from_parts(head, stream));
            }
            // A role chunk shows that the engine has begun, and it may be collecting a tool call.
            if found.outputs > 0
                && let Some(deadline) = &mut deadline
            {
                *deadline = (*deadline).max(Instant::now() + take(&mut hidden_output));
            }
            if found.count > 0 {
                opening.extend_from_slice(&events);
            } else if let Some(keep_alive) = &keep_alive {
                keep_alive.send_replace(events);
            }
            if opening.len() > OPENING_BYTES_MAX {
                return Err(too_large());
            }
        }
    }

    /// `None` at the end. A last event that is cut short is dropped.
    pub(crate) fn poll_events(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<(Bytes, Events), Failure>>> {
        let mut events = take(&mut self.first);
        while events.is_empty() {
            if let Ending::Checking(check) = &mut self.ending {
                let last = ready!(check.as_mut().poll(cx));
                self.ending = Ending::Pass;
                return Poll::Ready(Some(last.map(inspected)));
            }
            let Some(frame) = ready!(Pin::new(&mut self.download).poll_frame(cx)) else {
                return Poll::Ready(None);
            };
            let frame = frame.map_err(|error| {
                Failure::connection(Leg::Decode, &BodyError::from(error).into())
            })?;
            events =
                self.framer.push(frame.into_data().unwrap_or_default()).map_err(|_| too_large())?;
        }
        let (mut events, found) = inspected(events);
        if let (Some(start), Ending::Check(_)) = (found.start_of_ending, &self.ending)
            && let Ending::Check(check) = replace(&mut self.ending, Ending::Pass)
        {
            let last = events.split_off(start);
            self.ending = Ending::Checking(async { check.finish().await.map(|()| last) }.boxed());
            if start == 0 {
                return self.poll_events(cx);
            }
            return Poll::Ready(Some(Ok(inspected(events))));
        }
        Poll::Ready(Some(Ok((events, found))))
    }
}

pub(crate) fn inspected(events: Bytes) -> (Bytes, Events) {
    let found = Events::inspect(&events);
    (events, found)
}

/// Fails if decode has given nothing by `deadline`.
pub(crate) async fn by<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = T> + Unpin,
) -> Result<T, Failure> {
    match deadline {
        Some(deadline) => {
            timeout_at(deadline, work).await.map_err(|_| Failure::too_slow(Leg::Decode))
        }
        None => Ok(work.await),
    }
}

fn too_large() -> Failure {
    Failure::bad_reply(Leg::Decode, "sent an event that is too large")
}

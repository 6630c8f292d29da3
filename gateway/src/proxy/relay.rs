//! A stream on its way to the client. The client's reads pull it, and it holds the request's
//! permit, slot and record until it ends or is dropped.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use hyper::body::{Body, Frame};
use kvgate_protocol::{ApiError, Leg, reply::Events};
use metrics::{Histogram, histogram};
use tokio::time::{Instant, Sleep, sleep_until};

use super::{attempt::PrefillOutcome, record::RequestRecord, stall::StallTimer};
use crate::{
    dispatch::{DecodeSlot, RequestPermit},
    handoff::{EventStream, Failure},
};

/// A stream ends when it has been silent for this long, and its worker is lost.
const LOST_WORKER_POLL: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    /// `None` once there is nothing more to relay.
    stream: Option<EventStream>,
    is_complete: bool,
    prefill: PrefillOutcome,
    /// The end of the answer, which waits for prefill's reply: it holds the `usage`, and it tells
    /// the client that all went well.
    held: Option<Bytes>,
    stall: StallTimer,
    /// It is moved to a later time only when it fires, which costs far less than at each event.
    alarm: Option<Pin<Box<Sleep>>>,
    last_event: Option<Instant>,
    gaps: Histogram,
    slot: DecodeSlot,
    record: RequestRecord,
    permit: RequestPermit,
}

impl Relay {
    pub(super) fn new(
        stream: EventStream,
        slot: DecodeSlot,
        prefill: PrefillOutcome,
        stall: StallTimer,
        mut record: RequestRecord,
        permit: RequestPermit,
    ) -> Self {
        if let PrefillOutcome::Done(correction) = &prefill {
            record.tokens.prompt_by_prefill = correction.prompt_tokens();
        }
        Self {
            stream: Some(stream),
            is_complete: false,
            prefill,
            held: None,
            stall,
            alarm: None,
            last_event: None,
            gaps: histogram!("kvgate_inter_token_seconds"),
            slot,
            record,
            permit,
        }
    }

    /// What to send of these events. `None` if they are held.
    fn on_events(&mut self, events: Bytes) -> Option<Bytes> {
        let found = Events::inspect(&events);
        if let Some((failure, end)) = found.failure {
            if !failure.status.is_client_error() {
                self.slot.on_failure();
            }
            let ours =
                self.fail(Leg::Decode, "engine_failed", "the decode worker failed in mid-stream");
            // What follows, such as `[DONE]`, would make it look like a proper end.
            return Some(match failure.is_explicit {
                true => events.slice(..end),
                false => [&events[..end], &ours].concat().into(),
            });
        }
        let is_pending = matches!(self.prefill, PrefillOutcome::Pending(_));
        if is_pending && let Some(start) = Events::start_of_ending(&events) {
            self.held = Some(events.slice(start..));
            return self.on_events(events.slice(..start)).filter(|events| !events.is_empty());
        }
        let now = Instant::now();
        self.stall.on_events(&found, now);
        if found.has_data {
            self.slot.worker().liveness.on_served();
            self.record.tokens.events += found.outputs;
            self.record.tokens.usage.read(&events);
            match self.last_event.replace(now) {
                Some(last) => self.gaps.record(now - last),
                None => self.record.on_first_token(),
            }
        }
        if found.is_complete {
            self.is_complete = true;
            self.record.outcome = "ok";
            self.slot.on_success();
            self.record
                .time_per_token(self.record.arrived.elapsed())
                .inspect(|&time| self.slot.on_token_time(time));
        }
        Some(match &mut self.prefill {
            PrefillOutcome::Done(correction) => correction.events(events),
            PrefillOutcome::Pending(_) => events,
        })
    }

    /// Ends the stream, and returns the error event for the client.
    fn fail(&mut self, leg: Leg, cause: &'static str, message: &'static str) -> Bytes {
        self.stream = None;
        let error = ApiError::new(StatusCode::BAD_GATEWAY, cause, message).on(leg);
        self.record.on_error(&error);
        error.event(self.record.route.names_events())
    }

    /// Returns the error event if prefill has failed.
    fn poll_prefill(&mut self, cx: &mut Context<'_>) -> Option<Bytes> {
        let PrefillOutcome::Pending(leg) = &mut self.prefill else { return None };
        let Poll::Ready(prefilled) = leg.as_mut().poll(cx) else { return None };
        let start = self.record.decode_began.unwrap_or(self.record.arrived);
        self.record.on_prefilled(start, prefilled.as_ref().err());
        let failure = prefilled.as_ref().err().map(Failure::cause);
        self.prefill = PrefillOutcome::Done(prefilled.unwrap_or_default());
        Some(self.fail(Leg::Prefill, failure?, "the prefill worker failed after decode had begun"))
    }

    /// Returns the cause and the message, if the silent stream is to end.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<(&'static str, &'static str)> {
        let mut deadline = self.stall.deadline(Instant::now);
        let due = |deadline: Instant| deadline.min(Instant::now() + LOST_WORKER_POLL);
        let alarm = self.alarm.get_or_insert_with(|| Box::pin(sleep_until(due(deadline))));
        loop {
            if deadline < alarm.deadline() {
                alarm.as_mut().reset(deadline);
            }
            ready!(alarm.as_mut().poll(cx));
            let now = Instant::now();
            if self.slot.worker().liveness.is_lost() && self.stall.silence(now) >= LOST_WORKER_POLL
            {
                return Poll::Ready((
                    "worker_down",
                    "the decode worker stopped answering in mid-stream",
                ));
            }
            if self.stall.has_stalled(now, || self.slot.is_healthy()) {
                return Poll::Ready((
                    "token_gap_timeout",
                    "the decode worker fell silent in mid-stream",
                ));
            }
            deadline = self.stall.deadline(Instant::now);
            alarm.as_mut().reset(due(deadline));
        }
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        loop {
            if let Some(error) = self.stream.is_some().then(|| self.poll_prefill(cx)).flatten() {
                return Poll::Ready(Some(error));
            }
            let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
            let events = match (&self.held, &self.prefill) {
                (None, _) => stream.poll_events(cx),
                (Some(_), PrefillOutcome::Pending(_)) => return Poll::Pending,
                (Some(_), PrefillOutcome::Done(_)) => Poll::Ready(self.held.take().map(Ok)),
            };
            let (cause, message) = match events {
                Poll::Ready(Some(Ok(events))) => match self.on_events(events) {
                    Some(events) => return Poll::Ready(Some(events)),
                    None => continue,
                },
                Poll::Ready(_) => ("stream_broken", "the decode worker's stream broke off"),
                Poll::Pending => ready!(self.poll_stall(cx)),
            };
            if self.is_complete {
                return Poll::Ready(None);
            }
            self.slot.on_failure();
            return Poll::Ready(Some(self.fail(Leg::Decode, cause, message)));
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.permit.output_tokens = self.record.tokens.output();
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.poll_next(cx).map(|events| events.map(|events| Ok(Frame::data(events))))
    }
}

//! A stream on its way to the client. The client's reads pull it, and it holds the request until it
//! ends or is dropped.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use hyper::body::{Body, Frame};
use kvgate_protocol::{
    ApiError, Leg,
    reply::{Ending, Events},
};
use tokio::time::{Instant, Sleep, sleep_until};

use super::{attempt::PrefillOutcome, life::OpenRequest, stall::StallTimer};
use crate::{
    config::Config,
    dispatch::DecodeSlot,
    handoff::{EventStream, Failure, inspected},
    observe::RequestRecord,
};

/// A stream ends when it has been silent for this long, and its worker is lost.
const LOST_WORKER_POLL: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    /// `None` once there is nothing more to relay.
    pub(super) leg: Option<DecodeLeg>,
    is_complete: bool,
    ending: Ending,
    pub(super) open: Box<OpenRequest>,
}

/// One worker's part of a stream.
pub(super) struct DecodeLeg {
    stream: EventStream,
    prefill: PrefillOutcome,
    /// The end of the answer, which waits for prefill's reply: it holds the `usage`, and it tells
    /// the client that all went well.
    held: Option<Bytes>,
    stall: StallTimer,
    /// Wakes the relay to check `stall`. The timer is put off only when it fires, which costs far
    /// less than resetting it at each event.
    alarm: Option<Pin<Box<Sleep>>>,
}

/// A leg has ended before the answer has.
pub(super) struct Break {
    pub(super) error: ApiError,
    /// The worker's last events, which have not been sent.
    pub(super) events: Bytes,
    /// False if the engine blames the request.
    pub(super) may_resume: bool,
}

impl DecodeLeg {
    pub(super) fn new(
        config: &Config,
        stream: EventStream,
        prefill: PrefillOutcome,
        may_hide_output: bool,
    ) -> Self {
        let stall = StallTimer::new(&config.timeouts, may_hide_output);
        Self { stream, prefill, held: None, stall, alarm: None }
    }

    /// Returns the cause, if prefill has failed.
    fn poll_prefill(
        &mut self,
        cx: &mut Context<'_>,
        record: &mut RequestRecord,
    ) -> Option<&'static str> {
        let PrefillOutcome::Pending(leg) = &mut self.prefill else { return None };
        let Poll::Ready(prefilled) = leg.as_mut().poll(cx) else { return None };
        let start = record.decode_began.unwrap_or(record.arrived);
        let failure = prefilled.as_ref().err().map(Failure::cause);
        record.on_prefilled(start, failure);
        let correction = prefilled.unwrap_or_default();
        record.tokens.by_prefill = correction.usage();
        self.prefill = PrefillOutcome::Done(correction);
        failure
    }

    /// Returns the cause and the message, if the silent stream is to end.
    fn poll_stall(
        &mut self,
        cx: &mut Context<'_>,
        slot: &DecodeSlot,
    ) -> Poll<(&'static str, &'static str)> {
        let mut deadline = self.stall.deadline(Instant::now);
        let due = |deadline: Instant| deadline.min(Instant::now() + LOST_WORKER_POLL);
        let alarm = self.alarm.get_or_insert_with(|| Box::pin(sleep_until(due(deadline))));
        loop {
            if deadline < alarm.deadline() {
                alarm.as_mut().reset(deadline);
            }
            ready!(alarm.as_mut().poll(cx));
            let now = Instant::now();
            if slot.worker().liveness.is_lost() && self.stall.silence(now) >= LOST_WORKER_POLL {
                return Poll::Ready((
                    "worker_down",
                    "the decode worker stopped answering in mid-stream",
                ));
            }
            if self.stall.has_stalled(now, || slot.is_healthy()) {
                return Poll::Ready((
                    "token_gap_timeout",
                    "the decode worker fell silent in mid-stream",
                ));
            }
            deadline = self.stall.deadline(Instant::now);
            alarm.as_mut().reset(due(deadline));
        }
    }
}

impl Relay {
    pub(super) fn new(mut open: Box<OpenRequest>, leg: DecodeLeg) -> Self {
        if let PrefillOutcome::Done(correction) = &leg.prefill {
            open.record.tokens.by_prefill = correction.usage();
        }
        Self { leg: Some(leg), is_complete: false, ending: Ending::new(open.record.route), open }
    }

    /// What to send of these events. `None` if they are held.
    fn on_events(&mut self, (events, found): (Bytes, Events)) -> Option<Result<Bytes, Break>> {
        let leg = self.leg.as_mut()?;
        if let Some(failed) = found.failure {
            let is_workers_fault = !failed.failure.status.is_client_error();
            let message = "the decode worker failed in mid-stream";
            let broken = self.break_off("engine_failed", message, is_workers_fault);
            return Some(Err(Break { events: events.slice(..failed.at.end), ..broken }));
        }
        let is_pending = matches!(leg.prefill, PrefillOutcome::Pending(_));
        if is_pending && let Some(start) = found.start_of_ending {
            leg.held = Some(events.slice(start..));
            return self.on_events(inspected(events.slice(..start))).filter(|_| start > 0);
        }
        let now = Instant::now();
        leg.stall.on_events(&found, now);
        if found.count > 0 {
            self.ending.on_sent(&events, found.count);
        }
        self.is_complete |= found.is_complete;
        self.open.on_events(&found, now.into_std());
        Some(Ok(match &mut leg.prefill {
            PrefillOutcome::Done(correction) => correction.events(events, &found),
            PrefillOutcome::Pending(_) => events,
        }))
    }

    /// Lets go of the worker. Only a stream that its worker has failed may be resumed.
    pub(super) fn break_off(
        &mut self,
        cause: &'static str,
        message: &'static str,
        is_workers_fault: bool,
    ) -> Break {
        self.leg = None;
        self.open.on_stream_broken(is_workers_fault);
        let error = ApiError::new(StatusCode::BAD_GATEWAY, cause, message).on(Leg::Decode);
        Break { error, events: Bytes::new(), may_resume: is_workers_fault }
    }

    /// The last events of a stream that is not resumed.
    pub(super) fn end(&mut self, broken: Break) -> Bytes {
        self.open.record.on_error(&broken.error);
        self.ending.finish(broken.events, &broken.error)
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Break>>> {
        loop {
            let Some(leg) = &mut self.leg else { return Poll::Ready(None) };
            if let Some(cause) = leg.poll_prefill(cx, &mut self.open.record) {
                // It is not resumed: decode may have generated from blocks that never came.
                let message = "the prefill worker failed after decode had begun";
                let mut broken = self.break_off(cause, message, false);
                broken.error.leg = Leg::Prefill;
                return Poll::Ready(Some(Err(broken)));
            }
            let events = match (&leg.held, &leg.prefill) {
                (None, _) => leg.stream.poll_events(cx),
                (Some(_), PrefillOutcome::Pending(_)) => return Poll::Pending,
                (Some(_), PrefillOutcome::Done(_)) => {
                    Poll::Ready(leg.held.take().map(inspected).map(Ok))
                }
            };
            let (cause, message) = match events {
                Poll::Ready(Some(Ok(events))) => match self.on_events(events) {
                    Some(outcome) => return Poll::Ready(Some(outcome)),
                    None => continue,
                },
                Poll::Ready(_) => ("stream_broken", "the decode worker's stream broke off"),
                Poll::Pending => {
                    let Some(slot) = self.open.slot() else { return Poll::Ready(None) };
                    ready!(leg.poll_stall(cx, slot))
                }
            };
            if self.is_complete {
                return Poll::Ready(None);
            }
            return Poll::Ready(Some(Err(self.break_off(cause, message, true))));
        }
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let next = ready!(self.poll_next(cx));
        Poll::Ready(
            next.map(|events| Ok(Frame::data(events.unwrap_or_else(|broken| self.end(broken))))),
        )
    }
}

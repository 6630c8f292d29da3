//! A stream on its way to the client. The client's reads pull it, and it holds the request's
//! permit, slot and record until it ends or is dropped.

use std::{
    io,
    pin::Pin,
    sync::Arc,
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
use metrics::{Histogram, histogram};
use tokio::time::{Instant, Sleep, sleep_until};

use super::{attempt::PrefillOutcome, record::RequestRecord, stall::StallTimer};
use crate::{
    dispatch::{DecodeSlot, RequestPermit},
    handoff::{EventStream, Failure},
    upstream::Worker,
};

/// A stream ends when it has been silent for this long, and its worker is lost.
const LOST_WORKER_POLL: Duration = Duration::from_secs(1);

pub(super) struct Relay {
    /// `None` once there is nothing more to relay.
    pub(super) leg: Option<DecodeLeg>,
    is_complete: bool,
    ending: Ending,
    last_event: Option<Instant>,
    gaps: Histogram,
    pub(super) record: RequestRecord,
    pub(super) permit: RequestPermit,
}

/// One worker's part of a stream.
pub(super) struct DecodeLeg {
    stream: EventStream,
    prefill: PrefillOutcome,
    /// The end of the answer, which waits for prefill's reply: it holds the `usage`, and it tells
    /// the client that all went well.
    held: Option<Bytes>,
    stall: StallTimer,
    /// It is moved to a later time only when it fires, which costs far less than at each event.
    alarm: Option<Pin<Box<Sleep>>>,
    slot: DecodeSlot,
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
        stream: EventStream,
        slot: DecodeSlot,
        prefill: PrefillOutcome,
        stall: StallTimer,
    ) -> Self {
        Self { stream, prefill, held: None, stall, alarm: None, slot }
    }

    pub(super) fn worker(&self) -> &Arc<Worker> {
        self.slot.worker()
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
        record.on_prefilled(start, prefilled.as_ref().err());
        let failure = prefilled.as_ref().err().map(Failure::cause);
        self.prefill = PrefillOutcome::Done(prefilled.unwrap_or_default());
        failure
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
}

impl Relay {
    pub(super) fn new(leg: DecodeLeg, mut record: RequestRecord, permit: RequestPermit) -> Self {
        if let PrefillOutcome::Done(correction) = &leg.prefill {
            record.tokens.prompt_by_prefill = correction.prompt_tokens();
        }
        let gaps = histogram!("kvgate_inter_token_seconds");
        let ending = Ending::new(record.route);
        Self { leg: Some(leg), is_complete: false, ending, last_event: None, gaps, record, permit }
    }

    /// What to send of these events. `None` if they are held.
    fn on_events(&mut self, events: Bytes) -> Option<Result<Bytes, Break>> {
        let leg = self.leg.as_mut()?;
        let found = Events::inspect(&events);
        if let Some(failed) = found.failure {
            let may_resume = !failed.failure.status.is_client_error();
            if may_resume {
                leg.slot.on_failure();
            }
            let broken = self.break_off("engine_failed", "the decode worker failed in mid-stream");
            return Some(Err(Break {
                events: events.slice(..failed.at.end),
                may_resume,
                ..broken
            }));
        }
        let is_pending = matches!(leg.prefill, PrefillOutcome::Pending(_));
        if is_pending && let Some(start) = Events::start_of_ending(&events) {
            leg.held = Some(events.slice(start..));
            return self.on_events(events.slice(..start)).filter(|_| start > 0);
        }
        let now = Instant::now();
        leg.stall.on_events(&found, now);
        if found.count > 0 {
            self.ending.on_sent(&events, found.count);
            leg.worker().liveness.on_served();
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
            leg.slot.on_success();
            // The pause of a stream that was resumed says nothing about this worker.
            let time = self.record.time_per_token(self.record.arrived.elapsed());
            time.filter(|_| self.record.resumes == 0).inspect(|&time| leg.slot.on_token_time(time));
        }
        Some(Ok(match &mut leg.prefill {
            PrefillOutcome::Done(correction) => correction.events(events),
            PrefillOutcome::Pending(_) => events,
        }))
    }

    /// Lets go of the worker.
    pub(super) fn break_off(&mut self, cause: &'static str, message: &'static str) -> Break {
        self.leg = None;
        let error = ApiError::new(StatusCode::BAD_GATEWAY, cause, message).on(Leg::Decode);
        Break { error, events: Bytes::new(), may_resume: true }
    }

    /// The last events of a stream that is not resumed.
    pub(super) fn end(&mut self, broken: Break) -> Bytes {
        self.record.on_error(&broken.error);
        self.ending.finish(broken.events, &broken.error)
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Break>>> {
        loop {
            let Some(leg) = &mut self.leg else { return Poll::Ready(None) };
            if let Some(cause) = leg.poll_prefill(cx, &mut self.record) {
                let mut broken =
                    self.break_off(cause, "the prefill worker failed after decode had begun");
                broken.error.leg = Leg::Prefill;
                // Decode may have generated from blocks that never came.
                broken.may_resume = false;
                return Poll::Ready(Some(Err(broken)));
            }
            let events = match (&leg.held, &leg.prefill) {
                (None, _) => leg.stream.poll_events(cx),
                (Some(_), PrefillOutcome::Pending(_)) => return Poll::Pending,
                (Some(_), PrefillOutcome::Done(_)) => Poll::Ready(leg.held.take().map(Ok)),
            };
            let (cause, message) = match events {
                Poll::Ready(Some(Ok(events))) => match self.on_events(events) {
                    Some(outcome) => return Poll::Ready(Some(outcome)),
                    None => continue,
                },
                Poll::Ready(_) => ("stream_broken", "the decode worker's stream broke off"),
                Poll::Pending => ready!(leg.poll_stall(cx)),
            };
            if self.is_complete {
                return Poll::Ready(None);
            }
            leg.slot.on_failure();
            return Poll::Ready(Some(Err(self.break_off(cause, message))));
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
        let next = ready!(self.poll_next(cx));
        Poll::Ready(
            next.map(|events| Ok(Frame::data(events.unwrap_or_else(|broken| self.end(broken))))),
        )
    }
}

//! A stream on its way to the client. The client's reads pull it, and it holds the request's
//! permit, slot and record until it ends or is dropped.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use hyper::body::{Body, Frame};
use kvgate_protocol::{
    ApiError, Leg, Route,
    reply::{Correction, Events},
};
use metrics::{Histogram, histogram};
use tokio::time::{Instant, Sleep, sleep_until};

use super::record::RequestRecord;
use crate::{
    config::Timeouts,
    dispatch::{DecodeSlot, RequestPermit},
    handoff::EventStream,
};

pub(super) struct Relay {
    /// `None` once there is nothing more to relay.
    stream: Option<EventStream>,
    is_complete: bool,
    correction: Option<Correction>,
    token_gap: Duration,
    /// The longer limit that holds until the first token, if the stream opens before that.
    first_gap: Option<Duration>,
    last_event: Option<Instant>,
    /// Since when the worker has been waited for. Time that the client takes does not count.
    waiting_since: Option<Instant>,
    /// It is reset only when it fires, which costs far less than a reset at each event.
    alarm: Pin<Box<Sleep>>,
    gaps: Histogram,
    slot: DecodeSlot,
    record: RequestRecord,
    _permit: RequestPermit,
}

impl Relay {
    pub(super) fn new(
        stream: EventStream,
        slot: DecodeSlot,
        correction: Option<Correction>,
        mut record: RequestRecord,
        permit: RequestPermit,
        timeouts: &Timeouts,
    ) -> Self {
        let first_token = record.arrived.elapsed();
        record.first_token = Some(first_token);
        histogram!("kvgate_ttft_seconds").record(first_token);
        // The Responses API sends its opening events before the engine has even begun.
        let first_gap = (record.route == Route::Responses)
            .then(|| timeouts.first_token.max(timeouts.token_gap));
        Self {
            stream: Some(stream),
            is_complete: false,
            correction,
            token_gap: timeouts.token_gap,
            first_gap,
            last_event: None,
            waiting_since: None,
            alarm: Box::pin(sleep_until(Instant::now() + timeouts.token_gap)),
            gaps: histogram!("kvgate_inter_token_seconds"),
            slot,
            record,
            _permit: permit,
        }
    }

    fn on_events(&mut self, events: Bytes) -> Bytes {
        let found = Events::inspect(&events);
        if let Some((failure, end)) = found.failure {
            let is_clients_fault = failure.status.is_client_error();
            let ours = self.fail(
                "engine_failed",
                "the decode worker failed in mid-stream",
                !is_clients_fault,
            );
            // What follows, such as `[DONE]`, would make it look like a proper end.
            return if failure.is_explicit {
                events.slice(..end)
            } else {
                [&events[..end], &ours].concat().into()
            };
        }
        if found.has_data {
            let now = Instant::now();
            self.waiting_since = None;
            if let Some(last) = self.last_event.replace(now) {
                self.gaps.record(now - last);
            }
        }
        if found.has_output && self.first_gap.take().is_some() {
            self.alarm.as_mut().reset(Instant::now() + self.token_gap);
        }
        if found.is_complete {
            self.is_complete = true;
            self.record.outcome = "ok";
            self.slot.on_success();
        }
        match &self.correction {
            Some(correction) => correction.events(events),
            None => events,
        }
    }

    /// Ends the stream, and returns the error event for the client.
    fn fail(&mut self, cause: &'static str, message: &'static str, blames_workers: bool) -> Bytes {
        self.stream = None;
        self.record.outcome = cause;
        if blames_workers {
            self.slot.on_failure();
        }
        let error = ApiError::new(StatusCode::BAD_GATEWAY, cause, message).on(Leg::Decode);
        error.event(self.record.route.names_events())
    }

    fn poll_gap(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let limit = self.first_gap.unwrap_or(self.token_gap);
        let deadline = *self.waiting_since.get_or_insert_with(Instant::now) + limit;
        loop {
            ready!(self.alarm.as_mut().poll(cx));
            if self.alarm.deadline() >= deadline {
                return Poll::Ready(());
            }
            self.alarm.as_mut().reset(deadline);
        }
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<std::io::Result<Frame<Bytes>>>> {
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let (cause, message) = match stream.poll_events(cx) {
            Poll::Ready(Some(Ok(events))) => {
                return Poll::Ready(Some(Ok(Frame::data(self.on_events(events)))));
            }
            Poll::Ready(_) => ("stream_broken", "the decode worker's stream broke off"),
            Poll::Pending => {
                ready!(self.poll_gap(cx));
                ("token_gap_timeout", "the decode worker fell silent in mid-stream")
            }
        };
        Poll::Ready((!self.is_complete).then(|| Ok(Frame::data(self.fail(cause, message, true)))))
    }
}

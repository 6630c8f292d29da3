//! A stream on its way to the client. The client's reads pull it, and it holds the request's
//! permit, seat and account until it ends or is dropped.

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
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, Sleep, sleep_until},
};

use super::{decode::Stream, seat::Seat};
use crate::{Timeouts, account::Account};

pub(super) struct Relay {
    /// `None` once there is nothing more to relay.
    stream: Option<Stream>,
    is_complete: bool,
    correction: Option<Correction>,
    gap_max: Duration,
    last_event: Option<Instant>,
    /// Since when the worker has been waited for. Time that the client takes does not count.
    waiting_since: Option<Instant>,
    /// Moved only when it fires, which costs far less than at each event.
    alarm: Pin<Box<Sleep>>,
    gaps: Histogram,
    seat: Seat,
    account: Account,
    _permit: OwnedSemaphorePermit,
}

impl Relay {
    pub(super) fn new(
        stream: Stream,
        seat: Seat,
        correction: Option<Correction>,
        mut account: Account,
        permit: OwnedSemaphorePermit,
        timeouts: &Timeouts,
    ) -> Self {
        let first_token = account.arrived.elapsed();
        account.first_token = Some(first_token);
        histogram!("kvgate_ttft_seconds").record(first_token);
        // The Responses API sends its opening events before the engine has even begun.
        let first_gap = match account.route {
            Route::Responses => timeouts.first_token.max(timeouts.token_gap),
            _ => timeouts.token_gap,
        };
        Self {
            stream: Some(stream),
            is_complete: false,
            correction,
            gap_max: timeouts.token_gap,
            last_event: None,
            waiting_since: None,
            alarm: Box::pin(sleep_until(Instant::now() + first_gap)),
            gaps: histogram!("kvgate_inter_token_seconds"),
            seat,
            account,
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
        if found.is_complete {
            (self.is_complete, self.account.outcome) = (true, "ok");
            self.seat.on_success();
        }
        match &self.correction {
            Some(correction) => correction.events(events),
            None => events,
        }
    }

    /// Ends the stream, and returns the error event for the client.
    fn fail(&mut self, cause: &'static str, message: &'static str, blames_workers: bool) -> Bytes {
        self.stream = None;
        self.account.outcome = cause;
        if blames_workers {
            self.seat.worker.on_failure(self.seat.partner);
        }
        let error = ApiError::new(StatusCode::BAD_GATEWAY, cause, message).on(Leg::Decode);
        error.event(self.account.route.names_events())
    }

    fn poll_gap(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let deadline = *self.waiting_since.get_or_insert_with(Instant::now) + self.gap_max;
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

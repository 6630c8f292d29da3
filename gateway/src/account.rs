//! What happened to one request. On drop it becomes one log line, metrics, and perhaps a trace.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use kvgate_protocol::Route;
use metrics::{counter, histogram};
use tracing::field::display;

use crate::{
    fleet::Worker,
    traces::{Kind, Span, Trace},
    transfers::{self, Inquiry},
};

#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) id: String,
    pub(crate) route: Route,
    pub(crate) arrived: Instant,
    /// `ok`, `rejected` by an engine, `client_left`, or an error's cause.
    pub(crate) outcome: &'static str,
    pub(crate) status: Option<StatusCode>,
    pub(crate) attempts: u32,
    pub(crate) prefill_worker: Option<Arc<Worker>>,
    pub(crate) decode_worker: Option<Arc<Worker>>,
    /// Waiting for admission and for a decode slot.
    pub(crate) queue: Duration,
    pub(crate) prefill: Option<Duration>,
    /// From prefill's reply until decode's request goes out.
    pub(crate) handoff: Option<Duration>,
    /// From arrival until a stream's first event.
    pub(crate) first_token: Option<Duration>,
    /// Decode's records, one for each rank and attempt.
    pub(crate) transfers: Vec<String>,
    /// With this, the line waits for more of them.
    pub(crate) inquiry: Option<Box<Inquiry>>,
    /// When the last attempt's decode leg began, unless it failed.
    pub(crate) decode_began: Option<Instant>,
    pub(crate) trace: Option<Box<Trace>>,
    total: Option<Duration>,
}

impl Account {
    pub(crate) fn new(id: String, route: Route) -> Self {
        Self {
            id,
            route,
            arrived: Instant::now(),
            outcome: "client_left",
            status: None,
            attempts: 0,
            prefill_worker: None,
            decode_worker: None,
            queue: Duration::ZERO,
            prefill: None,
            handoff: None,
            first_token: None,
            transfers: Vec::new(),
            inquiry: None,
            decode_began: None,
            trace: None,
            total: None,
        }
    }

    /// Notes a phase that ends now, if the request is traced.
    pub(crate) fn span(&mut self, name: &'static str, start: Instant, error: Option<&'static str>) {
        let Some(trace) = &mut self.trace else { return };
        let worker = match name {
            "prefill" => self.prefill_worker.as_ref(),
            "decode" => self.decode_worker.as_ref(),
            _ => None,
        };
        let kind = if worker.is_some() { Kind::Client } else { Kind::Internal };
        let attributes = Vec::from_iter(worker.map(|it| ("kvgate.worker", it.url.clone())));
        trace.add(Span { attributes, error, ..Span::since(name, kind, start) });
    }

    fn error(&self) -> Option<&'static str> {
        (!matches!(self.outcome, "ok" | "rejected" | "client_left")).then_some(self.outcome)
    }

    fn end_trace(&mut self, total: Duration) {
        let Some(mut trace) = self.trace.take() else { return };
        let start = trace.handed_off.unwrap_or(self.arrived);
        self.transfers.iter().for_each(|record| trace.add(transfers::span(record, start)));
        let attributes = vec![
            ("kvgate.request_id", self.id.clone()),
            ("kvgate.route", self.route.name().into()),
            ("kvgate.outcome", self.outcome.into()),
        ];
        let request = Span::since("request", Kind::Server, self.arrived);
        trace.end(Span { length: total, attributes, error: self.error(), ..request });
    }

    /// The phases so far, as a `Server-Timing` header.
    pub(crate) fn server_timing(&self) -> String {
        let [queue, prefill, handoff] = [Some(self.queue), self.prefill, self.handoff]
            .map(|time| Millis(time.unwrap_or_default()));
        format!("queue;dur={queue}, prefill;dur={prefill}, handoff;dur={handoff}")
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let total = *self.total.get_or_insert_with(|| self.arrived.elapsed());
        if let Some(start) = self.decode_began.take() {
            self.span("decode", start, self.error());
        }
        if let Some(inquiry) = self.inquiry.take().filter(|it| !it.handoffs.is_empty()) {
            let mut later = self.clone();
            return Arc::clone(&inquiry.shared).releases.spawn(async move {
                later.transfers.splice(..0, inquiry.records().await);
                drop(later);
            });
        }
        self.end_trace(total);
        self.transfers.iter().for_each(|record| transfers::count(record));
        counter!("kvgate_requests_total", "route" => self.route.name(), "outcome" => self.outcome)
            .increment(1);
        histogram!("kvgate_request_seconds").record(total);
        histogram!("kvgate_queue_seconds").record(self.queue);
        self.prefill.inspect(|&time| histogram!("kvgate_prefill_seconds").record(time));
        self.handoff.inspect(|&time| histogram!("kvgate_handoff_seconds").record(time));

        let millis = |time: Option<Duration>| time.map(|time| display(Millis(time)));
        tracing::info!(
            id = self.id,
            route = %self.route.name(),
            outcome = %self.outcome,
            status = self.status.map(|status| status.as_u16()),
            attempts = self.attempts,
            prefill = self.prefill_worker.as_ref().map(|worker| display(&worker.url)),
            decode = self.decode_worker.as_ref().map(|worker| display(&worker.url)),
            queue_ms = millis(Some(self.queue)),
            prefill_ms = millis(self.prefill),
            handoff_ms = millis(self.handoff),
            ttft_ms = millis(self.first_token),
            total_ms = millis(Some(total)),
            transfer = (!self.transfers.is_empty()).then(|| self.transfers.join("; ")),
            "request"
        );
    }
}

/// Milliseconds with two decimals, without the cost of formatting a float.
struct Millis(Duration);

impl fmt::Display for Millis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hundredths = self.0.as_micros() as u64 / 10;
        write!(f, "{}.{:02}", hundredths / 100, hundredths % 100)
    }
}

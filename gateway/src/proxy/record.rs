//! What happened to one request. On drop it becomes one log line, metrics, and perhaps a trace.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderMap, StatusCode};
use kvgate_protocol::{Route, http::request_id, json::Object};
use metrics::{counter, histogram};
use tracing::field::display;

use super::{
    traces::{Exporter, Span, SpanKind, Trace},
    transfers,
};
use crate::{
    handoff::{Failure, Releaser, fetch_transfer_records},
    upstream::Worker,
};

#[derive(Clone)]
pub(super) struct RequestRecord {
    pub(super) id: String,
    pub(super) route: Route,
    pub(super) arrived: Instant,
    /// `ok`, `rejected` by an engine, `client_left`, or an error's cause.
    pub(super) outcome: &'static str,
    pub(super) status: Option<StatusCode>,
    pub(super) attempts: u32,
    pub(super) prefill_worker: Option<Arc<Worker>>,
    pub(super) decode_worker: Option<Arc<Worker>>,
    /// The time in the queue, and between attempts.
    pub(super) queue: Duration,
    pub(super) prefill: Option<Duration>,
    /// From prefill's reply until decode's request goes out.
    pub(super) handoff: Option<Duration>,
    /// From arrival until a stream's first event.
    first_token: Option<Duration>,
    /// When the last attempt's decode leg began, unless it failed.
    pub(super) decode_began: Option<Instant>,
    /// Decode's records of its transfers, one for each rank and attempt.
    transfers: Vec<String>,
    unrecorded: Option<Box<UnrecordedTransfers>>,
    tracing: Option<Box<(Trace, Arc<Exporter>)>>,
    total: Option<Duration>,
}

/// Hand-offs that reached a decode worker, and whose records are with their lenders. The log line
/// waits for those records.
#[derive(Clone)]
struct UnrecordedTransfers {
    releaser: Arc<Releaser>,
    handoffs: Vec<Object>,
}

impl RequestRecord {
    /// If the request is traced, `headers` get its `traceparent`.
    pub(super) fn new(
        route: Route,
        headers: &mut HeaderMap,
        exporter: Option<&Arc<Exporter>>,
    ) -> Self {
        let tracing = exporter.and_then(|exporter| {
            let trace = Trace::begin(headers, || exporter.samples())?;
            Some(Box::new((trace, Arc::clone(exporter))))
        });
        Self {
            id: request_id(headers),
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
            decode_began: None,
            transfers: Vec::new(),
            unrecorded: None,
            tracing,
            total: None,
        }
    }

    /// For a further sample of a request that is split. Only the first sample is traced.
    pub(super) fn for_sample(&self, sample: usize) -> Self {
        let mut record = self.clone();
        record.id = format!("{}-{sample}", self.id);
        record.tracing = None;
        record
    }

    pub(super) fn trace(&mut self) -> Option<&mut Trace> {
        self.tracing.as_mut().map(|tracing| &mut tracing.0)
    }

    /// Notes a phase that ends now, if the request is traced.
    pub(super) fn span(&mut self, name: &'static str, start: Instant, error: Option<&'static str>) {
        let Some(tracing) = &mut self.tracing else { return };
        let worker = match name {
            "prefill" => self.prefill_worker.as_ref(),
            "decode" => self.decode_worker.as_ref(),
            _ => None,
        };
        let kind = if worker.is_some() { SpanKind::Client } else { SpanKind::Internal };
        let attributes = Vec::from_iter(worker.map(|worker| ("kvgate.worker", worker.url.clone())));
        tracing.0.add(Span { attributes, error, ..Span::since(name, kind, start) });
    }

    pub(super) fn on_first_token(&mut self) {
        histogram!("kvgate_ttft_seconds").record(*self.first_token.insert(self.arrived.elapsed()));
    }

    /// The prefill leg that began at `start` has ended.
    pub(super) fn on_prefilled(&mut self, start: Instant, failure: Option<&Failure>) {
        self.prefill = Some(start.elapsed());
        self.span("prefill", start, failure.map(Failure::cause));
    }

    /// A decode worker was sent this `kvtransfer` hand-off, so there will be a record of it.
    pub(super) fn expect_transfer(&mut self, handoff: Object, releaser: &Arc<Releaser>) {
        let new = || UnrecordedTransfers { releaser: Arc::clone(releaser), handoffs: Vec::new() };
        self.unrecorded.get_or_insert_with(|| Box::new(new())).handoffs.push(handoff);
    }

    /// The built-in engine puts the record of the last hand-off on its reply.
    pub(super) fn add_transfer(&mut self, record: &str) {
        self.transfers.push(record.into());
        if let Some(unrecorded) = &mut self.unrecorded {
            unrecorded.handoffs.pop();
        }
    }

    /// The phases so far, as a `Server-Timing` header.
    pub(super) fn server_timing(&self) -> String {
        let queue = Millis(self.queue);
        let prefill = Millis(self.prefill.unwrap_or_default());
        let handoff = Millis(self.handoff.unwrap_or_default());
        format!("queue;dur={queue}, prefill;dur={prefill}, handoff;dur={handoff}")
    }

    fn error(&self) -> Option<&'static str> {
        (!matches!(self.outcome, "ok" | "rejected" | "client_left")).then_some(self.outcome)
    }

    fn export_trace(&mut self, total: Duration) {
        let Some(tracing) = self.tracing.take() else { return };
        let (mut trace, exporter) = *tracing;
        let start = trace.handed_off.unwrap_or(self.arrived);
        self.transfers.iter().for_each(|record| trace.add(transfers::span(record, start)));
        let attributes = vec![
            ("kvgate.request_id", self.id.clone()),
            ("kvgate.route", self.route.name().into()),
            ("kvgate.outcome", self.outcome.into()),
        ];
        let request = Span::since("request", SpanKind::Server, self.arrived);
        trace.end(Span { length: total, attributes, error: self.error(), ..request });
        exporter.send(trace);
    }

    fn count(&self, total: Duration) {
        self.transfers.iter().for_each(|record| transfers::count(record));
        counter!("kvgate_requests_total", "route" => self.route.name(), "outcome" => self.outcome)
            .increment(1);
        histogram!("kvgate_request_seconds").record(total);
        histogram!("kvgate_queue_seconds").record(self.queue);
        self.prefill.inspect(|&time| histogram!("kvgate_prefill_seconds").record(time));
        self.handoff.inspect(|&time| histogram!("kvgate_handoff_seconds").record(time));
    }

    fn log(&self, total: Duration) {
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

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let total = *self.total.get_or_insert_with(|| self.arrived.elapsed());
        if let Some(start) = self.decode_began.take() {
            self.span("decode", start, self.error());
        }
        if let Some(unrecorded) = self.unrecorded.take().filter(|owed| !owed.handoffs.is_empty()) {
            // The copy is logged in place of this record, when its task drops it.
            let mut copy = self.clone();
            return Arc::clone(&unrecorded.releaser).spawn(async move {
                let fetched =
                    fetch_transfer_records(unrecorded.releaser.links(), &unrecorded.handoffs);
                copy.transfers.splice(..0, fetched.await);
                drop(copy);
            });
        }
        self.export_trace(total);
        self.count(total);
        self.log(total);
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

//! What happened to one request. On drop it becomes one log line, metrics, and perhaps a trace.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderMap, StatusCode};
use kvgate_http::request_id;
use kvgate_protocol::{ApiError, Leg, RECORD_HEADER, Route, json::Object};
use kvtransfer::Record;

use super::{
    caller::Caller,
    phases::{Millis, Phase, Phases},
    placement::Reasons,
    recorder::{HashedPrompt, Recorder},
    tokens::TokenCounts,
    traces::{Exporter, Span, SpanKind, Trace},
    transfers::{self, Ranks, Transfers},
};
use crate::{
    handoff::{Failure, Releaser, fetch_transfer_records},
    upstream::Worker,
};

#[derive(Clone)]
pub(super) struct RequestRecord {
    pub(super) id: String,
    pub(super) route: Route,
    pub(super) caller: Caller,
    pub(super) model: Option<Box<str>>,
    pub(super) arrived: Instant,
    /// `ok`, `rejected` by an engine, `client_left`, or an error's cause.
    pub(super) outcome: &'static str,
    /// Where the error happened.
    pub(super) leg: Option<Leg>,
    pub(super) status: Option<StatusCode>,
    pub(super) attempts: u32,
    pub(super) failed_attempts: Vec<FailedAttempt>,
    /// How often its stream went on at another worker.
    pub(super) resumes: u32,
    /// How the last try at that ended.
    pub(super) last_resume: Option<&'static str>,
    pub(super) prefill_worker: Option<Arc<Worker>>,
    pub(super) decode_worker: Option<Arc<Worker>>,
    pub(super) reasons: Reasons,
    pub(super) phases: Phases,
    /// The last prefill leg, even if it ran beside decode's or its attempt failed.
    pub(super) prefill: Option<Duration>,
    /// From prefill's reply until decode's request goes out.
    pub(super) handoff: Option<Duration>,
    /// From arrival until a stream's first token.
    pub(super) first_token: Option<Duration>,
    /// When the last attempt's decode leg began, unless it failed.
    pub(super) decode_began: Option<Instant>,
    pub(super) tokens: TokenCounts,
    pub(super) recording: Option<Box<(HashedPrompt, Arc<Recorder>)>>,
    pub(super) transfers: Transfers,
    unrecorded: Option<Box<UnrecordedTransfers>>,
    pub(super) tracing: Option<Box<(Trace, Arc<Exporter>)>>,
    /// Set if the request ended before this record is logged.
    pub(super) ended: Option<Instant>,
}

#[derive(Clone)]
pub(super) struct FailedAttempt {
    pub(super) prefill: Option<Arc<Worker>>,
    pub(super) decode: Option<Arc<Worker>>,
    pub(super) leg: Leg,
    pub(super) cause: &'static str,
    pub(super) time: Duration,
}

/// What a record said before its stream tried to move.
pub(super) struct Move {
    workers: [Option<Arc<Worker>>; 2],
    place: usize,
}

/// Hand-offs that reached a decode worker, and whose records are with their lenders. The log line
/// waits for those records.
#[derive(Clone)]
struct UnrecordedTransfers {
    releaser: Arc<Releaser>,
    handoffs: Vec<Object>,
    /// The attempt that the last of them belongs to.
    attempt: u32,
}

impl RequestRecord {
    /// If the request is traced, `headers` get its `traceparent`.
    pub(super) fn new(
        route: Route,
        caller: Caller,
        headers: &mut HeaderMap,
        exporter: Option<&Arc<Exporter>>,
    ) -> Self {
        let tracing = exporter.and_then(|exporter| {
            let trace = Trace::begin(headers, || exporter.samples())?;
            Some(Box::new((trace, Arc::clone(exporter))))
        });
        let arrived = Instant::now();
        Self {
            id: request_id(headers),
            route,
            caller,
            model: None,
            arrived,
            outcome: "client_left",
            leg: None,
            status: None,
            attempts: 0,
            failed_attempts: Vec::new(),
            resumes: 0,
            last_resume: None,
            prefill_worker: None,
            decode_worker: None,
            reasons: Reasons::default(),
            phases: Phases::new(arrived),
            prefill: None,
            handoff: None,
            first_token: None,
            decode_began: None,
            tokens: TokenCounts::default(),
            recording: None,
            transfers: Transfers::default(),
            unrecorded: None,
            tracing,
            ended: None,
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
        self.first_token = Some(self.arrived.elapsed());
        self.count_first_token();
    }

    /// The mean time for each token after the first, of a stream that took `total` in all.
    pub(super) fn time_per_token(&self, total: Duration) -> Option<Duration> {
        let later_tokens =
            u32::try_from(self.tokens.output().saturating_sub(1)).unwrap_or(u32::MAX);
        total.saturating_sub(self.first_token?).checked_div(later_tokens)
    }

    /// The prefill leg that began at `start` has ended.
    pub(super) fn on_prefilled(&mut self, start: Instant, failure: Option<&Failure>) {
        self.prefill = Some(start.elapsed());
        self.span("prefill", start, failure.map(Failure::cause));
    }

    /// Without `had_workers`, the workers in this record are those of an earlier attempt.
    pub(super) fn on_attempt_failed(&mut self, error: &ApiError, had_workers: bool) {
        self.failed_attempts.push(FailedAttempt {
            prefill: self.prefill_worker.clone().filter(|_| had_workers),
            decode: self
                .decode_worker
                .clone()
                .filter(|_| had_workers || error.cause == "shim_failed"),
            leg: error.leg,
            cause: error.cause,
            time: self.phases.fail_attempt(),
        });
    }

    /// The stream has broken off at its worker, and may go on at another.
    pub(super) fn on_stream_left(&mut self, error: &ApiError) {
        if let Some(start) = self.decode_began.take() {
            self.span("decode", start, Some(error.cause));
        }
        self.on_attempt_failed(error, true);
    }

    /// The stream may leave a worker that is about to restart.
    pub(super) fn begin_move(&mut self) -> Move {
        let workers = [self.prefill_worker.clone(), self.decode_worker.clone()];
        let before = Move { workers, place: self.failed_attempts.len() };
        self.on_stream_left(&ApiError::new(StatusCode::BAD_GATEWAY, "drained", "").on(Leg::Decode));
        before
    }

    pub(super) fn end_move(&mut self, before: Move, has_moved: bool) {
        if !has_moved {
            [self.prefill_worker, self.decode_worker] = before.workers;
            let time = self.failed_attempts.remove(before.place).time;
            self.phases.resume_decode(time);
        }
    }

    pub(super) fn on_error(&mut self, error: &ApiError) {
        self.outcome = error.cause;
        self.leg = Some(error.leg);
    }

    /// A decode worker was sent this `kvtransfer` hand-off, so there will be a record of it.
    pub(super) fn expect_transfer(&mut self, handoff: Object, releaser: &Arc<Releaser>) {
        let mut handoffs =
            self.unrecorded.take().map(|earlier| earlier.handoffs).unwrap_or_default();
        handoffs.push(handoff);
        let releaser = Arc::clone(releaser);
        self.unrecorded =
            Some(Box::new(UnrecordedTransfers { releaser, handoffs, attempt: self.attempts }));
    }

    /// The built-in engine puts the record of the last hand-off on its reply.
    pub(super) fn add_transfer_from(&mut self, reply: &HeaderMap) {
        let Some(record) =
            reply.get(RECORD_HEADER).and_then(|value| Record::parse(value.as_bytes()))
        else {
            return;
        };
        let ranks = vec![Some(record)];
        if let Some(mut unrecorded) = self.unrecorded.take() {
            unrecorded.handoffs.pop();
            unrecorded.attempt = 0;
            self.report_transfer(&unrecorded.releaser, &ranks);
            self.unrecorded = Some(unrecorded);
        }
        self.transfers.0.push(ranks);
    }

    /// Tells the scheduler whether decode answered from the blocks, or computed the prompt.
    fn report_transfer(&self, releaser: &Releaser, records: &Ranks) {
        if let (Some(prefill), Some(decode), Some(outcome)) =
            (&self.prefill_worker, &self.decode_worker, transfers::overall_outcome(records))
        {
            let dispatcher = releaser.dispatcher();
            dispatcher
                .with_fleet(|fleet, now| fleet.on_transfer(prefill.id, decode.id, outcome, now));
        }
    }

    async fn fetch_transfers(mut self, unrecorded: Box<UnrecordedTransfers>) {
        let UnrecordedTransfers { releaser, handoffs, attempt } = *unrecorded;
        let fetched = fetch_transfer_records(releaser.links(), &handoffs).await;
        if let Some(last) =
            fetched.last().filter(|_| self.outcome == "ok" && attempt == self.attempts)
        {
            self.report_transfer(&releaser, last);
        }
        self.transfers.0.splice(..0, fetched);
    }

    /// The phases so far, as a `Server-Timing` header.
    pub(super) fn server_timing(&self) -> String {
        use fmt::Write;
        let queue = Millis(self.phases.spent(Phase::Queue));
        let prefill = Millis(self.prefill.unwrap_or_default());
        let handoff = Millis(self.handoff.unwrap_or_default());
        let mut header = String::with_capacity(64);
        let _ = write!(header, "queue;dur={queue}, prefill;dur={prefill}, handoff;dur={handoff}");
        header
    }

    pub(super) fn has_outcome(&self) -> bool {
        self.outcome != "client_left"
    }

    pub(super) fn error(&self) -> Option<&'static str> {
        (!matches!(self.outcome, "ok" | "rejected" | "client_left")).then_some(self.outcome)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.status.is_some_and(|status| status.is_success())
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let ended = self.ended.unwrap_or_else(|| self.phases.enter(Phase::Read));
        if let Some(start) = self.decode_began.take() {
            self.span("decode", start, self.error());
        }
        if let Some(unrecorded) = self.unrecorded.take().filter(|owed| !owed.handoffs.is_empty()) {
            // The copy is logged in place of this record, when its task drops it.
            let mut copy = self.clone();
            copy.ended = Some(ended);
            return Arc::clone(&unrecorded.releaser).spawn(copy.fetch_transfers(unrecorded));
        }
        let total = ended - self.arrived;
        if self.is_answered() {
            self.count_at_workers(total);
            if let Some((prompt, recorder)) = self.recording.as_deref() {
                recorder.record(prompt, self.tokens.output());
            }
        }
        self.count_for_tenant();
        self.count(total);
        // Last, so that a request that shows in a trace or the log is already in the metrics.
        self.export_trace(total);
        self.log(total);
    }
}

//! What has happened to one request.

use std::{
    fmt::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderValue, StatusCode};
use kvgate_http::request_id;
use kvgate_protocol::{ApiError, Leg, Route};

use super::{
    phases::{Millis, Phase, Phases},
    placement::Reasons,
    tokens::TokenCounts,
    trace_file::HashedPrompt,
    traces::{Span, SpanKind, Trace},
    transfers::Transfers,
};
use crate::{dispatch::Caller, upstream::Worker};

/// The cause of an attempt that ended because its stream moved, which is no worker's error.
pub(super) const DRAINED: &str = "drained";

#[derive(Clone)]
pub(crate) struct RequestRecord {
    pub(crate) id: HeaderValue,
    pub(crate) route: Route,
    pub(crate) caller: Caller,
    pub(crate) model: Option<Box<str>>,
    pub(crate) arrived: Instant,
    /// `ok`, `rejected` by an engine, `client_left`, or an error's cause.
    pub(crate) outcome: &'static str,
    /// Where the error happened.
    pub(crate) leg: Option<Leg>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) attempts: u32,
    pub(super) failed_attempts: Vec<FailedAttempt>,
    /// How often its stream went on at another worker.
    pub(crate) resumes: u32,
    /// How the last try to resume it ended.
    pub(crate) last_resume: Option<&'static str>,
    pub(crate) prefill_worker: Option<Arc<Worker>>,
    pub(crate) decode_worker: Option<Arc<Worker>>,
    /// Whether `prefill_worker` and `decode_worker` belong to an attempt that has not failed.
    pub(crate) has_workers: bool,
    pub(crate) reasons: Reasons,
    pub(crate) phases: Phases,
    /// The last prefill leg, even if it ran beside decode's or its attempt failed.
    pub(crate) prefill: Option<Duration>,
    /// From prefill's reply until decode's request goes out.
    pub(crate) handoff: Option<Duration>,
    /// From arrival until a stream's first token.
    pub(crate) first_token: Option<Duration>,
    /// When the last attempt's decode leg began, unless it failed.
    pub(crate) decode_began: Option<Instant>,
    pub(crate) tokens: TokenCounts,
    pub(super) prompt: Option<Box<HashedPrompt>>,
    pub(crate) transfers: Transfers,
    pub(super) trace: Option<Box<Trace>>,
    /// From arrival to its end, once it has ended.
    pub(super) total: Duration,
    /// Whether its log line has waited for the records of its transfers.
    pub(crate) is_logged_late: bool,
}

#[derive(Clone)]
pub(crate) struct FailedAttempt {
    pub(crate) prefill: Option<Arc<Worker>>,
    pub(crate) decode: Option<Arc<Worker>>,
    pub(crate) leg: Leg,
    pub(crate) cause: &'static str,
    pub(crate) time: Duration,
}

/// What a record said before its stream tried to move.
pub(crate) struct Move {
    prefill: Option<Arc<Worker>>,
    decode: Option<Arc<Worker>>,
    /// The entry of `failed_attempts` that the move has added.
    attempt_index: usize,
}

impl RequestRecord {
    pub(super) fn new(
        route: Route,
        caller: Caller,
        headers: &HeaderMap,
        trace: Option<Trace>,
    ) -> Self {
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
            has_workers: false,
            reasons: Reasons::default(),
            phases: Phases::new(arrived),
            prefill: None,
            handoff: None,
            first_token: None,
            decode_began: None,
            tokens: TokenCounts::default(),
            prompt: None,
            transfers: Transfers::default(),
            trace: trace.map(Box::new),
            total: Duration::ZERO,
            is_logged_late: false,
        }
    }

    pub(super) fn id(&self) -> &str {
        self.id.to_str().unwrap_or_default()
    }

    /// For a further sample of a request that is split. Only the first sample is traced.
    pub(crate) fn for_sample(&self, sample: usize) -> Self {
        let id = format!("{}-{sample}", self.id()).try_into();
        Self { id: id.unwrap_or_else(|_| self.id.clone()), trace: None, ..self.clone() }
    }

    /// Notes a phase that ends now, if the request is traced.
    pub(crate) fn span(&mut self, name: &'static str, start: Instant, error: Option<&'static str>) {
        let Some(trace) = &mut self.trace else { return };
        let worker = match name {
            "prefill" => self.prefill_worker.as_ref(),
            "decode" => self.decode_worker.as_ref(),
            _ => None,
        };
        let kind = if worker.is_some() { SpanKind::Client } else { SpanKind::Internal };
        let attributes = Vec::from_iter(worker.map(|worker| ("kvgate.worker", worker.url.clone())));
        trace.add(Span { attributes, error, ..Span::since(name, kind, start) });
    }

    /// A hand-off that was made at `created` went to decode at `sent`.
    pub(crate) fn on_handed_off(&mut self, created: Instant, sent: Instant) {
        self.handoff = Some(sent - created);
        self.phases.reassign_until(sent, Phase::Handoff);
        if let Some((trace, began)) = self.trace.as_mut().zip(self.decode_began) {
            trace.add(Span {
                length: sent - began,
                ..Span::since("offer", SpanKind::Internal, began)
            });
            trace.handed_off = Some(sent);
        }
    }

    /// The mean time for each token after the first, of a stream that took `total` in all.
    pub(crate) fn time_per_token(&self, total: Duration) -> Option<Duration> {
        let later_tokens =
            u32::try_from(self.tokens.output().saturating_sub(1)).unwrap_or(u32::MAX);
        total.saturating_sub(self.first_token?).checked_div(later_tokens)
    }

    /// The prefill leg that began at `start` has ended.
    pub(crate) fn on_prefilled(&mut self, start: Instant, error: Option<&'static str>) {
        self.prefill = Some(start.elapsed());
        self.span("prefill", start, error);
    }

    pub(crate) fn end_decode(&mut self, error: Option<&'static str>) {
        if let Some(start) = self.decode_began.take() {
            self.span("decode", start, error);
        }
    }

    /// An attempt has failed, or its stream has broken off and may go on at another worker.
    pub(crate) fn on_attempt_failed(&mut self, leg: Leg, cause: &'static str) {
        self.end_decode(Some(cause));
        let had_workers = std::mem::take(&mut self.has_workers);
        self.failed_attempts.push(FailedAttempt {
            prefill: self.prefill_worker.clone().filter(|_| had_workers),
            decode: self.decode_worker.clone().filter(|_| had_workers || cause == "shim_failed"),
            leg,
            cause,
            time: self.phases.fail_attempt(),
        });
    }

    /// The stream may leave a worker that is about to restart.
    pub(crate) fn begin_move(&mut self) -> Move {
        let before = Move {
            prefill: self.prefill_worker.clone(),
            decode: self.decode_worker.clone(),
            attempt_index: self.failed_attempts.len(),
        };
        self.on_attempt_failed(Leg::Decode, DRAINED);
        before
    }

    pub(crate) fn end_move(&mut self, before: Move, has_moved: bool) {
        if !has_moved {
            self.prefill_worker = before.prefill;
            self.decode_worker = before.decode;
            self.has_workers = true;
            self.decode_began = Some(Instant::now());
            let time = self.failed_attempts.remove(before.attempt_index).time;
            self.phases.resume_decode(time);
        }
    }

    pub(crate) fn on_error(&mut self, error: &ApiError) {
        self.outcome = error.cause;
        self.leg = Some(error.leg);
    }

    /// Stops its clock.
    pub(crate) fn end(&mut self) {
        self.total = self.phases.enter(Phase::Read) - self.arrived;
        self.end_decode(self.error());
    }

    /// The phases so far, as a `Server-Timing` header.
    pub(crate) fn server_timing(&self) -> String {
        let queue = Millis(self.phases.spent(Phase::Queue));
        let prefill = Millis(self.prefill.unwrap_or_default());
        let handoff = Millis(self.handoff.unwrap_or_default());
        let mut header = String::with_capacity(64);
        let _ = write!(header, "queue;dur={queue}, prefill;dur={prefill}, handoff;dur={handoff}");
        header
    }

    /// The prompt's tokens that were in the cache of the worker which computed it. Decode reports
    /// all the KV that it has received as cached, so after a hand-off only prefill's count is
    /// right.
    pub(super) fn cached_tokens(&self) -> Option<u64> {
        let TokenCounts { by_prefill, usage, .. } = &self.tokens;
        (if self.prefill_worker.is_some() { by_prefill } else { usage }).cached_tokens()
    }

    pub(crate) fn error(&self) -> Option<&'static str> {
        (!matches!(self.outcome, "ok" | "rejected" | "client_left")).then_some(self.outcome)
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.status.is_some_and(|status| status.is_success())
    }
}

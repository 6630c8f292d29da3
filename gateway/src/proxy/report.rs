//! Turns a request's record into metrics, a log line and a trace.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use kvgate_scheduler::Class;
use metrics::{Histogram, counter, histogram};
use tracing::field::display;

use super::{
    caller::may_log_refusal,
    phases::{Millis, Phase},
    record::RequestRecord,
    traces::{Span, SpanKind},
};
use crate::upstream::Worker;

/// Looking a histogram up costs more than recording in it.
macro_rules! record_time {
    ($name:literal, $time:expr) => {{
        static HISTOGRAM: LazyLock<Histogram> = LazyLock::new(|| histogram!($name));
        Option::<Duration>::from($time).inspect(|&time| HISTOGRAM.record(time));
    }};
}

impl RequestRecord {
    pub(super) fn count_first_token(&self) {
        record_time!("kvgate_ttft_seconds", self.first_token);
    }

    pub(super) fn export_trace(&mut self, total: Duration) {
        let Some(tracing) = self.tracing.take() else { return };
        let (mut trace, exporter) = *tracing;
        let start = trace.handed_off.unwrap_or(self.arrived);
        self.transfers.spans(start).for_each(|span| trace.add(span));
        let attributes = vec![
            ("kvgate.request_id", self.id.clone()),
            ("kvgate.route", self.route.name().into()),
            ("kvgate.outcome", self.outcome.into()),
        ];
        let request = Span::since("request", SpanKind::Server, self.arrived);
        trace.end(Span { length: total, attributes, error: self.error(), ..request });
        exporter.send(trace);
    }

    pub(super) fn count(&self, total: Duration) {
        self.transfers.count();
        counter!("kvgate_requests_total", "route" => self.route.name(), "outcome" => self.outcome)
            .increment(1);
        record_time!("kvgate_request_seconds", total);
        record_time!("kvgate_queue_seconds", self.phases.spent(Phase::Queue));
        record_time!("kvgate_prefill_seconds", self.prefill);
        record_time!("kvgate_handoff_seconds", self.handoff);
        static BY_CLASS: LazyLock<[Histogram; 3]> = LazyLock::new(|| {
            Class::ALL
                .map(|class| histogram!("kvgate_class_queue_seconds", "class" => class.name()))
        });
        BY_CLASS[self.caller.class as usize].record(self.phases.spent(Phase::Queue));
    }

    pub(super) fn count_for_tenant(&self) {
        let Some(tenant) = &self.caller.tenant else { return };
        let label = tenant.label();
        let outcome = if self.is_answered() { "answered" } else { "unanswered" };
        counter!("kvgate_tenant_requests_total", "tenant" => Arc::clone(&label), "outcome" => outcome).increment(1);
        if self.is_answered() {
            counter!("kvgate_tenant_tokens_total", "tenant" => label)
                .increment(self.tokens.prompt().saturating_add(self.tokens.output()));
        }
    }

    pub(super) fn count_at_workers(&self, total: Duration) {
        let model = self.model.as_deref();
        let output_tokens = self.tokens.output();
        if let Some(prefill) = &self.prefill_worker {
            prefill.update_stats(model, |stats| {
                stats.prefill.add(self.prefill);
                stats.prompt_tokens += self.tokens.prompt();
            });
        }
        let Some(decode) = &self.decode_worker else { return };
        let is_whole = self.outcome == "ok";
        decode.update_stats(model, |stats| {
            stats.first_token.add(self.first_token);
            stats.per_token.add(self.time_per_token(total).filter(|_| is_whole));
            stats.request.add(is_whole.then_some(total));
            stats.prompt_tokens += self.tokens.prompt();
            stats.output_tokens += output_tokens;
        });
    }

    pub(super) fn log(&self, total: Duration) {
        let is_refusal = self.error().is_some() && self.decode_worker.is_none();
        let Some(unlogged) = (if is_refusal { may_log_refusal() } else { Some(0) }) else { return };
        let millis = |time: Duration| display(Millis(time));
        let spent =
            |phase| Some(self.phases.spent(phase)).filter(|time| !time.is_zero()).map(millis);
        let is_answered = self.is_answered();
        tracing::info!(
            id = self.id,
            route = %self.route.name(),
            outcome = %self.outcome,
            status = self.status.map(|status| status.as_u16()),
            attempts = self.attempts,
            resumes = (self.resumes > 0).then_some(self.resumes),
            last_resume = self.last_resume.map(display),
            prefill = self.prefill_worker.as_ref().map(|worker| display(&worker.url)),
            decode = self.decode_worker.as_ref().map(|worker| display(&worker.url)),
            prefill_why = self.reasons.prefill.map(|reason| display(reason.name())),
            prefill_skipped = self.reasons.skipped.map(|reason| display(reason.name())),
            decode_why = self.reasons.decode.map(|reason| display(reason.name())),
            leg = self.leg.map(|leg| display(leg.name())),
            model = self.model.as_deref(),
            client = self.caller.address.map(display),
            key = self.caller.key_name(),
            tenant = self.caller.tenant_name(),
            class = (self.caller.class != Class::Default).then(|| display(self.caller.class.name())),
            prompt_tokens = is_answered.then(|| self.tokens.prompt()),
            output_tokens = is_answered.then(|| self.tokens.output()),
            tokens_estimated = (is_answered && self.tokens.are_estimated()).then_some(true),
            read_ms = spent(Phase::Read),
            queue_ms = millis(self.phases.spent(Phase::Queue)),
            failed_ms = spent(Phase::Failed),
            prefill_ms = spent(Phase::Prefill),
            handoff_ms = spent(Phase::Handoff),
            decode_ms = spent(Phase::Decode),
            ttft_ms = self.first_token.map(millis),
            total_ms = millis(total),
            failed_attempts = (!self.failed_attempts.is_empty()).then(|| display(self.failed_attempts_json())),
            transfer = self.transfers.logged().map(display),
            logged_after_seconds = self.ended.map(|ended| ended.elapsed().as_millis() as f64 / 1e3),
            unlogged_refusals = (unlogged > 0).then_some(unlogged),
            "request"
        );
    }

    fn failed_attempts_json(&self) -> serde_json::Value {
        let url = |worker: &Option<Arc<Worker>>| worker.as_ref().map(|worker| worker.url.clone());
        let entries = self.failed_attempts.iter().map(|attempt| {
            serde_json::json!({
                "prefill": url(&attempt.prefill),
                "decode": url(&attempt.decode),
                "leg": attempt.leg.name(),
                "cause": attempt.cause,
                "ms": (attempt.time.as_micros() / 10) as f64 / 100.0,
            })
        });
        entries.collect()
    }
}

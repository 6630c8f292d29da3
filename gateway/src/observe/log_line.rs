//! The one line that each request leaves in the log.

use std::{
    num::NonZeroU32,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use kvgate_protocol::ApiError;
use kvgate_scheduler::{Bucket, Class, Rate};
use parking_lot::Mutex;
use tracing::field::display;

use super::{
    phases::{Millis, Phase},
    request_record::RequestRecord,
};
use crate::{
    dispatch::{Caller, shortened},
    upstream::Worker,
};

/// A refusal costs its sender nothing, so anybody could otherwise fill the log.
const REFUSALS_LOGGED: Rate =
    Rate { count: NonZeroU32::new(20).unwrap(), period: Duration::from_secs(1) };

pub(super) fn log(record: &RequestRecord) {
    let is_refusal = record.error().is_some() && record.decode_worker.is_none();
    let Some(unlogged) = (if is_refusal { may_log_refusal() } else { Some(0) }) else { return };
    let millis = |time: Duration| display(Millis(time));
    let spent = |phase| Some(record.phases.spent(phase)).filter(|time| !time.is_zero()).map(millis);
    let is_answered = record.is_answered();
    let revision = record.decode_worker.as_ref().map(|it| Arc::clone(&it.info.read().revision));
    tracing::info!(
        id = record.id(),
        route = %record.route.name(),
        outcome = %record.outcome,
        status = record.status.map(|status| status.as_u16()),
        attempts = record.attempts,
        resumes = (record.resumes > 0).then_some(record.resumes),
        last_resume = record.last_resume.map(display),
        prefill = record.prefill_worker.as_ref().map(|worker| display(&worker.url)),
        decode = record.decode_worker.as_ref().map(|worker| display(&worker.url)),
        prefill_why = record.reasons.prefill.map(|reason| display(reason.name())),
        prefill_skipped = record.reasons.skipped.map(|reason| display(reason.name())),
        decode_why = record.reasons.decode.map(|reason| display(reason.name())),
        leg = record.leg.map(|leg| display(leg.name())),
        model = record.model.as_deref(),
        revision = revision.as_deref().filter(|revision| !revision.is_empty()),
        client = record.caller.address.map(display),
        key = record.caller.key_name(),
        tenant = record.caller.tenant_name(),
        class = (record.caller.class != Class::Default).then(|| display(record.caller.class.name())),
        prompt_tokens = is_answered.then(|| record.tokens.prompt()),
        cached_tokens = record.cached_tokens(),
        output_tokens = is_answered.then(|| record.tokens.output()),
        tokens_estimated = (is_answered && record.tokens.are_estimated()).then_some(true),
        read_ms = spent(Phase::Read),
        queue_ms = millis(record.phases.spent(Phase::Queue)),
        failed_ms = spent(Phase::Failed),
        prefill_ms = spent(Phase::Prefill),
        handoff_ms = spent(Phase::Handoff),
        decode_ms = spent(Phase::Decode),
        ttft_ms = record.first_token.map(millis),
        total_ms = millis(record.total),
        failed_attempts = (!record.failed_attempts.is_empty()).then(|| display(failed_attempts_json(record))),
        transfer = record.transfers.logged().map(display),
        logged_after_seconds = record.is_logged_late.then(|| (record.arrived.elapsed() - record.total).as_millis() as f64 / 1e3),
        unlogged_refusals = (unlogged > 0).then_some(unlogged),
        "request"
    );
}

fn failed_attempts_json(record: &RequestRecord) -> serde_json::Value {
    let url = |worker: &Option<Arc<Worker>>| worker.as_ref().map(|worker| worker.url.clone());
    let entries = record.failed_attempts.iter().map(|attempt| {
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

/// For a refusal that comes before the request has a record.
pub(crate) fn log_refusal(caller: &Caller, path: &str, error: &ApiError) {
    let Some(unlogged) = may_log_refusal() else { return };
    tracing::info!(
        path = shortened(path),
        outcome = %error.cause,
        status = error.status.as_u16(),
        client = caller.address.map(display),
        key = caller.key_name(),
        tenant = caller.tenant_name(),
        unlogged_refusals = (unlogged > 0).then_some(unlogged),
        "refused"
    );
}

/// If a refusal may be logged now, returns how many were left out before it.
fn may_log_refusal() -> Option<u64> {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    static LOG: LazyLock<Mutex<(Bucket, u64)>> = LazyLock::new(Mutex::default);
    let now = STARTED.elapsed();
    let (bucket, unlogged) = &mut *LOG.lock();
    if bucket.wait(Some(REFUSALS_LOGGED), now).is_some() {
        *unlogged += 1;
        return None;
    }
    bucket.take(Some(REFUSALS_LOGGED), 1, now);
    Some(std::mem::take(unlogged))
}

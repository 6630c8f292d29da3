//! The metrics of requests. A new one is a line here, and a row in `docs/metrics.md`.

use std::{
    cell::RefCell,
    collections::HashSet,
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use kvgate_protocol::Leg;
use kvgate_scheduler::Class;
use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;

use super::{
    phases::Phase,
    request_record::{DRAINED, RequestRecord},
};
use crate::dispatch::Tenant;

/// Further tenants share one label.
const TENANT_LABELS_MAX: usize = 100;

/// Looking a histogram up costs more than recording in it.
macro_rules! record_time {
    ($name:literal, $time:expr) => {{
        static HISTOGRAM: LazyLock<Histogram> = LazyLock::new(|| histogram!($name));
        Option::<Duration>::from($time).inspect(|&time| HISTOGRAM.record(time));
    }};
}

pub(crate) fn count_first_token(time: Duration) {
    record_time!("kvgate_ttft_seconds", time);
}

pub(crate) fn count_token_gap(time: Duration) {
    record_time!("kvgate_inter_token_seconds", time);
}

pub(super) fn count(record: &RequestRecord) {
    static BY_CLASS: LazyLock<[Histogram; 3]> = LazyLock::new(|| {
        Class::ALL.map(|class| histogram!("kvgate_class_queue_seconds", "class" => class.name()))
    });
    if record.is_answered() {
        count_at_workers(record);
    }
    record.caller.tenant.iter().for_each(|tenant| count_for_tenant(tenant, record));
    count_errors(record);
    record.transfers.count();
    count_transfers_by_pair(record);
    count_outcome(record.route.name(), record.outcome);
    let queue = record.phases.spent(Phase::Queue);
    record_time!("kvgate_request_seconds", record.total);
    record_time!("kvgate_queue_seconds", queue);
    record_time!("kvgate_prefill_seconds", record.prefill);
    record_time!("kvgate_handoff_seconds", record.handoff);
    BY_CLASS[record.caller.class as usize].record(queue);
}

/// Most requests end as the previous one did, so each thread caches its last counter.
fn count_outcome(route: &'static str, outcome: &'static str) {
    thread_local! {
        static LAST: RefCell<([&'static str; 2], Counter)> = const { RefCell::new(([""; 2], Counter::noop())) };
    }
    LAST.with_borrow_mut(|last| {
        if last.0 != [route, outcome] {
            let counter = counter!("kvgate_requests_total", "route" => route, "outcome" => outcome);
            *last = ([route, outcome], counter);
        }
        last.1.increment(1);
    });
}

fn count_for_tenant(tenant: &Tenant, record: &RequestRecord) {
    let label = label_of(tenant);
    let outcome = if record.is_answered() { "answered" } else { "unanswered" };
    counter!("kvgate_tenant_requests_total", "tenant" => Arc::clone(&label), "outcome" => outcome)
        .increment(1);
    if record.is_answered() {
        counter!("kvgate_tenant_tokens_total", "tenant" => label)
            .increment(record.tokens.prompt().saturating_add(record.tokens.output()));
    }
}

fn label_of(tenant: &Tenant) -> Arc<str> {
    static LABELS: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);
    static OTHER: LazyLock<Arc<str>> = LazyLock::new(|| "other".into());
    let mut labels = LABELS.lock();
    if labels.len() < TENANT_LABELS_MAX {
        labels.insert(Arc::clone(&tenant.name));
    }
    Arc::clone(labels.get(&tenant.name).unwrap_or(&OTHER))
}

fn count_errors(record: &RequestRecord) {
    let failed = record.failed_attempts.iter().filter(|attempt| attempt.cause != DRAINED);
    let failed = failed.map(|attempt| (attempt.leg, &attempt.prefill, &attempt.decode));
    // An error after the answer has begun is not among the failed attempts.
    let last = record.leg.filter(|_| record.has_workers && record.error().is_some());
    let last = last.map(|leg| (leg, &record.prefill_worker, &record.decode_worker));
    for (leg, prefill, decode) in failed.chain(last) {
        let worker = match leg {
            Leg::Prefill => prefill,
            Leg::Decode => decode,
            Leg::Front => continue,
        };
        worker.iter().for_each(|worker| _ = worker.errors.fetch_add(1, Relaxed));
    }
}

/// Records do not name their workers. They are in the order of the attempts that reached a decode
/// worker, so the pairs are known unless some of those attempts left none.
fn count_transfers_by_pair(record: &RequestRecord) {
    if record.transfers.0.is_empty() {
        return;
    }
    let failed = record.failed_attempts.iter().filter(|attempt| attempt.leg == Leg::Decode);
    let failed = failed.map(|attempt| (&attempt.prefill, &attempt.decode));
    let last = record.has_workers.then_some((&record.prefill_worker, &record.decode_worker));
    let pairs =
        failed.chain(last).filter_map(|(prefill, decode)| prefill.as_ref().zip(decode.as_ref()));
    let pairs = Vec::from_iter(pairs);
    let is_known = pairs.len() == record.transfers.0.len();
    // If the last attempt was answered, the last records are its own in any case.
    let known = if is_known {
        pairs.len()
    } else {
        usize::from(record.outcome == "ok" && record.prefill_worker.is_some())
    };
    for ((prefill, decode), counts) in
        pairs.iter().rev().zip(record.transfers.counts().rev()).take(known)
    {
        if !counts.is_empty() {
            decode.transfers.lock().on_records(prefill.id, counts, Instant::now());
        }
    }
}

fn count_at_workers(record: &RequestRecord) {
    let model = record.model.as_deref();
    let output_tokens = record.tokens.output();
    if let Some(prefill) = &record.prefill_worker {
        prefill.update_stats(model, |stats| {
            stats.prefill.add(record.prefill);
            stats.prompt_tokens += record.tokens.prompt();
        });
    }
    let Some(decode) = &record.decode_worker else { return };
    if let Some(cached) = record.cached_tokens() {
        let worker = record.prefill_worker.as_ref().unwrap_or(decode);
        worker.update_stats(model, |stats| *stats.cached_tokens.get_or_insert(0) += cached);
    }
    let is_whole = record.outcome == "ok";
    decode.update_stats(model, |stats| {
        stats.first_token.add(record.first_token);
        stats.per_token.add(record.time_per_token(record.total).filter(|_| is_whole));
        stats.request.add(is_whole.then_some(record.total));
        stats.prompt_tokens += record.tokens.prompt();
        stats.output_tokens += output_tokens;
    });
}

//! The metrics of requests. A new one is a line here, and a row in `docs/metrics.md`.

use std::{
    cell::RefCell,
    collections::HashSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use kvgate_scheduler::Class;
use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;

use super::{phases::Phase, record::RequestRecord};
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
    record.transfers.count();
    count_outcome(record.route.name(), record.outcome);
    let queue = record.phases.spent(Phase::Queue);
    record_time!("kvgate_request_seconds", record.total);
    record_time!("kvgate_queue_seconds", queue);
    record_time!("kvgate_prefill_seconds", record.prefill);
    record_time!("kvgate_handoff_seconds", record.handoff);
    BY_CLASS[record.caller.class as usize].record(queue);
}

/// Most requests end as the one before did, so its counter is kept.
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
    let is_whole = record.outcome == "ok";
    decode.update_stats(model, |stats| {
        stats.first_token.add(record.first_token);
        stats.per_token.add(record.time_per_token(record.total).filter(|_| is_whole));
        stats.request.add(is_whole.then_some(record.total));
        stats.prompt_tokens += record.tokens.prompt();
        stats.output_tokens += output_tokens;
    });
}

//! The workers as `/workers` and `/metrics` show them.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use kvgate_protocol::shim::Accounts;
use kvgate_scheduler::{Role, WorkerId, WorkerStatus};
use serde_json::{Value, json};

use crate::{dispatch::WorkerRegistry, upstream::Worker};

/// A metric's name, its help, and a worker's value if it has one.
type Series = (&'static str, &'static str, fn(&Worker, &WorkerStatus) -> Option<u64>);

const SERIES: [Series; 8] = [
    ("kvgate_worker_healthy", "1 if it passes its checks", |_, status| {
        Some(status.is_healthy.into())
    }),
    ("kvgate_worker_draining", "1 if it gets no new requests", |_, status| {
        Some(status.is_draining.into())
    }),
    ("kvgate_worker_breaker_open", "1 if it keeps failing", |_, status| {
        Some(status.is_breaker_open.into())
    }),
    ("kvgate_worker_pairs_open", "Prefill workers that it avoids", |_, status| {
        Some(status.avoided.len() as u64)
    }),
    ("kvgate_worker_load", "Its open requests", |_, status| Some(status.requests as u64)),
    ("kvgate_worker_leases", "Its open hand-offs", |_, status| Some(status.leases as u64)),
    ("kvgate_worker_kv_blocks", "The blocks that its KV events name", |worker, _| {
        cached_blocks(worker)
    }),
    ("kvgate_late_reads_total", "Reads of its blocks after their lease", |worker, _| {
        (worker.role() == Role::Prefill).then(|| worker.late_reads.load(Relaxed))
    }),
];

/// In Prometheus's text format. A URL has no character that needs an escape there.
pub(crate) fn render_worker_series(registry: &WorkerRegistry) -> String {
    let workers = registry.workers();
    let with_status = workers.iter().filter_map(|worker| Some((worker, registry.status(worker)?)));
    let workers: Vec<_> = with_status.collect();
    let mut page = String::new();
    for (name, help, value_of) in SERIES {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (worker, status) in &workers {
            if let Some(value) = value_of(worker, status) {
                let url = &worker.url;
                let role = worker.role().name();
                let _ = writeln!(page, r#"{name}{{worker="{url}",role="{role}"}} {value}"#);
            }
        }
    }
    page
}

pub(crate) fn describe_workers(registry: &WorkerRegistry, workers: &[Arc<Worker>]) -> Value {
    let all = registry.workers();
    let urls = all.iter().map(|worker| (worker.id, &*worker.url)).collect();
    let entries = workers
        .iter()
        .filter_map(|worker| Some(describe(worker, &registry.status(worker)?, &urls)));
    json!({"workers": Vec::from_iter(entries)})
}

fn describe(worker: &Worker, status: &WorkerStatus, urls: &HashMap<WorkerId, &str>) -> Value {
    let state = match (status.is_draining, status.requests + status.leases) {
        (false, _) => "serving",
        (true, 0) => "drained",
        (true, _) => "draining",
    };
    let avoided = status.avoided.iter().filter_map(|(prefill, problem)| {
        Some(json!({"prefill": urls.get(prefill)?, "why": problem.name()}))
    });
    let avoided: Vec<_> = avoided.collect();
    let info = worker.info.read().clone();
    json!({
        "url": worker.url,
        "worker_type": worker.role().name(),
        "is_healthy": status.is_healthy,
        "problem": *worker.problem.lock(),
        "load": status.requests,
        "leases": status.leases,
        "state": state,
        "breaker_open": status.is_breaker_open,
        "pairs_open": avoided.len(),
        "pairs": avoided,
        "models": Vec::from_iter(info.models.iter().map(|model| &model.id)),
        "is_shim": info.shim.is_some(),
        "kv_blocks": cached_blocks(worker),
        "memory": worker.memory.lock().as_ref().map(memory),
    })
}

fn cached_blocks(worker: &Worker) -> Option<u64> {
    worker.kv_cache.lock().as_ref().map(|cache| cache.len() as u64)
}

fn memory(accounts: &Accounts) -> Value {
    json!({
        "verdict": accounts.verdict,
        "held_bytes": accounts.held_bytes,
        "growth_bytes_per_min": accounts.growth_bytes_per_min,
        "registered_bytes": accounts.registered_bytes,
        "unaccounted_bytes": accounts.unaccounted_bytes,
        "limit_bytes": accounts.limit_bytes,
        "seconds_left": accounts.seconds_left,
    })
}

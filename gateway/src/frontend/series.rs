//! The workers' series on `/metrics`, in Prometheus's text format.

use std::{
    fmt::{self, Write},
    sync::atomic::Ordering::Relaxed,
};

use kvgate_scheduler::{Role, WorkerStatus};

use crate::{
    dispatch::WorkerRegistry,
    upstream::{LATENCY_BUCKETS, Latencies, ModelStats, Worker},
};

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
        worker.cached_blocks()
    }),
    ("kvgate_late_reads_total", "Reads of its blocks after their lease", |worker, _| {
        (worker.role() == Role::Prefill).then(|| worker.late_reads.load(Relaxed))
    }),
];

/// A histogram's name, its help, and its samples.
type HistogramSeries = (&'static str, &'static str, fn(&ModelStats) -> &Latencies);

const HISTOGRAMS: [HistogramSeries; 4] = [
    ("kvgate_worker_prefill_seconds", "The prefill leg", |stats| &stats.prefill),
    ("kvgate_worker_ttft_seconds", "From arrival to a stream's first event", |stats| {
        &stats.first_token
    }),
    ("kvgate_worker_tpot_seconds", "A stream's mean time for each later token", |stats| {
        &stats.per_token
    }),
    ("kvgate_worker_request_seconds", "From arrival to the end", |stats| &stats.request),
];
const TOKENS: &str = "kvgate_worker_tokens_total";

pub(crate) fn render_worker_series(registry: &WorkerRegistry) -> String {
    let mut page = String::new();
    // Writing to a string cannot fail.
    let _ = write_states(&mut page, registry);
    let _ = write_stats(&mut page, registry);
    page
}

/// A URL has no character that needs an escape.
fn labels_of(worker: &Worker) -> String {
    format!(r#"worker="{}",role="{}""#, worker.url, worker.role().name())
}

fn write_states(page: &mut String, registry: &WorkerRegistry) -> fmt::Result {
    let workers = registry.workers();
    let with_status = workers.iter().filter_map(|worker| Some((worker, registry.status(worker)?)));
    let workers: Vec<_> = with_status.collect();
    for (name, help, value_of) in SERIES {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        for (worker, status) in &workers {
            if let Some(value) = value_of(worker, status) {
                writeln!(page, "{name}{{{}}} {value}", labels_of(worker))?;
            }
        }
    }
    Ok(())
}

fn write_stats(page: &mut String, registry: &WorkerRegistry) -> fmt::Result {
    let mut all = Vec::new();
    for worker in registry.workers() {
        for stats in worker.stats() {
            let model = stats.model.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            all.push((format!(r#"{},model="{model}""#, labels_of(&worker)), stats));
        }
    }
    writeln!(page, "# HELP {TOKENS} The tokens of answered requests\n# TYPE {TOKENS} counter")?;
    for (labels, stats) in &all {
        for (kind, count) in [("prompt", stats.prompt_tokens), ("output", stats.output_tokens)] {
            writeln!(page, r#"{TOKENS}{{{labels},kind="{kind}"}} {count}"#)?;
        }
    }
    for (name, help, latencies_of) in HISTOGRAMS {
        writeln!(page, "# HELP {name} {help}\n# TYPE {name} histogram")?;
        for (labels, stats) in &all {
            write_histogram(page, name, labels, latencies_of(stats))?;
        }
    }
    Ok(())
}

fn write_histogram(
    page: &mut String,
    name: &str,
    labels: &str,
    latencies: &Latencies,
) -> fmt::Result {
    let count: u64 = latencies.counts.iter().sum();
    if count == 0 {
        return Ok(());
    }
    let mut below = 0;
    for (bound, in_bucket) in LATENCY_BUCKETS.iter().zip(latencies.counts) {
        below += in_bucket;
        writeln!(page, r#"{name}_bucket{{{labels},le="{bound}"}} {below}"#)?;
    }
    writeln!(page, r#"{name}_bucket{{{labels},le="+Inf"}} {count}"#)?;
    writeln!(page, "{name}_sum{{{labels}}} {}", latencies.sum.as_secs_f64())?;
    writeln!(page, "{name}_count{{{labels}}} {count}")
}

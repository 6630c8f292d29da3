//! The fleet as `/workers` and `/metrics` show it.

use std::{fmt::Write, sync::atomic::Ordering::Relaxed, time::Instant};

use kvgate_protocol::{Leg, shim::Accounts};
use serde_json::{Value, json};

use super::{Count, Fleet, Worker};

/// A metric's name, its help, and a worker's value if it has one.
type Series = (&'static str, &'static str, fn(&Worker) -> Option<u64>);

const SERIES: [Series; 8] = [
    ("kvgate_worker_healthy", "1 if it passes its checks", |it| {
        Some(it.healthy.load(Relaxed).into())
    }),
    ("kvgate_worker_draining", "1 if it gets no new requests", |it| Some(it.is_draining().into())),
    ("kvgate_worker_breaker_open", "1 if it keeps failing", |it| {
        Some(it.breaker.lock().is_open().into())
    }),
    ("kvgate_worker_pairs_open", "Prefill workers that it avoids", |it| {
        Some(it.avoided().len() as u64)
    }),
    ("kvgate_worker_load", "Its open requests", |it| Some(it.count(Count::Load) as u64)),
    ("kvgate_worker_leases", "Its open hand-offs", |it| Some(it.count(Count::Leases) as u64)),
    ("kvgate_worker_kv_blocks", "The blocks that its KV events name", |it| it.cached_blocks()),
    ("kvgate_late_reads_total", "Reads of its blocks after their lease", |it| {
        (it.role == Leg::Prefill).then(|| it.late_reads.load(Relaxed))
    }),
];

impl Fleet {
    pub(crate) fn describe(&self) -> Value {
        json!({"workers": Vec::from_iter(self.workers().iter().map(|it| it.describe(self)))})
    }

    /// In Prometheus's text format. A URL has no character that needs an escape there.
    pub(crate) fn render_series(&self) -> String {
        let (mut page, workers) = (String::new(), self.workers());
        for (name, help, value_of) in SERIES {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for worker in &workers {
                if let Some(value) = value_of(worker) {
                    let (url, role) = (&worker.url, worker.role.name());
                    let _ = writeln!(page, r#"{name}{{worker="{url}",role="{role}"}} {value}"#);
                }
            }
        }
        page
    }
}

impl Worker {
    fn avoided(&self) -> Vec<(u64, &'static str)> {
        self.pairs.lock().avoided(Instant::now())
    }

    fn cached_blocks(&self) -> Option<u64> {
        self.cache.lock().as_ref().map(|cache| cache.len() as u64)
    }

    /// Its entry in `/workers`.
    pub(crate) fn describe(&self, fleet: &Fleet) -> Value {
        let (load, leases) = (self.count(Count::Load), self.count(Count::Leases));
        let state = match (self.is_draining(), load + leases) {
            (false, _) => "serving",
            (true, 0) => "drained",
            (true, _) => "draining",
        };
        let (prefills, facts) = (fleet.roster(Leg::Prefill), self.facts.read().clone());
        let avoided = self.avoided().into_iter().filter_map(|(key, why)| {
            let prefill = prefills.workers.iter().find(|worker| worker.key == key)?;
            Some(json!({"prefill": prefill.url, "why": why}))
        });
        let avoided: Vec<_> = avoided.collect();
        json!({
            "url": self.url,
            "worker_type": self.role.name(),
            "is_healthy": self.healthy.load(Relaxed),
            "problem": *self.ailment.lock(),
            "load": load,
            "leases": leases,
            "state": state,
            "breaker_open": self.breaker.lock().is_open(),
            "pairs_open": avoided.len(),
            "pairs": avoided,
            "models": *facts.models,
            "is_shim": facts.shim.is_some(),
            "kv_blocks": self.cached_blocks(),
            "memory": self.accounts.lock().as_ref().map(memory),
        })
    }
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

//! Turns a run's outcomes and readings into one line of JSON.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use super::{client::Answer, scenario::Scenario};
use crate::Result;

#[derive(Default)]
pub struct Run {
    pub outcomes: Vec<Result<Answer>>,
    /// Wall time under load, without the idle periods.
    pub busy: Duration,
    pub cpu: Duration,
    pub shims_cpu: Option<Duration>,
    pub rss_before_kib: u64,
    pub rss_peak_kib: u64,
    pub rss_after_round_kib: Vec<u64>,
    /// The RSS when `--settle-secs` have passed since the last request.
    pub rss_settled_kib: u64,
}

impl Run {
    pub fn report(&self, label: &str, scenario: &Scenario) -> Value {
        let answers: Vec<&Answer> = self.outcomes.iter().flatten().collect();
        let errors = self.outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let mut ttft: Vec<_> = answers.iter().map(|answer| answer.first_token_after).collect();
        ttft.sort_unstable();
        let ttft_ms = |percent: usize| {
            ttft.get(ttft.len() * percent / 100).map(|time| round(time.as_secs_f64() * 1e3))
        };
        let ok = answers.len() as u64;
        let chunks: u64 = answers.iter().map(|answer| answer.checked.chunks).sum();
        let cpu_us = self.cpu.as_secs_f64() * 1e6;
        let streams = if scenario.streamed { most_open_at_once(&answers) } else { 0 };
        let growth_kib = self.rss_peak_kib.saturating_sub(self.rss_before_kib);
        let after_rounds: Vec<_> = self.rss_after_round_kib.iter().copied().map(mib).collect();
        json!({
            "label": label,
            "scenario": scenario.name,
            "ok": ok,
            "failed": self.outcomes.len() - answers.len(),
            "errors": count_by_name(errors.map(ToString::to_string)),
            "handoff": count_by_name(answers.iter().map(|answer| answer.checked.handoff.clone())),
            "req_per_s": round(ok as f64 / self.busy.as_secs_f64()),
            "ttft_p50_ms": ttft_ms(50),
            "ttft_p99_ms": ttft_ms(99),
            "cpu_us_per_request": per(cpu_us, ok),
            "shim_cpu_us_per_request": self.shims_cpu.map(|cpu| per(cpu.as_secs_f64() * 1e6, ok)),
            "cpu_us_per_chunk": per(cpu_us, chunks),
            "rss_before_mib": mib(self.rss_before_kib),
            "rss_peak_mib": mib(self.rss_peak_kib),
            "rss_after_mib": after_rounds.last(),
            "rss_after_round_mib": after_rounds,
            "rss_settled_mib": mib(self.rss_settled_kib),
            "streams_at_once": streams,
            "rss_kib_per_stream": per(growth_kib as f64, streams),
        })
    }
}

fn most_open_at_once(answers: &[&Answer]) -> u64 {
    let mut changes: Vec<_> =
        answers.iter().flat_map(|answer| [(answer.open.0, 1), (answer.open.1, -1)]).collect();
    changes.sort_unstable();
    let levels = changes.iter().scan(0_i64, |open, (_, change)| {
        *open += change;
        Some(*open)
    });
    levels.max().unwrap_or(0).unsigned_abs()
}

fn count_by_name(names: impl Iterator<Item = String>) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    counts
}

fn per(total: f64, count: u64) -> Option<f64> {
    (count > 0).then(|| round(total / count as f64))
}

fn mib(kib: u64) -> f64 {
    round(kib as f64 / 1024.0)
}

fn round(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

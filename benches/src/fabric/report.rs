//! What a survey found. Its JSON is a saved format.

use std::collections::BTreeMap;

use kvgate_audit::Trend;
use serde::Serialize;

use super::{
    flow::Flow,
    orders::{Facts, Leaks, Prepared},
    workload::Shape,
};
use crate::Percentiles;

/// The results of a survey.
#[derive(Debug, Serialize)]
pub struct Report {
    pub(super) version: u32,
    /// Whether nothing is suspected.
    pub ok: bool,
    /// The hosts, links and rails to blame, each with what was seen.
    pub suspects: Vec<String>,
    #[serde(flatten)]
    pub(super) shape: Shape,
    pub(super) verify: &'static str,
    /// The least rate that passed.
    pub(super) min_gb_per_s: f64,
    /// How long `pairs` took.
    pub(super) seconds: f64,
    /// Whether `pairs` are a soak's, which all ran at once.
    pub(super) soak: bool,
    pub(super) pairs: Vec<Pair>,
    pub(super) patterns: Vec<PatternReport>,
    pub(super) hosts: Vec<HostReport>,
}

#[derive(Debug, Serialize)]
pub(super) struct Pair {
    pub(super) from: String,
    pub(super) to: String,
    pub(super) ok: bool,
    pub(super) problem: Option<String>,
    #[serde(flatten)]
    pub(super) flow: Flow,
    /// In a pattern, the same pair's figures in the matrix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) alone: Option<Alone>,
}

#[derive(Debug, Serialize)]
pub(super) struct Alone {
    pub(super) gb_per_s: f64,
    pub(super) latency_ms: Option<Percentiles>,
}

#[derive(Debug, Serialize)]
pub(super) struct PatternReport {
    pub(super) name: String,
    pub(super) seconds: f64,
    /// If the pairs ran at once, all their bytes over the pattern's time.
    pub(super) total_gb_per_s: Option<f64>,
    pub(super) pairs: Vec<Pair>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct HostReport {
    pub(super) host: String,
    /// Why it was left out.
    pub(super) problem: Option<String>,
    /// Its `error_counters` are those that rose during the survey, with their rises.
    #[serde(flatten)]
    pub(super) facts: Facts,
    #[serde(flatten)]
    pub(super) prepared: Option<Prepared>,
    /// `None` for a transport that keeps none.
    pub(super) ledger: Option<Balance>,
    /// Only a soak has it.
    pub(super) memory: Option<Trend>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Balance {
    pub(super) balanced: bool,
    pub(super) leaks: Leaks,
}

impl Pair {
    pub(super) fn was_measured(&self) -> bool {
        self.flow.rounds > 0
    }
}

impl HostReport {
    pub(super) fn add_leaks(&mut self, leaks: Leaks) {
        let ledger = self.ledger.get_or_insert_default();
        ledger.leaks.extend(leaks);
        ledger.balanced = ledger.leaks.is_empty();
    }

    /// Replaces the error counters with their increases up to `later`.
    pub(super) fn keep_rises(&mut self, later: Option<Facts>) {
        let before = std::mem::take(&mut self.facts.error_counters);
        for (name, count) in later.unwrap_or_default().error_counters {
            let rise = count.saturating_sub(before.get(&name).copied().unwrap_or(0));
            self.facts.error_counters.extend((rise > 0).then_some((name, rise)));
        }
    }
}

/// The measured pair with the median rate.
pub(super) fn median(pairs: &[Pair]) -> Option<&Pair> {
    let mut pairs = Vec::from_iter(pairs.iter().filter(|pair| pair.was_measured()));
    pairs.sort_by(|a, b| a.flow.gb_per_s.total_cmp(&b.flow.gb_per_s));
    pairs.get(pairs.len() / 2).copied()
}

/// Such as `checksum 3, timeout 1`.
pub(super) fn listed(items: &BTreeMap<String, impl std::fmt::Display>) -> String {
    Vec::from_iter(items.iter().map(|(name, value)| format!("{name} {value}"))).join(", ")
}

/// A rate in 10^9 bytes a second, in the unit that suits it.
pub(super) fn rate(gb_per_s: f64) -> String {
    match gb_per_s {
        ..0.01 => format!("{:.2} MB/s", gb_per_s * 1e3),
        0.01..1.0 => format!("{:.1} MB/s", gb_per_s * 1e3),
        _ => format!("{gb_per_s:.2} GB/s"),
    }
}

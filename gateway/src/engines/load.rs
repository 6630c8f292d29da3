//! What an engine's metrics show of its load and of its KV cache.

use std::collections::BTreeMap;

use kvgate_protocol::prometheus::{Sample, Scrape};
use kvgate_scheduler::{EngineLoad, EngineProgress};

/// All that the scheduler takes from one page of metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EngineMetrics {
    pub(crate) load: Option<EngineLoad>,
    /// The most tokens that the KV cache of one data-parallel rank holds.
    pub(crate) rank_cache_tokens: Option<u64>,
    pub(crate) progress: EngineProgress,
}

impl EngineMetrics {
    /// The size of the cache behind each rank that the scheduler knows of. If it picks no ranks, it
    /// takes the whole worker for one, which has the caches of them all.
    pub(crate) fn cache_tokens(&self, picks_ranks: bool) -> Option<u64> {
        let caches = self.load.filter(|_| !picks_ranks).map_or(1, |load| load.ranks);
        self.rank_cache_tokens?.checked_mul(caches as u64)
    }
}

/// The gauges from which an engine's load is read.
pub(super) struct LoadGauges {
    pub(super) running: &'static [&'static str],
    pub(super) waiting: &'static [&'static str],
    pub(super) kv_usage: &'static str,
    /// The label that tells data-parallel ranks apart. A gauge counts once for each rank.
    pub(super) rank_label: &'static str,
    /// Leaves out the samples that hold only a part of a rank's figure.
    pub(super) is_counted: fn(&Sample) -> bool,
}

impl LoadGauges {
    /// Parses these gauges and the `other` metrics, and skips the rest of the page.
    pub(super) fn parse(&self, page: &[u8], other: &[&str]) -> Scrape {
        Scrape::of(page, &[self.running, self.waiting, &[self.kv_usage], other].concat())
    }

    /// `None` if the page has no count of waiting requests.
    pub(super) fn read(&self, page: &Scrape) -> Option<EngineLoad> {
        let waiting = self.by_rank(page, self.waiting);
        // A worker has room while any of its ranks has.
        let usages = self.by_rank(page, &[self.kv_usage]).into_iter();
        let kv_usage = usages.filter(|usage| usage.is_finite()).reduce(f64::min);
        (!waiting.is_empty()).then(|| EngineLoad {
            running: self.by_rank(page, self.running).iter().sum::<f64>() as usize,
            waiting: waiting.iter().sum::<f64>() as usize,
            kv_usage: kv_usage.unwrap_or(0.0),
            ranks: waiting.len(),
        })
    }

    /// The sum of these gauges at each rank.
    fn by_rank(&self, page: &Scrape, names: &[&str]) -> Vec<f64> {
        let mut sums = BTreeMap::<_, f64>::new();
        for name in names {
            let samples = page.samples(name).filter(|sample| (self.is_counted)(sample));
            let values = samples.map(|sample| (sample.label(self.rank_label), sample.value));
            for (rank, value) in BTreeMap::from_iter(values) {
                *sums.entry(rank).or_default() += value;
            }
        }
        Vec::from_iter(sums.into_values())
    }
}

/// Reads a counter of finished requests, and a histogram of the time between tokens.
pub(super) fn progress_from(page: &Scrape, finished: &str, gaps: &str) -> EngineProgress {
    let total = |suffix| page.sum(&format!("{gaps}_{suffix}"));
    EngineProgress {
        kv_tokens: None,
        finished: page.sum(finished).map(|count| count as u64),
        token_gaps: total("sum").zip(total("count")),
    }
}

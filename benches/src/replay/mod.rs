//! Plays a trace of requests: in virtual time through the gateway's scheduler, or live.

mod batch;
pub mod live;
mod model;
mod plot;
mod simulation;
mod trace;
mod workers;

use std::time::Duration;

use serde::Serialize;

pub use self::{
    model::Model,
    plot::plot,
    simulation::{Cluster, Simulator},
    trace::{Trace, TraceError},
};
use crate::Percentiles;

/// One play of a trace. A figure that could not be seen is `None`.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// Prefill's policy.
    pub policy: Option<&'static str>,
    /// How many there were.
    pub prefill_workers: Option<usize>,
    /// How many there were.
    pub decode_workers: Option<usize>,
    /// Requests that were answered.
    pub requests: usize,
    /// Requests that were not.
    pub refused: usize,
    /// The share of the prompts' blocks that their prefill worker had cached.
    pub prefix_hit_rate: Option<f64>,
    /// The same for one cache without a limit.
    pub ideal_hit_rate: f64,
    /// The most uncached tokens that one prefill worker got, over the mean.
    pub imbalance: Option<f64>,
    /// The median time to the first token.
    pub ttft_p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub ttft_p99_ms: Option<f64>,
    /// The median, over requests, of the mean time for each later token.
    pub tpot_p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub tpot_p99_ms: Option<f64>,
}

/// What one prefill worker was given.
#[derive(Clone, Copy, Default)]
struct Tally {
    blocks: usize,
    hits: usize,
    uncached_tokens: u64,
}

#[derive(Default)]
struct Times {
    to_first_token: Vec<Duration>,
    for_each_token: Vec<Duration>,
}

impl Times {
    /// Both times count from the request's arrival.
    fn add(&mut self, first_token: Duration, end: Duration, tokens: u64) {
        self.to_first_token.push(first_token);
        if tokens > 1 {
            self.for_each_token.push(end.saturating_sub(first_token).div_f64((tokens - 1) as f64));
        }
    }
}

impl Report {
    fn of(trace: &Trace, prefills: &[Tally], times: Times) -> Self {
        let requests = times.to_first_token.len();
        let ttft = Percentiles::of(times.to_first_token);
        let tpot = Percentiles::of(times.for_each_token);
        let share = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
        let sum = |of: fn(&Tally) -> f64| prefills.iter().map(of).sum::<f64>();
        let most = prefills.iter().map(|tally| tally.uncached_tokens).max().unwrap_or(0) as f64;
        Self {
            version: 1,
            policy: None,
            prefill_workers: None,
            decode_workers: None,
            requests,
            refused: trace.requests() - requests,
            prefix_hit_rate: share(
                sum(|tally| tally.hits as f64),
                sum(|tally| tally.blocks as f64),
            ),
            ideal_hit_rate: trace.ideal_hit_rate(),
            imbalance: share(
                most * prefills.len() as f64,
                sum(|tally| tally.uncached_tokens as f64),
            ),
            ttft_p50_ms: ttft.map(|times| times.p50),
            ttft_p99_ms: ttft.map(|times| times.p99),
            tpot_p50_ms: tpot.map(|times| times.p50),
            tpot_p99_ms: tpot.map(|times| times.p99),
        }
    }
}

#[cfg(test)]
mod tests;

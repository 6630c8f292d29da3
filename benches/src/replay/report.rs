//! The figures of one play of a trace.

use std::time::Duration;

use kvgate_scheduler::Targets;
use serde::Serialize;

use super::{
    cluster::Cluster,
    trace::{Description, Trace},
};
use crate::percentiles::Percentiles;

/// One play of a trace. A figure that could not be seen is `None`.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// How the trace was understood.
    pub trace: Description,
    /// The policy for prefill and regular workers.
    pub policy: Option<&'static str>,
    /// The number of prefill workers.
    pub prefill_workers: Option<usize>,
    /// The number of decode workers.
    pub decode_workers: Option<usize>,
    /// The number of regular workers.
    pub regular_workers: Option<usize>,
    /// How many times faster than in the trace requests arrived.
    pub load: f64,
    /// Requests that were answered.
    pub requests: usize,
    /// Requests that were not.
    pub refused: usize,
    /// The share of all requests that met the targets, if there were any.
    pub goodput: Option<f64>,
    /// The requests that met the targets, per second from the first arrival to the last.
    pub good_answers_per_s: Option<f64>,
    /// The highest load at which 90% of the requests meet the targets, if it was searched for. It
    /// is 0 if there is no such load.
    pub capacity_load: Option<f64>,
    /// Whether over a twentieth of the requests were refused, or still had no token when the last arrived.
    pub overloaded: Option<bool>,
    /// The share of the prompts' blocks that were cached where the prompt was computed.
    pub prefix_hit_rate: Option<f64>,
    /// The hit rate that a single unlimited cache would have.
    pub ideal_hit_rate: f64,
    /// The most uncached tokens that one prefill worker got, over the mean. With no prefill workers,
    /// it is that of the regular ones.
    pub imbalance: Option<f64>,
    /// The median time to the first token.
    pub ttft_p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub ttft_p99_ms: Option<f64>,
    /// The part of its mean in which a request's own prompt was computed or its KV was moved.
    pub ttft_computing_ms: Option<f64>,
    /// The rest of its mean, in which the request waited at the gateway or at a worker.
    pub ttft_queueing_ms: Option<f64>,
    /// The median, over requests, of the mean time for each later token.
    pub tpot_p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub tpot_p99_ms: Option<f64>,
    /// The share of the time in which a prefill worker was computing.
    pub prefill_utilisation: Option<f64>,
    /// The share of the time in which a decode or regular worker had any sequence.
    pub decode_utilisation: Option<f64>,
    /// The most KV that the running sequences of one such worker held, in tokens.
    pub decode_peak_kv_tokens: Option<u64>,
    /// The share of the prompts that a decode worker computed.
    pub computed_on_decode: Option<f64>,
    /// The tokens whose KV went from prefill to decode.
    pub kv_moved_tokens: Option<u64>,
    /// In a closed loop: the sessions whose every turn was answered.
    pub sessions_finished: Option<usize>,
    /// The median time from such a session's first request to its last answer.
    pub session_p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub session_p99_ms: Option<f64>,
}

/// The prompts that one worker computed.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) blocks: usize,
    pub(super) hits: usize,
    pub(super) uncached_tokens: u64,
    /// The tokens whose KV it fetched from prefill.
    pub(super) fetched_tokens: u64,
}

/// The times of the requests that were answered.
#[derive(Default)]
pub(super) struct Times {
    targets: Targets,
    to_first_token: Vec<Duration>,
    for_each_token: Vec<Duration>,
    within_targets: usize,
    /// In a closed loop, how long each finished session took.
    pub(super) sessions: Option<Vec<Duration>>,
    /// When the last request was first sent.
    pub(super) last_arrival: Duration,
}

impl Times {
    pub(super) fn new(cluster: &Cluster) -> Self {
        Self {
            targets: cluster.targets,
            sessions: cluster.is_closed_loop.then(Vec::new),
            ..Self::default()
        }
    }

    /// Both times count from the request's arrival. Returns the time for each later token.
    pub(super) fn add(
        &mut self,
        first_token: Duration,
        end: Duration,
        tokens: u64,
    ) -> Option<Duration> {
        let per_token =
            (tokens > 1).then(|| end.saturating_sub(first_token).div_f64((tokens - 1) as f64));
        let Targets { ttft, tpot } = self.targets;
        let is_within = ttft.is_none_or(|limit| first_token <= limit)
            && tpot.is_none_or(|limit| per_token <= Some(limit));
        self.within_targets += usize::from(is_within);
        self.to_first_token.push(first_token);
        self.for_each_token.extend(per_token);
        per_token
    }
}

pub(super) fn share(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

pub(super) fn imbalance(tallies: &[Tally]) -> Option<f64> {
    let uncached = tallies.iter().map(|tally| tally.uncached_tokens);
    share(uncached.clone().max()? as f64 * tallies.len() as f64, uncached.sum::<u64>() as f64)
}

impl Report {
    /// The counts of workers, as `8:4` for prefill and decode, `12R` for regular ones, or `8:4+2R`.
    pub fn shape(&self) -> Option<String> {
        let regular = self.regular_workers.unwrap_or(0);
        Some(match (self.prefill_workers?, self.decode_workers?) {
            (prefill, decode) if regular == 0 => format!("{prefill}:{decode}"),
            (0, 0) => format!("{regular}R"),
            (prefill, decode) => format!("{prefill}:{decode}+{regular}R"),
        })
    }

    /// The figures that a live replay has too.
    pub(super) fn of(trace: &Trace, load: f64, tallies: &[Tally], times: Times) -> Self {
        let requests = times.to_first_token.len();
        let ttft = Percentiles::of(times.to_first_token);
        let tpot = Percentiles::of(times.for_each_token);
        let sum = |of: fn(&Tally) -> usize| tallies.iter().map(of).sum::<usize>() as f64;
        let goodput = times.within_targets as f64 / trace.requests() as f64;
        let good_per_s = share(times.within_targets as f64, times.last_arrival.as_secs_f64());
        let sessions_finished = times.sessions.as_ref().map(Vec::len);
        let sessions = times.sessions.and_then(Percentiles::of);
        Self {
            version: 1,
            trace: trace.description.clone(),
            good_answers_per_s: good_per_s.filter(|_| times.targets.are_set()),
            kv_moved_tokens: tallies
                .iter()
                .map(|tally| tally.fetched_tokens)
                .reduce(u64::saturating_add),
            sessions_finished,
            session_p50_ms: sessions.map(|times| times.p50),
            session_p99_ms: sessions.map(|times| times.p99),
            load,
            requests,
            refused: trace.requests() - requests,
            goodput: times.targets.are_set().then_some(goodput),
            prefix_hit_rate: share(sum(|tally| tally.hits), sum(|tally| tally.blocks)),
            ideal_hit_rate: trace.ideal_hit_rate(),
            imbalance: imbalance(tallies),
            ttft_p50_ms: ttft.map(|times| times.p50),
            ttft_p99_ms: ttft.map(|times| times.p99),
            tpot_p50_ms: tpot.map(|times| times.p50),
            tpot_p99_ms: tpot.map(|times| times.p99),
            ..Self::default()
        }
    }
}

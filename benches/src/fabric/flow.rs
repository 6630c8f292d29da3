//! The figures of one flow, from its rounds. There is no I/O here.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{orders::Until, workload::Shape};
use crate::Percentiles;

const SAMPLES_MAX: usize = 1024;
/// A round counts as an outage if it takes at least this long and over `STALL_FACTOR` times the
/// median. This catches outages too short for a timeout.
const STALL_MIN: Duration = Duration::from_secs(2);
const STALL_FACTOR: f64 = 10.0;
/// A soak goes on past its end until an open outage is this old, to see whether it heals.
const RECOVERY_WAIT: Duration = Duration::from_secs(5);
/// The cause of failure for a transfer whose bytes arrived and failed their checksum.
pub(super) const CHECKSUM: &str = "checksum";

/// Why a transfer failed.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Failure {
    /// A word from a closed set.
    pub(super) cause: String,
    pub(super) message: String,
}

/// What came of one round.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Round {
    /// The seconds from the start of the round to the end of each transfer that succeeded.
    pub(super) latencies: Vec<f64>,
    pub(super) failures: Vec<Failure>,
    pub(super) wrong_bytes: u64,
    pub(super) lane: String,
    /// The CPU seconds for setting up the round and checking its blocks, which are not the transport's.
    pub(super) checking_cpu: f64,
}

impl Round {
    pub(super) fn failed(cause: &str, message: impl ToString) -> Self {
        let failure = Failure { cause: cause.into(), message: message.to_string() };
        Self { failures: vec![failure], ..Self::default() }
    }

    pub(super) fn is_outage(&self) -> bool {
        self.failures.iter().any(|failure| failure.cause != CHECKSUM)
    }
}

/// What one agent's reads from another came to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Flow {
    /// The median round's speed, in 10^9 bytes a second. It is 0 if no round succeeded.
    pub gb_per_s: f64,
    /// From the start of its round to the end of each transfer.
    pub latency_ms: Option<Percentiles>,
    /// What carried the bytes.
    pub lane: String,
    /// The rounds, with the warm-up.
    pub rounds: u64,
    /// The size of the transfers that succeeded.
    pub bytes: u64,
    /// The bytes that the transport delivered as good, and that were not.
    pub wrong_bytes: u64,
    /// The transfers that failed, by cause. `checksum` counts corruption that was caught.
    pub errors: BTreeMap<String, u64>,
    /// The message of the last failure.
    pub last_error: Option<String>,
    /// How often nothing came through.
    pub outages: u64,
    /// The longest outage, from the start of its first round until bytes arrived again.
    pub recovery_seconds: f64,
    /// Whether the flow ended in an outage.
    pub down: bool,
    /// The CPU time of both agents in the timed rounds. It is counted only for a flow that is alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_s_per_gb: Option<f64>,
}

/// A uniform sample of any number of times, with the longest.
#[derive(Default)]
struct Sample {
    times: Vec<Duration>,
    seen: usize,
    longest: Duration,
}

impl Sample {
    fn add(&mut self, seconds: f64) {
        let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        self.seen += 1;
        self.longest = self.longest.max(time);
        if self.times.len() < SAMPLES_MAX {
            self.times.push(time);
        } else if let Some(kept) = self.times.get_mut(rand::random_range(0..self.seen)) {
            *kept = time;
        }
    }

    fn percentiles(&self) -> Option<Percentiles> {
        let max = self.longest.as_secs_f64() * 1e3;
        Some(Percentiles { max, ..Percentiles::of(self.times.clone())? })
    }
}

/// A flow under way. Its times count from the flow's start.
pub(super) struct Tally {
    shape: Shape,
    flow: Flow,
    round_times: Sample,
    latencies: Sample,
    down_since: Option<Duration>,
    /// The CPU seconds of the timed rounds that were not the transport's.
    checking_cpu: f64,
}

impl Tally {
    pub(super) fn new(shape: Shape) -> Self {
        let (flow, round_times, latencies) = Default::default();
        Self { shape, flow, round_times, latencies, down_since: None, checking_cpu: 0.0 }
    }

    pub(super) fn add(&mut self, round: Round, start: Duration, end: Duration) {
        let is_warm_up = self.flow.rounds == 0;
        let is_stall = end - start >= STALL_MIN
            && self
                .round_times
                .percentiles()
                .is_some_and(|usual| (end - start).as_secs_f64() * 1e3 > STALL_FACTOR * usual.p50);
        if (round.is_outage() || is_stall) && self.down_since.is_none() {
            self.down_since = Some(start);
            self.flow.outages += 1;
        }
        if let Some(since) = self.down_since {
            let seconds = (end - since).as_secs_f64();
            self.flow.recovery_seconds = self.flow.recovery_seconds.max(seconds);
        }
        self.down_since.take_if(|_| !round.is_outage());

        if !is_warm_up {
            self.checking_cpu += round.checking_cpu;
            round.latencies.iter().for_each(|&seconds| self.latencies.add(seconds));
            if round.failures.is_empty() {
                self.round_times.add(round.latencies.iter().copied().fold(0.0, f64::max));
            }
        }
        let flow = &mut self.flow;
        flow.rounds += 1;
        flow.bytes += (round.latencies.len() * self.shape.transfer_bytes()) as u64;
        flow.wrong_bytes += round.wrong_bytes;
        if !round.lane.is_empty() {
            flow.lane = round.lane;
        }
        for Failure { cause, message } in round.failures {
            *flow.errors.entry(cause).or_default() += 1;
            flow.last_error = Some(message);
        }
    }

    pub(super) fn is_done(&self, until: Until, now: Duration) -> bool {
        let timed_rounds = self.flow.rounds.saturating_sub(1);
        let is_late = |limit| timed_rounds > 0 && now >= limit;
        match until {
            Until::Rounds { count, time_max } => {
                self.down_since.is_some() || timed_rounds >= count as u64 || is_late(time_max)
            }
            Until::Elapsed(time) => {
                let may_heal = self.down_since.is_some_and(|since| now < since + RECOVERY_WAIT);
                is_late(time) && !may_heal
            }
        }
    }

    /// `cpu` is what both agents have used since the warm-up.
    pub(super) fn finish(self, cpu: Option<Duration>) -> Flow {
        let timed_gb = self.latencies.seen as f64 * self.shape.transfer_bytes() as f64 / 1e9;
        let cpu = cpu.filter(|_| timed_gb > 0.0).map(|cpu| cpu.as_secs_f64() - self.checking_cpu);
        let median_ms = self.round_times.percentiles().map(|times| times.p50.max(1e-6));
        Flow {
            gb_per_s: median_ms.map_or(0.0, |ms| self.shape.round_bytes() as f64 / 1e6 / ms),
            latency_ms: self.latencies.percentiles(),
            down: self.down_since.is_some(),
            cpu_s_per_gb: cpu.map(|seconds| seconds.max(0.0) / timed_gb),
            ..self.flow
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape { block_size: 1000, blocks: 1000, concurrency: 1 };

    /// Plays rounds, each with its milliseconds and the cause of its failure, until the flow ends.
    fn play(until: Until, rounds: &[(u64, &str)]) -> Flow {
        let (mut tally, mut now) = (Tally::new(SHAPE), Duration::ZERO);
        for &(millis, cause) in rounds {
            let time = Duration::from_millis(millis);
            let good = Round { latencies: vec![time.as_secs_f64()], ..Round::default() };
            let round = if cause.is_empty() { good } else { Round::failed(cause, "") };
            tally.add(round, now, now + time);
            now += time;
            if tally.is_done(until, now) {
                return tally.finish(Some(Duration::from_millis(6)));
            }
        }
        panic!("the flow goes on");
    }

    #[test]
    fn the_rate_is_the_median_rounds_and_corruption_does_not_end_a_flow() {
        let until = Until::Rounds { count: 4, time_max: Duration::MAX };
        let flow = play(until, &[(900, ""), (10, ""), (1, CHECKSUM), (20, ""), (500, "")]);
        assert_eq!((flow.gb_per_s, flow.errors[CHECKSUM], flow.outages), (0.05, 1, 0));
        assert_eq!((flow.bytes, flow.latency_ms.unwrap().max), (4_000_000, 500.0));
        assert_eq!(flow.cpu_s_per_gb, Some(2.0));
        assert!(play(until, &[(5000, "timeout")]).down);
    }

    #[test]
    fn a_soak_counts_failures_in_a_row_and_a_stall_as_one_outage_each() {
        let until = Until::Elapsed(Duration::from_secs(17));
        let rounds = [(10, ""), (10, ""), (3000, ""), (10, ""), (9000, "timeout")];
        let flow = play(until, &[&rounds[..], &[(4500, "transport"), (500, "")]].concat());
        assert_eq!((flow.outages, flow.recovery_seconds, flow.down), (2, 14.0, false));
    }

    #[test]
    fn a_soak_waits_a_little_for_its_last_outage_to_heal() {
        let until = Until::Elapsed(Duration::from_secs(1));
        assert!(!play(until, &[(900, ""), (200, "transport"), (10, "")]).down);
        assert!(play(until, &[(900, ""), (200, "transport"), (5000, "timeout")]).down);
    }
}

//! How hand-offs from each prefill worker go at one decode worker.

use std::{collections::BTreeMap, time::Duration};

use super::breaker::Breaker;
use crate::{
    ids::{Time, WorkerId},
    prompt::OVERHEAD_TOKENS,
};

/// A hand-off is slow if its first token takes this many times as long as usual, and also
/// [`SLOW_EXCESS`] longer.
const SLOW_FACTOR: f64 = 4.0;
const SLOW_EXCESS: Duration = Duration::from_millis(100);
/// A pair is slow after this many slow hand-offs in a row.
const SLOW_RUN: u32 = 3;
/// A slow pair is avoided for this many cool-downs.
const SLOW_COOL_DOWNS: u32 = 6;

/// Why a pair is avoided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairProblem {
    /// Its hand-offs keep failing.
    Failing,
    /// Its transfers keep failing, and decode computes the prompts instead.
    Recomputing,
    /// They take far longer than the decode worker's other hand-offs.
    Slow,
}

impl PairProblem {
    /// The name in `/workers`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Failing => "failing",
            Self::Recomputing => "recomputing",
            Self::Slow => "slow",
        }
    }
}

#[derive(Default)]
pub(crate) struct Pairs {
    /// By prefill worker. Only pairs that have lately failed or been slow are here.
    troubled: BTreeMap<WorkerId, Pair>,
    /// The usual time from a hand-off to the first event, with any prefill worker.
    usual_seconds_per_token: Option<f64>,
}

#[derive(Default)]
struct Pair {
    breaker: Breaker,
    /// Counts the failed transfers of requests that were answered all the same.
    link: Breaker,
    slow_run: u32,
    slow_until: Option<Time>,
}

impl Pair {
    fn is_slow(&self, now: Time) -> bool {
        self.slow_until.is_some_and(|until| now < until)
    }

    fn problem(&self, now: Time) -> Option<PairProblem> {
        match self.breaker.is_open() {
            true => Some(PairProblem::Failing),
            false if self.link.is_open() => Some(PairProblem::Recomputing),
            false => self.is_slow(now).then_some(PairProblem::Slow),
        }
    }
}

impl Pairs {
    pub(crate) fn all_are_sound(&self) -> bool {
        self.troubled.is_empty()
    }

    pub(crate) fn allows(&self, prefill: WorkerId, now: Time) -> bool {
        let pair = self.troubled.get(&prefill);
        pair.is_none_or(|pair| {
            pair.breaker.allows(now) && pair.link.allows(now) && !pair.is_slow(now)
        })
    }

    pub(crate) fn would_recompute(&self, prefill: WorkerId, now: Time) -> bool {
        self.troubled.get(&prefill).is_some_and(|pair| !pair.link.allows(now))
    }

    pub(crate) fn on_recomputed(&mut self, prefill: WorkerId, now: Time, cool_down: Duration) {
        self.troubled.entry(prefill).or_default().link.on_failure(now, cool_down);
    }

    pub(crate) fn on_transferred(&mut self, prefill: WorkerId) {
        self.troubled.entry(prefill).and_modify(|pair| pair.link.on_success());
    }

    pub(crate) fn avoided(&self, now: Time) -> Vec<(WorkerId, PairProblem)> {
        let pairs = self.troubled.iter();
        pairs.filter_map(|(&prefill, pair)| Some((prefill, pair.problem(now)?))).collect()
    }

    pub(crate) fn forget(&mut self, prefills: &[WorkerId]) {
        self.troubled.retain(|prefill, _| !prefills.contains(prefill));
    }

    pub(crate) fn on_request(&mut self, prefill: WorkerId, now: Time, cool_down: Duration) {
        if let Some(pair) = self.troubled.get_mut(&prefill) {
            pair.breaker.on_request(now, cool_down);
            pair.link.on_request(now, cool_down);
        }
    }

    pub(crate) fn on_failure(&mut self, prefill: WorkerId, now: Time, cool_down: Duration) {
        self.troubled.entry(prefill).or_default().breaker.on_failure(now, cool_down);
    }

    pub(crate) fn on_success(&mut self, prefill: WorkerId) {
        match self.troubled.get_mut(&prefill) {
            Some(pair) if pair.slow_run > 0 || pair.link.has_failures() => {
                pair.breaker.on_success()
            }
            Some(_) => drop(self.troubled.remove(&prefill)),
            None => {}
        }
    }

    /// A hand-off of `tokens` took `elapsed` until its first event.
    pub(crate) fn on_first_event(
        &mut self,
        prefill: WorkerId,
        elapsed: Duration,
        tokens: u64,
        now: Time,
        cool_down: Duration,
    ) {
        let size = (tokens + OVERHEAD_TOKENS) as f64;
        let per_token = elapsed.as_secs_f64() / size;
        let usual = self.usual_seconds_per_token.unwrap_or(per_token);
        // The usual time falls quickly and rises slowly, so that a slow pair does not set it.
        self.usual_seconds_per_token = Some(if per_token < usual {
            usual.midpoint(per_token)
        } else {
            usual + (per_token - usual).min(usual) / 8.0
        });
        let excess_seconds = (per_token - usual) * size;
        if per_token > usual * SLOW_FACTOR && excess_seconds > SLOW_EXCESS.as_secs_f64() {
            let pair = self.troubled.entry(prefill).or_default();
            pair.slow_run = pair.slow_run.saturating_add(1);
            if pair.slow_run >= SLOW_RUN {
                pair.slow_until = Some(now + cool_down * SLOW_COOL_DOWNS);
            }
        } else if let Some(pair) = self.troubled.get_mut(&prefill) {
            pair.slow_run = 0;
            pair.slow_until = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const NOW: Time = Time::ZERO;

    fn prefill(number: u64) -> WorkerId {
        slotmap::KeyData::from_ffi(number).into()
    }

    fn serve(pairs: &mut Pairs, number: u64, millis: u64, tokens: u64) {
        pairs.on_first_event(prefill(number), Duration::from_millis(millis), tokens, NOW, SECOND);
        pairs.on_success(prefill(number));
    }

    #[test]
    fn a_pair_that_keeps_being_slow_is_avoided_for_a_while() {
        let mut pairs = Pairs::default();
        for _ in 0..3 {
            assert!(pairs.allows(prefill(2), NOW));
            serve(&mut pairs, 1, 30, 1000);
            serve(&mut pairs, 2, 900, 1000);
            serve(&mut pairs, 3, 900, 100_000);
        }
        assert_eq!(pairs.avoided(NOW), [(prefill(2), PairProblem::Slow)]);
        assert!(!pairs.allows(prefill(2), 5 * SECOND) && pairs.allows(prefill(2), 6 * SECOND));
        serve(&mut pairs, 2, 30, 1000);
        assert!(pairs.all_are_sound());
    }

    #[test]
    fn a_decode_that_slows_down_with_every_prefill_blames_no_pair() {
        let mut pairs = Pairs::default();
        serve(&mut pairs, 1, 30, 1000);
        (0..24).for_each(|turn| serve(&mut pairs, turn % 2, 900, 1000));
        assert!(pairs.all_are_sound());
    }
}

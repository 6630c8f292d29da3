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
    /// The last time that one pair was tried alone.
    isolation: Option<Isolation>,
    /// Until this time, the worker is reported as recomputing, because transfers failed and no pair
    /// could be blamed.
    unexplained_until: Time,
}

/// A stock engine counts its failed transfers, but does not say which prefill worker they came
/// from. So for a while the decode worker takes hand-offs from one prefill worker only, and any new
/// failures are that pair's.
#[derive(Clone, Copy)]
struct Isolation {
    prefill: WorkerId,
    until: Time,
    /// When the next isolation may begin. Without a pause between isolations, a flaky decode would
    /// override the routing policy for ever.
    next: Time,
}

#[derive(Default)]
struct Pair {
    breaker: Breaker,
    /// Counts the failed transfers of requests that were answered all the same.
    link: Breaker,
    /// How many of this pair's hand-offs in a row coincided with a failed transfer at the decode
    /// worker.
    suspicion: u32,
    slow_run: u32,
    slow_until: Option<Time>,
}

impl Pair {
    fn is_broken(&self, now: Time) -> bool {
        !self.breaker.allows(now) || !self.link.allows(now)
    }

    fn is_suspect(&self, now: Time) -> bool {
        self.suspicion > 0 && self.problem(now).is_none()
    }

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
        pair.is_none_or(|pair| !pair.is_broken(now) && !pair.is_slow(now))
            && self.isolated(now).is_none_or(|isolated| isolated == prefill)
    }

    /// Whether this pair's hand-offs are expected to fail. One trial is still allowed in each
    /// cool-down.
    pub(crate) fn is_broken(&self, prefill: WorkerId, now: Time) -> bool {
        self.troubled.get(&prefill).is_some_and(|pair| pair.is_broken(now))
    }

    pub(crate) fn is_recomputing(&self, now: Time) -> bool {
        now < self.unexplained_until || self.troubled.values().any(|pair| pair.link.is_open())
    }

    /// An isolation is over as soon as its pair has been blamed or cleared.
    fn isolated(&self, now: Time) -> Option<WorkerId> {
        let prefill = self.isolation.filter(|isolation| now < isolation.until)?.prefill;
        self.troubled.get(&prefill)?.is_suspect(now).then_some(prefill)
    }

    /// Some of decode's transfers failed during an answered hand-off of this pair, and others
    /// worked. Isolates the most suspect pair for `time`.
    pub(crate) fn on_unexplained_failure(&mut self, prefill: WorkerId, now: Time, time: Duration) {
        let pair = self.troubled.entry(prefill).or_default();
        pair.suspicion = pair.suspicion.saturating_add(1);
        let next = now + 2 * time;
        self.unexplained_until = next;
        if self.isolation.is_none_or(|last| now >= last.next) {
            let suspects = self.troubled.iter().filter(|(_, pair)| pair.is_suspect(now));
            let likeliest = suspects.max_by_key(|(_, pair)| pair.suspicion);
            self.isolation =
                likeliest.map(|(&prefill, _)| Isolation { prefill, until: now + time, next });
        }
    }

    pub(crate) fn on_recomputed(&mut self, prefill: WorkerId, now: Time, cool_down: Duration) {
        self.troubled.entry(prefill).or_default().link.on_failure(now, cool_down);
    }

    pub(crate) fn on_transferred(&mut self, prefill: WorkerId) {
        if let Some(pair) = self.troubled.get_mut(&prefill) {
            pair.link.on_success();
            pair.suspicion = 0;
        }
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
            Some(pair) if pair.slow_run > 0 || pair.suspicion > 0 || pair.link.has_failures() => {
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
    fn suspects_are_isolated_in_turn_until_one_is_blamed() {
        let mut pairs = Pairs::default();
        let allowed = |pairs: &Pairs, now| [1, 2].map(|number| pairs.allows(prefill(number), now));
        let fail_with_both = |pairs: &mut Pairs, now| {
            (1..=2).for_each(|number| pairs.on_unexplained_failure(prefill(number), now, SECOND));
        };
        fail_with_both(&mut pairs, NOW);
        assert!(allowed(&pairs, NOW) == [true, false] && pairs.is_recomputing(NOW));
        assert_eq!(allowed(&pairs, SECOND), [true, true]);
        pairs.on_transferred(prefill(1));
        assert_eq!(allowed(&pairs, NOW), [true, true]);
        pairs.on_unexplained_failure(prefill(2), SECOND, SECOND);
        assert_eq!(allowed(&pairs, SECOND), [true, true]);

        let later = 2 * SECOND;
        fail_with_both(&mut pairs, later);
        assert_eq!(allowed(&pairs, later), [false, true]);
        (0..3).for_each(|_| pairs.on_recomputed(prefill(2), later, SECOND));
        assert_eq!(allowed(&pairs, later), [true, false]);
        assert_eq!(pairs.avoided(later), [(prefill(2), PairProblem::Recomputing)]);
        pairs.on_transferred(prefill(2));
        assert!(!pairs.is_recomputing(4 * SECOND));
    }

    #[test]
    fn a_decode_that_slows_down_with_every_prefill_blames_no_pair() {
        let mut pairs = Pairs::default();
        serve(&mut pairs, 1, 30, 1000);
        (0..24).for_each(|turn| serve(&mut pairs, turn % 2, 900, 1000));
        assert!(pairs.all_are_sound());
    }
}

//! How one decode worker gets on with each prefill worker. There is no I/O here.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::breaker::Breaker;

/// A hand-off is slow if its first token takes this many times the usual, and this much longer.
const SLOW_FACTOR: f64 = 4.0;
const SLOW_EXCESS: Duration = Duration::from_millis(100);
const SLOW_RUN: u32 = 3;
/// A slow pair is avoided for this many cool-downs.
const SLOW_COOL_DOWNS: u32 = 6;
/// What a hand-off costs whatever its size, in tokens.
const OVERHEAD_TOKENS: u64 = 1024;

#[derive(Default)]
pub(super) struct Pairs {
    /// By prefill worker. Only pairs with recent trouble are here.
    troubled: HashMap<u64, Trouble>,
    /// Seconds for each token, from a hand-off until the first event, with any prefill worker.
    usual_pace: Option<f64>,
}

#[derive(Default)]
struct Trouble {
    breaker: Breaker,
    slow_run: u32,
    slow_until: Option<Instant>,
}

impl Trouble {
    fn is_slow(&self, now: Instant) -> bool {
        self.slow_until.is_some_and(|until| now < until)
    }
}

impl Pairs {
    pub(super) fn all_are_sound(&self) -> bool {
        self.troubled.is_empty()
    }

    pub(super) fn allows(&self, prefill: u64, now: Instant) -> bool {
        self.troubled.get(&prefill).is_none_or(|it| it.breaker.allows(now) && !it.is_slow(now))
    }

    /// The prefill workers that are avoided, each with the reason.
    pub(super) fn avoided(&self, now: Instant) -> Vec<(u64, &'static str)> {
        let reason = |it: &Trouble| match it.breaker.is_open() {
            true => Some("failing"),
            false => it.is_slow(now).then_some("slow"),
        };
        self.troubled.iter().filter_map(|(&key, it)| Some((key, reason(it)?))).collect()
    }

    pub(super) fn retain(&mut self, is_present: impl Fn(u64) -> bool) {
        self.troubled.retain(|&key, _| is_present(key));
    }

    pub(super) fn on_request(&mut self, prefill: u64, now: Instant, cool_down: Duration) {
        self.troubled.entry(prefill).and_modify(|it| it.breaker.on_request(now, cool_down));
    }

    pub(super) fn on_failure(&mut self, prefill: u64, now: Instant, cool_down: Duration) {
        self.troubled.entry(prefill).or_default().breaker.on_failure(now, cool_down);
    }

    pub(super) fn on_success(&mut self, prefill: u64) {
        match self.troubled.get_mut(&prefill) {
            Some(trouble) if trouble.slow_run > 0 => trouble.breaker.on_success(),
            Some(_) => drop(self.troubled.remove(&prefill)),
            None => {}
        }
    }

    /// A hand-off of `tokens` took `time` until its first event.
    pub(super) fn on_first_event(
        &mut self,
        prefill: u64,
        (time, tokens): (Duration, u64),
        now: Instant,
        cool_down: Duration,
    ) {
        let size = (tokens + OVERHEAD_TOKENS) as f64;
        let pace = time.as_secs_f64() / size;
        let usual = self.usual_pace.unwrap_or(pace);
        // It falls at once, and rises slowly: a slow pair must not become the measure.
        self.usual_pace = Some(if pace < usual {
            usual.midpoint(pace)
        } else {
            usual + (pace - usual).min(usual) / 8.0
        });
        if pace > usual * SLOW_FACTOR && (pace - usual) * size > SLOW_EXCESS.as_secs_f64() {
            let trouble = self.troubled.entry(prefill).or_default();
            trouble.slow_run = trouble.slow_run.saturating_add(1);
            if trouble.slow_run >= SLOW_RUN {
                trouble.slow_until = Some(now + cool_down * SLOW_COOL_DOWNS);
            }
        } else if let Some(trouble) = self.troubled.get_mut(&prefill) {
            (trouble.slow_run, trouble.slow_until) = (0, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn serve(pairs: &mut Pairs, prefill: u64, millis: u64, tokens: u64, now: Instant) {
        pairs.on_first_event(prefill, (Duration::from_millis(millis), tokens), now, SECOND);
        pairs.on_success(prefill);
    }

    #[test]
    fn a_pair_that_keeps_being_slow_is_avoided_for_a_while() {
        let (mut pairs, now) = (Pairs::default(), Instant::now());
        for _ in 0..3 {
            assert!(pairs.allows(2, now));
            serve(&mut pairs, 1, 30, 1000, now);
            serve(&mut pairs, 2, 900, 1000, now);
            serve(&mut pairs, 3, 900, 100_000, now);
        }
        assert_eq!(pairs.avoided(now), [(2, "slow")]);
        assert!(!pairs.allows(2, now + 5 * SECOND) && pairs.allows(2, now + 6 * SECOND));
        serve(&mut pairs, 2, 30, 1000, now);
        assert!(pairs.all_are_sound());
    }

    #[test]
    fn a_decode_that_is_slower_with_all_is_soon_measured_by_that() {
        let (mut pairs, now) = (Pairs::default(), Instant::now());
        serve(&mut pairs, 1, 30, 1000, now);
        (0..24).for_each(|turn| serve(&mut pairs, turn % 2, 900, 1000, now));
        assert!(pairs.all_are_sound());
    }
}

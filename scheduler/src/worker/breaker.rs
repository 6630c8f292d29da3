//! A circuit breaker.

use std::time::Duration;

use crate::ids::Time;

const FAILURES_TO_OPEN: u32 = 3;

/// Opens after some failures in a row. It then lets one request try after each cool-down, and the
/// first success closes it. A trial request that is abandoned needs no report.
#[derive(Default)]
pub(crate) struct Breaker {
    failures: u32,
    open_until: Option<Time>,
}

impl Breaker {
    pub(crate) fn allows(&self, now: Time) -> bool {
        self.open_until.is_none_or(|until| now >= until)
    }

    pub(crate) fn has_failures(&self) -> bool {
        self.failures > 0
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open_until.is_some()
    }

    pub(crate) fn on_request(&mut self, now: Time, cool_down: Duration) {
        if self.is_open() && self.allows(now) {
            self.open_until = Some(now + cool_down);
        }
    }

    pub(crate) fn on_failure(&mut self, now: Time, cool_down: Duration) {
        self.failures = self.failures.saturating_add(1);
        if self.failures >= FAILURES_TO_OPEN {
            self.open_until = Some(now + cool_down);
        }
    }

    pub(crate) fn on_success(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_on_a_run_of_failures_and_lets_one_try_each_cool_down() {
        let mut breaker = Breaker::default();
        let start = Time::ZERO;
        let second = Duration::from_secs(1);
        for _ in 0..3 {
            (0..2).for_each(|_| breaker.on_failure(start, second));
            assert!(breaker.allows(start));
            breaker.on_success();
        }
        (0..3).for_each(|_| breaker.on_failure(start, second));
        assert!(!breaker.allows(start) && breaker.allows(start + second));
        breaker.on_request(start + second, second);
        assert!(!breaker.allows(start + second) && breaker.allows(start + 2 * second));
        breaker.on_success();
        assert!(breaker.allows(start) && !breaker.is_open());
    }
}

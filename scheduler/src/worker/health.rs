//! A worker's health, from its checks and from how its requests end.

use std::time::Duration;

use super::breaker::Breaker;
use crate::ids::{Time, WorkerId};

/// A busy engine may miss a check or two.
const MISSES_TO_GO_DOWN: u32 = 3;

/// How a health check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckResult {
    /// The worker is well.
    Passed,
    /// It answered that it takes no new work, or it does not let this gateway in.
    Declined,
    /// It answered with a failure, or not in time.
    Missed,
    /// It did not answer in time, but it went on serving requests meanwhile.
    Busy,
    /// Nothing listens at its address.
    Refused,
}

/// What a health check has changed. A worker's first check always changes something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthChange {
    /// It gets requests from now on.
    Up,
    /// It gets none until it passes a check. It may be shutting down in order, so its open requests
    /// go on.
    Down,
    /// It is down, and its open requests are not going to be answered.
    Lost,
}

#[derive(Default)]
pub(crate) struct Health {
    /// `None` before its first check.
    state: Option<HealthChange>,
    /// The checks that it has failed in a row.
    misses: u32,
    /// Counts the failures that are this worker's own.
    pub(crate) breaker: Breaker,
    /// Counts the failed hand-offs, for which either worker of the pair may be at fault. It opens
    /// only if they have failed with more than one partner.
    handoff_breaker: Breaker,
    /// The partner in the first of the failed hand-offs.
    first_partner: Option<WorkerId>,
    fails_with_several: bool,
}

impl Health {
    pub(crate) fn is_checked(&self) -> bool {
        self.state.is_some()
    }

    pub(crate) fn is_up(&self) -> bool {
        self.state == Some(HealthChange::Up)
    }

    /// Whether it has failed its last check. Other workers are preferred until it passes one.
    pub(crate) fn is_suspect(&self) -> bool {
        self.misses > 0
    }

    pub(crate) fn is_breaker_open(&self) -> bool {
        self.breaker.is_open() || (self.fails_with_several && self.handoff_breaker.is_open())
    }

    pub(crate) fn breaker_allows(&self, now: Time) -> bool {
        self.breaker.allows(now) && (!self.fails_with_several || self.handoff_breaker.allows(now))
    }

    pub(crate) fn on_check(&mut self, result: CheckResult) -> Option<HealthChange> {
        self.misses = match result {
            CheckResult::Passed | CheckResult::Busy => 0,
            _ => self.misses.saturating_add(1),
        };
        let has_missed_too_many = self.misses >= MISSES_TO_GO_DOWN;
        let state = match result {
            CheckResult::Passed => HealthChange::Up,
            CheckResult::Busy if self.state == Some(HealthChange::Lost) => HealthChange::Up,
            CheckResult::Refused => HealthChange::Down,
            CheckResult::Declined if has_missed_too_many => HealthChange::Down,
            CheckResult::Missed if has_missed_too_many => HealthChange::Lost,
            _ => self.state.unwrap_or(HealthChange::Down),
        };
        (self.state.replace(state) != Some(state)).then_some(state)
    }

    pub(crate) fn on_request(&mut self, now: Time, cool_down: Duration) {
        self.breaker.on_request(now, cool_down);
        self.handoff_breaker.on_request(now, cool_down);
    }

    pub(crate) fn on_handoff_success(&mut self) {
        self.handoff_breaker.on_success();
        self.first_partner = None;
        self.fails_with_several = false;
    }

    /// With `is_only_partner`, there is no other partner to compare with, so the failure counts
    /// against this worker.
    pub(crate) fn on_handoff_failure(
        &mut self,
        partner: WorkerId,
        is_only_partner: bool,
        now: Time,
        cool_down: Duration,
    ) {
        self.handoff_breaker.on_failure(now, cool_down);
        let first_partner = *self.first_partner.get_or_insert(partner);
        self.fails_with_several |= is_only_partner || partner != first_partner;
    }
}

#[cfg(test)]
mod tests {
    use super::{CheckResult::*, HealthChange::*, *};

    fn changes(results: &[CheckResult]) -> Vec<HealthChange> {
        let mut health = Health::default();
        results.iter().filter_map(|&result| health.on_check(result)).collect()
    }

    #[test]
    fn only_a_worker_that_neither_answers_nor_serves_is_lost() {
        assert_eq!(changes(&[Passed, Missed, Missed, Missed, Passed]), [Up, Lost, Up]);
        assert_eq!(changes(&[Passed, Missed, Missed, Busy, Missed, Missed]), [Up]);
        assert_eq!(changes(&[Passed, Declined, Declined, Declined, Busy]), [Up, Down]);
        assert_eq!(changes(&[Passed, Refused, Refused, Refused]), [Up, Down]);
        assert_eq!(changes(&[Missed, Passed]), [Down, Up]);
    }
}

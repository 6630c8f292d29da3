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
    /// It answered badly, or not in time.
    Missed,
    /// Nothing listens at its address.
    Refused,
}

/// What a health check has changed. A worker's first check always changes something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthChange {
    /// It gets requests from now on.
    Up,
    /// It gets none until it passes a check.
    Down,
}

#[derive(Default)]
pub(crate) struct Health {
    is_checked: bool,
    is_up: bool,
    /// The checks that it has failed in a row.
    misses: u32,
    /// Counts the failures that are this worker's own.
    breaker: Breaker,
    /// Counts the failed hand-offs, for which either worker of the pair may be at fault. It opens
    /// only if they have failed with more than one partner.
    handoff_breaker: Breaker,
    /// The partner in the first of those.
    first_partner: Option<WorkerId>,
    fails_with_several: bool,
}

impl Health {
    pub(crate) fn is_checked(&self) -> bool {
        self.is_checked
    }

    pub(crate) fn is_up(&self) -> bool {
        self.is_up
    }

    pub(crate) fn is_breaker_open(&self) -> bool {
        self.breaker.is_open() || (self.fails_with_several && self.handoff_breaker.is_open())
    }

    pub(crate) fn breaker_allows(&self, now: Time) -> bool {
        self.breaker.allows(now) && (!self.fails_with_several || self.handoff_breaker.allows(now))
    }

    pub(crate) fn on_check(&mut self, result: CheckResult) -> Option<HealthChange> {
        let before = self.is_checked.then_some(self.is_up);
        self.is_checked = true;
        self.misses = if result == CheckResult::Passed { 0 } else { self.misses.saturating_add(1) };
        self.is_up = match result {
            CheckResult::Passed => true,
            CheckResult::Missed => self.is_up && self.misses < MISSES_TO_GO_DOWN,
            CheckResult::Refused => false,
        };
        let change = if self.is_up { HealthChange::Up } else { HealthChange::Down };
        (before != Some(self.is_up)).then_some(change)
    }

    pub(crate) fn on_request(&mut self, now: Time, cool_down: Duration) {
        self.breaker.on_request(now, cool_down);
        self.handoff_breaker.on_request(now, cool_down);
    }

    pub(crate) fn on_success(&mut self) {
        self.breaker.on_success();
    }

    pub(crate) fn on_failure(&mut self, now: Time, cool_down: Duration) {
        self.breaker.on_failure(now, cool_down);
    }

    pub(crate) fn on_handoff_success(&mut self) {
        self.handoff_breaker.on_success();
        self.first_partner = None;
        self.fails_with_several = false;
    }

    /// With `is_only_partner`, no other partner can show whose fault it is, so it is this worker's.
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

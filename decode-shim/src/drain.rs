//! When a shim asks for a drain, begins it and ends it, as a state machine with no I/O.

use std::time::{Duration, Instant};

use kvgate_audit::Accounts;
use kvgate_protocol::shim::Phase;

/// A forecast may look at most this many times as far ahead as the window that showed the growth.
const EXTRAPOLATION_MAX: f64 = 6.0;
/// A drain request that the forecast caused is withdrawn once the forecast has been safe for this
/// long.
const WITHDRAW_AFTER: Duration = Duration::from_secs(30);
/// When no gateway has watched the shim for this long, it drains without waiting for a grant.
const NO_GATEWAY_TIMEOUT: Duration = Duration::from_secs(10);

/// Gateways are told to move their streams this long before a drain times out, or half-way through
/// a short drain.
const MOVE_NOTICE: Duration = Duration::from_secs(15);

/// Whether memory is forecast to run out within `notice`. Growth below half the limit does not
/// count, because it may be a warm-up.
pub(crate) fn is_near_oom(accounts: &Accounts, notice: Duration) -> bool {
    let Some(limit) = accounts.memory_limit.filter(|_| !accounts.has_ended) else { return false };
    let horizon = notice.as_secs_f64().min(EXTRAPOLATION_MAX * limit.window_seconds);
    limit.used_bytes >= limit.limit_bytes / 2
        && limit.seconds_left.is_some_and(|left| left < horizon)
}

#[derive(Clone, Copy, Default)]
pub(crate) struct DrainInputs {
    pub(crate) is_near_oom: bool,
    /// Whether the limit is so near that the operator allows a drain without a grant.
    pub(crate) is_oom_imminent: bool,
    pub(crate) has_gateway: bool,
    pub(crate) is_idle: bool,
}

pub(crate) struct DrainState {
    drain_timeout: Duration,
    /// When the forecast last called for a drain. It is `None` if an operator asked for the drain.
    near_oom_at: Option<Instant>,
    watched_at: Instant,
    draining_since: Option<Instant>,
}

impl DrainState {
    pub(crate) fn new(now: Instant, drain_timeout: Duration) -> Self {
        Self { drain_timeout, near_oom_at: None, watched_at: now, draining_since: None }
    }

    pub(crate) fn is_ending(&self, now: Instant) -> bool {
        let move_after = self.drain_timeout - MOVE_NOTICE.min(self.drain_timeout / 2);
        self.draining_since.is_some_and(|since| now - since >= move_after)
    }

    /// Returns the next phase. The caller passes in the current one, because an operator's request
    /// and a gateway's grant also change it.
    pub(crate) fn next(&mut self, phase: Phase, now: Instant, inputs: DrainInputs) -> Phase {
        if inputs.has_gateway {
            self.watched_at = now;
        }
        if inputs.is_near_oom && (phase == Phase::Serving || self.near_oom_at.is_some()) {
            self.near_oom_at = Some(now);
        }
        match phase {
            Phase::Serving if inputs.is_near_oom => Phase::WantsDrain,
            Phase::WantsDrain if inputs.is_oom_imminent => Phase::Draining,
            Phase::WantsDrain if now - self.watched_at >= NO_GATEWAY_TIMEOUT => Phase::Draining,
            Phase::WantsDrain
                if self.near_oom_at.take_if(|at| now - *at >= WITHDRAW_AFTER).is_some() =>
            {
                Phase::Serving
            }
            Phase::Draining => {
                let is_overdue =
                    now - *self.draining_since.get_or_insert(now) >= self.drain_timeout;
                if inputs.is_idle || is_overdue { Phase::Drained } else { phase }
            }
            _ => phase,
        }
    }
}

#[cfg(test)]
mod tests {
    use kvgate_audit::MemoryLimit;
    use kvgate_protocol::shim::Phase::*;

    use super::*;

    const HEALTHY: DrainInputs = DrainInputs {
        is_near_oom: false,
        is_oom_imminent: false,
        has_gateway: true,
        is_idle: false,
    };
    const NEAR_OOM: DrainInputs = DrainInputs { is_near_oom: true, ..HEALTHY };

    fn phases<const N: usize>(mut phase: Phase, steps: [(u64, DrainInputs); N]) -> [Phase; N] {
        let start = Instant::now();
        let mut drain_state = DrainState::new(start, Duration::from_secs(60));
        steps.map(|(second, inputs)| {
            phase = drain_state.next(phase, start + Duration::from_secs(second), inputs);
            phase
        })
    }

    #[test]
    fn a_drain_request_waits_for_a_grant_and_is_withdrawn_when_growth_stops() {
        let steps = [(1, HEALTHY), (2, NEAR_OOM), (500, NEAR_OOM), (529, HEALTHY), (530, HEALTHY)];
        assert_eq!(phases(Serving, steps), [Serving, WantsDrain, WantsDrain, WantsDrain, Serving]);
        assert_eq!(phases(WantsDrain, [(1, NEAR_OOM), (500, HEALTHY)]), [WantsDrain; 2]);
    }

    #[test]
    fn a_shim_that_nobody_watches_drains_by_itself() {
        let alone = DrainInputs { has_gateway: false, ..NEAR_OOM };
        let steps = [(20, NEAR_OOM), (29, alone), (30, alone)];
        assert_eq!(phases(Serving, steps), [WantsDrain, WantsDrain, Draining]);
    }

    #[test]
    fn a_shim_that_gets_no_grant_drains_when_the_kill_is_imminent() {
        let imminent = DrainInputs { is_oom_imminent: true, ..NEAR_OOM };
        let steps = [(1, NEAR_OOM), (200, NEAR_OOM), (201, imminent)];
        assert_eq!(phases(Serving, steps), [WantsDrain, WantsDrain, Draining]);
    }

    #[test]
    fn a_drain_ends_with_its_requests_or_its_time() {
        assert_eq!(
            phases(Draining, [(1, HEALTHY), (60, HEALTHY), (61, HEALTHY)]),
            [Draining, Draining, Drained]
        );
        assert_eq!(phases(Draining, [(1, DrainInputs { is_idle: true, ..HEALTHY })]), [Drained]);
    }

    #[test]
    fn a_drain_needs_a_near_limit_high_usage_and_a_long_enough_window() {
        let needs_drain = |used_bytes, seconds_left, window_seconds, notice| {
            let memory_limit = Some(MemoryLimit {
                limit_bytes: 100,
                used_bytes,
                seconds_left,
                window_seconds,
                ..MemoryLimit::default()
            });
            let accounts = Accounts { memory_limit, ..Accounts::default() };
            is_near_oom(&accounts, Duration::from_secs(notice))
        };
        assert!(needs_drain(60, Some(200.0), 120.0, 300));
        assert!(!needs_drain(60, Some(400.0), 120.0, 300));
        assert!(!needs_drain(40, Some(200.0), 120.0, 300));
        assert!(!needs_drain(60, Some(200.0), 20.0, 300));
        assert!(!needs_drain(99, None, 120.0, 300));
        assert!(!needs_drain(100, Some(0.0), 120.0, 0));
    }
}

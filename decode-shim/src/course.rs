//! When a shim asks for a drain, begins it and ends it, as a state machine with no I/O.

use std::time::{Duration, Instant};

use kvgate_audit::Accounts;
use kvgate_protocol::shim::Phase;

/// A forecast is trusted this many times as far ahead as the growth was seen.
const FORESIGHT: f64 = 6.0;
/// A wish that the forecast caused is withdrawn once the forecast has been good for this long.
const CALM_TIME: Duration = Duration::from_secs(30);
/// With no gateway watching for this long, there is nobody to ask.
const ALONE_TIME: Duration = Duration::from_secs(10);

/// Whether memory will run out within `notice`. Below half the limit, growth may be a warm-up.
pub(crate) fn is_threatened(accounts: &Accounts, notice: Duration) -> bool {
    let horizon = notice.as_secs_f64().min(FORESIGHT * accounts.trend.window_seconds);
    let ceiling = accounts.ceiling.filter(|it| it.used_bytes >= it.limit_bytes / 2);
    !accounts.has_ended && ceiling.and_then(|it| it.seconds_left).is_some_and(|left| left < horizon)
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Facts {
    pub(crate) is_threatened: bool,
    pub(crate) has_gateway: bool,
    pub(crate) is_idle: bool,
}

pub(crate) struct Course {
    drain_timeout: Duration,
    /// `None` if the wish is an operator's, or there is none.
    threatened_at: Option<Instant>,
    watched_at: Instant,
    draining_since: Option<Instant>,
}

impl Course {
    pub(crate) fn new(now: Instant, drain_timeout: Duration) -> Self {
        Self { drain_timeout, threatened_at: None, watched_at: now, draining_since: None }
    }

    /// An operator's request and a gateway's grant change the phase from outside.
    pub(crate) fn next(&mut self, phase: Phase, now: Instant, facts: Facts) -> Phase {
        if facts.has_gateway {
            self.watched_at = now;
        }
        if facts.is_threatened && (phase == Phase::Serving || self.threatened_at.is_some()) {
            self.threatened_at = Some(now);
        }
        match phase {
            Phase::Serving if facts.is_threatened => Phase::WantsDrain,
            Phase::WantsDrain if now - self.watched_at >= ALONE_TIME => Phase::Draining,
            Phase::WantsDrain
                if self.threatened_at.take_if(|at| now - *at >= CALM_TIME).is_some() =>
            {
                Phase::Serving
            }
            Phase::Draining => {
                let is_overdue =
                    now - *self.draining_since.get_or_insert(now) >= self.drain_timeout;
                if facts.is_idle || is_overdue { Phase::Drained } else { phase }
            }
            _ => phase,
        }
    }
}

#[cfg(test)]
mod tests {
    use kvgate_audit::Ceiling;
    use kvgate_protocol::shim::Phase::*;

    use super::*;

    const CALM: Facts = Facts { is_threatened: false, has_gateway: true, is_idle: false };
    const THREATENED: Facts = Facts { is_threatened: true, ..CALM };

    fn phases<const N: usize>(mut phase: Phase, steps: [(u64, Facts); N]) -> [Phase; N] {
        let start = Instant::now();
        let mut course = Course::new(start, Duration::from_secs(60));
        steps.map(|(second, facts)| {
            phase = course.next(phase, start + Duration::from_secs(second), facts);
            phase
        })
    }

    #[test]
    fn a_wish_waits_for_a_gateway_and_goes_with_its_cause() {
        let steps = [(1, CALM), (2, THREATENED), (500, THREATENED), (529, CALM), (530, CALM)];
        assert_eq!(phases(Serving, steps), [Serving, WantsDrain, WantsDrain, WantsDrain, Serving]);
        assert_eq!(phases(WantsDrain, [(1, THREATENED), (500, CALM)]), [WantsDrain; 2]);
    }

    #[test]
    fn a_shim_that_nobody_watches_drains_by_itself() {
        let alone = Facts { has_gateway: false, ..THREATENED };
        let steps = [(20, THREATENED), (29, alone), (30, alone)];
        assert_eq!(phases(Serving, steps), [WantsDrain, WantsDrain, Draining]);
    }

    #[test]
    fn a_drain_ends_with_its_requests_or_its_time() {
        assert_eq!(
            phases(Draining, [(1, CALM), (60, CALM), (61, CALM)]),
            [Draining, Draining, Drained]
        );
        assert_eq!(phases(Draining, [(1, Facts { is_idle: true, ..CALM })]), [Drained]);
    }

    #[test]
    fn a_threat_is_near_high_and_seen_for_long_enough() {
        let threatens = |used_bytes, seconds_left, window_seconds, notice| {
            let ceiling = Some(Ceiling { limit_bytes: 100, used_bytes, seconds_left });
            let mut accounts = Accounts { ceiling, ..Accounts::default() };
            accounts.trend.window_seconds = window_seconds;
            is_threatened(&accounts, Duration::from_secs(notice))
        };
        assert!(threatens(60, Some(200.0), 120.0, 300));
        assert!(!threatens(60, Some(400.0), 120.0, 300));
        assert!(!threatens(40, Some(200.0), 120.0, 300));
        assert!(!threatens(60, Some(200.0), 20.0, 300));
        assert!(!threatens(99, None, 120.0, 300));
        assert!(!threatens(100, Some(0.0), 120.0, 0));
    }
}

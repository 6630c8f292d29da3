//! Spaces out a recurring job, so that it takes a bounded share of a core while it stays costly.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Seconds on the clock that also stamps perf's records.
pub(crate) fn now() -> f64 {
    read(ClockId::Monotonic)
}

fn read(clock: ClockId) -> f64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_secs_f64()
}

#[derive(Clone, Copy)]
pub(crate) struct Pace {
    interval_min: f64,
    share: f64,
    last_cost: f64,
    pub(crate) due: f64,
}

/// The CPU time of this thread when a job began.
pub(crate) struct Turn(f64);

impl Pace {
    /// At most once in `interval_min` seconds, and at most `share` of a core at a steady cost.
    /// It is due at once.
    pub(crate) fn new(interval_min: f64, share: f64) -> Self {
        Self { interval_min, share, last_cost: 0.0, due: 0.0 }
    }

    pub(crate) fn begin(&self) -> Option<Turn> {
        (now() >= self.due).then(|| Turn(read(ClockId::ThreadCPUTime)))
    }

    pub(crate) fn end(&mut self, turn: Turn) {
        let cost = read(ClockId::ThreadCPUTime) - turn.0;
        self.due = now() + self.pause_after(cost);
    }

    /// A cost counts once it repeats: one slow turn would otherwise leave a gap of seconds.
    fn pause_after(&mut self, cost: f64) -> f64 {
        let repeated = cost.min(std::mem::replace(&mut self.last_cost, cost));
        self.interval_min.max(repeated / self.share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_job_is_spaced_out_and_one_slow_turn_is_not() {
        let mut pace = Pace::new(0.5, 0.125);
        let pauses = [1.0, 0.0, 1.0, 1.0, 1.0, 0.0].map(|cost| pace.pause_after(cost));
        assert_eq!(pauses, [0.5, 0.5, 0.5, 8.0, 8.0, 0.5]);
    }
}

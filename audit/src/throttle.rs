//! Schedules a recurring job so that it uses at most a given share of a core.

use crate::clock::{now, thread_cpu_time};

#[derive(Clone, Copy)]
pub(crate) struct Throttle {
    interval_min: f64,
    core_share: f64,
    last_cost: f64,
    pub(crate) due: f64,
}

/// This thread's CPU time at the start of one run of the job.
pub(crate) struct RunStart(f64);

impl Throttle {
    /// The job runs at most once in `interval_min` seconds, and less often if it would otherwise
    /// use more than `core_share` of a core. Its first run is due at once.
    pub(crate) fn new(interval_min: f64, core_share: f64) -> Self {
        Self { interval_min, core_share, last_cost: 0.0, due: 0.0 }
    }

    pub(crate) fn begin(&self) -> Option<RunStart> {
        (now() >= self.due).then(|| RunStart(thread_cpu_time()))
    }

    pub(crate) fn end(&mut self, run: RunStart) {
        let cost = thread_cpu_time() - run.0;
        self.due = now() + self.pause_after(cost);
    }

    /// Uses the lower of the last two costs, so that a single slow run does not cause a long pause.
    fn pause_after(&mut self, cost: f64) -> f64 {
        let repeated = cost.min(std::mem::replace(&mut self.last_cost, cost));
        self.interval_min.max(repeated / self.core_share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_job_is_spaced_out_but_not_after_one_slow_run() {
        let mut throttle = Throttle::new(0.5, 0.125);
        let pauses = [1.0, 0.0, 1.0, 1.0, 1.0, 0.0].map(|cost| throttle.pause_after(cost));
        assert_eq!(pauses, [0.5, 0.5, 0.5, 8.0, 8.0, 0.5]);
    }
}

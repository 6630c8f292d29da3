//! What an engine's counters show of the work of all replicas together.

use std::time::Duration;

use crate::ids::Time;

/// Keeps sums of loads in range, whatever an engine reports.
const TOKENS_MAX: u64 = 1 << 40;
/// Each new sample of the step time multiplies the weight of the earlier samples by this.
const DECAY: f64 = 0.99;
/// The step time is not predicted from fewer samples than about this.
const WEIGHT_MIN: f64 = 4.0;
/// A sample is capped at this multiple of the time that the earlier samples predict.
const OUTLIER_FACTOR: f64 = 2.0;
/// Below this, a rise of the step time with the load is taken for noise.
const CORRELATION_MIN: f64 = 0.5;

/// What an engine says beyond its [`EngineLoad`](crate::EngineLoad). It may lack any of this.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineProgress {
    /// The tokens of KV that its open requests hold, at all its ranks.
    pub kv_tokens: Option<u64>,
    /// The requests that it has finished since it started.
    pub finished: Option<u64>,
    /// The seconds between tokens since it started, and how many such gaps there were.
    pub token_gaps: Option<(f64, f64)>,
}

/// The last report of one engine, and what has been learnt from the earlier ones.
#[derive(Default)]
pub(crate) struct Progress {
    last: EngineProgress,
    /// The load of each rank at the last report.
    work: u64,
    /// When it was last seen to be idle, or to have finished a request.
    last_finish: Time,
    /// How long it had been busy without finishing a request, at the last report.
    pub(crate) stall: Duration,
    pub(crate) step_time: StepTime,
}

impl Progress {
    pub(crate) fn kv_tokens(&self) -> Option<u64> {
        self.last.kv_tokens.map(|tokens| tokens.min(TOKENS_MAX))
    }

    pub(crate) fn has_token_gaps(&self) -> bool {
        self.last.token_gaps.is_some()
    }

    /// Stores the report, and returns the previous one.
    pub(crate) fn replace(&mut self, report: EngineProgress) -> EngineProgress {
        std::mem::replace(&mut self.last, report)
    }

    /// Learns from the change since `before`. Each rank now has a load of `work`.
    pub(crate) fn learn(&mut self, before: EngineProgress, work: u64, is_busy: bool, now: Time) {
        let mean_work = std::mem::replace(&mut self.work, work).midpoint(work);
        if !is_busy || self.last.finished.is_none() || self.last.finished != before.finished {
            self.last_finish = now;
        }
        self.stall = now.saturating_sub(self.last_finish);
        if let Some((before, after)) = before.token_gaps.zip(self.last.token_gaps)
            && after.1 > before.1
            && let Ok(time) =
                Duration::try_from_secs_f64((after.0 - before.0) / (after.1 - before.1))
        {
            self.step_time.add(mean_work, time);
        }
    }
}

/// A weighted linear regression of a decode worker's time per token against its load.
#[derive(Default)]
pub(crate) struct StepTime {
    weight: f64,
    mean_work: f64,
    mean_seconds: f64,
    work_variance: f64,
    seconds_variance: f64,
    covariance: f64,
    fastest: Option<Duration>,
}

impl StepTime {
    pub(crate) fn add(&mut self, work: u64, time: Duration) {
        let work = work as f64;
        // A worker that stops to compute a prompt must not seem slow for long afterwards.
        let plausible = OUTLIER_FACTOR * self.mean_seconds * (work / self.mean_work).max(1.0);
        let seconds = time.as_secs_f64().min(if self.weight > 0.0 { plausible } else { f64::MAX });
        self.weight = self.weight * DECAY + 1.0;
        let [more_work, more_seconds] = [work - self.mean_work, seconds - self.mean_seconds];
        self.mean_work += more_work / self.weight;
        self.mean_seconds += more_seconds / self.weight;
        self.work_variance = self.work_variance * DECAY + more_work * (work - self.mean_work);
        let above_mean = seconds - self.mean_seconds;
        self.seconds_variance = self.seconds_variance * DECAY + more_seconds * above_mean;
        self.covariance = self.covariance * DECAY + more_work * above_mean;
        self.fastest = Some(self.fastest.map_or(time, |fastest| fastest.min(time)));
    }

    /// The load at which a token takes `target`. `None` if no limit on the load is known to help:
    /// if the time does not rise with the load, or if it has never been within the target.
    pub(crate) fn work_at(&self, target: Duration) -> Option<f64> {
        if self.weight < WEIGHT_MIN || self.fastest? > target {
            return None;
        }
        let spare_seconds = target.as_secs_f64() - self.mean_seconds;
        // The steepest plausible slope is that of a line through the origin.
        let steepest = self.mean_seconds / self.mean_work;
        let correlation = self.covariance / (self.work_variance * self.seconds_variance).sqrt();
        let fitted = self.covariance / self.work_variance;
        let on_line = |slope: f64| self.mean_work + spare_seconds / slope;
        match correlation >= CORRELATION_MIN && on_line(fitted) > 0.0 {
            true => Some(on_line(fitted.min(steepest))),
            false => (spare_seconds < 0.0).then(|| on_line(steepest)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_found_only_where_less_load_would_meet_the_target() {
        let limit = |millis_at: fn(u64) -> u64, target| {
            let mut step_time = StepTime::default();
            for work in [10, 30, 20, 50, 40, 10] {
                step_time.add(work, Duration::from_millis(millis_at(work)));
            }
            step_time.work_at(Duration::from_millis(target)).map(f64::round)
        };
        assert_eq!(limit(|work| 20 + 2 * work, 220), Some(100.0));
        assert_eq!(limit(|work| 20 + 2 * work, 19), None);
        assert_eq!(limit(|work| 90 - work, 100), None);
        let stalled = limit(|work| if work == 20 { 5000 } else { 20 + 2 * work }, 220);
        assert!(stalled.is_some_and(|limit| (50.0..150.0).contains(&limit)), "{stalled:?}");
    }
}

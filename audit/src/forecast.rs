//! Turns readings of memory into a verdict and a forecast. There is no I/O here.

use crate::{MemoryLimit, Mode, Trend, series::TimeSeries};

const CONTINUOUS_WINDOW_SECONDS: f64 = 600.0;
/// Shorter windows, in which a leak that starts late shows much sooner than in the full window.
const RECENT_WINDOWS_SECONDS: [f64; 2] = [120.0, 20.0];
/// A continuous audit gives no verdict before this time, or the first requests would look like a
/// leak.
const CONTINUOUS_SECONDS_MIN: f64 = 10.0;
const ON_DEMAND_NEGLIGIBLE_BYTES: f64 = (1 << 20) as f64;
/// A healthy server's allocators vary by up to this much, so a smaller rise raises no alarm.
const CONTINUOUS_NEGLIGIBLE_BYTES: f64 = (16 << 20) as f64;
/// The start of a run is ignored, in case the target is still starting up: this share of the run,
/// and no more than `START_UP_SECONDS_MAX`.
const START_UP_SHARE: f64 = 0.1;
const START_UP_SECONDS_MAX: f64 = 2.0;

pub(crate) struct Forecaster {
    mode: Mode,
    held: TimeSeries,
    registered: TimeSeries,
    started_at: f64,
}

impl Forecaster {
    pub(crate) fn new(mode: Mode, now: f64) -> Self {
        let kept = if mode == Mode::Continuous { CONTINUOUS_WINDOW_SECONDS } else { f64::INFINITY };
        Self {
            mode,
            held: TimeSeries::new(kept),
            registered: TimeSeries::new(kept),
            started_at: now,
        }
    }

    pub(crate) fn push(&mut self, now: f64, held_bytes: u64, registered_bytes: u64) {
        self.held.push(now, held_bytes);
        self.registered.push(now, registered_bytes);
    }

    /// The time from which readings count, after the start-up.
    pub(crate) fn settled_at(&self, now: f64) -> f64 {
        self.started_at + ((now - self.started_at) * START_UP_SHARE).min(START_UP_SECONDS_MAX)
    }

    /// Returns the trend, and the memory limit with the time until it is reached.
    pub(crate) fn evaluate(
        &self,
        now: f64,
        memory_limit: Option<MemoryLimit>,
    ) -> (Trend, Option<MemoryLimit>) {
        if self.mode == Mode::Continuous && now - self.started_at < CONTINUOUS_SECONDS_MIN {
            return (Trend::default(), memory_limit);
        }
        let since = self.settled_at(now);
        let negligible = match self.mode {
            Mode::OnDemand => ON_DEMAND_NEGLIGIBLE_BYTES,
            Mode::Continuous => CONTINUOUS_NEGLIGIBLE_BYTES,
        };
        let seconds_left = |trend: &Trend| {
            let room =
                memory_limit.map(|limit| limit.limit_bytes.saturating_sub(limit.used_bytes))?;
            let per_second = trend.growth_bytes_per_min / 60.0;
            (trend.is_growing() && per_second > 0.0).then(|| room as f64 / per_second)
        };
        let mut trend = self.held.trend_since(since, negligible);
        // A short rise is often only a rise in load, so it counts only if it would soon reach the
        // limit.
        for window in RECENT_WINDOWS_SECONDS.into_iter().filter(|_| self.mode == Mode::Continuous) {
            let recent = self.held.trend_since(since.max(now - window), negligible);
            let clearly_sooner =
                seconds_left(&trend).map_or(f64::INFINITY, |seconds| 0.7 * seconds);
            if seconds_left(&recent)
                .is_some_and(|seconds| seconds < clearly_sooner.min(CONTINUOUS_WINDOW_SECONDS))
            {
                trend = recent;
            }
        }
        let memory_limit =
            memory_limit.map(|limit| MemoryLimit { seconds_left: seconds_left(&trend), ..limit });
        // The same pages can be registered again and again, with no growth in what is held.
        let registered = self.registered.trend_since(since, negligible);
        (
            if registered.is_growing() && !trend.is_growing() { registered } else { trend },
            memory_limit,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Verdict;

    /// An hour at a steady 1 GB, and then half a minute of 10 MB/s.
    fn late_leak(limit_bytes: u64) -> (Trend, Option<f64>) {
        let mut forecaster = Forecaster::new(Mode::Continuous, 0.0);
        let mut used_bytes = 1_000_000_000;
        for second in 0..=3630 {
            used_bytes += if second > 3600 { 10_000_000 } else { 0 };
            forecaster.push(f64::from(second), used_bytes, 0);
        }
        let memory_limit = MemoryLimit { limit_bytes, used_bytes, seconds_left: None };
        let (trend, memory_limit) = forecaster.evaluate(3630.0, Some(memory_limit));
        (trend, memory_limit.unwrap().seconds_left)
    }

    #[test]
    fn a_recent_rise_counts_only_if_it_nears_the_limit() {
        let (trend, seconds_left) = late_leak(2_000_000_000);
        assert_eq!((trend.verdict, seconds_left), (Verdict::Growing, Some(70.0)));
        let (trend, seconds_left) = late_leak(100_000_000_000);
        assert_eq!((trend.is_growing(), seconds_left), (false, None));
    }

    #[test]
    fn registrations_that_pile_up_are_growth() {
        let mut forecaster = Forecaster::new(Mode::OnDemand, 0.0);
        (0..=20).for_each(|second| forecaster.push(second as f64, 1 << 30, second << 20));
        let (trend, _) = forecaster.evaluate(20.0, None);
        assert_eq!(
            (trend.verdict, trend.growth_bytes_per_min),
            (Verdict::Growing, f64::from(60 << 20))
        );
    }
}

//! From readings to a verdict and a forecast. There is no I/O here.

use crate::{Ceiling, Mode, Trend, series::Series};

const STANDING_WINDOW_SECONDS: f64 = 600.0;
/// A leak that begins after hours of calm shows in these long before it does in the whole window.
const RECENT_WINDOWS_SECONDS: [f64; 2] = [120.0, 20.0];
/// Until it has seen this much, a standing audit would take the first requests for a leak.
const STANDING_SECONDS_MIN: f64 = 10.0;
const THOROUGH_NEGLIGIBLE_BYTES: f64 = (1 << 20) as f64;
/// A server's allocators wander by less than this, which is not worth an alarm.
const STANDING_NEGLIGIBLE_BYTES: f64 = (16 << 20) as f64;
/// A process that was only just started is given this share of the time, up to so many seconds.
const START_UP: (f64, f64) = (0.1, 2.0);

pub(crate) struct Outlook {
    mode: Mode,
    held: Series,
    registered: Series,
    began: f64,
}

impl Outlook {
    pub(crate) fn new(mode: Mode, now: f64) -> Self {
        let kept = if mode == Mode::Standing { STANDING_WINDOW_SECONDS } else { f64::INFINITY };
        Self { mode, held: Series::new(kept), registered: Series::new(kept), began: now }
    }

    pub(crate) fn push(&mut self, now: f64, held_bytes: u64, registered_bytes: u64) {
        self.held.push(now, held_bytes);
        self.registered.push(now, registered_bytes);
    }

    /// When the judged time begins.
    pub(crate) fn settled_at(&self, now: f64) -> f64 {
        self.began + ((now - self.began) * START_UP.0).min(START_UP.1)
    }

    /// The trend, and the ceiling with its forecast.
    pub(crate) fn judge(&self, now: f64, ceiling: Option<Ceiling>) -> (Trend, Option<Ceiling>) {
        if self.mode == Mode::Standing && now - self.began < STANDING_SECONDS_MIN {
            return (Trend::default(), ceiling);
        }
        let since = self.settled_at(now);
        let negligible = match self.mode {
            Mode::Thorough => THOROUGH_NEGLIGIBLE_BYTES,
            Mode::Standing => STANDING_NEGLIGIBLE_BYTES,
        };
        let seconds_left = |trend: &Trend| {
            let room = ceiling.map(|it| it.limit_bytes.saturating_sub(it.used_bytes))?;
            let per_second = trend.growth_bytes_per_min / 60.0;
            (trend.is_growing() && per_second > 0.0).then(|| room as f64 / per_second)
        };
        let mut trend = self.held.trend_since(since, negligible);
        // A short rise is often only a rise in load. It counts if it would soon be fatal.
        for window in RECENT_WINDOWS_SECONDS.into_iter().filter(|_| self.mode == Mode::Standing) {
            let recent = self.held.trend_since(since.max(now - window), negligible);
            let clearly_sooner =
                seconds_left(&trend).map_or(f64::INFINITY, |seconds| 0.7 * seconds);
            if seconds_left(&recent)
                .is_some_and(|it| it < clearly_sooner.min(STANDING_WINDOW_SECONDS))
            {
                trend = recent;
            }
        }
        let ceiling = ceiling.map(|it| Ceiling { seconds_left: seconds_left(&trend), ..it });
        // The same pages can be registered again and again, with no growth in what is held.
        let registered = self.registered.trend_since(since, negligible);
        (if registered.is_growing() && !trend.is_growing() { registered } else { trend }, ceiling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Verdict;

    /// An hour of calm at 1 GB, and then half a minute of 10 MB/s.
    fn late_leak(limit_bytes: u64) -> (Trend, Option<f64>) {
        let (mut outlook, mut used_bytes) = (Outlook::new(Mode::Standing, 0.0), 1_000_000_000);
        for second in 0..=3630 {
            used_bytes += if second > 3600 { 10_000_000 } else { 0 };
            outlook.push(f64::from(second), used_bytes, 0);
        }
        let ceiling = Ceiling { limit_bytes, used_bytes, seconds_left: None };
        let (trend, ceiling) = outlook.judge(3630.0, Some(ceiling));
        (trend, ceiling.unwrap().seconds_left)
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
        let mut outlook = Outlook::new(Mode::Thorough, 0.0);
        (0..=20).for_each(|second| outlook.push(second as f64, 1 << 30, second << 20));
        let (trend, _) = outlook.judge(20.0, None);
        assert_eq!(
            (trend.verdict, trend.growth_bytes_per_min),
            (Verdict::Growing, f64::from(60 << 20))
        );
    }
}

//! Readings over time, in bounded memory.

use std::collections::VecDeque;

use crate::{
    Moment,
    trend::{Point, Trend, noise},
};

const BUCKETS_MAX: usize = 1200;
const MOMENTS_MAX: usize = 600;
/// How many levels a verdict is drawn from.
const LEVELS: usize = 12;
const WINDOW_SECONDS_MIN: f64 = 2.5;

#[derive(Clone, Copy)]
struct Bucket {
    start: f64,
    low: Point,
    high: Point,
}

impl Bucket {
    fn merge(self, later: Self) -> Self {
        Self {
            start: self.start,
            low: if later.low.bytes < self.low.bytes { later.low } else { self.low },
            high: if later.high.bytes > self.high.bytes { later.high } else { self.high },
        }
    }
}

/// The lowest and highest reading of each stretch of time.
pub(crate) struct Series {
    buckets: VecDeque<Bucket>,
    bucket_seconds: f64,
    kept_seconds: f64,
}

impl Series {
    /// It forgets what is older than `kept_seconds`, which may be infinite.
    pub(crate) fn new(kept_seconds: f64) -> Self {
        Self { buckets: VecDeque::new(), bucket_seconds: 0.05, kept_seconds }
    }

    pub(crate) fn push(&mut self, seconds: f64, bytes: u64) {
        let point = Point { seconds, bytes: bytes as f64 };
        let new = Bucket { start: seconds, low: point, high: point };
        match self.buckets.back_mut() {
            Some(last) if seconds < last.start + self.bucket_seconds => *last = last.merge(new),
            _ => self.buckets.push_back(new),
        }
        while self.buckets.pop_front_if(|it| it.start < seconds - self.kept_seconds).is_some() {}
        if self.buckets.len() > BUCKETS_MAX {
            let pairs = self.buckets.make_contiguous().chunks(2);
            self.buckets = pairs.map(|pair| pair[0].merge(pair[pair.len() - 1])).collect();
            self.bucket_seconds *= 2.0;
        }
    }

    /// Judges the readings from that time on.
    ///
    /// Memory that comes and goes is seen past by taking the floor of the readings. If the floor is
    /// touched so rarely that it is mostly missed, their ceiling serves instead.
    pub(crate) fn trend_since(&self, seconds: f64, negligible_bytes: f64) -> Trend {
        let first = self.buckets.partition_point(|it| it.start < seconds);
        let count = self.buckets.len() - first;
        let (Some(from), Some(to)) = (self.buckets.get(first), self.buckets.back()) else {
            return Trend::default();
        };
        let window_seconds = to.start - from.start;
        if count < LEVELS || window_seconds < WINDOW_SECONDS_MIN {
            return Trend::default();
        }
        let groups = (0..LEVELS).filter_map(|level| {
            let range = first + level * count / LEVELS..first + (level + 1) * count / LEVELS;
            self.buckets.range(range).copied().reduce(Bucket::merge)
        });
        let (lows, highs): (Vec<_>, Vec<_>) = groups.map(|it| (it.low, it.high)).unzip();
        let levels = if 3.0 * noise(&highs) < noise(&lows) { highs } else { lows };
        Trend { window_seconds, ..Trend::of(&levels, negligible_bytes) }
    }
}

/// Moments for a plot. The longer it runs, the further apart they are.
#[derive(Default)]
pub(crate) struct Timeline {
    pub(crate) moments: Vec<Moment>,
    gap_seconds: f64,
}

impl Timeline {
    pub(crate) fn push(&mut self, moment: Moment) {
        // The last one stands for the present, until it is far enough from the one before.
        if let [.., before, last] = self.moments[..]
            && last.seconds - before.seconds < self.gap_seconds
        {
            self.moments.pop();
        }
        if self.moments.len() == MOMENTS_MAX {
            self.moments = self.moments.iter().step_by(2).copied().collect();
            self.gap_seconds = 2.0 * moment.seconds / MOMENTS_MAX as f64;
        }
        self.moments.push(moment);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::{Kinds, Verdict};

    #[test]
    fn a_small_leak_shows_under_churn_of_either_shape() {
        let mut rng = StdRng::seed_from_u64(1);
        // How far from empty the churn usually is: anywhere, or nearly always full.
        for overshoot in [1.0_f64, 30.0] {
            for (leak_per_second, verdict) in [(0.0, Verdict::Flat), (1e6, Verdict::Growing)] {
                let mut series = Series::new(f64::INFINITY);
                for seconds in (0..1000).map(|tick| f64::from(tick) / 50.0) {
                    let churn = 32e6 * rng.random_range(0.0..overshoot).min(1.0);
                    series.push(seconds, (1e8 + churn + leak_per_second * seconds) as u64);
                }
                let trend = series.trend_since(0.0, 1e6);
                assert_eq!(trend.verdict, verdict, "{overshoot}: {trend:?}");
                assert!((trend.growth_bytes_per_min - 60.0 * leak_per_second).abs() < 9e6);
            }
        }
    }

    #[test]
    fn a_week_of_readings_takes_bounded_room() {
        let (mut whole, mut recent) = (Series::new(f64::INFINITY), Series::new(600.0));
        let mut timeline = Timeline::default();
        for second in (0..7 * 86_400).step_by(3) {
            let seconds = second as f64;
            whole.push(seconds, second * 1000);
            recent.push(seconds, second * 1000);
            timeline.push(Moment { seconds, kinds: Kinds::default() });
            assert!(whole.buckets.len() <= BUCKETS_MAX && timeline.moments.len() <= MOMENTS_MAX);
        }
        assert_eq!(whole.trend_since(0.0, 1e6).growth_bytes_per_min.round(), 60_000.0);
        assert_eq!(recent.trend_since(0.0, 1e6).window_seconds, 600.0);
        let times: Vec<_> = timeline.moments.iter().map(|it| it.seconds).collect();
        assert_eq!((times[0], times[times.len() - 1]), (0.0, 7.0 * 86_400.0 - 3.0));
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] < 7.0 * 86_400.0 / 100.0));
    }
}

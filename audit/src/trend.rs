//! Classifies a short series of memory readings as flat, growing and so on. There is no I/O here.

use serde::Serialize;

/// A rise counts once it exceeds this share of the memory, or `NEGLIGIBLE_BYTES_MAX`.
const NEGLIGIBLE_SHARE: f64 = 0.002;
const NEGLIGIBLE_BYTES_MAX: f64 = (8 << 20) as f64;
/// Fewer steps up than this may be one-off allocations.
const STEPS_MIN: usize = 3;

/// What memory does over time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    /// It has not risen.
    Flat,
    /// It still rises, but ever more slowly.
    Warming,
    /// It rose, and has stopped.
    Plateau,
    /// It keeps rising.
    Growing,
    /// There are too few readings, or they are too noisy.
    #[default]
    Inconclusive,
}

impl Verdict {
    /// Every verdict.
    pub const ALL: [Self; 5] =
        [Self::Flat, Self::Warming, Self::Plateau, Self::Growing, Self::Inconclusive];

    /// Its name in reports and metrics.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// How many thirds of the window the slope leaves out.
    pub(crate) fn thirds_before_slope(self) -> usize {
        if matches!(self, Self::Warming | Self::Plateau) { 2 } else { 1 }
    }
}

/// One reading of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// The time of the reading.
    pub seconds: f64,
    /// The memory in use.
    pub bytes: f64,
}

/// A verdict, with its figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Trend {
    /// The verdict.
    pub verdict: Verdict,
    /// The slope of the window's last two thirds, or of its last third once growth slows.
    pub growth_bytes_per_min: f64,
    /// The length of the window that the verdict covers.
    pub window_seconds: f64,
    /// The slowest steady growth that this window and its noise would have shown as `growing`.
    pub detectable_bytes_per_min: f64,
}

impl Trend {
    /// Classifies readings that are about evenly spaced in time. It needs at least four, and works
    /// best with a dozen. A rise of less than `negligible_bytes` is ignored.
    pub fn of(points: &[Point], negligible_bytes: f64) -> Self {
        let [first, _, _, .., last] = points else { return Self::default() };
        let verdict = verdict(points, negligible_bytes);
        let thirds = verdict.thirds_before_slope();
        let window_seconds = last.seconds - first.seconds;
        // Growth must pass the threshold before the middle of the last quarter, and must rise above
        // the noise within that quarter.
        let detectable_rise =
            (1.25 * threshold(last.bytes, negligible_bytes)).max(8.0 * noise(points));
        Self {
            verdict,
            growth_bytes_per_min: 60.0 * slope(&points[points.len() * thirds / 3..]),
            window_seconds,
            detectable_bytes_per_min: 60.0 * detectable_rise / window_seconds.max(1e-3),
        }
    }

    /// Whether the verdict is [`Verdict::Growing`].
    pub fn is_growing(&self) -> bool {
        self.verdict == Verdict::Growing
    }
}

/// Compares the medians of the four quarters, which one outlier does not move.
fn verdict(points: &[Point], negligible_bytes: f64) -> Verdict {
    let count = points.len();
    let quarters = [0, 1, 2, 3].map(|quarter| {
        median(
            points[quarter * count / 4..(quarter + 1) * count / 4].iter().map(|point| point.bytes),
        )
    });
    let early = quarters[1] - quarters[0];
    let middle = quarters[2] - quarters[1];
    let late = quarters[3] - quarters[2];
    let level = quarters[3];
    let noise = noise(points);
    let negligible = threshold(level, negligible_bytes);
    let least_step = noise.max(negligible / 4.0);
    let steps_up = steps(points).filter(|&step| step > negligible / 24.0).count();

    if level - quarters[0].min(points[0].bytes) <= negligible.max(3.0 * noise) {
        let could_hide_a_leak = 3.0 * noise > (8.0 * negligible).max(level / 10.0);
        if could_hide_a_leak { Verdict::Inconclusive } else { Verdict::Flat }
    } else if late <= least_step {
        Verdict::Plateau
    } else if middle <= (least_step / 2.0).max(late / 8.0) || steps_up < STEPS_MIN {
        Verdict::Inconclusive
    } else if late < 0.65 * middle && late < 0.5 * early {
        Verdict::Warming
    } else if middle + late > 3.0 * noise {
        Verdict::Growing
    } else {
        Verdict::Inconclusive
    }
}

/// The largest rise that is ignored at this level of memory.
fn threshold(level: f64, negligible_bytes: f64) -> f64 {
    (level * NEGLIGIBLE_SHARE).min(NEGLIGIBLE_BYTES_MAX).max(negligible_bytes)
}

fn steps(points: &[Point]) -> impl Iterator<Item = f64> {
    points.windows(2).map(|pair| pair[1].bytes - pair[0].bytes)
}

/// Estimates noise as the second largest drop between readings. Rises are no measure of noise,
/// since a leak may rise unevenly. The largest drop is skipped, since it may be a single real
/// release.
pub(crate) fn noise(points: &[Point]) -> f64 {
    let mut steps: Vec<f64> = steps(points).collect();
    steps.sort_by(f64::total_cmp);
    steps.get(1).map_or(0.0, |step| (-step).max(0.0))
}

/// Theil and Sen's estimate: the median of the slopes between all pairs.
fn slope(points: &[Point]) -> f64 {
    let pairs = points.iter().enumerate().flat_map(|(at, from)| {
        let later = points[at..].iter().filter(|to| to.seconds > from.seconds);
        later.map(|to| (to.bytes - from.bytes) / (to.seconds - from.seconds))
    });
    median(pairs)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::{Verdict::*, *};

    /// A minute of a process of 300 MB, to which `megabytes` adds at each share of that minute.
    fn evaluate(mut megabytes: impl FnMut(f64) -> f64) -> Trend {
        let point = |at| {
            let share = f64::from(at) / 12.0;
            Point { seconds: 60.0 * share, bytes: 1e6 * (300.0 + megabytes(share)) }
        };
        Trend::of(&(0..12).map(point).collect::<Vec<_>>(), 1e6)
    }

    #[test]
    fn each_shape_gets_its_verdict() {
        type Shape = fn(f64) -> f64;
        let shapes: [(&str, Shape, Verdict); 13] = [
            ("constant", |_| 0.0, Flat),
            ("a trickle", |time| 0.5 * time, Flat),
            ("shrinking", |time| -20.0 * time, Flat),
            ("a line", |time| 5.0 * time, Growing),
            ("stairs", |time| 10.0 * (5.0 * time).floor(), Growing),
            ("a start-up, then a line", |time| (900.0 * time).min(200.0) + 9.0 * time, Growing),
            ("a line that starts late", |time| 50.0 * (time - 0.3).max(0.0), Growing),
            (
                "a line, cut by the exit",
                |time| if time > 0.9 { -300.0 } else { 50.0 * time },
                Growing,
            ),
            ("a cache that fills", |time| 100.0 * time.min(0.55), Plateau),
            ("a cache that fills at once", |time| 900.0 * time.min(0.05), Plateau),
            ("an approach", |time| 100.0 - 100.0 * (-3.0 * time).exp(), Warming),
            (
                "a trickle, then a step",
                |time| time + if time > 0.7 { 5.0 } else { 0.0 },
                Inconclusive,
            ),
            ("one late step", |time| if time > 0.7 { 50.0 } else { 0.0 }, Inconclusive),
        ];
        for (name, shape, verdict) in shapes {
            assert_eq!(evaluate(shape).verdict, verdict, "{name}");
        }
        assert_eq!(Trend::of(&[Point { seconds: 0.0, bytes: 1.0 }; 3], 1e6).verdict, Inconclusive);
    }

    #[test]
    fn a_leak_at_the_detectable_rate_is_detected_and_one_at_half_of_it_is_not() {
        let megabytes = evaluate(|_| 0.0).detectable_bytes_per_min / 1e6;
        assert_eq!(evaluate(|time| megabytes * time).verdict, Growing);
        assert_eq!(evaluate(|time| megabytes / 2.0 * time).verdict, Flat);

        let mut rng = StdRng::seed_from_u64(1);
        let detected = (0..1000).filter(|_| {
            let noise: Vec<f64> = (0..12).map(|_| rng.random_range(0.0..3.0)).collect();
            let noise_at = |time: f64| noise[(12.0 * time).round() as usize];
            let megabytes = evaluate(noise_at).detectable_bytes_per_min / 1e6;
            evaluate(|time| noise_at(time) + megabytes * time).is_growing()
        });
        let detected = detected.count();
        assert!(detected >= 900, "{detected}");
    }

    #[test]
    fn noise_is_rarely_growth_and_does_not_hide_it() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut false_alarms = 0;
        for _ in 0..1000 {
            false_alarms += u32::from(evaluate(|_| rng.random_range(0.0..10.0)).is_growing());
            let leak = evaluate(|time| 200.0 * time + rng.random_range(0.0..10.0));
            assert!(leak.is_growing() && (leak.growth_bytes_per_min / 200e6 - 1.0).abs() < 0.15);
        }
        assert!(false_alarms <= 2, "{false_alarms}");
    }
}

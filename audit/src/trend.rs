//! The verdict on a few levels of memory. There is no I/O here.

use serde::{Serialize, Serializer};

/// A rise counts once it passes this share of the memory, or this size.
const NEGLIGIBLE_SHARE: f64 = 0.002;
const NEGLIGIBLE_BYTES_MAX: f64 = (8 << 20) as f64;
/// Fewer steps up than this may be one-off allocations.
const STEPS_MIN: usize = 3;

/// What memory does over time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    /// It has not risen.
    Flat,
    /// It still rises, but ever more slowly.
    Warming,
    /// It rose, and has stopped.
    Plateau,
    /// It keeps rising.
    Growing,
    /// There is too little to go by, or too much noise.
    #[default]
    Inconclusive,
}

impl Verdict {
    /// Every verdict.
    pub const ALL: [Self; 5] =
        [Self::Flat, Self::Warming, Self::Plateau, Self::Growing, Self::Inconclusive];

    /// Its name in reports and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Flat => "flat",
            Self::Warming => "warming",
            Self::Plateau => "plateau",
            Self::Growing => "growing",
            Self::Inconclusive => "inconclusive",
        }
    }

    /// How many thirds of the window the slope leaves out.
    pub(crate) fn thirds_before_slope(self) -> usize {
        if matches!(self, Self::Warming | Self::Plateau) { 2 } else { 1 }
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// A level of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// When.
    pub seconds: f64,
    /// How much.
    pub bytes: f64,
}

/// A verdict, with its figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Trend {
    /// The verdict.
    pub verdict: Verdict,
    /// The slope of the window's last two thirds, or of its last third once growth slows.
    pub growth_bytes_per_min: f64,
    /// The time that was judged.
    pub window_seconds: f64,
}

impl Trend {
    /// Judges levels that are about evenly spaced in time. It takes four, and does best with a dozen.
    /// A rise of less than `negligible_bytes` is none.
    pub fn of(points: &[Point], negligible_bytes: f64) -> Self {
        let [first, _, _, .., last] = points else { return Self::default() };
        let verdict = verdict(points, negligible_bytes);
        let thirds = verdict.thirds_before_slope();
        Self {
            verdict,
            growth_bytes_per_min: 60.0 * slope(&points[points.len() * thirds / 3..]),
            window_seconds: last.seconds - first.seconds,
        }
    }

    /// Whether the verdict is [`Verdict::Growing`].
    pub fn is_growing(&self) -> bool {
        self.verdict == Verdict::Growing
    }
}

/// Compares the medians of the four quarters, which one stray level does not move.
fn verdict(points: &[Point], negligible_bytes: f64) -> Verdict {
    let count = points.len();
    let quarters = [0, 1, 2, 3].map(|quarter| {
        median(points[quarter * count / 4..(quarter + 1) * count / 4].iter().map(|it| it.bytes))
    });
    let [early, middle, late] = [0, 1, 2].map(|at| quarters[at + 1] - quarters[at]);
    let (level, noise) = (quarters[3], noise(points));
    let negligible = (level * NEGLIGIBLE_SHARE).min(NEGLIGIBLE_BYTES_MAX).max(negligible_bytes);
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

fn steps(points: &[Point]) -> impl Iterator<Item = f64> {
    points.windows(2).map(|pair| pair[1].bytes - pair[0].bytes)
}

/// The second largest fall. A leak never falls, however unevenly it rises, and one fall is an event.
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
    fn judge(mut megabytes: impl FnMut(f64) -> f64) -> Trend {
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
            ("a trickle", |t| 0.5 * t, Flat),
            ("shrinking", |t| -20.0 * t, Flat),
            ("a line", |t| 5.0 * t, Growing),
            ("stairs", |t| 10.0 * (5.0 * t).floor(), Growing),
            ("a start-up, then a line", |t| (900.0 * t).min(200.0) + 9.0 * t, Growing),
            ("a line that starts late", |t| 50.0 * (t - 0.3).max(0.0), Growing),
            ("a line, cut by the exit", |t| if t > 0.9 { -300.0 } else { 50.0 * t }, Growing),
            ("a cache that fills", |t| 100.0 * t.min(0.55), Plateau),
            ("a cache that fills at once", |t| 900.0 * t.min(0.05), Plateau),
            ("an approach", |t| 100.0 - 100.0 * (-3.0 * t).exp(), Warming),
            ("a trickle, then a step", |t| t + if t > 0.7 { 5.0 } else { 0.0 }, Inconclusive),
            ("one late step", |t| if t > 0.7 { 50.0 } else { 0.0 }, Inconclusive),
        ];
        for (name, shape, verdict) in shapes {
            assert_eq!(judge(shape).verdict, verdict, "{name}");
        }
        assert_eq!(Trend::of(&[Point { seconds: 0.0, bytes: 1.0 }; 3], 1e6).verdict, Inconclusive);
    }

    #[test]
    fn noise_is_rarely_growth_and_does_not_hide_it() {
        let (mut rng, mut false_alarms) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..1000 {
            false_alarms += u32::from(judge(|_| rng.random_range(0.0..10.0)).is_growing());
            let leak = judge(|t| 200.0 * t + rng.random_range(0.0..10.0));
            assert!(leak.is_growing() && (leak.growth_bytes_per_min / 200e6 - 1.0).abs() < 0.15);
        }
        assert!(false_alarms <= 2, "{false_alarms}");
    }
}

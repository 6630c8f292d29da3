//! Chooses how many page faults go by for each one that is sampled. There is no I/O here.

/// The period until the rate of faults is known.
const INITIAL_PERIOD: u64 = 17;
const SAMPLES_PER_SECOND: f64 = 1000.0;
/// When records are lost, the lowest allowed period is raised, up to this value.
const FLOOR_MAX: u64 = 64;
/// After this long the period changes anyway, in case a loop of the target's is in step with it.
const ROTATION_SECONDS: f64 = 4.0;

pub(super) struct SamplingPeriod {
    pub(super) current: u64,
    floor: u64,
    rotations: u64,
    changed_at: f64,
    reviewed_at: f64,
}

impl SamplingPeriod {
    pub(super) fn new(now: f64) -> Self {
        Self { current: INITIAL_PERIOD, floor: 1, rotations: 0, changed_at: now, reviewed_at: now }
    }

    /// Takes the counts since the last review. Returns whether the period has changed.
    pub(super) fn review(&mut self, now: f64, faults: u64, lost: u64) -> bool {
        let per_second = (faults + lost) as f64 / (now - self.reviewed_at).max(1e-3);
        self.reviewed_at = now;
        if lost > 0 {
            self.floor = (4 * self.floor).min(FLOOR_MAX);
        }
        let wanted = ((per_second / SAMPLES_PER_SECOND).ceil() as u64).max(self.floor);
        if wanted <= 2 * self.current && now - self.changed_at < ROTATION_SECONDS {
            return false;
        }
        self.rotations += 1;
        self.changed_at = now;
        let is_prime =
            |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
        let skipped = if wanted == 1 { 0 } else { self.rotations as usize % 3 };
        let next = (wanted..).filter(is_prime).nth(skipped).unwrap_or(wanted);
        std::mem::replace(&mut self.current, next) != next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_rate_and_backs_off_from_bursts() {
        let mut period = SamplingPeriod::new(0.0);
        let reviews =
            [(1, 50, 0), (4, 150, 0), (8, 200, 0), (9, 50, 9), (10, 200_000, 0), (14, 800_000, 0)];
        let periods = reviews.map(|(second, faults, lost)| {
            period.review(f64::from(second), faults, lost);
            period.current
        });
        assert_eq!(periods, [17, 1, 1, 5, 223, 227]);
    }
}

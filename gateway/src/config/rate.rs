//! Rates, and the token bucket that keeps to one.

use std::{
    num::NonZeroU32,
    str::FromStr,
    time::{Duration, Instant},
};

/// A number of requests in a period. All of them may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub(crate) count: NonZeroU32,
    pub(crate) period: Duration,
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = text.trim().split_once('/').and_then(|(count, unit)| {
            let seconds = match &*unit.to_lowercase() {
                "s" | "sec" | "second" => 1,
                "min" | "minute" => 60,
                "h" | "hour" => 3600,
                _ => return None,
            };
            Some(Self { count: count.parse().ok()?, period: Duration::from_secs(seconds) })
        });
        rate.ok_or("expected a rate above zero, such as 10/s, 600/min or 1000/h")
    }
}

/// A token bucket, kept as the time at which it is full again.
pub(crate) struct Bucket {
    pub(crate) rate: Rate,
    full_at: Instant,
}

impl Bucket {
    pub(crate) fn full(rate: Rate) -> Self {
        Self { rate, full_at: Instant::now() }
    }

    /// Takes one request, or says how long until it could.
    pub(crate) fn take(&mut self, now: Instant) -> Result<(), Duration> {
        let full_at = self.full_at.max(now) + self.rate.period / self.rate.count.get();
        match (full_at - now).checked_sub(self.rate.period) {
            Some(wait) if !wait.is_zero() => return Err(wait),
            _ => self.full_at = full_at,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_one_for_each_share_of_the_period() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut bucket = Bucket { rate: "3/min".parse().unwrap(), full_at: start };
        let taken = [0, 0, 0, 0, 19, 20, 20].map(|at| bucket.take(start + at * second).err());
        assert_eq!(taken, [0, 0, 0, 20, 1, 0, 20].map(|wait| (wait > 0).then(|| wait * second)));
        assert_eq!((0..9).filter(|_| bucket.take(start + 9999 * second).is_ok()).count(), 3);
    }
}

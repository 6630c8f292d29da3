//! Tells a slow pair of workers from the others, for `top` and `doctor`.

use kvgate_gateway::engines::TransferCounts;

/// A pair is slow if its transfers take this many times as long as at the usual rate, and each also
/// [`EXCESS_SECONDS`] longer. The time of a small transfer is mostly overhead and noise.
const FACTOR: f64 = 4.0;
const EXCESS_SECONDS: f64 = 0.02;

/// Bytes a second, counting only the time in which transfers ran.
pub(crate) fn rate_of(counts: TransferCounts) -> Option<f64> {
    (counts.bytes > 0 && counts.seconds > 0.0).then(|| counts.bytes as f64 / counts.seconds)
}

/// The upper quartile, since one worker's bad port can slow half of the pairs.
pub(crate) fn usual_rate(pairs: impl Iterator<Item = TransferCounts>) -> Option<f64> {
    let mut rates = Vec::from_iter(pairs.filter_map(rate_of));
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() * 3 / 4).copied()
}

pub(crate) fn is_slow(counts: TransferCounts, usual_rate: f64) -> bool {
    let usual_seconds = counts.bytes as f64 / usual_rate;
    counts.seconds > usual_seconds * FACTOR
        && counts.seconds - usual_seconds > EXCESS_SECONDS * counts.ok as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow<const N: usize>(millis: [u32; N]) -> [bool; N] {
        let pairs = millis.map(|millis| TransferCounts {
            ok: 1,
            failed: 0,
            bytes: 1 << 20,
            seconds: f64::from(millis) / 1e3,
        });
        let usual = usual_rate(pairs.into_iter()).unwrap();
        pairs.map(|pair| is_slow(pair, usual))
    }

    #[test]
    fn a_pair_is_slow_only_by_a_large_factor_and_a_noticeable_time() {
        assert_eq!(slow([900]), [false]);
        assert_eq!(slow([10, 50, 50]), [false, true, true]);
        assert_eq!(slow([100, 300]), [false, false]);
        assert_eq!(slow([1, 15]), [false, false]);
    }
}

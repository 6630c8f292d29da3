//! How fast workers have been lately.

use std::time::Duration;

use crate::ids::Time;

/// Each new sample multiplies the weight of the earlier samples by this.
const DECAY: f64 = 0.95;
/// A speed is not trusted before about this many samples.
const WEIGHT_MIN: f64 = 4.0;
const OUTLIER_FACTOR: f64 = 4.0;

#[derive(Default)]
pub(crate) struct Pace {
    /// When a prefill worker last finished a prompt.
    pub(crate) last_prefilled: Time,
    /// A decode worker's time for each token. It follows a rise at once, and a fall slowly.
    pub(crate) token_time: Option<Duration>,
    /// Until when a decode worker is expected to compute prompts.
    pub(crate) computes_until: Time,
    /// Until when it gets no new request, because it is computing a long prompt.
    pub(crate) reserved_until: Time,
}

impl Pace {
    pub(crate) fn on_token_time(&mut self, time: Duration) {
        self.token_time =
            Some(time.max(self.token_time.map_or(time, |earlier| (earlier + time) / 2)));
    }
}

/// What a pool has learnt from its prefill workers' replies.
#[derive(Default)]
pub(crate) struct PrefillModel {
    /// The seconds for each token that is computed. Time behind other replicas' prompts counts too.
    pub(crate) speed: Ratio,
    /// The seconds until a reply, divided by the request's own tokens plus the estimated tokens
    /// ahead of it.
    pub(crate) latency: Ratio,
    /// The tokens that are computed for each request.
    pub(crate) size: Ratio,
}

/// The ratio of two sums, in which later samples weigh more.
#[derive(Default)]
pub(crate) struct Ratio {
    numerator: f64,
    denominator: f64,
    weight: f64,
}

impl Ratio {
    pub(crate) fn add(&mut self, numerator: f64, denominator: u64) {
        self.numerator = self.numerator * DECAY + numerator;
        self.denominator = self.denominator * DECAY + denominator as f64;
        self.weight = self.weight * DECAY + 1.0;
    }

    /// For samples with a heavy tail: caps the sample at [`OUTLIER_FACTOR`] times the current
    /// ratio.
    pub(crate) fn add_capped(&mut self, numerator: f64, denominator: u64) {
        let cap = self.get().map_or(f64::MAX, |ratio| OUTLIER_FACTOR * ratio * denominator as f64);
        self.add(numerator.min(cap), denominator);
    }

    pub(crate) fn get(&self) -> Option<f64> {
        (self.weight >= WEIGHT_MIN && self.numerator > 0.0)
            .then(|| self.numerator / self.denominator)
    }
}

//! How fast workers have been lately.

use std::time::Duration;

use crate::ids::Time;

/// The weight that all earlier samples keep at each new one.
const DECAY: f64 = 0.95;
/// A speed is not trusted before about this many samples.
const WEIGHT_MIN: f64 = 4.0;

#[derive(Default)]
pub(crate) struct Pace {
    /// When a prefill worker last finished a prompt.
    pub(crate) last_prefilled: Time,
    /// A decode worker's time for each token. It follows a rise at once, and a fall slowly.
    pub(crate) token_time: Option<Duration>,
    /// Until when a decode worker is expected to compute prompts.
    pub(crate) computes_until: Time,
    /// Until when it gets no other request because of that.
    pub(crate) reserved_until: Time,
}

impl Pace {
    pub(crate) fn on_token_time(&mut self, time: Duration) {
        self.token_time =
            Some(time.max(self.token_time.map_or(time, |earlier| (earlier + time) / 2)));
    }
}

/// How long a pool's prefill workers take for a token. Time behind other replicas' prompts counts too.
#[derive(Default)]
pub(crate) struct PrefillSpeed {
    seconds: f64,
    tokens: f64,
    weight: f64,
}

impl PrefillSpeed {
    pub(crate) fn add(&mut self, tokens: u64, time: Duration) {
        self.seconds = self.seconds * DECAY + time.as_secs_f64();
        self.tokens = self.tokens * DECAY + tokens as f64;
        self.weight = self.weight * DECAY + 1.0;
    }

    pub(crate) fn seconds_per_token(&self) -> Option<f64> {
        (self.weight >= WEIGHT_MIN).then(|| self.seconds / self.tokens)
    }
}

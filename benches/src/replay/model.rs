//! The sizes and speeds of modelled workers.

use std::time::Duration;

/// The workers' sizes and speeds.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// The uncached tokens that a worker computes in a second, at the start of a prompt.
    pub prefill_tokens_per_s: f64,
    /// What a prompt takes besides that, however short it is.
    pub prefill_overhead: Duration,
    /// After this many tokens of context, attention makes a token cost twice as much. By default it
    /// costs nothing.
    pub attention_tokens: Option<u64>,
    /// The most prompt tokens in one step of a worker that also generates. By default a step takes
    /// a whole prompt.
    pub chunk_tokens: Option<u64>,
    /// The size of a prefill or regular worker's prefix cache. By default there is no limit.
    pub cache_tokens: Option<u64>,
    /// The size of a decode worker's prefix cache.
    pub decode_cache_tokens: u64,
    /// The most KV that a worker's running sequences may hold. By default there is no limit.
    pub kv_tokens: Option<u64>,
    /// The tokens whose KV goes to decode in a second, for each request by itself.
    pub transfer_tokens_per_s: f64,
    /// One step of decode, for all its sequences together, if they hold no KV.
    pub step: Duration,
    /// What each million tokens of their KV add to it.
    pub step_per_million_tokens: Duration,
}

impl Model {
    /// The time for a prompt of `tokens`, of which the first `cached` are there.
    pub(super) fn prefill_time(&self, cached: u64, tokens: u64) -> Duration {
        let mean_context = (cached + tokens) as f64 / 2.0;
        let attention =
            self.attention_tokens.map_or(0.0, |doubling| mean_context / doubling as f64);
        let seconds = (tokens - cached) as f64 * (1.0 + attention) / self.prefill_tokens_per_s;
        self.prefill_overhead.saturating_add(Duration::from_secs_f64(seconds))
    }

    pub(super) fn transfer_time(&self, tokens: u64) -> Duration {
        Duration::from_secs_f64(tokens as f64 / self.transfer_tokens_per_s)
    }

    pub(super) fn step_time(&self, tokens_held: u64) -> Duration {
        self.step + self.step_per_million_tokens.mul_f64(tokens_held as f64 / 1e6)
    }
}

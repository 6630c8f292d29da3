//! How much of the recent work each worker was given. Queues show that only while they are long.

use std::collections::HashMap;

/// All is halved whenever each worker has had about this many requests.
const HALF_LIFE: usize = 256;
/// A worker is over its share from this many tenths of the mean on.
const TENTHS_MAX: u64 = 11;
/// In tokens. Less than this is chance, and no reason for replicas to disagree.
const SLACK: u64 = 16_384;

#[derive(Default)]
pub(super) struct Shares {
    /// By each worker's tag.
    tokens: HashMap<u32, u64>,
    total: u64,
    requests: usize,
}

impl Shares {
    pub(super) fn is_over(&self, worker: u32, workers: usize) -> bool {
        let allowed = self.total / workers as u64 * TENTHS_MAX / 10 + SLACK;
        self.tokens.get(&worker).is_some_and(|&tokens| tokens > allowed)
    }

    pub(super) fn add(&mut self, worker: u32, tokens: u64, workers: usize) {
        *self.tokens.entry(worker).or_default() += tokens;
        (self.total, self.requests) = (self.total + tokens, self.requests + 1);
        if self.requests >= HALF_LIFE * workers {
            // A worker that has left goes this way too.
            self.tokens.retain(|_, tokens| {
                *tokens /= 2;
                *tokens > 0
            });
            (self.total, self.requests) = (self.tokens.values().sum(), 0);
        }
    }
}

//! How much of the recent work each worker was given. Loads show that only while queues are long.

use std::collections::HashMap;

/// All counts are halved whenever each worker has had about this many requests.
const HALF_LIFE: usize = 256;
/// A worker is over its share when it has had more than this percentage of the mean.
const PERCENT_MAX: u64 = 110;
/// In tokens. A smaller excess is chance, and no reason for replicas to disagree.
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
        let allowed = self.total / workers as u64 * PERCENT_MAX / 100 + SLACK;
        self.tokens.get(&worker).is_some_and(|&tokens| tokens > allowed)
    }

    pub(super) fn add(&mut self, worker: u32, tokens: u64, workers: usize) {
        *self.tokens.entry(worker).or_default() += tokens;
        self.total += tokens;
        self.requests += 1;
        if self.requests >= HALF_LIFE * workers {
            // The count of a worker that has left falls to zero this way, and is dropped.
            self.tokens.retain(|_, tokens| {
                *tokens /= 2;
                *tokens > 0
            });
            self.total = self.tokens.values().sum();
            self.requests = 0;
        }
    }
}

//! What a modelled worker caches, and how long it takes.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use super::{Tally, trace::BLOCK_TOKENS};

/// The workers' sizes and speeds.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// The uncached tokens that a prefill worker computes in a second, one prompt at a time.
    pub prefill_tokens_per_s: f64,
    /// The size of its cache. By default there is no limit.
    pub cache_tokens: Option<u64>,
    /// The tokens whose KV goes to decode in a second, for each request by itself.
    pub transfer_tokens_per_s: f64,
    /// One step of decode, for all its sequences together, if they hold no KV.
    pub step: Duration,
    /// What each million tokens of their KV add to it.
    pub step_per_million_tokens: Duration,
}

impl Model {
    pub(super) fn transfer_time(&self, tokens: u64) -> Duration {
        Duration::from_secs_f64(tokens as f64 / self.transfer_tokens_per_s)
    }

    pub(super) fn step_time(&self, tokens_held: u64) -> Duration {
        self.step + self.step_per_million_tokens.mul_f64(tokens_held as f64 / 1e6)
    }
}

/// A prefill worker's cache, which drops the block that was used longest ago.
pub(super) struct Prefill {
    model: Model,
    last_use: HashMap<u64, u64>,
    by_use: BTreeMap<u64, u64>,
    uses: u64,
    pub(super) tally: Tally,
}

impl Prefill {
    pub(super) fn new(model: Model) -> Self {
        Self {
            model,
            last_use: HashMap::new(),
            by_use: BTreeMap::new(),
            uses: 0,
            tally: Tally::default(),
        }
    }

    pub(super) fn hits(&self, blocks: &[u64]) -> usize {
        blocks.iter().take_while(|block| self.last_use.contains_key(block)).count()
    }

    /// Counts a prompt. Returns its cached tokens, and the time for the rest.
    pub(super) fn begin(&mut self, blocks: &[u64], tokens: u64) -> (u64, Duration) {
        let hits = self.hits(blocks);
        let cached = tokens.min(hits as u64 * BLOCK_TOKENS);
        self.tally.blocks += blocks.len();
        self.tally.hits += hits;
        self.tally.uncached_tokens += tokens - cached;
        (
            cached,
            Duration::from_secs_f64((tokens - cached) as f64 / self.model.prefill_tokens_per_s),
        )
    }

    pub(super) fn store(&mut self, blocks: &[u64]) {
        // From the end, so that a prompt's end goes before its beginning, as in vLLM.
        for &block in blocks.iter().rev() {
            self.uses += 1;
            self.last_use.insert(block, self.uses).and_then(|earlier| self.by_use.remove(&earlier));
            self.by_use.insert(self.uses, block);
        }
        let room = self.model.cache_tokens.map_or(u64::MAX, |tokens| tokens / BLOCK_TOKENS);
        while self.by_use.len() as u64 > room
            && let Some((_, block)) = self.by_use.pop_first()
        {
            self.last_use.remove(&block);
        }
    }
}

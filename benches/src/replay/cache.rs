//! A modelled worker's prefix cache, which drops the block that was used longest ago.

use std::collections::{BTreeMap, HashMap};

use super::report::Tally;

#[derive(Default)]
pub(super) struct PrefixCache {
    block_tokens: u64,
    blocks_max: u64,
    last_use: HashMap<u64, u64>,
    by_use: BTreeMap<u64, u64>,
    uses: u64,
    pub(super) tally: Tally,
}

impl PrefixCache {
    pub(super) fn new(tokens: Option<u64>, block_tokens: u64) -> Self {
        let blocks_max = tokens.map_or(u64::MAX, |tokens| tokens / block_tokens);
        Self { block_tokens, blocks_max, ..Self::default() }
    }

    fn hits(&self, blocks: &[u64]) -> usize {
        // A prompt's end is evicted before its beginning, so its cached blocks form a prefix.
        blocks.partition_point(|block| self.last_use.contains_key(block))
    }

    /// How many of a prompt's `tokens` are cached.
    pub(super) fn cached(&self, blocks: &[u64], tokens: u64) -> u64 {
        tokens.min(self.hits(blocks) as u64 * self.block_tokens)
    }

    /// [`Self::cached`], for a prompt that the worker now computes. It adds the prompt to the
    /// tally.
    pub(super) fn begin(&mut self, blocks: &[u64], tokens: u64) -> u64 {
        let cached = self.cached(blocks, tokens);
        self.tally.blocks += blocks.len();
        self.tally.hits += self.hits(blocks);
        self.tally.uncached_tokens += tokens - cached;
        cached
    }

    /// The tokens that a decode worker has to fetch of a prompt, which count in its tally.
    pub(super) fn begin_transfer(&mut self, blocks: &[u64], tokens: u64) -> u64 {
        let lacking = tokens - self.cached(blocks, tokens);
        self.tally.fetched_tokens += lacking;
        lacking
    }

    pub(super) fn store(&mut self, blocks: &[u64]) {
        if self.blocks_max == 0 {
            return;
        }
        // From the end, so that a prompt's end goes before its beginning, as in vLLM.
        for &block in blocks.iter().rev() {
            self.uses += 1;
            self.last_use.insert(block, self.uses).and_then(|earlier| self.by_use.remove(&earlier));
            self.by_use.insert(self.uses, block);
        }
        while self.by_use.len() as u64 > self.blocks_max
            && let Some((_, block)) = self.by_use.pop_first()
        {
            self.last_use.remove(&block);
        }
    }
}

//! Which workers were sent which prefixes of prompts, and how often each prefix is asked for.

use rustc_hash::FxHashMap;

use crate::prompt::{Block, Prompt};

/// How many of a block's latest holders are remembered. Only common blocks have more holders than
/// that.
const HOLDERS_MAX: usize = 4;
/// The use counts are halved each time the index has recorded this many requests per target.
const HALF_LIFE: usize = 32;
/// A shared prefix with this use count is common: every worker is assumed to have it. With N
/// targets, a prefix reaches the count if more than about 1 in 4N requests have it.
const USES_IF_COMMON: u16 = 16;
/// A block's variety counts the different ways in which prompts continue after it. From this value
/// on, the prefix is taken to be shared by several conversations. A single conversation has some
/// variety too, from edited or retried turns.
const VARIETY_IF_SHARED: u8 = 8;
/// The variety that each new successor block adds. A prompt that ends before its next block adds 1,
/// unless it is long enough to be the next turn of the last prompt that ended there.
const VARIETY_OF_BRANCH: u8 = 2;
/// A conversation grows by at least this many tokens in a turn.
const TURN_TOKENS_MIN: u16 = 4;
/// The index is sharded into tables of this many slots, so that growing or clearing a table is
/// quick.
const TABLE_PLACES: usize = 2048;
/// A block is forgotten once its latest holder has received this many times its cache's capacity in
/// new blocks. One turnover would evict the block, but token counts are estimates, and an engine
/// may have a second tier of cache.
const TURNOVERS_MAX: u8 = 4;
/// A sweep ends after about this many entries, since requests wait for it.
const SWEPT_ENTRIES_MAX: usize = 1 << 15;

#[derive(Clone, Copy, Default)]
struct Entry {
    /// The latest first.
    holders: [u32; HOLDERS_MAX],
    uses: u16,
    /// The epoch in which `uses` was last updated.
    epoch: u16,
    /// The tokens after this block in the latest prompt that had no further block.
    tail: u16,
    variety: u8,
    /// The latest holder's [`Cache::turnovers`] when it got the block.
    turnovers: u8,
}

/// Estimates evictions from a target's cache, by counting the new tokens sent there.
#[derive(Clone, Copy, Default)]
struct Cache {
    capacity_tokens: u64,
    /// How many times the new tokens have added up to the cache's capacity. It wraps around.
    turnovers: u8,
    /// The new tokens since the last turnover.
    new_tokens: u64,
}

/// By the targets' tags. A target whose capacity is unknown is not in it.
type Caches = FxHashMap<u32, Cache>;

impl Entry {
    fn uses_at(self, epoch: u16) -> u16 {
        self.uses.checked_shr(epoch.wrapping_sub(self.epoch).into()).unwrap_or(0)
    }

    fn is_evicted(&self, caches: &Caches) -> bool {
        let cache = caches.get(&self.holders[0]);
        cache.is_some_and(|cache| cache.turnovers.wrapping_sub(self.turnovers) > TURNOVERS_MAX)
    }
}

/// What the index knows of one prompt.
#[derive(Default)]
pub(crate) struct Match {
    /// The number of leading blocks that several conversations share.
    pub(super) shared: usize,
    /// Of those, the number that are asked for so often that every worker should have them.
    pub(super) common: usize,
    /// Workers by their tags, with how many tokens each was sent, if that goes beyond the common blocks.
    pub(super) holders: Vec<(u32, u64)>,
}

impl Match {
    /// The first block after the shared ones. Its hash identifies the conversation.
    pub(crate) fn anchor(&self, blocks: &[Block]) -> Option<Block> {
        blocks.get(self.shared).copied()
    }
}

/// One generation of one shard.
#[derive(Clone, Default)]
struct Table {
    generation: usize,
    entries: FxHashMap<u64, Entry>,
}

impl Table {
    /// Drops the evicted blocks, and sizes the table for 1.5 times the remaining entries.
    fn forget_evicted(&mut self, caches: &Caches, entries_max: usize) {
        let kept = || self.entries.iter().filter(|(_, entry)| !entry.is_evicted(caches));
        let count = kept().count();
        if count < self.entries.len() {
            let room = (count + count / 2).min(entries_max);
            let mut entries = FxHashMap::with_capacity_and_hasher(room, Default::default());
            entries.extend(kept());
            self.entries = entries;
        }
    }
}

/// Maps the hash of each prefix to the targets that were sent it. It forgets the blocks that their
/// holders must have evicted.
///
/// Two generations also bound its size, for caches that are large or of unknown size. When a table
/// of the young generation is full, the old generation is dropped, with every block that was not
/// used again. A dropped table is cleared when it is next written or swept.
pub(crate) struct PrefixIndex {
    /// Each shard's tables for the even and the odd generation.
    shards: Vec<[Table; 2]>,
    generation: usize,
    /// Spreads the hashes, so that clients cannot aim at one table. It is odd.
    multiplier: u64,
    table_entries_max: usize,
    /// How many targets share the index, in all pools.
    pub(crate) targets: usize,
    epoch: u16,
    requests_in_epoch: usize,
    caches: Caches,
    next_swept: usize,
}

impl PrefixIndex {
    pub(crate) fn new(bytes_max: usize, seed: u64) -> Self {
        // Each generation gets a third, which leaves room for what the allocator keeps as tables grow.
        let places = (bytes_max / 3 / (size_of::<(u64, Entry)>() + 1)).clamp(8, 1 << 28);
        // A hash table has a power of two of slots, and a load factor of 7/8.
        let table_places = TABLE_PLACES.min(1 << places.ilog2());
        Self {
            shards: vec![Default::default(); places / table_places],
            generation: 1,
            multiplier: seed | 1,
            table_entries_max: table_places / 8 * 7,
            targets: 1,
            epoch: 0,
            requests_in_epoch: 0,
            caches: Caches::default(),
            next_swept: 0,
        }
    }

    /// Takes the capacity of each target's cache, in tokens, and frees some of what is forgotten.
    pub(crate) fn sweep(&mut self, capacities: impl Iterator<Item = (u32, u64)>) {
        let caches = capacities.map(|(tag, capacity_tokens)| {
            (tag, Cache { capacity_tokens, ..self.caches.get(&tag).copied().unwrap_or_default() })
        });
        self.caches = caches.collect();
        let mut swept = 0;
        for _ in 0..self.shards.len() {
            self.next_swept = (self.next_swept + 1) % self.shards.len();
            for table in &mut self.shards[self.next_swept] {
                swept += table.entries.len();
                if table.generation + 1 < self.generation {
                    table.entries = FxHashMap::default();
                }
                table.forget_evicted(&self.caches, self.table_entries_max);
            }
            if swept >= SWEPT_ENTRIES_MAX {
                break;
            }
        }
    }

    fn shard_of(&self, hash: u64) -> usize {
        (hash.wrapping_mul(self.multiplier) >> 32) as usize % self.shards.len()
    }

    fn get(&self, hash: u64) -> Option<&Entry> {
        let tables = &self.shards[self.shard_of(hash)];
        [self.generation, self.generation - 1].into_iter().find_map(|generation| {
            let table = &tables[generation % 2];
            table.entries.get(&hash).filter(|_| table.generation == generation)
        })
    }

    fn put(&mut self, hash: u64, entry: Entry) {
        let shard = self.shard_of(hash);
        let table = &mut self.shards[shard][self.generation % 2];
        if std::mem::replace(&mut table.generation, self.generation) != self.generation {
            table.entries.clear();
        }
        // A table grows only for blocks that may still be cached.
        if table.entries.len() == table.entries.capacity() && !table.entries.contains_key(&hash) {
            table.forget_evicted(&self.caches, self.table_entries_max);
        }
        table.entries.insert(hash, entry);
        self.generation += usize::from(table.entries.len() >= self.table_entries_max);
    }

    fn known<'a>(&'a self, blocks: &'a [Block]) -> impl Iterator<Item = (&'a Block, &'a Entry)> {
        blocks.iter().map_while(|block| Some((block, self.get(block.hash)?)))
    }

    pub(crate) fn look_up(&self, blocks: &[Block], found: &mut Match) {
        found.shared = 0;
        found.common = 0;
        found.holders.clear();
        for ((block, entry), depth) in self.known(blocks).zip(1..) {
            if entry.variety >= VARIETY_IF_SHARED {
                found.shared = depth;
                if entry.uses_at(self.epoch) >= USES_IF_COMMON {
                    found.common = depth;
                    found.holders.clear();
                    continue;
                }
            }
            for &holder in entry.holders.iter().take_while(|&&holder| holder != 0) {
                match found.holders.iter_mut().find(|(known, _)| *known == holder) {
                    Some((_, tokens)) => *tokens = block.end,
                    None => found.holders.push((holder, block.end)),
                }
            }
        }
    }

    /// The target that last got the longest known prefix, unless conversations share that prefix.
    pub(crate) fn deepest_holder(&self, blocks: &[Block]) -> Option<u32> {
        let (_, deepest) =
            self.known(blocks).last().filter(|(_, entry)| entry.variety < VARIETY_IF_SHARED)?;
        Some(deepest.holders[0])
    }

    /// Notes that a prompt goes to `holder`.
    pub(crate) fn record(&mut self, prompt: &Prompt, holder: u32) {
        self.requests_in_epoch += 1;
        if self.requests_in_epoch >= HALF_LIFE * self.targets {
            self.epoch = self.epoch.wrapping_add(1);
            self.requests_in_epoch = 0;
        }
        let turnovers = self.caches.get(&holder).map_or(0, |cache| cache.turnovers);
        let mut held_tokens = 0;
        let mut is_next_known = None;
        // Go backwards, so that each block knows whether its successor is new.
        for block in prompt.blocks.iter().rev() {
            let mut entry = self.get(block.hash).copied().unwrap_or_default();
            let variety = match is_next_known.replace(entry.uses > 0) {
                Some(true) => 0,
                Some(false) => VARIETY_OF_BRANCH,
                None => {
                    let tail =
                        prompt.tokens.saturating_sub(block.end).try_into().unwrap_or(u16::MAX);
                    let earlier = std::mem::replace(&mut entry.tail, tail);
                    u8::from(entry.uses > 0 && tail.saturating_sub(earlier) < TURN_TOKENS_MIN)
                }
            };
            entry.variety = entry.variety.saturating_add(variety);
            entry.uses = entry.uses_at(self.epoch).saturating_add(1);
            entry.epoch = self.epoch;
            let place = entry.holders.iter().position(|&known| known == holder);
            held_tokens = held_tokens.max(place.map_or(0, |_| block.end));
            entry.turnovers = turnovers;
            entry.holders[..=place.unwrap_or(HOLDERS_MAX - 1)].rotate_right(1);
            entry.holders[0] = holder;
            self.put(block.hash, entry);
        }
        if let Some((cache, last)) = self.caches.get_mut(&holder).zip(prompt.blocks.last()) {
            cache.new_tokens =
                cache.new_tokens.saturating_add(last.end.saturating_sub(held_tokens));
            if cache.new_tokens >= cache.capacity_tokens {
                cache.new_tokens = 0;
                cache.turnovers = cache.turnovers.wrapping_add(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_forgets_only_what_a_holder_must_have_evicted() {
        let mut index = PrefixIndex::new(64 << 20, 0x9e37_79b9_7f4a_7c15);
        let capacities = [(3, 64_000), (5, 64_000)];
        index.sweep(capacities.into_iter());
        let block = |hash| Prompt { tokens: 64, blocks: vec![Block { hash, end: 64 }] };
        let [in_use, at_quiet_holder, at_unknown_holder] = [1 << 40, 2 << 40, 3 << 40];
        index.record(&block(at_quiet_holder), 5);
        index.record(&block(at_unknown_holder), 7);
        for hash in 0..100_000 {
            index.record(&block(hash), 3);
            if hash % 900 == 0 {
                index.record(&block(in_use), 3);
            }
            // A prompt that its holder has already evicts nothing.
            index.record(&block(4 << 40), 5);
            index.record(&block(hash % 10 + (5 << 40)), 7);
        }
        let places = |index: &PrefixIndex| -> usize {
            index.shards.iter().flatten().map(|table| table.entries.capacity()).sum()
        };
        assert!(places(&index) < 20_000, "{}", places(&index));
        index.sweep(capacities.into_iter());
        let is_known = |hash| index.get(hash).is_some();
        assert!([in_use, at_quiet_holder, at_unknown_holder].into_iter().all(is_known));
        assert!((96_100..100_000).all(is_known) && !(0..94_900).any(is_known));
    }

    #[test]
    fn it_keeps_to_its_size_and_keeps_what_is_in_use() {
        let mut index = PrefixIndex::new(1 << 20, 0x9e37_79b9_7f4a_7c15);
        index.targets = 1000;
        let block = |hash| Prompt { tokens: 64, blocks: vec![Block { hash, end: 64 }] };
        for hash in 1..50_000 {
            index.record(&block(hash), 3);
            if hash % 400 == 1 {
                index.record(&block(0), 5);
            }
            let tables = index.shards.iter().flatten();
            let places: usize = tables.map(|table| table.entries.capacity() * 8 / 7).sum();
            assert!(places * (size_of::<(u64, Entry)>() + 1) <= 1 << 20);
        }
        let holder = |hash| index.get(hash).map(|entry| entry.holders[0]);
        assert_eq!([0, 1, 49_999].map(holder), [Some(5), None, Some(3)]);
    }
}

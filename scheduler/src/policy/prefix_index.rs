//! Which workers were sent which prefixes of prompts, and how often each prefix is asked for.

use std::collections::HashMap;

use crate::prompt::Block;

/// The index remembers the last few workers that got a block. More have it only if it is common.
const HOLDERS_MAX: usize = 4;
/// The counts of use are halved whenever each worker has had about this many requests.
const HALF_LIFE: usize = 32;
/// A prefix reaches this count if it is in over a quarter of one worker's fair share of all requests.
const USES_IF_COMMON: u16 = 16;
/// A prefix with this many different continuations belongs to no one conversation. A conversation
/// has a few too, where a turn was edited or tried again.
const BRANCHES_IF_SHARED: u8 = 4;

/// Enough of a target's key to find it again. It is never 0, which marks an empty place.
pub(super) fn tag(key: u64) -> u32 {
    key as u32 | 1
}

#[derive(Clone, Copy, Default)]
struct Entry {
    /// The latest first.
    holders: [u32; HOLDERS_MAX],
    uses: u16,
    /// The epoch in which `uses` was last updated.
    epoch: u16,
    /// How many different blocks have followed it.
    branches: u8,
}

impl Entry {
    fn uses_at(self, epoch: u16) -> u16 {
        self.uses.checked_shr(epoch.wrapping_sub(self.epoch).into()).unwrap_or(0)
    }
}

/// What the index knows of one prompt.
#[derive(Default)]
pub(super) struct Match {
    /// The number of leading blocks that several conversations share.
    pub(super) shared: usize,
    /// Of those, the number that are asked for so often that every worker should have them.
    pub(super) common: usize,
    /// Workers by [`tag`], with how many tokens each was sent, if that goes beyond the common blocks.
    pub(super) holders: Vec<(u32, u64)>,
}

/// It has two generations. When the young one is full the old one is dropped, and with it every
/// block that was not used again.
pub(crate) struct PrefixIndex {
    young: HashMap<u64, Entry>,
    old: HashMap<u64, Entry>,
    entries_max: usize,
    /// How many targets share the index, in all pools.
    targets: usize,
    epoch: u16,
    requests_in_epoch: usize,
}

impl PrefixIndex {
    pub(crate) fn new(bytes_max: usize) -> Self {
        // A table has a power of two of places, and fills 7 in 8. There are two tables, and half
        // of one more while the young one grows.
        let places = (bytes_max * 2 / 5 / (size_of::<(u64, Entry)>() + 1)).max(8);
        Self {
            young: HashMap::new(),
            old: HashMap::new(),
            entries_max: (1 << places.ilog2()) / 8 * 7,
            targets: 1,
            epoch: 0,
            requests_in_epoch: 0,
        }
    }

    pub(crate) fn set_targets(&mut self, targets: usize) {
        self.targets = targets;
    }

    fn known<'a>(&'a self, blocks: &'a [Block]) -> impl Iterator<Item = (&'a Block, &'a Entry)> {
        blocks.iter().map_while(|block| {
            Some((block, self.young.get(&block.hash).or_else(|| self.old.get(&block.hash))?))
        })
    }

    pub(super) fn look_up(&self, blocks: &[Block], found: &mut Match) {
        found.shared = 0;
        found.common = 0;
        found.holders.clear();
        for ((block, entry), depth) in self.known(blocks).zip(1..) {
            if entry.branches >= BRANCHES_IF_SHARED {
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
            self.known(blocks).last().filter(|(_, entry)| entry.branches < BRANCHES_IF_SHARED)?;
        Some(deepest.holders[0])
    }

    /// Notes that a prompt goes to `holder`.
    pub(super) fn record(&mut self, blocks: &[Block], holder: u32) {
        self.requests_in_epoch += 1;
        if self.requests_in_epoch >= HALF_LIFE * self.targets {
            self.epoch = self.epoch.wrapping_add(1);
            self.requests_in_epoch = 0;
        }
        let mut is_known = true;
        // From the end, so that each block learns whether the one after it is new.
        for block in blocks.iter().rev() {
            if self.young.len() >= self.entries_max {
                self.old = std::mem::take(&mut self.young);
            }
            let earlier = || self.old.get(&block.hash).copied().unwrap_or_default();
            let entry = self.young.entry(block.hash).or_insert_with(earlier);
            let is_next_known = std::mem::replace(&mut is_known, entry.uses > 0);
            entry.branches = entry.branches.saturating_add((!is_next_known).into());
            entry.uses = entry.uses_at(self.epoch).saturating_add(1);
            entry.epoch = self.epoch;
            let place = entry.holders.iter().position(|&known| known == holder);
            entry.holders[..=place.unwrap_or(HOLDERS_MAX - 1)].rotate_right(1);
            entry.holders[0] = holder;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_to_its_size_and_keeps_what_is_in_use() {
        let mut index = PrefixIndex::new(64 << 10);
        index.set_targets(1000);
        let block = |hash| [Block { hash, end: 64 }];
        for hash in 1..20_000 {
            index.record(&block(hash), 3);
            if hash % 400 == 1 {
                index.record(&block(0), 5);
            }
            let places = (index.young.capacity() + index.old.capacity()) * 8 / 7;
            assert!(places * (size_of::<(u64, Entry)>() + 1) <= 64 << 10);
        }
        let look_up = |hash| {
            let mut found = Match::default();
            index.look_up(&block(hash), &mut found);
            found
        };
        assert_eq!(look_up(0).holders, [(5, 64)]);
        assert_eq!(look_up(1).holders, []);
        assert_eq!(look_up(19_999).holders, [(3, 64)]);
    }
}

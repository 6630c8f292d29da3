//! Which workers were sent which beginnings of prompts, and how often each is asked for.

use std::collections::HashMap;

use super::query::Block;

/// The last workers that got a block. More than these have it only if it is common.
const HOLDERS_MAX: usize = 4;
/// Counts of use are halved whenever each worker has had about this many requests.
const HALF_LIFE: usize = 32;
/// Reached by a prefix that is in over half of one worker's fair share of all requests.
const USES_IF_COMMON: u16 = 32;
/// So many do if a worker that has it is over its share, as with a system prompt that is new.
const USES_IF_CROWDED: u16 = 8;

/// Enough of a worker's key to find it again. It is never 0, which marks a free place.
pub(super) fn tag(key: u64) -> u32 {
    key as u32 | 1
}

#[derive(Clone, Copy, Default)]
struct Entry {
    /// The latest first.
    holders: [u32; HOLDERS_MAX],
    uses: u16,
    /// When `uses` was last right.
    epoch: u16,
}

impl Entry {
    fn uses_at(self, epoch: u16) -> u16 {
        self.uses.checked_shr(epoch.wrapping_sub(self.epoch).into()).unwrap_or(0)
    }
}

/// What the index knows of one prompt.
#[derive(Default)]
pub(super) struct Match {
    /// The leading blocks that so many requests share that every worker should have them.
    pub(super) common: usize,
    /// Workers by [`tag`], with how many tokens each was sent, if that goes beyond those blocks.
    pub(super) holders: Vec<(u32, u64)>,
}

/// Two generations: when the young one is full the old one goes, with all that was not used again.
pub(super) struct PrefixIndex {
    young: HashMap<u64, Entry>,
    old: HashMap<u64, Entry>,
    entries_max: usize,
    epoch: u16,
    requests_in_epoch: usize,
}

impl PrefixIndex {
    pub(super) fn new(bytes_max: usize) -> Self {
        // A table has a power of two of places, and fills 7 in 8. There are two, and a half more
        // while the young one grows.
        let places = (bytes_max * 2 / 5 / (size_of::<(u64, Entry)>() + 1)).max(8);
        let entries_max = (1 << places.ilog2()) / 8 * 7;
        Self {
            young: HashMap::new(),
            old: HashMap::new(),
            entries_max,
            epoch: 0,
            requests_in_epoch: 0,
        }
    }

    pub(super) fn look_up(&self, blocks: &[Block], is_over_share: impl Fn(u32) -> bool) -> Match {
        let mut found = Match::default();
        for (depth, block) in blocks.iter().enumerate() {
            let Some(entry) = self.young.get(&block.hash).or_else(|| self.old.get(&block.hash))
            else {
                break;
            };
            let uses = entry.uses_at(self.epoch);
            let is_crowded =
                || uses >= USES_IF_CROWDED && entry.holders.into_iter().any(&is_over_share);
            if found.common == depth && (uses >= USES_IF_COMMON || is_crowded()) {
                found.common += 1;
                continue;
            }
            for &holder in entry.holders.iter().take_while(|&&holder| holder != 0) {
                match found.holders.iter_mut().find(|(known, _)| *known == holder) {
                    Some((_, tokens)) => *tokens = block.end,
                    None => found.holders.push((holder, block.end)),
                }
            }
        }
        found
    }

    /// Notes that a prompt goes to `holder`, one of `workers`.
    pub(super) fn record(&mut self, blocks: &[Block], holder: u32, workers: usize) {
        self.requests_in_epoch += 1;
        if self.requests_in_epoch >= HALF_LIFE * workers {
            (self.epoch, self.requests_in_epoch) = (self.epoch.wrapping_add(1), 0);
        }
        for block in blocks {
            if self.young.len() >= self.entries_max {
                self.old = std::mem::take(&mut self.young);
            }
            let earlier = || self.old.get(&block.hash).copied().unwrap_or_default();
            let entry = self.young.entry(block.hash).or_insert_with(earlier);
            (entry.uses, entry.epoch) = (entry.uses_at(self.epoch).saturating_add(1), self.epoch);
            let place =
                entry.holders.iter().position(|&it| it == holder).unwrap_or(HOLDERS_MAX - 1);
            entry.holders[..=place].rotate_right(1);
            entry.holders[0] = holder;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_to_its_size_and_keeps_what_is_in_use() {
        let (mut index, block) = (PrefixIndex::new(64 << 10), |hash| [Block { hash, end: 64 }]);
        for hash in 1..20_000 {
            index.record(&block(hash), 3, 1000);
            if hash % 400 == 1 {
                index.record(&block(0), 5, 1000);
            }
            let places = (index.young.capacity() + index.old.capacity()) * 8 / 7;
            assert!(places * (size_of::<(u64, Entry)>() + 1) <= 64 << 10);
        }
        assert_eq!(index.look_up(&block(0), |_| false).common, 1);
        assert_eq!(index.look_up(&block(1), |_| false).holders, []);
        assert_eq!(index.look_up(&block(19_999), |_| false).holders, [(3, 64)]);
    }
}

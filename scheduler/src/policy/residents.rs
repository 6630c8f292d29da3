//! Which long conversations live in each worker's cache.
//!
//! Hashing can give one worker more long conversations than its cache holds, and they then evict
//! each other at every turn. So a conversation avoids a worker whose cache is filled by older
//! conversations. Every replica sees some turns of each conversation, so replicas mostly agree on
//! which conversation has to leave.

use rustc_hash::FxHashMap;

/// A conversation is long if it takes at least `1 / LONG_ONE_IN` of a cache.
const LONG_ONE_IN: u64 = 16;
/// The share of a cache that long conversations may take.
const FILL_MAX: f64 = 0.9;
/// A conversation has ended once it has been silent for this many of the usual gaps between turns.
const GAPS_UNTIL_ENDED: f64 = 3.0;
/// The mean gap between turns is a moving average over about this many turns.
const GAP_WINDOW: f64 = 64.0;

struct Resident {
    conversation: u64,
    tokens: u64,
    last_turn: u64,
}

/// Time is counted in requests, so that it fits any pace of traffic.
#[derive(Default)]
pub(crate) struct Residents {
    /// By the target's tag, oldest first.
    by_target: FxHashMap<u32, Vec<Resident>>,
    requests: u64,
    turns: f64,
    mean_gap: f64,
}

impl Residents {
    /// Whether a long conversation would not fit beside those that came to this target before it.
    pub(super) fn is_crowded(
        &self,
        tag: u32,
        capacity: u64,
        conversation: u64,
        tokens: u64,
    ) -> bool {
        let residents = self.by_target.get(&tag).into_iter().flatten();
        let older = residents.take_while(|resident| resident.conversation != conversation);
        let taken: u64 = older.filter(|it| self.is_active(it)).map(|it| it.tokens).sum();
        is_long(tokens, capacity)
            && taken > 0
            && (taken + tokens) as f64 > capacity as f64 * FILL_MAX
    }

    fn is_active(&self, resident: &Resident) -> bool {
        (self.requests - resident.last_turn) as f64 <= self.mean_gap * GAPS_UNTIL_ENDED
    }

    /// Notes that a turn of `conversation` goes to this target.
    pub(crate) fn record(&mut self, tag: u32, capacity: u64, conversation: u64, tokens: u64) {
        self.requests += 1;
        if !is_long(tokens, capacity) {
            return;
        }
        let turn = Resident { conversation, tokens, last_turn: self.requests };
        let residents = self.by_target.entry(tag).or_default();
        if let Some(known) = residents.iter_mut().find(|it| it.conversation == conversation) {
            let gap = self.requests - std::mem::replace(known, turn).last_turn;
            self.turns = GAP_WINDOW.min(self.turns + 1.0);
            self.mean_gap += (gap as f64 - self.mean_gap) / self.turns;
            return;
        }
        // Bound the list at twice the number of long conversations that a cache can hold.
        if residents.len() == 2 * LONG_ONE_IN as usize {
            let oldest_turn = residents.iter().map(|it| it.last_turn).min();
            residents.retain(|it| Some(it.last_turn) != oldest_turn);
        }
        residents.push(turn);
    }

    /// Forgets the targets that have gone.
    pub(crate) fn retain(&mut self, exists: impl Fn(u32) -> bool) {
        self.by_target.retain(|&tag, _| exists(tag));
    }
}

fn is_long(tokens: u64, capacity: u64) -> bool {
    tokens >= capacity / LONG_ONE_IN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_conversation_is_crowded_out_until_an_older_one_ends() {
        let mut residents = Residents::default();
        for conversation in [1, 2, 3, 1, 2, 3] {
            residents.record(7, 1000, conversation, 400);
        }
        let crowded =
            |residents: &Residents| [1, 2, 3].map(|it| residents.is_crowded(7, 1000, it, 400));
        assert_eq!(crowded(&residents), [false, false, true]);
        assert!(!residents.is_crowded(7, 1000, 4, 10) && !residents.is_crowded(9, 1000, 3, 4000));
        (0..20).for_each(|_| residents.record(7, 1000, 2, 400));
        assert_eq!(crowded(&residents), [false; 3]);
    }
}

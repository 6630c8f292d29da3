//! Counts things by owner, and finds the owner that has the most without a search.

use std::collections::{BTreeMap, BTreeSet};

/// Owners, named by a hash, are compared only within their group.
#[derive(Default)]
pub(crate) struct Tally<Group> {
    counts: BTreeMap<(Group, u64), usize>,
    ranking: BTreeSet<(Group, usize, u64)>,
}

impl<Group: Copy + Ord> Tally<Group> {
    pub(crate) fn add(&mut self, group: Group, owner: u64, change: isize) {
        let before = self.counts.remove(&(group, owner)).unwrap_or(0);
        self.ranking.remove(&(group, before, owner));
        let count = before.saturating_add_signed(change);
        if count > 0 {
            self.counts.insert((group, owner), count);
            self.ranking.insert((group, count, owner));
        }
    }

    /// The owner with the highest count. `suspect` wins any tie that it is part of.
    pub(crate) fn largest(&self, group: Group, suspect: u64) -> Option<u64> {
        let mut ranking = self.ranking.range((group, 0, 0)..=(group, usize::MAX, u64::MAX));
        let &(_, most, owner) = ranking.next_back()?;
        Some(if self.counts.get(&(group, suspect)) == Some(&most) { suspect } else { owner })
    }
}

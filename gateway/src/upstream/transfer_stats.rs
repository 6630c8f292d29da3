//! One worker's KV transfers, in all and by pair. They come from the transfers' records or from an
//! engine's counters, and each figure takes only one of the two, so that nothing is counted twice.

use std::time::{Duration, Instant};

use kvgate_scheduler::WorkerId;

use crate::engines::TransferCounts;

/// A decode worker has figures for this many prefill workers. Any more are counted together.
pub(crate) const PAIRS_MAX: usize = 8;
/// A pair that has been credited with nothing for this long is forgotten, so that its old figures do
/// not pass for news.
const PAIR_IDLE_MAX: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct PairStats {
    /// `None` for all that came after the first [`PAIRS_MAX`].
    pub(crate) prefill: Option<WorkerId>,
    pub(crate) counts: TransferCounts,
    has_records: bool,
    updated: Instant,
}

#[derive(Clone, Default)]
pub(crate) struct TransferStats {
    /// What its engine has counted since the first scrape, if it counts.
    pub(crate) by_engine: Option<TransferCounts>,
    by_records: Option<TransferCounts>,
    /// Only a decode worker has any.
    pub(crate) pairs: Vec<PairStats>,
}

impl TransferStats {
    /// The worker's total, and the name of its source. The engine's counts are preferred, since
    /// some pairs may leave no records.
    pub(crate) fn total(&self) -> Option<(&'static str, TransferCounts)> {
        let by_engine = self.by_engine.map(|counts| ("engine", counts));
        by_engine.or(self.by_records.map(|counts| ("records", counts)))
    }

    pub(crate) fn on_records(&mut self, prefill: WorkerId, counts: TransferCounts, now: Instant) {
        *self.by_records.get_or_insert_default() += counts;
        let pair = self.pair(prefill, now);
        // A record comes when its request ends. The engine may have counted that transfer long before.
        if !std::mem::replace(&mut pair.has_records, true) {
            pair.counts = TransferCounts::default();
        }
        pair.updated = now;
        pair.counts += counts;
    }

    /// An engine's counts that are known to be this pair's.
    pub(crate) fn on_counted(&mut self, prefill: WorkerId, counts: TransferCounts, now: Instant) {
        let pair = self.pair(prefill, now);
        if !pair.has_records {
            pair.updated = now;
            pair.counts += counts;
        }
    }

    pub(crate) fn has_records(&self, prefill: WorkerId) -> bool {
        self.position(prefill).1.is_some_and(|index| self.pairs[index].has_records)
    }

    /// Forgets the pairs that are idle, or whose prefill worker has left.
    pub(crate) fn sweep(&mut self, is_present: impl Fn(WorkerId) -> bool, now: Instant) {
        self.pairs.retain(|pair| {
            now < pair.updated + PAIR_IDLE_MAX && pair.prefill.is_none_or(&is_present)
        });
    }

    /// The name that this pair is counted under, and its entry if it has one yet.
    fn position(&self, prefill: WorkerId) -> (Option<WorkerId>, Option<usize>) {
        let position = |name| self.pairs.iter().position(|pair| pair.prefill == name);
        let named = self.pairs.iter().filter(|pair| pair.prefill.is_some()).count();
        let name = Some(prefill).filter(|&id| named < PAIRS_MAX || position(Some(id)).is_some());
        (name, position(name))
    }

    fn pair(&mut self, prefill: WorkerId, now: Instant) -> &mut PairStats {
        let (prefill, index) = self.position(prefill);
        let index = index.unwrap_or_else(|| {
            let counts = TransferCounts::default();
            self.pairs.push(PairStats { prefill, counts, has_records: false, updated: now });
            self.pairs.len() - 1
        });
        &mut self.pairs[index]
    }
}

#[cfg(test)]
mod tests {
    use kvgate_scheduler::{Config, Role, Scheduler};

    use super::*;

    const ONE: TransferCounts = TransferCounts { ok: 1, failed: 0, bytes: 100, seconds: 0.5 };

    fn prefills<const N: usize>() -> [WorkerId; N] {
        let mut scheduler = Scheduler::new(Config::default(), 0);
        [(); N].map(|()| scheduler.fleet_mut().add_worker("", Role::Prefill))
    }

    #[test]
    fn a_transfer_with_a_record_and_a_count_is_one_transfer_whichever_comes_first() {
        let (mut stats, [prefill], now) = (TransferStats::default(), prefills(), Instant::now());
        stats.on_counted(prefill, ONE, now);
        stats.on_records(prefill, ONE, now);
        stats.on_records(prefill, ONE, now);
        stats.on_counted(prefill, ONE, now);
        assert_eq!(stats.pairs[0].counts.ok, 2);
        stats.sweep(|_| true, now + PAIR_IDLE_MAX);
        stats.on_counted(prefill, ONE, now + PAIR_IDLE_MAX);
        assert_eq!(stats.pairs[0].counts.ok, 1);
        stats.by_engine = Some(ONE);
        assert_eq!(stats.total(), Some(("engine", ONE)));
    }

    #[test]
    fn pairs_are_bounded_and_a_departed_prefill_makes_room() {
        let (mut stats, prefills, now) =
            (TransferStats::default(), prefills::<100>(), Instant::now());
        prefills.iter().for_each(|&prefill| stats.on_records(prefill, ONE, now));
        let rest = &stats.pairs[PAIRS_MAX];
        assert_eq!((stats.pairs.len(), rest.prefill, rest.counts.ok), (PAIRS_MAX + 1, None, 92));
        stats.sweep(|id| id != prefills[0], now);
        stats.on_records(prefills[99], ONE, now);
        assert_eq!((stats.pairs.len(), stats.pairs[PAIRS_MAX].prefill), (9, Some(prefills[99])));
    }
}

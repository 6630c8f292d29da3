//! Weighs what each worker has cached of a prompt against the work that waits there.
//!
//! A prefix that many requests share, such as a system prompt, counts as cached everywhere, so it
//! draws nobody. The first block after it tells one conversation from another. Its hash names the
//! conversation's home, on which replicas agree without talking.

use parking_lot::Mutex;

use super::{
    Candidates, Pick, Policy, Query,
    consistent_hash::home,
    least_load::lightest,
    prefix_index::{PrefixIndex, tag},
    shares::Shares,
};

/// A token that is computed again counts as this many that are only waited for: it also delays
/// every request behind it, and takes room in a second cache.
const RECOMPUTE_WEIGHT: u64 = 8;
/// What a conversation's later turns are taken to gain, in tokens, if its first one is at home.
const HOME_WORTH: u64 = 1024;

pub(super) struct CacheAware(Mutex<(PrefixIndex, Shares)>);

impl CacheAware {
    pub(super) fn new(index_bytes: usize) -> Self {
        Self(Mutex::new((PrefixIndex::new(index_bytes), Shares::default())))
    }
}

impl Policy for CacheAware {
    fn pick(&self, candidates: &Candidates<'_>, query: &Query) -> Option<Pick> {
        let Candidates { keys, is_eligible, load, .. } = *candidates;
        let lightest = lightest(candidates)?;
        let (index, shares) = &mut *self.0.lock();
        let found = index.look_up(&query.blocks, |holder| shares.is_over(holder, keys.len()));
        let common = query.blocks[..found.common].last().map_or(0, |block| block.end);

        // A worker's own word, if it is whole, replaces our memory of what was sent there.
        let has_spoken =
            |holder| query.reports.iter().any(|it| it.is_whole && tag(it.worker) == holder);
        let guessed = found.holders.into_iter().filter(|&(holder, _)| !has_spoken(holder));
        let reported = query.reports.iter().filter(|report| report.cached > common);
        let holders = guessed.chain(reported.map(|report| (tag(report.worker), report.cached)));
        let holders = holders.filter_map(|(holder, cached)| {
            let index = keys.iter().position(|&key| tag(key) == holder)?;
            is_eligible(index).then_some((Pick { index, cached }, 0))
        });
        let mut options: Vec<(Pick, u64)> = holders.collect();

        let anchor = query.blocks.get(found.common).filter(|_| options.is_empty());
        let has_room =
            |index: usize| !shares.is_over(tag(keys[index]), keys.len()) && is_eligible(index);
        let with_room = Candidates { is_eligible: &has_room, ..*candidates };
        if let Some(index) = anchor.and_then(|block| home(&with_room, block.hash)) {
            // Another replica may well have sent earlier turns there.
            let hope = HOME_WORTH + query.tokens.saturating_sub(common) / 2;
            options.push((Pick { index, cached: common }, hope));
        }
        options.push((Pick { index: lightest, cached: common }, 0));

        let (pick, _) = options.into_iter().min_by_key(|&(pick, hope)| {
            i128::from(load(pick.index)) - i128::from(RECOMPUTE_WEIGHT * (pick.cached + hope))
        })?;
        index.record(&query.blocks, tag(keys[pick.index]), keys.len());
        shares.add(tag(keys[pick.index]), pick.prefill_work(query), keys.len());
        Some(pick)
    }
}

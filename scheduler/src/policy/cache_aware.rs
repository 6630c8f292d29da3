//! Weighs what each worker has cached of a prompt against the work that waits there.
//!
//! A prefix that many requests share, such as a system prompt, counts as cached everywhere, so it
//! favours no worker. The first block after it tells one conversation from another. Its hash names
//! the conversation's home worker, on which replicas agree without talking.

use super::{
    candidates::{Candidates, Context, Pick, Policy},
    consistent_hash::rendezvous,
    least_load::lightest,
    prefix_index::{Match, tag},
    shares::Shares,
};
use crate::{ids::Role, request::CacheReport};

/// A token that is computed again costs as much as waiting for this many: it also delays every
/// request behind it, and takes room in a second cache.
const RECOMPUTE_WEIGHT: u64 = 8;
/// What a conversation's later turns are expected to gain, in tokens, if its first turn goes home.
const HOME_BONUS: u64 = 1024;

#[derive(Default)]
pub(super) struct CacheAware {
    shares: Shares,
    /// Kept between picks, so that a pick does not allocate.
    found: Match,
}

impl Policy for CacheAware {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        let Candidates { targets, is_eligible, load } = *candidates;
        let prompt = &context.request.prompt;
        let lightest = lightest(candidates, context.rng)?;
        let is_over_share = |holder| self.shares.is_over(holder, targets.len());
        context.index.look_up(&prompt.blocks, is_over_share, &mut self.found);
        let common = prompt.blocks[..self.found.common].last().map_or(0, |block| block.end);

        let cost = |pick: Pick, bonus: u64| {
            i128::from(load(pick.index)) - i128::from(RECOMPUTE_WEIGHT * (pick.cached + bonus))
        };
        let holders = holders(candidates, &self.found, &context.request.cache_reports, common);
        let best_holder = holders.map(|pick| (pick, cost(pick, 0))).min_by_key(|&(_, cost)| cost);
        let warm = best_holder.or_else(|| {
            let anchor = prompt.blocks.get(self.found.common)?;
            let is_eligible =
                &|index: usize| !is_over_share(tag(targets[index].key)) && is_eligible(index);
            let home = rendezvous(&Candidates { is_eligible, ..*candidates }, anchor.hash)?;
            let pick = Pick { index: home, cached: common };
            // Another replica may well have sent earlier turns there.
            Some((pick, cost(pick, HOME_BONUS + prompt.tokens.saturating_sub(common) / 2)))
        });
        let cold = Pick { index: lightest, cached: common };
        let pick = warm.filter(|&(_, warm)| warm <= cost(cold, 0)).map_or(cold, |(pick, _)| pick);

        let holder = tag(targets[pick.index].key);
        context.index.record(&prompt.blocks, holder);
        self.shares.add(holder, pick.work(Role::Prefill, prompt), targets.len());
        Some(pick)
    }
}

/// The eligible targets that have more of the prompt than the `common` tokens.
fn holders(
    candidates: &Candidates<'_>,
    found: &Match,
    reports: &[CacheReport],
    common: u64,
) -> impl Iterator<Item = Pick> {
    let targets = candidates.targets;
    let is_about = move |report: &CacheReport, index: usize| {
        report.worker == targets[index].worker && report.rank == targets[index].rank
    };
    let remembered = found.holders.iter().filter_map(move |&(holder, cached)| {
        let index = targets.iter().position(|target| tag(target.key) == holder)?;
        // A complete report replaces our memory of what was sent there.
        let is_reported =
            reports.iter().any(|report| report.is_complete && is_about(report, index));
        (!is_reported).then_some(Pick { index, cached })
    });
    let reported = reports.iter().filter(move |report| report.cached > common);
    let reported = reported.filter_map(move |report| {
        let index = (0..targets.len()).find(|&index| is_about(report, index))?;
        Some(Pick { index, cached: report.cached })
    });
    remembered.chain(reported).filter(|pick| (candidates.is_eligible)(pick.index))
}

//! Weighs what each worker has cached of a prompt against the work that waits there.
//!
//! The first block after any prefix that conversations share, such as a system prompt, tells one
//! conversation from another. Its hash ranks the workers, and the first is the conversation's home.
//! A conversation leaves a busy worker for the next in that order. So replicas agree without talking.

use super::{
    candidates::{Candidates, Context, Pick, PickReason, Policy},
    consistent_hash::rendezvous,
    least_load::lightest,
    prefix_index::Match,
};
use crate::{
    prompt::Block,
    request::{CacheReport, RoutingRequest},
};

/// What a conversation's later turns are expected to gain, in tokens, if its first turn goes home.
const HOME_BONUS: u64 = 1024;
/// The mean length of prompts follows about this many of them.
const MEAN_WINDOW: u64 = 64;

/// The tokens of queue that are worth waiting for, in order not to compute `tokens` again. Computing
/// them delays later requests too, and takes room in a second cache. The worth of a long prompt grows
/// more slowly, since waiting for it would soon take longer than any client does.
fn worth(tokens: u64) -> u64 {
    (6 * tokens).min(3 * tokens + 50_000)
}

#[derive(Default)]
pub(super) struct CacheAware {
    mean_prompt_tokens: Option<u64>,
    /// Kept between picks, so that a pick does not allocate.
    found: Match,
}

impl Policy for CacheAware {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        let prompt = &context.request.prompt;
        let mean = self.mean_prompt_tokens.unwrap_or(prompt.tokens);
        self.mean_prompt_tokens = Some((mean * (MEAN_WINDOW - 1) + prompt.tokens) / MEAN_WINDOW);
        let load = &|index| {
            let own = (candidates.load)(index);
            match (candidates.foreign_requests)(index) {
                // A wait that our own requests do not explain means that their prompts were evicted.
                0.0 => own.max((candidates.observed_load)(index)),
                // Engines do not report how long other replicas' prompts are. Each counts as half a usual one.
                foreign => own + (foreign * mean as f64 / 2.0) as u64,
            }
        };
        let candidates = &Candidates { load, ..*candidates };
        let lightest = lightest(candidates, context.rng)?;

        context.index.look_up(&prompt.blocks, &mut self.found);
        let found = &self.found;
        let end_of = |count: usize| prompt.blocks[..count].last().map_or(0, |block| block.end);
        let [common, shared] = [found.common, found.shared].map(end_of);
        let anchor = prompt.blocks.get(found.shared).copied();
        let choice = Choice { candidates, request: context.request, found, common, shared, anchor };
        let pick = match choice.warmest() {
            None => choice.cold(lightest, PickReason::Lightest),
            Some((warm, cost)) => choice.overflow(warm, cost, lightest).unwrap_or(warm),
        };
        context.index.record(prompt, candidates.targets[pick.index].tag());
        Some(pick)
    }
}

/// One prompt, and what is known of it.
struct Choice<'a> {
    candidates: &'a Candidates<'a>,
    request: &'a RoutingRequest,
    found: &'a Match,
    /// The tokens that count as cached everywhere.
    common: u64,
    /// The tokens that it shares with other conversations.
    shared: u64,
    /// The first block that is its conversation's own.
    anchor: Option<Block>,
}

impl Choice<'_> {
    fn cold(&self, index: usize, reason: PickReason) -> Pick {
        Pick { index, cached: self.common, reason }
    }

    /// The queue at a target, less the worth of the tokens that it saves.
    fn cost(&self, index: usize, saved: u64) -> i128 {
        i128::from((self.candidates.load)(index)) - i128::from(worth(saved))
    }

    /// The best target that has some of the prompt, or is its home, with its cost.
    fn warmest(&self) -> Option<(Pick, i128)> {
        let mut cached_max = 0;
        let holders = self.holders().inspect(|pick| cached_max = cached_max.max(pick.cached));
        let costs = holders.map(|pick| (pick, self.cost(pick.index, pick.cached - self.common)));
        let best_holder = costs.min_by_key(|&(_, cost)| cost);
        let unseen = self.anchor.filter(|anchor| cached_max < anchor.end);
        let home =
            unseen.and_then(|anchor| rendezvous(self.candidates, anchor.hash)).map(|index| {
                // Another replica may well have sent earlier turns there.
                let saved = HOME_BONUS + self.request.prompt.tokens.saturating_sub(self.shared) / 2;
                (self.cold(index, PickReason::Home), self.cost(index, saved))
            });
        best_holder.into_iter().chain(home).min_by_key(|&(_, cost)| cost)
    }

    /// Where the prompt goes if `warm` is too busy: to the next target in its ranking that is not
    /// much busier than the lightest.
    fn overflow(&self, warm: Pick, warm_cost: i128, lightest: usize) -> Option<Pick> {
        let is_better = |&index: &usize| self.cost(index, 0) < warm_cost;
        let Candidates { load, is_eligible, .. } = *self.candidates;
        let lightest_load = load(Some(lightest).filter(is_better)?);
        let load_max = lightest_load + 2 * self.request.prompt.tokens.saturating_sub(self.common);
        let is_eligible =
            &|index| index != warm.index && load(index) <= load_max && is_eligible(index);
        let next = self.anchor.and_then(|anchor| {
            rendezvous(&Candidates { is_eligible, ..*self.candidates }, anchor.hash)
        });
        next.or(Some(lightest))
            .filter(is_better)
            .map(|index| self.cold(index, PickReason::Overflow))
    }

    /// The eligible targets that have more of the prompt than the common tokens.
    fn holders(&self) -> impl Iterator<Item = Pick> {
        let Self { candidates, found, common, .. } = *self;
        let reports = &self.request.cache_reports;
        let targets = candidates.targets;
        let is_about = move |report: &CacheReport, index: usize| {
            report.worker == targets[index].worker && report.rank == targets[index].rank
        };
        let remembered = found.holders.iter().filter_map(move |&(holder, cached)| {
            let index = targets.iter().position(|target| target.tag() == holder)?;
            // A complete report replaces our memory of what was sent there.
            let is_reported =
                reports.iter().any(|report| report.is_complete && is_about(report, index));
            (!is_reported).then_some(Pick { index, cached, reason: PickReason::Cached })
        });
        let reported = reports.iter().filter(move |report| report.cached > common);
        let reported = reported.filter_map(move |report| {
            let index = (0..targets.len()).find(|&index| is_about(report, index))?;
            Some(Pick { index, cached: report.cached, reason: PickReason::Cached })
        });
        remembered.chain(reported).filter(|pick| (candidates.is_eligible)(pick.index))
    }
}

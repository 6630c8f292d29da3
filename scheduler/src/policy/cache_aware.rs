//! Weighs what each worker has cached of a prompt against the work that waits there.
//!
//! Conversations often share a prefix, such as a system prompt. The first block after that prefix,
//! the *anchor*, identifies a conversation. Rendezvous hashing of the anchor ranks the workers, and
//! the top worker is the conversation's *home*. If the home is too busy or its cache is crowded,
//! the conversation goes to the next worker in the ranking. Every replica computes the same
//! ranking, so replicas agree without sharing state.

use super::{
    candidates::{Candidates, Context, DECODE_OVERHEAD, Pick, PickReason, Policy},
    consistent_hash::rendezvous,
    least_load::lightest,
    prefix_index::Match,
};
use crate::{
    ids::Role,
    prompt::Block,
    request::{CacheReport, RoutingRequest},
};

/// The tokens credited to a new conversation's home, for the cache hits that its later turns will
/// have there.
const HOME_BONUS: u64 = 1024;

/// Moving a longer prompt keeps its new worker busy for so long that other conversations may move
/// in turn.
const LONG_PROMPT_TOKENS: u64 = 50_000;
/// How many targets are looked at to judge how busy a pool is.
const SAMPLE_SIZE: usize = 16;

/// How a role weighs a cache against load.
#[derive(Clone, Copy)]
enum Weighing {
    /// For prefill and regular workers, which recompute a cache miss. `congestion` is 1 in an idle
    /// pool, and rises as fewer of its targets are idle.
    Computing { congestion: f64 },
    /// For decode workers, where a cache miss costs only a transfer, while load slows every token.
    Fetching,
}

impl Weighing {
    fn of(role: Role, candidates: &Candidates<'_>, prompt_tokens: u64) -> Self {
        let sampled = candidates.targets.len().min(SAMPLE_SIZE);
        let idle = || (0..sampled).filter(|&index| (candidates.load)(index) == 0).count();
        match role {
            Role::Decode => Self::Fetching,
            Role::Prefill if prompt_tokens > LONG_PROMPT_TOKENS => {
                Self::Computing { congestion: (sampled as f64 / (idle() + 1) as f64).max(1.0) }
            }
            Role::Prefill | Role::Regular => Self::Computing { congestion: 1.0 },
        }
    }

    /// How much more load a target may have, in tokens, and still be preferred for its `tokens` of
    /// cache.
    ///
    /// Where a miss is recomputed, a cached token is worth 6 queued tokens: recomputing also delays
    /// later requests, and takes room in a second cache. In a long prefix, further tokens are worth
    /// only 3, since the client would wait too long. In a congested pool, tokens beyond
    /// [`LONG_PROMPT_TOKENS`] are worth more, since moving them would push other conversations out.
    fn worth(self, tokens: u64) -> u64 {
        let Self::Computing { congestion } = self else {
            // The engine's last report may still count this conversation's previous turn as load.
            // The margin keeps the next turn from moving away because of that.
            return if tokens == 0 { 0 } else { tokens + 2 * DECODE_OVERHEAD };
        };
        let long = tokens.saturating_sub(LONG_PROMPT_TOKENS) as f64;
        (6 * tokens).min(3 * tokens + LONG_PROMPT_TOKENS) + (6.0 * long * (congestion - 1.0)) as u64
    }

    /// The tokens assumed to be cached at the home of a conversation that this replica has not
    /// seen. Another replica may have sent its earlier turns there.
    fn expected_at_home(self, own_tokens: u64) -> u64 {
        HOME_BONUS + if matches!(self, Self::Fetching) { own_tokens } else { own_tokens / 2 }
    }

    /// How much more load than the lightest target a conversation's second home may have. The
    /// margin is wide at decode, so that a conversation's KV rarely spreads to a third cache.
    fn second_home_margin(self, tokens: u64) -> u64 {
        tokens * if matches!(self, Self::Fetching) { 32 } else { 2 }
    }
}

#[derive(Default)]
pub(super) struct CacheAware {
    /// Kept between picks, so that a pick does not allocate.
    found: Match,
}

impl Policy for CacheAware {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        let prompt = &context.request.prompt;
        context.index.look_up(&prompt.blocks, &mut self.found);
        let found = &self.found;
        let end_of = |count: usize| prompt.blocks[..count].last().map_or(0, |block| block.end);
        let [common, shared] = [found.common, found.shared].map(end_of);
        let anchor = found.anchor(&prompt.blocks);
        let residents = context.residents;
        let has_room = &|index: usize| {
            let is_crowded = |(anchor, capacity): (Block, u64)| {
                residents.is_crowded(
                    candidates.targets[index].tag(),
                    capacity,
                    anchor.hash,
                    prompt.tokens,
                )
            };
            (candidates.is_eligible)(index)
                && !anchor.zip((candidates.cache_tokens)(index)).is_some_and(is_crowded)
        };
        let all = Candidates { load: candidates.full_load, ..*candidates };
        let roomy = Candidates { is_eligible: has_room, ..all };
        let (candidates, lightest) =
            [&roomy, &all].into_iter().find_map(|it| Some((it, lightest(it, context.rng)?)))?;
        let weighing = Weighing::of(context.role, candidates, prompt.tokens);
        let choice = Choice {
            candidates,
            request: context.request,
            weighing,
            found,
            common,
            shared,
            anchor,
        };
        Some(match choice.warmest() {
            None => choice.cold(lightest, PickReason::Lightest),
            Some((warm, cost)) => choice.overflow(warm, cost, lightest).unwrap_or(warm),
        })
    }
}

/// One prompt, and what is known of it.
struct Choice<'a> {
    candidates: &'a Candidates<'a>,
    request: &'a RoutingRequest,
    weighing: Weighing,
    found: &'a Match,
    /// The tokens that count as cached everywhere.
    common: u64,
    /// The prompt's leading tokens that other conversations have too.
    shared: u64,
    /// The first block after the shared tokens, which identifies the conversation.
    anchor: Option<Block>,
}

impl Choice<'_> {
    fn cold(&self, index: usize, reason: PickReason) -> Pick {
        Pick { index, cached: self.common, reason }
    }

    /// A target's load, minus the worth of the `saved` tokens that it has cached.
    fn cost(&self, index: usize, saved: u64) -> i128 {
        i128::from((self.candidates.load)(index)) - i128::from(self.weighing.worth(saved))
    }

    /// The cheapest of the prompt's home and the targets that have part of it cached, with its
    /// cost.
    fn warmest(&self) -> Option<(Pick, i128)> {
        let mut cached_max = 0;
        let holders = self.holders().inspect(|pick| cached_max = cached_max.max(pick.cached));
        let costs = holders.map(|pick| (pick, self.cost(pick.index, pick.cached - self.common)));
        let best_holder = costs.min_by_key(|&(_, cost)| cost);
        let unseen = self.anchor.filter(|anchor| cached_max < anchor.end);
        let home =
            unseen.and_then(|anchor| rendezvous(self.candidates, anchor.hash)).map(|index| {
                let own_tokens = self.request.prompt.tokens.saturating_sub(self.shared);
                let saved = self.weighing.expected_at_home(own_tokens);
                (self.cold(index, PickReason::Home), self.cost(index, saved))
            });
        best_holder.into_iter().chain(home).min_by_key(|&(_, cost)| cost)
    }

    /// Where the prompt goes if `warm` is too busy: to the next target in the conversation's
    /// ranking that is not much busier than the lightest. `None` if the prompt stays at `warm`.
    fn overflow(&self, warm: Pick, warm_cost: i128, lightest: usize) -> Option<Pick> {
        let is_better = |&index: &usize| self.cost(index, 0) < warm_cost;
        let Candidates { load, is_eligible, .. } = *self.candidates;
        let lightest_load = load(Some(lightest).filter(is_better)?);
        let tokens = self.request.prompt.tokens.saturating_sub(self.common);
        let load_max = lightest_load + self.weighing.second_home_margin(tokens);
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

//! Weighs what each worker has cached of a prompt against the work that waits there.
//!
//! The first block after any prefix that conversations share, such as a system prompt, tells one
//! conversation from another. Its hash ranks the workers, and the first is the conversation's home.
//! A conversation leaves a busy worker for the next in that order. So replicas agree without talking.

use super::{
    candidates::{Candidates, Context, Pick, PickReason, Policy},
    consistent_hash::rendezvous,
    least_load::lightest,
    prefix_index::{Match, tag},
};
use crate::request::CacheReport;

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
        // Engines do not report how long other replicas' prompts are. Each counts as half a usual one.
        let load = &|index| {
            (candidates.load)(index)
                + ((candidates.foreign_requests)(index) * mean as f64 / 2.0) as u64
        };
        let candidates = &Candidates { load, ..*candidates };
        let lightest = lightest(candidates, context.rng)?;

        context.index.look_up(&prompt.blocks, &mut self.found);
        let end_of = |blocks: usize| prompt.blocks[..blocks].last().map_or(0, |block| block.end);
        let common = end_of(self.found.common);
        let shared = end_of(self.found.shared);
        let anchor = prompt.blocks.get(self.found.shared);
        let anchor_end = anchor.map_or(0, |block| block.end);
        let anchor = anchor.map(|block| block.hash);
        let cost = |index, gain| i128::from(load(index)) - i128::from(worth(gain));

        let mut is_known = false;
        let holders = holders(candidates, &self.found, &context.request.cache_reports, common);
        let holders = holders.inspect(|pick| is_known |= pick.cached >= anchor_end);
        let holder = holders
            .map(|pick| (pick, cost(pick.index, pick.cached - common)))
            .min_by_key(|&(_, cost)| cost);
        let home = anchor
            .filter(|_| !is_known)
            .and_then(|anchor| rendezvous(candidates, anchor))
            .map(|index| {
                // Another replica may well have sent earlier turns there.
                let gain = HOME_BONUS + prompt.tokens.saturating_sub(shared) / 2;
                (Pick { index, cached: common, reason: PickReason::Home }, cost(index, gain))
            });
        let pick = match holder.into_iter().chain(home).min_by_key(|&(_, cost)| cost) {
            None => Pick { index: lightest, cached: common, reason: PickReason::Lightest },
            Some((warm, warm_cost)) if warm_cost <= cost(lightest, 0) => warm,
            Some((warm, warm_cost)) => {
                let load_max = load(lightest) + 2 * prompt.tokens.saturating_sub(common);
                let is_eligible = &|index| {
                    index != warm.index
                        && load(index) <= load_max
                        && (candidates.is_eligible)(index)
                };
                let next = anchor.and_then(|anchor| {
                    rendezvous(&Candidates { is_eligible, ..*candidates }, anchor)
                });
                let index = next.unwrap_or(lightest);
                if warm_cost <= cost(index, 0) {
                    warm
                } else {
                    Pick { index, cached: common, reason: PickReason::Overflow }
                }
            }
        };
        context.index.record(&prompt.blocks, tag(candidates.targets[pick.index].key));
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
        (!is_reported).then_some(Pick { index, cached, reason: PickReason::Cached })
    });
    let reported = reports.iter().filter(move |report| report.cached > common);
    let reported = reported.filter_map(move |report| {
        let index = (0..targets.len()).find(|&index| is_about(report, index))?;
        Some(Pick { index, cached: report.cached, reason: PickReason::Cached })
    });
    remembered.chain(reported).filter(|pick| (candidates.is_eligible)(pick.index))
}

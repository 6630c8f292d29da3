//! Chooses among a model's pools and its regular workers, before a policy chooses among workers.

use rand::{RngExt, rngs::SmallRng};
use twox_hash::XxHash3_64;

use super::view::{Tier, View};
use crate::{
    config::Routing,
    decision::Refusal,
    ids::Role,
    policy::{PrefixIndex, Target},
    pools::{ModelWorkers, Pool},
    request::PrefillNeed,
    worker::Worker,
};

/// If a model has both pools and regular workers, shorter prompts go to the regular workers.
/// `prefill_min_tokens` overrides this.
const SHORT_PROMPT_TOKENS: u64 = 256;

/// A pool, or the regular workers, that could serve a request.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    /// `None` for the regular workers.
    pub(super) pool: Option<usize>,
    /// The best tier among the workers that would generate.
    pub(super) tier: Tier,
    /// The worse of `tier` and the best tier among the pool's prefill workers.
    overall_tier: Tier,
    /// Whether the request has to wait, because every prefill engine says that it is full.
    pub(super) is_held: bool,
    /// Choices are tried in ascending order of this.
    order: f64,
}

/// Fills `choices` with those of the best tier.
pub(super) fn find(
    choices: &mut Vec<Choice>,
    model: &ModelWorkers,
    view: &View<'_>,
    routing: &Routing,
) -> Result<(), Refusal> {
    let only_regular = model.pools.is_empty() && !model.regular.targets.is_empty();
    let mut refusal = Refusal::NoWorker(if only_regular { Role::Regular } else { Role::Decode });
    choices.clear();
    for (index, pool) in model.pools.iter().enumerate() {
        match assess(pool, view, routing) {
            Ok(choice) => choices.push(Choice { pool: Some(index), ..choice }),
            Err(Role::Prefill) => refusal = Refusal::NoWorker(Role::Prefill),
            Err(_) => {}
        }
    }
    if !matches!(view.request.prefill, PrefillNeed::DoneBy(_))
        && let Some(tier) = view.best_tier(&model.regular.targets)
    {
        choices.push(Choice { pool: None, tier, overall_tier: tier, is_held: false, order: 0.0 });
    }
    let best = choices.iter().map(|choice| choice.overall_tier).min().ok_or(refusal)?;
    choices.retain(|choice| choice.overall_tier == best);
    Ok(())
}

/// The error is the role that the pool lacks.
fn assess(pool: &Pool, view: &View<'_>, routing: &Routing) -> Result<Choice, Role> {
    let prefills = &pool.prefill.targets;
    if let PrefillNeed::DoneBy(prefill) = view.request.prefill
        && prefills.iter().all(|target| target.worker != prefill)
    {
        return Err(Role::Decode);
    }
    let pair_allows = |_, decode: &Worker| view.can_pair(decode, prefills);
    let tier = View { pair_allows: &pair_allows, ..*view }
        .best_tier(&pool.decode.targets)
        .ok_or(Role::Decode)?;
    let mut choice = Choice { pool: None, tier, overall_tier: tier, is_held: false, order: 0.0 };
    if view.request.prefill != PrefillNeed::Wanted {
        return Ok(choice);
    }
    let may_skip = || {
        !pool.pairing.needs_prefill
            && (routing.prefill_min_tokens > 0 || view.may_do_without(prefills, routing))
    };
    let prefill_tier = view.best_tier(prefills).or_else(|| may_skip().then_some(Tier::NoPrefill));
    let prefill_tier = prefill_tier.ok_or(Role::Prefill)?;
    let has_room = |target: &Target| {
        view.workers[target.worker].room.engine_has_room()
            && view.tier(target.worker) == Some(prefill_tier)
    };
    choice.overall_tier = tier.max(prefill_tier);
    choice.is_held = prefill_tier != Tier::NoPrefill && !prefills.iter().any(has_room);
    Ok(choice)
}

/// Sorts the choices into the order in which they are tried.
///
/// Regular workers come first for short prompts and for requests that need no prefill. For other
/// requests they come last, and take the overflow.
///
/// A conversation stays in the pool that has its prefix. New conversations are shared among the
/// pools by each pool's scarcer role: a pool with 10% of the decodes and 33% of the prefills has a
/// weight of 0.1.
pub(super) fn sort(
    choices: &mut [Choice],
    model: &ModelWorkers,
    view: &View<'_>,
    routing: &Routing,
    index: &PrefixIndex,
    rng: &mut SmallRng,
) {
    let request = view.request;
    let short = Some(routing.prefill_min_tokens)
        .filter(|&tokens| tokens > 0)
        .unwrap_or(SHORT_PROMPT_TOKENS);
    let suits_regular = request.prefill != PrefillNeed::Wanted || request.prompt.tokens < short;
    let has_several_pools = choices.iter().filter(|choice| choice.pool.is_some()).count() > 1;
    let usable = |targets: &[Target]| {
        targets.iter().filter(|target| view.tier(target.worker).is_some()).count() as f64
    };
    let total = |role| model.groups(role).map(|group| usable(&group.targets)).sum::<f64>().max(1.0);
    let totals = has_several_pools.then(|| [Role::Prefill, Role::Decode].map(total));
    let holder = totals.and_then(|_| index.deepest_holder(&request.prompt.blocks));
    for choice in &mut *choices {
        choice.order = match (choice.pool.map(|pool| &model.pools[pool]), totals) {
            (None, _) if suits_regular => f64::NEG_INFINITY,
            (None, _) => f64::INFINITY,
            (Some(_), None) => 0.0,
            (Some(pool), _)
                if pool.prefill.targets.iter().any(|target| Some(target.tag()) == holder) =>
            {
                -1.0
            }
            (Some(pool), Some([prefills, decodes])) => {
                let share = (usable(&pool.prefill.targets) / prefills)
                    .min(usable(&pool.decode.targets) / decodes);
                let of_session =
                    |session| XxHash3_64::oneshot_with_seed(session, &pool.key().to_le_bytes());
                let draw = request.session.map_or_else(|| rng.random(), of_session);
                // Weighted sampling: a pool has the smallest exponential draw with a probability
                // proportional to its share.
                -((draw as f64 + 1.0) / u64::MAX as f64).ln() / share.max(1e-9)
            }
        };
    }
    choices.sort_unstable_by(|left, right| left.order.total_cmp(&right.order));
}

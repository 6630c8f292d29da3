use rand::{RngExt, rngs::SmallRng, seq::IteratorRandom};

use super::candidates::{Candidates, Context, Pick, PickReason, Policy};

/// Most workers are eligible, so a few random draws nearly always avoid a scan of all of them.
const DRAWS: usize = 4;

pub(super) struct Random;

impl Policy for Random {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        draw(candidates, context.rng).map(|index| PickReason::Any.pick(index))
    }
}

pub(super) fn draw(candidates: &Candidates<'_>, rng: &mut SmallRng) -> Option<usize> {
    let count = candidates.targets.len();
    let is_eligible = |index: &usize| (candidates.is_eligible)(*index);
    let drawn = (0..DRAWS.min(count)).map(|_| rng.random_range(0..count)).find(is_eligible);
    drawn.or_else(|| (0..count).filter(is_eligible).choose(rng))
}

use rand::{RngExt, rngs::SmallRng, seq::IteratorRandom};

use super::{Candidates, Pick, Policy, Query};

/// Most workers are eligible, so a few draws nearly always spare a walk over all of them.
const DRAWS: usize = 4;

pub(super) struct Random;

impl Policy for Random {
    fn pick(&self, candidates: &Candidates<'_>, _: &Query) -> Option<Pick> {
        draw(candidates, &mut candidates.rng()).map(Pick::blind)
    }
}

pub(super) fn draw(candidates: &Candidates<'_>, rng: &mut SmallRng) -> Option<usize> {
    let (count, is_eligible) = (candidates.keys.len(), candidates.is_eligible);
    let drawn =
        (0..DRAWS.min(count)).map(|_| rng.random_range(0..count)).find(|&it| is_eligible(it));
    drawn.or_else(|| (0..count).filter(|&index| is_eligible(index)).choose(rng))
}

use rand::seq::IteratorRandom;

use super::{Candidates, Policy};

/// Most workers are eligible, so a few draws nearly always spare a walk over all of them.
const DRAWS: usize = 4;

pub(super) struct Random;

impl Policy for Random {
    fn pick(&self, candidates: &Candidates<'_>) -> Option<usize> {
        let Candidates { count, is_eligible, .. } = *candidates;
        let mut draws = (0..DRAWS.min(count)).map(|_| rand::random_range(0..count));
        let drawn = draws.find(|&index| is_eligible(index));
        drawn.or_else(|| (0..count).filter(|&index| is_eligible(index)).choose(&mut rand::rng()))
    }
}

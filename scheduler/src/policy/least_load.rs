use rand::{RngExt, rngs::SmallRng};

use super::{
    candidates::{Candidates, Context, Pick, PickReason, Policy},
    random::draw,
};

/// Larger pools are sampled, which keeps a pick's cost constant and finds a target that is nearly
/// the lightest.
const SAMPLE_SIZE: usize = 16;

pub(super) struct LeastLoad;

impl Policy for LeastLoad {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        lightest(candidates, context.rng).map(|index| PickReason::Lightest.pick(index))
    }
}

/// Ties are broken at random, so that replicas do not all rush at one worker.
pub(super) fn lightest(candidates: &Candidates<'_>, rng: &mut SmallRng) -> Option<usize> {
    let count = candidates.targets.len();
    let first = draw(candidates, rng)?;
    let mut best = first;
    let mut best_load = (candidates.load)(first);
    for step in 0..count.min(SAMPLE_SIZE) {
        if best_load == 0 {
            break;
        }
        let index =
            if count > SAMPLE_SIZE { rng.random_range(0..count) } else { (first + step) % count };
        let load = (candidates.load)(index);
        if load < best_load && (candidates.is_eligible)(index) {
            best = index;
            best_load = load;
        }
    }
    Some(best)
}

use rand::RngExt;

use super::{Candidates, Pick, Policy, Query, random::draw};

/// In a larger fleet, the lightest of this many is nearly as light, and the cost stays the same.
const LOOKED_AT_MAX: usize = 16;

pub(super) struct LeastLoad;

impl Policy for LeastLoad {
    fn pick(&self, candidates: &Candidates<'_>, _: &Query) -> Option<Pick> {
        lightest(candidates).map(Pick::blind)
    }
}

/// Ties are broken by chance, so that replicas do not all rush at one worker.
pub(super) fn lightest(candidates: &Candidates<'_>) -> Option<usize> {
    let (count, mut rng) = (candidates.keys.len(), candidates.rng());
    let first = draw(candidates, &mut rng)?;
    let others = (0..count.min(LOOKED_AT_MAX)).map(|index| match count > LOOKED_AT_MAX {
        true => rng.random_range(0..count),
        false => (first + index) % count,
    });
    let mut best = ((candidates.load)(first), first);
    for index in others {
        if best.0 == 0 {
            break;
        }
        let load = (candidates.load)(index);
        if load < best.0 && (candidates.is_eligible)(index) {
            best = (load, index);
        }
    }
    Some(best.1)
}

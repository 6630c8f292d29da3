use super::{Candidates, Pick, Policy, Query, random::draw};

pub(super) struct PowerOfTwo;

impl Policy for PowerOfTwo {
    fn pick(&self, candidates: &Candidates<'_>, _: &Query) -> Option<Pick> {
        let mut rng = candidates.rng();
        let first = draw(candidates, &mut rng)?;
        let is_eligible = &|index| index != first && (candidates.is_eligible)(index);
        let second = draw(&Candidates { is_eligible, ..*candidates }, &mut rng);
        let both = second.into_iter().chain([first]);
        both.min_by_key(|&index| (candidates.load)(index)).map(Pick::blind)
    }
}

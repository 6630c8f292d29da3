use super::{
    candidates::{Candidates, Context, Pick, PickReason, Policy},
    random::draw,
};

pub(super) struct PowerOfTwo;

impl Policy for PowerOfTwo {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        let first = draw(candidates, context.rng)?;
        let is_eligible = &|index| index != first && (candidates.is_eligible)(index);
        let second = draw(&Candidates { is_eligible, ..*candidates }, context.rng);
        let both = second.into_iter().chain([first]);
        both.min_by_key(|&index| (candidates.load)(index))
            .map(|index| PickReason::Lightest.pick(index))
    }
}

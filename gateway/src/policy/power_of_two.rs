use super::{Candidates, Policy, random::Random};

pub(super) struct PowerOfTwo;

impl Policy for PowerOfTwo {
    fn pick(&self, candidates: &Candidates<'_>) -> Option<usize> {
        let first = Random.pick(candidates)?;
        let is_eligible = &|index| index != first && (candidates.is_eligible)(index);
        let second = Random.pick(&Candidates { is_eligible, ..*candidates });
        second.into_iter().chain([first]).min_by_key(|&index| (candidates.load)(index))
    }
}

use super::candidates::{Candidates, Context, Pick, PickReason, Policy};

#[derive(Default)]
pub(super) struct RoundRobin {
    /// The index after the last pick. With a plain counter, the neighbour of a worker that is down
    /// would get two turns.
    next: usize,
}

impl Policy for RoundRobin {
    fn pick(&mut self, candidates: &Candidates<'_>, _: &mut Context<'_>) -> Option<Pick> {
        let count = candidates.targets.len();
        let start = self.next.min(count);
        let picked =
            (start..count).chain(0..start).find(|&index| (candidates.is_eligible)(index))?;
        self.next = picked + 1;
        Some(PickReason::Any.pick(picked))
    }
}

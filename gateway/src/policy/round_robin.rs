use parking_lot::Mutex;

use super::{Candidates, Policy};

/// Holds the index after the last pick, so that a skipped worker's turn goes to nobody twice.
#[derive(Default)]
pub(super) struct RoundRobin(Mutex<usize>);

impl Policy for RoundRobin {
    fn pick(&self, candidates: &Candidates<'_>) -> Option<usize> {
        let mut next = self.0.lock();
        let start = (*next).min(candidates.count);
        let picked =
            (start..candidates.count).chain(0..start).find(|&it| (candidates.is_eligible)(it))?;
        *next = picked + 1;
        Some(picked)
    }
}

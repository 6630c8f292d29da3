use parking_lot::Mutex;

use super::{Candidates, Pick, Policy, Query};

/// Holds the index after the last pick, so that a skipped worker's turn goes to nobody twice.
#[derive(Default)]
pub(super) struct RoundRobin(Mutex<usize>);

impl Policy for RoundRobin {
    fn pick(&self, candidates: &Candidates<'_>, _: &Query) -> Option<Pick> {
        let mut next = self.0.lock();
        let count = candidates.keys.len();
        let start = (*next).min(count);
        let picked = (start..count).chain(0..start).find(|&it| (candidates.is_eligible)(it))?;
        *next = picked + 1;
        Some(Pick::blind(picked))
    }
}

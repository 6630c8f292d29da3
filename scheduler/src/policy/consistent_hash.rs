use super::{
    candidates::{Candidates, Context, Pick, PickReason, Policy},
    least_load::lightest,
};

pub(super) struct ConsistentHash;

impl Policy for ConsistentHash {
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick> {
        Some(match context.request.session {
            Some(session) => PickReason::Home.pick(rendezvous(candidates, session)?),
            None => PickReason::Lightest.pick(lightest(candidates, context.rng)?),
        })
    }
}

/// Rendezvous hashing: when a worker comes or goes, only the hashes that map to it move.
pub(super) fn rendezvous(candidates: &Candidates<'_>, hash: u64) -> Option<usize> {
    let mut best = None;
    for (index, target) in candidates.targets.iter().enumerate() {
        // Both are hashes already, so one folded product mixes them well enough.
        let product = u128::from(target.key ^ hash) * 0x9e37_79b9_7f4a_7c15;
        let score = (product >> 64) as u64 ^ product as u64;
        if best.is_none_or(|(highest, _)| score > highest) && (candidates.is_eligible)(index) {
            best = Some((score, index));
        }
    }
    best.map(|(_, index)| index)
}

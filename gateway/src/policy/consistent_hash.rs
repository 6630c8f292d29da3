use super::{Candidates, Pick, Policy, Query, least_load::lightest};

pub(super) struct ConsistentHash;

impl Policy for ConsistentHash {
    fn pick(&self, candidates: &Candidates<'_>, query: &Query) -> Option<Pick> {
        let picked = query.session.map_or_else(|| lightest(candidates), |it| home(candidates, it));
        picked.map(Pick::blind)
    }
}

/// Rendezvous hashing: when a worker comes or goes, only what is its own moves.
pub(super) fn home(candidates: &Candidates<'_>, hash: u64) -> Option<usize> {
    let mut best = None;
    for (index, key) in candidates.keys.iter().enumerate() {
        // Both are hashes already, so one folded product mixes them well enough.
        let product = u128::from(key ^ hash) * 0x9e37_79b9_7f4a_7c15;
        let score = (product >> 64) as u64 ^ product as u64;
        if best.is_none_or(|(highest, _)| score > highest) && (candidates.is_eligible)(index) {
            best = Some((score, index));
        }
    }
    best.map(|(_, index)| index)
}

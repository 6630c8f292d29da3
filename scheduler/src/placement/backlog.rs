//! Estimates the work that waits at a prefill worker, from all replicas.

use crate::{
    ids::Time,
    worker::{PrefillModel, Room},
};

/// Keeps sums of loads in range, however fast prefill seems to be.
const TOKENS_MAX: f64 = (1_u64 << 40) as f64;

/// The tokens that a rank has to compute before a new request's.
pub(super) fn tokens_ahead(model: &PrefillModel, room: &Room, rank: u32, now: Time) -> u64 {
    let in_tokens = |seconds: f64, pace: Option<f64>| pace.map_or(0.0, |pace| seconds / pace);
    let own = room.work(rank) as f64;
    let tokens = match (room.foreign_requests, model.size.get()) {
        // If our requests wait longer than their estimated work explains, the worker has evicted
        // prompts that were counted as cached.
        (0.0, _) => {
            own.max(in_tokens(room.observed_wait(rank, now).as_secs_f64(), model.speed.get()))
        }
        (_, None) => room.full_work(rank) as f64,
        // Engines do not report the lengths of their prompts, so other replicas' requests count at
        // the mean size. A prompt that has stalled the engine is expected to take as long again.
        (foreign, Some(size)) => {
            let stalled = in_tokens(room.progress.stall.as_secs_f64(), model.latency.get());
            own + foreign * size + stalled
        }
    };
    tokens.min(TOKENS_MAX) as u64
}

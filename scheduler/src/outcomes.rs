//! What the fleet learns from requests: which workers and pairs fail, and how fast they are.

use std::time::Duration;

use crate::{
    decision::Load,
    fleet::Fleet,
    ids::{Role, Time, WorkerId},
    policy::PREFILL_OVERHEAD,
    pools::Place,
    worker::PrefillModel,
};

/// How a worker's part of a request ended. A refusal, or a client that left, is neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was served.
    Success,
    /// It failed.
    Failure,
}

impl Fleet {
    /// Takes the outcome of a leg that involves no other worker.
    pub fn on_outcome(&mut self, id: WorkerId, outcome: Outcome, now: Time) {
        let Some(worker) = self.workers.get_mut(id) else { return };
        match (outcome, worker.role) {
            (Outcome::Failure, _) => worker.health.breaker.on_failure(now, self.config.cool_down),
            // A prefill's own reply does not show that decode can read its blocks.
            (Outcome::Success, Role::Prefill) => worker.health.breaker.on_success(),
            (Outcome::Success, Role::Decode | Role::Regular) => {
                worker.health.breaker.on_success();
                worker.health.on_handoff_success();
            }
        }
    }

    /// Takes the outcome of a decode leg with a hand-off. A failure may be the fault of either
    /// worker, or of the link between them.
    pub fn on_pair_outcome(
        &mut self,
        prefill_id: WorkerId,
        decode_id: WorkerId,
        outcome: Outcome,
        now: Time,
    ) {
        let cool_down = self.config.cool_down;
        let is_only_prefill = outcome == Outcome::Failure && {
            self.refresh_pools();
            let mut prefills = self.in_pool_of(decode_id, Role::Prefill);
            !prefills.any(|(id, worker)| id != prefill_id && worker.is_available())
        };
        let Some([prefill, decode]) = self.workers.get_disjoint_mut([prefill_id, decode_id]) else {
            return self.on_outcome(decode_id, outcome, now);
        };
        match outcome {
            Outcome::Success => {
                decode.pairs.on_success(prefill_id);
                decode.health.breaker.on_success();
                decode.health.on_handoff_success();
                prefill.health.on_handoff_success();
            }
            Outcome::Failure => {
                decode.pairs.on_failure(prefill_id, now, cool_down);
                decode.health.on_handoff_failure(prefill_id, is_only_prefill, now, cool_down);
                prefill.health.on_handoff_failure(decode_id, false, now, cool_down);
            }
        }
    }

    /// Takes the outcome of the transfer for a request that was answered. After a failure, decode
    /// has computed the prompt.
    pub fn on_transfer(
        &mut self,
        prefill: WorkerId,
        decode: WorkerId,
        outcome: Outcome,
        now: Time,
    ) {
        let Some([_, decode]) = self.workers.get_disjoint_mut([prefill, decode]) else { return };
        match outcome {
            Outcome::Success => decode.pairs.on_transferred(prefill),
            Outcome::Failure => decode.pairs.on_recomputed(prefill, now, self.config.cool_down),
        }
    }

    /// Decode's counter of failed transfers rose during an answered hand-off of this pair, so the
    /// pair is a suspect. `isolation` is how long a suspect must run alone before the counter can
    /// be attributed to it.
    pub fn on_unexplained_failure(
        &mut self,
        prefill: WorkerId,
        decode: WorkerId,
        isolation: Duration,
        now: Time,
    ) {
        if let Some([_, decode]) = self.workers.get_disjoint_mut([prefill, decode]) {
            decode.pairs.on_unexplained_failure(prefill, now, isolation);
        }
    }

    /// A hand-off of `tokens` took `elapsed` until decode's first event.
    pub fn on_first_event(
        &mut self,
        prefill: WorkerId,
        decode: WorkerId,
        elapsed: Duration,
        tokens: u64,
        now: Time,
    ) {
        if self.workers.contains_key(prefill)
            && let Some(decode) = self.workers.get_mut(decode)
        {
            decode.pairs.on_first_event(prefill, elapsed, tokens, now, self.config.cool_down);
        }
    }

    /// A prefill worker has computed the prompt of this load. `cached_share` is how much of the
    /// prompt it had in its cache, if it says so.
    pub fn on_prefilled(&mut self, load: &Load, cached_share: Option<f64>, now: Time) {
        let computed = cached_share.map_or(load.work, |share| {
            let tokens = load.work + load.cached - PREFILL_OVERHEAD;
            PREFILL_OVERHEAD + (tokens as f64 * (1.0 - share).clamp(0.0, 1.0)) as u64
        });
        let Some(worker) = self.workers.get_mut(load.worker) else { return };
        // A worker computes one prompt at a time, so this prompt began no earlier than the last one
        // ended.
        let began = load.since.max(std::mem::replace(&mut worker.pace.last_prefilled, now));
        if let Some(Place { model, pool: Some(pool) }) = self.pools.place_of(load.worker)
            && let Some(model) = self.pools.models.get_mut(model)
        {
            let PrefillModel { speed, latency, size } = &mut model.pools[pool].prefills;
            speed.add(now.saturating_sub(began).as_secs_f64(), computed);
            latency.add_capped(now.saturating_sub(load.since).as_secs_f64(), load.ahead + computed);
            size.add(computed as f64, 1);
        }
    }

    /// Takes the mean time per output token of a stream that this worker has finished.
    pub fn on_token_time(&mut self, id: WorkerId, time: Duration) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.pace.on_token_time(time);
            worker.room.on_token_time(time);
        }
    }
}

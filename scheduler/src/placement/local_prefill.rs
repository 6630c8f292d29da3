//! Decides whether a decode worker should compute a prompt itself, given the targets for latency.
//!
//! Its other streams stand still meanwhile. So it does so only if that pause keeps their next token
//! within the target, or if it has no other request.

use std::time::Duration;

use crate::{
    config::{Routing, Targets},
    decision::Load,
    ids::Time,
    policy::PolicyKind,
    pools::Pool,
    worker::Worker,
};

/// Without KV events, a decode worker's cache is trusted only while its other requests fill at most
/// `1 / TRUSTED_ONE_IN` of it. A busier worker may have evicted the conversation, and computing the
/// whole prompt would stall its streams.
const TRUSTED_ONE_IN: u64 = 10;

/// What a decode worker could do for one prompt.
#[derive(Clone, Copy)]
pub(super) struct LocalPrefill {
    targets: Targets,
    seconds_per_token: f64,
    /// The time until the worker would finish this prompt, after any that it is already computing.
    time: Duration,
    holds_prefix: bool,
    keeps_pace: bool,
    is_idle: bool,
}

impl LocalPrefill {
    /// `None` if there are no targets, if the pool's speed is still unknown, if its decodes cannot
    /// compute prompts, or if the worker may have evicted the prefix.
    pub(super) fn assess(
        routing: &Routing,
        pool: &Pool,
        worker: &Worker,
        decode: &Load,
        lacking: u64,
        now: Time,
    ) -> Option<Self> {
        let targets = routing.targets;
        let seconds_per_token = pool
            .prefills
            .speed
            .get()
            .filter(|_| targets.are_set() && !pool.pairing.needs_prefill)?;
        let is_guess = decode.cached > 0 && routing.decode != PolicyKind::KvAware;
        let load = worker.room.full_work(decode.rank) - decode.work;
        if is_guess && worker.room.cache_tokens.is_some_and(|size| load > size / TRUSTED_ONE_IN) {
            return None;
        }
        let time = worker.pace.computes_until.saturating_sub(now)
            + Duration::try_from_secs_f64(lacking as f64 * seconds_per_token).ok()?;
        let gap = worker.pace.token_time.map(|step| step + time);
        Some(Self {
            targets,
            seconds_per_token,
            time,
            holds_prefix: decode.cached > lacking,
            keeps_pace: gap.zip(targets.tpot).is_some_and(|(gap, limit)| gap <= limit),
            is_idle: worker.room.has_only_one_request(),
        })
    }

    /// Whether the worker has most of the prompt cached, and can compute the rest within the TPOT
    /// target.
    pub(super) fn needs_no_prefill(&self) -> bool {
        self.holds_prefix && self.keeps_pace
    }

    /// Whether prefill would miss the TTFT target, while this worker would meet it. `work` is the
    /// best prefill worker's backlog in tokens, including this prompt.
    pub(super) fn beats_prefill(self, work: u64) -> bool {
        let Some(limit) = self.targets.ttft else { return false };
        let prefill_is_late = work as f64 * self.seconds_per_token > limit.as_secs_f64();
        prefill_is_late && self.time <= limit && (self.keeps_pace || self.is_idle)
    }

    pub(super) fn begin(self, worker: &mut Worker, now: Time) {
        worker.pace.computes_until = now + self.time;
        // Reserve the worker, since a request that joined during the pause would miss its target.
        if !self.keeps_pace {
            worker.pace.reserved_until = now + self.time;
        }
    }
}

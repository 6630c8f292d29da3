//! Decides whether a request may start at a worker, given the targets for latency.
//!
//! No request may use all of a target, since the loads are estimates and other replicas admit
//! requests too. A request with a better standing may use more of it. So under overload new
//! conversations are refused first, and those in progress keep their caches.

use std::time::Duration;

use crate::{
    config::Targets,
    ids::{RequestId, Time},
    tenant::Class,
    worker::Room,
};

/// One request in this many is favoured: admitted as if it were a short turn of a conversation in
/// progress. So no kind of request starves.
const FAVOURED_ONE_IN: u64 = 16;
/// A favoured request counts as at most this share of a decode worker's load limit.
const FAVOURED_LOAD_SHARE: f64 = 0.1;
/// The share of the TTFT target that a request may spend in the queue.
const QUEUE_SHARE: f64 = 0.5;
/// A prompt that would miss the TTFT target is still admitted if its wait at prefill is within this
/// share of the target.
const LATE_PROMPT_WAIT_SHARE: f64 = 0.1;

/// A request's priority when workers are nearly full. Requests of one standing share a line in the
/// queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Standing {
    Interactive,
    /// Drawn at random, and admitted whatever its length.
    Favoured,
    InProgress,
    New,
    Bulk,
}

impl Standing {
    /// The share of a target that the request may use.
    fn share(self) -> f64 {
        match self {
            Self::Interactive => 0.95,
            Self::Favoured | Self::InProgress => 0.9,
            Self::New => 0.8,
            Self::Bulk => 0.65,
        }
    }
}

/// What decides whether one request may start.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    pub(crate) standing: Standing,
    targets: Targets,
    since: Time,
}

impl Admission {
    pub(crate) fn new(
        id: RequestId,
        class: Class,
        is_in_progress: bool,
        targets: Targets,
        now: Time,
    ) -> Self {
        // Scrambled, or traffic with a period could always favour the same client.
        let draw = id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let standing = match class {
            _ if draw > u64::MAX - u64::MAX / FAVOURED_ONE_IN => Standing::Favoured,
            Class::Interactive => Standing::Interactive,
            Class::Default if is_in_progress => Standing::InProgress,
            Class::Default => Standing::New,
            Class::Bulk => Standing::Bulk,
        };
        Self { standing, targets, since: now }
    }

    /// How long the request may wait in the queue.
    pub(crate) fn max_wait(&self) -> Option<Duration> {
        Some(self.targets.ttft?.mul_f64(QUEUE_SHARE))
    }

    /// Whether a decode or regular rank still meets the TPOT target with `work` added. An idle rank
    /// takes any request. With `is_contended`, room is left for what other replicas may be adding.
    pub(super) fn fits_decode(
        &self,
        room: &Room,
        rank: u32,
        work: u64,
        is_contended: bool,
    ) -> bool {
        let limit = self.targets.tpot.and_then(|target| room.progress.step_time.work_at(target));
        let (Some(limit), load @ 1..) = (limit, room.full_work(rank)) else { return true };
        let counted = match self.standing {
            Standing::Favoured => (work as f64).min(limit * FAVOURED_LOAD_SHARE),
            _ => work as f64,
        };
        let unseen = if is_contended { room.unseen_work() } else { 0.0 };
        load as f64 + counted + unseen <= limit * self.standing.share()
    }

    /// Whether to admit a prompt that would queue at prefill for `wait` seconds, and then take
    /// `computing` seconds.
    pub(super) fn fits_prefill(&self, wait: f64, computing: f64, now: Time) -> bool {
        let Some(target) = self.targets.ttft.map(|target| target.as_secs_f64()) else {
            return true;
        };
        let counted = if self.standing == Standing::Favoured { 0.0 } else { computing };
        let time = now.saturating_sub(self.since).as_secs_f64() + wait + counted;
        // Refusing every long prompt would shut its conversation out for good, since its next turns
        // would find no cache.
        time <= target * self.standing.share() || wait <= target * LATE_PROMPT_WAIT_SHARE
    }
}

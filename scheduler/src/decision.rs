//! What comes out of the scheduler.

use std::time::Duration;

use crate::{
    ids::{RequestId, Role, Time, WorkerId},
    policy::PickReason,
    wait::Wait,
};

/// Something for the driver to do.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would be allocated under the lock")]
pub enum Action {
    /// Wake this waiting request.
    Wake(RequestId, Decision),
    /// Ask this decode worker's shim for a slot, and report the [`SlotReply`].
    ReserveSlot(WorkerId, SlotRequest),
}

/// How a request's wait ends.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would be allocated under the lock")]
pub enum Decision {
    /// There is room for the part of its body that has arrived.
    Buffered,
    /// It has workers.
    Assigned(Assignment),
    /// It will not be served.
    Refused(Refusal),
    /// The shim of the decode worker that was chosen for it did not answer. It may try again.
    ShimFailed(WorkerId),
}

/// The workers for one attempt at a request. The driver must give each [`Load`] back.
#[derive(Debug)]
pub struct Assignment {
    /// Who generates the answer.
    pub decode: Load,
    /// Who computes the prompt.
    pub prefill: Prefill,
    /// Whether the request uses the shim slot that the driver has just reported as granted.
    pub takes_shim_slot: bool,
}

/// Who computes a request's prompt.
#[derive(Debug)]
pub enum Prefill {
    /// This prefill worker.
    On(Load),
    /// Nobody: an earlier attempt's blocks are still there.
    Done,
    /// The decode worker.
    Skipped(SkipReason),
}

/// Why decode computes a prompt itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SkipReason {
    /// One set of KV blocks cannot serve this kind of request.
    Request,
    /// Decode lacks only a few of the prompt's tokens.
    Short,
    /// No prefill worker is available.
    NoPrefill,
    /// Decode's hand-offs or transfers keep failing, and no other pair is left to try.
    BrokenLink,
    /// Decode holds the conversation, and the rest fits between two of its tokens.
    Cached,
    /// Prefill's queue would make the first token late, and decode has time to spare.
    Slack,
    /// The worker is a regular one.
    Regular,
}

impl SkipReason {
    /// The name in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Short => "short",
            Self::NoPrefill => "no_prefill",
            Self::BrokenLink => "broken_link",
            Self::Cached => "cached",
            Self::Slack => "slack",
            Self::Regular => "regular",
        }
    }
}

/// One request's share of one worker. It counts until it is given to
/// [`Scheduler::release`](crate::Scheduler::release).
#[derive(Debug)]
#[must_use]
pub struct Load {
    pub(crate) worker: WorkerId,
    pub(crate) role: Role,
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    /// What it adds to the rank's load, in tokens.
    pub(crate) work: u64,
    /// The prompt's tokens that the rank is thought to have cached.
    pub(crate) cached: u64,
    pub(crate) reason: PickReason,
    pub(crate) since: Time,
    /// For a prefill load: the estimated tokens queued ahead of this request.
    pub(crate) ahead: u64,
    /// For a prefill load: the decode worker that will be called once prefill replies, and the
    /// request's work there. `None` if the two legs run together.
    pub(crate) awaited_by: Option<(WorkerId, u64)>,
    /// For a decode or regular load: the request's wait for its first output, until that comes.
    pub(crate) wait: Option<Wait>,
}

impl Load {
    /// The worker.
    pub fn worker(&self) -> WorkerId {
        self.worker
    }

    /// Why the policy picked it.
    pub fn reason(&self) -> PickReason {
        self.reason
    }

    /// The data-parallel rank, counted from 0, if the worker has several.
    pub fn rank(&self) -> Option<u32> {
        (self.ranks > 1).then_some(self.rank)
    }
}

/// Why a request will not be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It would have to wait, and the queue is full.
    QueueFull,
    /// It was dropped from the queue, to free a place or bytes for a request with a better claim.
    Shed,
    /// It would have to wait this long, which is past its deadline or the target for its first token.
    TooLate(Duration),
    /// Its tenant is over its rate of requests, for this long.
    OverRequestRate(Duration),
    /// Its tenant is over its rate of tokens, for this long.
    OverTokenRate(Duration),
    /// Its tenant has as many requests open as it may.
    TooManyOpen,
    /// It waited too long under the gateway's own limits, on requests or on bytes.
    QueueTimeout,
    /// It waited too long for a decode worker with room.
    NoSlot,
    /// No worker of this role is available.
    NoWorker(Role),
    /// Several models are served, and it names none of them.
    UnknownModel,
    /// Several models are served, and it has no `model`.
    ModelRequired,
}

/// How a shim is asked for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotRequest {
    /// The shim is to answer at once.
    Now,
    /// The shim is known to be full. It is to answer when a slot comes free, or after a while.
    WhenFree,
}

/// A shim's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotReply {
    /// A slot is reserved. Unless an [`Assignment`] takes it, the driver must cancel it.
    Granted,
    /// All its slots are in use, by this gateway or by other replicas.
    Full,
    /// There was no answer.
    Failed,
}

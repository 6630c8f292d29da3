//! One worker: what it serves, how healthy it is, and what it has been given.

mod breaker;
mod drains;
mod health;
mod pace;
mod pairs;
mod progress;
mod rivals;
mod room;
mod silence;

use rustc_hash::FxHashSet;
use slotmap::SlotMap;
use twox_hash::XxHash3_64;

pub use self::{
    drains::{DrainState, ShimPhase},
    health::{CheckResult, HealthChange},
    pairs::PairProblem,
    progress::EngineProgress,
    room::{EngineLoad, Shim},
};
pub(crate) use self::{
    drains::{Peer, may_drain},
    pace::PrefillModel,
    room::Room,
    silence::LostWait,
};
use self::{health::Health, pace::Pace, pairs::Pairs, silence::Silence};
use crate::{
    config::Config,
    ids::{ModelKey, Revision, Role, Time, WorkerId},
};

pub(crate) type Workers = SlotMap<WorkerId, Worker>;

/// An entry of a worker's `/v1/models`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    /// Its name.
    pub name: ModelKey,
    /// Whether it is a LoRA adapter, and not a name of the base model.
    pub is_adapter: bool,
}

/// What a prefill and a decode worker must have in common, besides their model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pairing {
    pub(crate) key: u64,
    pub(crate) revision: Revision,
    pub(crate) needs_prefill: bool,
    pub(crate) dialect_bit: u32,
}

impl Pairing {
    /// `number` is the dialect's bit in [`WorkerKinds::dialects`](crate::WorkerKinds::dialects).
    /// With `needs_prefill`, the dialect runs both legs together, and its decode workers cannot
    /// compute a prompt.
    pub fn new(dialect: &str, number: usize, revision: &str, needs_prefill: bool) -> Self {
        let seed = XxHash3_64::oneshot(dialect.as_bytes());
        let key = XxHash3_64::oneshot_with_seed(seed, revision.as_bytes());
        let revision = Revision(XxHash3_64::oneshot(revision.as_bytes()));
        Self { key, revision, needs_prefill, dialect_bit: 1 << number }
    }
}

/// How the last request for a worker's models went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Listing {
    /// The worker has never been up.
    #[default]
    NotAsked,
    /// It gave a list, or it has none to give.
    Answered,
    /// It wants a key that only clients have.
    Locked,
    /// The request failed, and may succeed later.
    Failed,
}

/// Whether the sources of discovery still name a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Membership {
    #[default]
    Named,
    /// No source names it, but its replacement has not had its first check. Until then it gets the
    /// requests that no other worker can take.
    StandingIn,
    /// It gets no new requests, and is removed when the open ones have ended.
    Leaving,
}

#[derive(Default)]
pub(crate) struct Worker {
    /// The hash of its name, which is the same in every replica.
    pub(crate) key: u64,
    /// Rises in the order in which workers joined.
    pub(crate) serial: u64,
    pub(crate) role: Role,
    /// Empty while they are unknown.
    pub(crate) models: Vec<Model>,
    /// The names of all its models.
    pub(crate) names: FxHashSet<ModelKey>,
    pub(crate) listing: Listing,
    pub(crate) pairing: Pairing,
    /// Whether its engine answers requests for any model name.
    pub(crate) ignores_model_name: bool,
    pub(crate) reported_ranks: Option<u32>,
    pub(crate) membership: Membership,
    pub(crate) is_drained_by_operator: bool,
    /// Its shim's drain, which comes before a restart.
    pub(crate) drain: DrainState,
    pub(crate) health: Health,
    pub(crate) silence: Silence,
    /// For a decode worker: how hand-offs from each prefill worker go.
    pub(crate) pairs: Pairs,
    pub(crate) room: Room,
    pub(crate) pace: Pace,
}

/// A worker as `/workers` and the metrics show it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkerStatus {
    /// Whether it passes its health checks.
    pub is_healthy: bool,
    /// Whether it is taken out of service, by an operator, by its shim or by discovery.
    pub is_draining: bool,
    /// Whether it is avoided because its requests keep failing, or get no output.
    pub is_breaker_open: bool,
    /// Whether its transfers keep failing, and it computes the prompts instead.
    pub is_recomputing: bool,
    /// Whether its engine says that it is full, or has just said so.
    pub is_limited_by_engine: bool,
    /// Its open requests.
    pub requests: usize,
    /// The requests that it has been given so far.
    pub requests_total: u64,
    /// Its hand-offs that are neither fetched nor released.
    pub leases: usize,
    /// The prefill workers that it is not paired with for now.
    pub avoided: Vec<(WorkerId, PairProblem)>,
}

impl Worker {
    pub(crate) fn ranks(&self, config: &Config) -> u32 {
        self.reported_ranks.unwrap_or(config.ranks).max(1)
    }

    pub(crate) fn base_names(&self) -> impl Iterator<Item = ModelKey> {
        self.models.iter().filter(|model| !model.is_adapter).map(|model| model.name)
    }

    pub(crate) fn is_available(&self) -> bool {
        self.membership == Membership::Named && self.can_serve()
    }

    pub(crate) fn can_stand_in(&self) -> bool {
        self.membership == Membership::StandingIn && self.can_serve()
    }

    fn can_serve(&self) -> bool {
        self.health.is_up() && !self.is_drained()
    }

    fn is_drained(&self) -> bool {
        self.is_drained_by_operator || self.drain.is_out()
    }

    pub(crate) fn status(&self, now: Time) -> WorkerStatus {
        WorkerStatus {
            is_healthy: self.health.is_up(),
            is_draining: self.is_drained() || self.membership != Membership::Named,
            is_breaker_open: self.health.is_breaker_open() || self.silence.is_blamed(now),
            is_recomputing: self.pairs.is_recomputing(now),
            is_limited_by_engine: self.room.is_limited_by_engine(),
            requests: self.room.requests,
            requests_total: self.room.requests_total,
            leases: self.room.leases,
            avoided: self.pairs.avoided(now),
        }
    }
}

//! Decides which request goes next, and to which workers.
//!
//! Nothing here has a socket, a task or a clock. A driver tells the [`Scheduler`] what has happened
//! and what time it is, and carries out the [`Action`]s that follow. The gateway drives it in real
//! time, and `bench replay` in virtual time.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod budget;
mod config;
mod decision;
mod demand;
mod first_output;
mod fleet;
mod ids;
mod open_requests;
mod outcomes;
mod placement;
mod policy;
mod pools;
mod prompt;
mod queue;
mod quotas;
mod request;
mod scheduler;
mod tally;
mod tenant;
mod wait;
mod worker;

pub use self::{
    budget::Upload,
    config::{Config, Limits, Routing, Targets},
    decision::{
        Action, Assignment, Decision, Load, Prefill, Refusal, SkipReason, SlotReply, SlotRequest,
    },
    demand::Demand,
    fleet::{Fleet, WorkerKinds},
    ids::{ModelKey, RequestId, Revision, Role, Time, WorkerId},
    outcomes::Outcome,
    policy::{PickReason, PolicyKind},
    prompt::Prompt,
    quotas::Bucket,
    request::{CacheReport, FirstOutput, PrefillNeed, RoutingRequest},
    scheduler::{Scheduler, TICK, Totals},
    tenant::{Class, Quota, Rate, Sender, TenantKey},
    worker::{
        CheckResult, DrainState, EngineLoad, EngineProgress, HealthChange, Model, PairProblem,
        Pairing, Shim, ShimPhase, WorkerStatus,
    },
};

#[cfg(test)]
mod tests;

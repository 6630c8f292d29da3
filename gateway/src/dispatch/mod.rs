//! Drives the scheduler in real time: one lock around it, futures for its waits, and guards for
//! what it hands out.

mod caller;
mod dispatcher;
mod guards;
mod permit;
mod registry;

pub(crate) use self::{
    caller::{Caller, Tenant, shortened},
    dispatcher::Dispatcher,
    guards::{BodyGuard, DecodeSlot, KeptGuard, LeaseGuard, LoadGuard, ReplyGuard, report_tokens},
    permit::{Assigned, AssignedPrefill, DispatchError, RequestPermit, Stage},
    registry::{WORKERS_MAX, WorkerRegistry},
};

//! Keeps the memory accounts of a process tree, from outside: what it holds, whether that grows,
//! and which code is to blame. It never stops or changes its target.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod accounts;
mod advice;
mod auditor;
mod census;
mod handle;
mod outlook;
mod pace;
mod procfs;
mod registered;
pub mod render;
mod report;
mod series;
mod text;
mod trace;
mod trend;

pub use accounts::{Accounts, Ceiling, Kinds, Limit, Process};
pub use handle::{Audit, AuditError, Mode};
pub use registered::{Region, Registered};
pub use report::{Frame, Moment, Owner, Report};
pub use trend::{Point, Trend, Verdict};

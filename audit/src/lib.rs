//! Audits the memory of a process tree from outside: how much it holds, whether that grows, and
//! which code causes the growth. The target is never stopped or changed.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod accounts;
mod advice;
mod auditor;
mod clock;
mod forecast;
mod handle;
mod procfs;
mod registered;
pub mod render;
mod report;
mod scan;
mod series;
mod text;
mod throttle;
mod trace;
mod trend;

pub use accounts::{Accounts, MemoryLimit, Process, PssByKind, ResourceUsage};
pub use handle::{Audit, AuditError, Mode};
pub use registered::{Region, Registered};
pub use report::{Frame, Owner, Report, TimelineEntry};
pub use trend::{Point, Trend, Verdict};

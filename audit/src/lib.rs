//! Audits the memory of a process tree from outside: how much it holds, whether that grows, and
//! which code causes the growth. The target is never changed. Once it grows, single threads
//! are paused for a moment, to read their Python stacks.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod accounts;
mod advice;
mod auditor;
mod clock;
mod compare;
mod forecast;
mod gpu;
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
mod ucx;

pub use accounts::{
    Accounts, MemoryLimit, Process, PssByKind, Resource, ResourceUsage, UnmappedFiles,
};
pub use compare::{Change, Comparison, OwnerChange, SavedReport, SavedReportError};
pub use gpu::Gpu;
pub use handle::{Audit, AuditError, Mode, Options};
pub use registered::{Region, Registered};
pub use report::{Frame, Owner, PythonFrame, Report, TimelineEntry};
pub use trace::{INSPECTION_HELPER_COMMAND, run_inspection_helper};
pub use trend::{Point, Trend, Verdict};
pub use ucx::Ucx;

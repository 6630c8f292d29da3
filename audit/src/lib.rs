//! Audits the memory of a process tree from outside: how much it holds, whether that grows, and
//! which code causes the growth. The target is never changed, traced or signalled. Once it grows,
//! single threads are paused for a moment, to read their Python stacks.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod accounts;
mod advice;
mod allocators;
mod auditor;
mod blind_spots;
mod bursts;
mod clock;
mod command;
mod compare;
mod comparison;
mod forecast;
mod gpu;
mod handle;
mod handles;
mod options;
mod owner;
mod process;
mod procfs;
mod registered;
pub mod render;
mod report;
mod scan;
mod series;
mod symbols;
mod target;
mod text;
mod throttle;
mod trace;
mod trend;
mod ucx;

pub use accounts::{
    Accounts, MemoryLimit, PssByKind, Resource, ResourceUsage, TimelineEntry, UnmappedFiles,
};
pub use allocators::Allocator;
pub use compare::{SavedReport, SavedReportError};
pub use comparison::{Change, Comparison, OwnerChange};
pub use gpu::Gpu;
pub use handle::{Audit, AuditError};
pub use handles::Handles;
pub use options::{Mode, Options};
pub use owner::{Frame, Owner, PythonFrame};
pub use process::Process;
pub use registered::{Region, Registered};
pub use report::Report;
pub use target::Target;
pub use trace::{INSPECTION_HELPER_COMMAND, run_inspection_helper};
pub use trend::{Point, Trend, Verdict};
pub use ucx::Ucx;

//! The clocks that the auditor reads, in seconds.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The monotonic clock, which also stamps perf's records.
pub(crate) fn now() -> f64 {
    read(ClockId::Monotonic)
}

/// The CPU time that the calling thread has used.
pub(crate) fn thread_cpu_time() -> f64 {
    read(ClockId::ThreadCPUTime)
}

fn read(clock: ClockId) -> f64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_secs_f64()
}

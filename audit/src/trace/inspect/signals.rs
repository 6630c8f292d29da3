//! Chooses the signal that pauses a thread, so that the thread cannot notice it.

use std::{thread::sleep, time::Duration};

use libc::{SIGCHLD, SIGCONT, SIGURG, SIGWINCH, c_int};

use super::ptrace::read_word;
use crate::{
    clock::now,
    procfs::thread::{Activity, SignalSet, ThreadStatus, run_time},
};

/// A process ignores these by default, so one that arrives after the tracer has gone does no harm.
pub(super) const PAUSE_SIGNALS: [c_int; 2] = [SIGURG, SIGWINCH];
/// How long a thread that waits for a CPU is given to show its signal mask.
const SETTLE_SECONDS_MAX: f64 = 0.2;

/// `None` if the thread blocks every signal that could pause it. Such a signal would stay pending,
/// for `sigwait` or a `signalfd` to return.
pub(super) fn pause_signal(status: &ThreadStatus) -> Option<c_int> {
    let is_open = |signal: &c_int| !status.blocked.contains(*signal);
    let unused = PAUSE_SIGNALS.into_iter().filter(is_open).find(|&s| !status.caught.contains(s));
    // The tracer discards each of its signals, so a handler runs only if the tracer is killed as
    // one is sent. Runtimes that catch everything, such as Go's, expect a stray `SIGURG`. Servers
    // stop their workers on `SIGWINCH`.
    unused.or(Some(SIGURG).filter(is_open))
}

/// Whether the kernel would have dropped this signal as it was sent, had the thread not been traced.
pub(super) fn is_ignored(status: &ThreadStatus, signal: c_int) -> bool {
    let by_default = [SIGCHLD, SIGCONT, SIGURG, SIGWINCH].contains(&signal);
    status.ignored.contains(signal) || (by_default && !status.caught.contains(signal))
}

/// A thread's status, in which `blocked` includes the signals that it is waiting for.
///
/// `sigtimedwait` unblocks those until the thread runs again. So the mask is trusted only while the
/// thread sleeps in a known call, or once it has run without sleeping.
pub(super) fn settled_status(thread: u32) -> Option<ThreadStatus> {
    let deadline = now() + SETTLE_SECONDS_MAX;
    let mut before = (ThreadStatus::of(thread)?, run_time(thread));
    while now() < deadline {
        let activity = Activity::of(thread);
        let time = run_time(thread);
        let status = ThreadStatus::of(thread)?;
        if status.sleeps != before.0.sleeps {
            before = (status, run_time(thread));
            continue;
        }
        let awaited = match activity {
            Activity::Running if time.is_some() && time == before.1 => {
                sleep(Duration::from_millis(1));
                continue;
            }
            Activity::InCall { number: libc::SYS_rt_sigtimedwait, arguments: [set, ..] } => {
                read_word(thread, set)?
            }
            _ => 0,
        };
        return Some(ThreadStatus { blocked: SignalSet(status.blocked.0 | awaited), ..status });
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_without_a_handler_is_preferred_and_a_blocked_one_is_never_chosen() {
        let set = |signals: &[c_int]| SignalSet(signals.iter().map(|s| 1 << (s - 1)).sum());
        let chosen = |blocked: &[c_int], caught: &[c_int]| {
            let (blocked, caught) = (set(blocked), set(caught));
            pause_signal(&ThreadStatus { blocked, caught, ..ThreadStatus::default() })
        };
        assert_eq!(chosen(&[], &[]), Some(SIGURG));
        assert_eq!(chosen(&[], &[SIGURG]), Some(SIGWINCH));
        assert_eq!(chosen(&[SIGURG], &[]), Some(SIGWINCH));
        assert_eq!(chosen(&[], &PAUSE_SIGNALS), Some(SIGURG));
        assert_eq!(chosen(&[SIGURG], &[SIGWINCH]), None);
        assert_eq!(chosen(&PAUSE_SIGNALS, &[]), None);
    }
}

//! System calls that were interrupted only because their thread is traced.
//!
//! The kernel drops a signal that a process ignores, such as `SIGCHLD`, as it is sent. But it wakes a
//! traced thread for it, so that the tracer can look. Most calls then restart by themselves. This
//! module is about those that do not.

use std::{collections::HashMap, thread::sleep, time::Duration};

use crate::procfs::thread::Activity;

const THREADS_MAX: usize = 4096;
/// How often a thread is looked at, a millisecond apart, to learn which calls it sleeps in.
const LOOKS: usize = 16;

/// The system call that a paused thread is returning from.
pub(super) struct ReturningCall {
    pub(super) number: i64,
    pub(super) arguments: [u64; 4],
    pub(super) result: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interruption {
    /// The call would fail with `EINTR`, as `epoll_wait` does. The tracer starts it again.
    Wait,
    /// The call may have moved only a part of its data, which cannot be undone.
    Transfer,
}

impl ReturningCall {
    pub(super) fn interruption(&self) -> Option<Interruption> {
        // `close` has freed its descriptor even when it fails.
        if self.result == -i64::from(libc::EINTR) && self.number != libc::SYS_close {
            return Some(Interruption::Wait);
        }
        let moved = u64::try_from(self.result).ok().filter(|&moved| moved > 0)?;
        let [_, second, third, fourth] = self.arguments;
        let waits_for_all = |flags: u64| flags & libc::MSG_WAITALL as u64 != 0;
        let may_be_short = match self.number {
            libc::SYS_write | libc::SYS_sendto => moved < third,
            libc::SYS_recvfrom => waits_for_all(fourth) && moved < third,
            libc::SYS_recvmsg => waits_for_all(third),
            libc::SYS_getrandom => moved < second,
            libc::SYS_writev | libc::SYS_sendmsg => true,
            _ => false,
        };
        may_be_short.then_some(Interruption::Transfer)
    }
}

/// Whether a thread is seen asleep in a call that a signal could cut short.
pub(super) fn sleeps_in_transfers(thread: u32) -> bool {
    (0..LOOKS).any(|_| {
        sleep(Duration::from_millis(1));
        let Activity::InCall { number, arguments } = Activity::of(thread) else { return false };
        ReturningCall { number, arguments, result: 1 }.interruption().is_some()
    })
}

/// Keeps interrupted threads from being traced too soon again. It counts in a thread's sleeps, which
/// grow by one when the thread is paused, and by one when it goes back to its wait.
#[derive(Default)]
pub(super) struct Interruptions(HashMap<u32, (Interruption, u64)>);

impl Interruptions {
    /// Returns whether the thread may stay traced. A restarted wait has its whole timeout again, so
    /// one that was restarted at every signal might never end.
    pub(super) fn record(&mut self, thread: u32, kind: Interruption, sleeps: u64) -> bool {
        if self.0.len() == THREADS_MAX {
            self.0.clear();
        }
        let earlier = self.0.insert(thread, (kind, sleeps));
        kind == Interruption::Wait && earlier.is_none_or(|(_, then)| sleeps > then + 2)
    }

    /// Whether the thread is still in a wait that was restarted.
    pub(super) fn is_in_restarted_wait(&self, thread: u32, sleeps: u64) -> bool {
        matches!(self.0.get(&thread), Some(&(Interruption::Wait, then)) if sleeps <= then + 1)
    }

    pub(super) fn risks_short_transfers(&self, thread: u32) -> bool {
        matches!(self.0.get(&thread), Some((Interruption::Transfer, _)))
    }
}

#[cfg(test)]
mod tests {
    use super::{Interruption::*, *};

    #[test]
    fn only_calls_that_a_signal_has_changed_count() {
        let of = |number, flags: i32, result| {
            ReturningCall { number, arguments: [3, 0, 100, flags as u64], result }.interruption()
        };
        assert_eq!(of(libc::SYS_epoll_pwait, 0, -4), Some(Wait));
        assert_eq!(of(libc::SYS_close, 0, -4), None);
        assert_eq!(of(libc::SYS_recvfrom, libc::MSG_WAITALL, 40), Some(Transfer));
        assert_eq!(of(libc::SYS_recvfrom, libc::MSG_WAITALL, 100), None);
        assert_eq!(of(libc::SYS_recvfrom, 0, 40), None);
        assert_eq!(of(libc::SYS_write, 0, -32), None);
    }

    #[test]
    fn a_wait_is_restarted_twice_at_most_and_a_transfer_is_cut_once() {
        let mut history = Interruptions::default();
        assert!(history.record(1, Wait, 10));
        assert!(history.record(1, Wait, 13), "that is another wait");
        assert!(!history.record(1, Wait, 15));
        assert!(history.is_in_restarted_wait(1, 16) && !history.is_in_restarted_wait(1, 17));
        assert!(!history.record(2, Transfer, 10));
        assert!(history.risks_short_transfers(2) && !history.risks_short_transfers(1));
    }
}

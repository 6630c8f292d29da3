//! One thread's signals, and the system call that it sleeps in.

use super::{field, number, read};

/// A set of signals, with signal 1 in the lowest bit.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SignalSet(pub(crate) u64);

impl SignalSet {
    pub(crate) fn contains(self, signal: i32) -> bool {
        matches!(signal, 1..=64) && self.0 >> (signal - 1) & 1 == 1
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ThreadStatus {
    /// Sent to this thread, and not yet delivered.
    pub(crate) pending: SignalSet,
    pub(crate) blocked: SignalSet,
    /// Set to `SIG_IGN`.
    pub(crate) ignored: SignalSet,
    /// Those that have a handler.
    pub(crate) caught: SignalSet,
    /// How often the thread has gone to sleep, or has been paused.
    pub(crate) sleeps: u64,
}

impl ThreadStatus {
    pub(crate) fn of(thread: u32) -> Option<Self> {
        let text = read(format!("/proc/{thread}/task/{thread}/status"))?;
        let set = |key| u64::from_str_radix(field(&text, key)?, 16).ok().map(SignalSet);
        Some(Self {
            pending: set("SigPnd:")?,
            blocked: set("SigBlk:")?,
            ignored: set("SigIgn:")?,
            caught: set("SigCgt:")?,
            sleeps: number(&text, "voluntary_ctxt_switches:")?,
        })
    }
}

pub(crate) enum Activity {
    /// On a CPU, or waiting for one.
    Running,
    InCall {
        number: i64,
        arguments: [u64; 4],
    },
    /// Asleep outside a system call, or not ours to look at.
    Other,
}

impl Activity {
    pub(crate) fn of(thread: u32) -> Self {
        let text = read(format!("/proc/{thread}/task/{thread}/syscall")).unwrap_or_default();
        let mut words = text.split_whitespace();
        let mut call = || {
            let number = words.next()?.parse().ok().filter(|&number| number >= 0)?;
            let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
            Some(Self::InCall { number, arguments: [next()?, next()?, next()?, next()?] })
        };
        if text.trim() == "running" { Self::Running } else { call().unwrap_or(Self::Other) }
    }
}

/// The nanoseconds that a thread has run for, if the kernel counts them.
pub(crate) fn run_time(thread: u32) -> Option<u64> {
    number(&read(format!("/proc/{thread}/task/{thread}/schedstat"))?, "").filter(|&time| time > 0)
}

//! When the driver's thread polls the worker, and when it sleeps.

use std::{os::fd::BorrowedFd, time::Duration};

use kvgate_ucx::Context;

/// While gets are in flight, the thread polls for this long after each completion. Waking from a
/// sleep takes longer than a fast link needs for a batch of small blocks.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// On a lane without events, the sleep grows with the idle time, between these bounds.
const POLL_INTERVAL_MIN: Duration = Duration::from_micros(20);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(2);

#[cfg(test)]
thread_local! {
    /// Makes the links that this thread starts behave as on a lane without events.
    pub(crate) static SUPPRESS_EVENTS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

#[derive(Clone, Copy)]
pub(super) struct Wakeup {
    /// Whether some lane raises no events, so that only polling notices its messages.
    polls: bool,
    watches_events: bool,
}

impl Wakeup {
    pub(super) fn for_context(context: &Context) -> Self {
        #[cfg(test)]
        if SUPPRESS_EVENTS.get() {
            return Self { polls: true, watches_events: false };
        }
        Self { polls: context.needs_polling(), watches_events: true }
    }

    pub(super) fn should_spin(idle_for: Duration, has_gets_in_flight: bool) -> bool {
        has_gets_in_flight && idle_for < SPIN_TIME
    }

    pub(super) fn longest_sleep(self, idle_for: Duration) -> Duration {
        if self.polls {
            (idle_for / 8).clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX)
        } else {
            Duration::MAX
        }
    }

    pub(super) fn descriptor(self, events: BorrowedFd<'_>) -> Option<BorrowedFd<'_>> {
        self.watches_events.then_some(events)
    }
}

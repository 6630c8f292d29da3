//! What a worker's monitor and its open requests tell each other about whether it is alive.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Liveness {
    has_served: AtomicBool,
    has_streamed: AtomicBool,
    is_lost: AtomicBool,
    is_about_to_restart: AtomicBool,
    losses: Notify,
    /// The start of the last health check that the worker passed.
    last_passed: Mutex<Option<Instant>>,
}

impl Liveness {
    /// The worker has sent an event of an answer that has begun.
    pub(crate) fn on_served(&self) {
        self.on_replied();
        raise(&self.has_streamed);
    }

    /// The worker has sent a reply, perhaps one that did not take its model.
    pub(crate) fn on_replied(&self) {
        raise(&self.has_served);
    }

    /// Whether it has sent such an event since this was last asked.
    pub(crate) fn take_has_streamed(&self) -> bool {
        self.has_streamed.swap(false, Relaxed)
    }

    /// Whether it has served anything since this was last asked.
    pub(crate) fn take_has_served(&self) -> bool {
        self.has_served.swap(false, Relaxed)
    }

    pub(crate) fn on_check_passed(&self, began: Instant) {
        *self.last_passed.lock() = Some(began);
    }

    pub(crate) fn was_alive_after(&self, time: Instant) -> bool {
        self.last_passed.lock().is_some_and(|passed| passed >= time)
    }

    /// A worker is lost while the scheduler does not expect it to answer its open requests.
    pub(crate) fn set_lost(&self, is_lost: bool) {
        self.is_lost.store(is_lost, Relaxed);
        self.losses.notify_waiters();
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Its shim's drain is running out of time, and will cut the streams that are left.
    pub(crate) fn set_about_to_restart(&self, is_about_to: bool) {
        self.is_about_to_restart.store(is_about_to, Relaxed);
    }

    pub(crate) fn is_about_to_restart(&self) -> bool {
        self.is_about_to_restart.load(Relaxed)
    }

    pub(crate) async fn until_lost(&self) {
        loop {
            let changed = self.losses.notified();
            if self.is_lost() {
                return;
            }
            changed.await;
        }
    }
}

/// Reading first keeps threads from writing to one cache line at every token.
fn raise(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}

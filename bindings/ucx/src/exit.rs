//! Keeps threads out of UCX while the process exits.
//!
//! `exit` runs UCX's destructors, which free its global state, while other threads still run. A
//! thread that is in UCX then crashes the process. So a handler that runs before those destructors
//! has each worker stopped, waits for the calls that are under way, and refuses later ones.

use std::{
    collections::BTreeMap,
    process,
    sync::{
        Condvar, Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::Error;

/// A worker that does not stop must not keep the process alive.
const WAIT_MAX: Duration = Duration::from_secs(3);

type Stop = Box<dyn FnOnce() + Send>;

struct Users {
    /// By process and number. A child of `fork` inherits the entries, and none of their threads.
    stops: BTreeMap<(u32, u64), Option<Stop>>,
    next_number: u64,
    is_exiting: bool,
}

static USERS: Mutex<Users> =
    Mutex::new(Users { stops: BTreeMap::new(), next_number: 0, is_exiting: false });
static USE_ENDED: Condvar = Condvar::new();
/// The last process that used UCX. A child of `fork` that never did must not touch `USERS`, which
/// it may have inherited locked.
static LAST_PROCESS: AtomicU32 = AtomicU32::new(0);

fn users() -> MutexGuard<'static, Users> {
    USERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds up the process's exit while it lives.
pub(crate) struct InUse((u32, u64));

impl InUse {
    pub(crate) fn begin() -> Result<Self, Error> {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler is a plain function. Such handlers run before libraries' destructors.
        HANDLER.call_once(|| _ = unsafe { libc::atexit(before_exit) });
        LAST_PROCESS.store(process::id(), Relaxed);
        let mut users = users();
        if users.is_exiting {
            return Err(Error::Exiting);
        }
        users.next_number += 1;
        let key = (process::id(), users.next_number);
        users.stops.insert(key, None);
        Ok(Self(key))
    }

    /// Has `stop` called when the process exits, or now if it is exiting.
    pub(crate) fn on_exit(&self, stop: Stop) {
        let mut users = users();
        if users.is_exiting {
            drop(users);
            stop();
        } else {
            users.stops.insert(self.0, Some(stop));
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        // Drop the closure after the lock is released, since dropping its captures may call UCX.
        let _stop = users().stops.remove(&self.0);
        USE_ENDED.notify_all();
    }
}

extern "C" fn before_exit() {
    let pid = process::id();
    if LAST_PROCESS.load(Relaxed) != pid {
        return;
    }
    let ours = (pid, 0)..=(pid, u64::MAX);
    let stops: Vec<_> = {
        let mut users = users();
        users.is_exiting = true;
        users.stops.range_mut(ours.clone()).filter_map(|(_, stop)| stop.take()).collect()
    };
    stops.into_iter().for_each(|stop| stop());
    let is_in_use = |users: &mut Users| users.stops.range(ours.clone()).next().is_some();
    drop(USE_ENDED.wait_timeout_while(users(), WAIT_MAX, is_in_use));
}

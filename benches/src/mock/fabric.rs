//! What the mock engines of one cluster share.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::Value;

/// The blocks that prefill holds and decode reads, and the engines' counters.
pub struct Fabric {
    /// The name that `--kv-connector` has for the engines' protocol.
    pub dialect: &'static str,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The prompt in each set of blocks, by the name that decode asks for.
    pub(super) held: HashMap<String, Value>,
    pub(super) rooms_used: HashSet<String>,
    /// Each stored response's id, with the port of the engine that has it.
    pub(super) stored: HashSet<(String, u16)>,
    pub(super) serial: u64,
    pub(super) late_reads: u64,
    pub(super) expired_leases: u64,
    /// The port, the cache salt and the prompt of each late read, which decode has cached.
    pub(super) poisoned: HashSet<(u16, String, String)>,
    /// The transfers that a sender of Mooncake's prefill is waiting for.
    pub(super) awaited: HashSet<String>,
    pub(super) aborted_requests: u64,
    pub(super) restarts: u64,
    pub(super) casualties: Vec<&'static str>,
}

impl Fabric {
    /// An idle cluster.
    pub fn new(dialect: &'static str) -> Arc<Self> {
        Arc::new(Self { dialect, state: Mutex::default() })
    }

    /// The sets of blocks that prefill holds, and the transfers that it waits for.
    pub fn held(&self) -> usize {
        let state = self.state.lock();
        state.held.len() + state.awaited.len()
    }

    /// What would have killed a real engine.
    pub fn casualties(&self) -> Vec<&'static str> {
        self.state.lock().casualties.clone()
    }

    /// Ends every lease, as if their time were up.
    pub fn expire(&self) {
        let mut state = self.state.lock();
        state.expired_leases += state.held.drain().count() as u64;
    }

    /// Counts one more expired lease, whose blocks decode has read or is about to.
    pub fn lose_a_lease(&self) {
        self.state.lock().expired_leases += 1;
    }

    /// Prefill's counters start again.
    pub fn restart_prefill(&self) {
        let mut state = self.state.lock();
        (state.expired_leases, state.late_reads) = (0, 0);
        state.restarts += 1;
    }

    /// An engine's core has aborted a request.
    pub fn count_abort(&self) {
        self.state.lock().aborted_requests += 1;
    }
}

//! What the mock engines of one cluster share.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;

use super::link::{Counts, Link};

/// The blocks that prefill holds and decode reads, and the engines' counters.
pub struct Fabric {
    /// The name that `--kv-connector` has for the engines' protocol.
    pub dialect: &'static str,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The prompt in each set of blocks and its prefill's port, by the name that decode asks for.
    pub(super) held: HashMap<String, (Value, u16)>,
    /// When [`Fabric::expire_after`] first saw each of those.
    held_since: HashMap<String, Instant>,
    /// By the ports of prefill and decode.
    links: HashMap<[u16; 2], Link>,
    /// By port.
    counts: HashMap<u16, Counts>,
    /// Counts that engines have yet to publish, each with its due time and the engine's port.
    unpublished: Vec<(Instant, u16, Counts)>,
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

impl State {
    pub(super) fn link(&self, prefill: u16, decode: u16) -> Link {
        self.links.get(&[prefill, decode]).copied().unwrap_or_default()
    }

    /// The engine at `port` publishes these counts after `delay`.
    pub(super) fn count(&mut self, port: u16, delay: Duration, counts: Counts) {
        self.unpublished.push((Instant::now() + delay, port, counts));
        self.publish();
    }

    pub(super) fn counts_of(&mut self, port: u16) -> Counts {
        self.publish();
        self.counts.get(&port).copied().unwrap_or_default()
    }

    fn publish(&mut self) {
        let now = Instant::now();
        for (_, port, counts) in self.unpublished.extract_if(.., |(due, ..)| *due <= now) {
            self.counts.entry(port).or_default().add(counts);
        }
    }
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

    /// Changes the link between the engines at these ports.
    pub fn set_link(&self, prefill: u16, decode: u16, link: Link) {
        self.state.lock().links.insert([prefill, decode], link);
    }

    /// What the engine at this port has published.
    pub fn counts_of(&self, port: u16) -> Counts {
        self.state.lock().counts_of(port)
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

    /// Ends the leases that are at least `lease` old. A lease's age counts from the first call that
    /// saw it, so call this periodically.
    pub(crate) fn expire_after(&self, lease: Duration) {
        let State { held, held_since, expired_leases, .. } = &mut *self.state.lock();
        held_since.retain(|name, _| held.contains_key(name));
        let mut age =
            |name: &String| held_since.entry(name.clone()).or_insert_with(Instant::now).elapsed();
        *expired_leases += held.extract_if(|name, _| age(name) >= lease).count() as u64;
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

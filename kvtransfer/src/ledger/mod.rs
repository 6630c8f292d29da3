//! The ledger: the only way to register memory, and the list of all regions, endpoints and keys.

mod observed;
mod region;
mod snapshot;
mod socket;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Instant,
};

pub(crate) use self::observed::{ObservedPeer, ObservedRegion, RegionUse, Span};
use self::region::{Counts, Registered};
pub(crate) use self::region::{Holder, Region, RegionKey};
pub use self::snapshot::{
    Change, Holders, JournalEntry, PeerEntry, PeerResource, PeerState, RegionEntry, Snapshot,
};
use super::sync::{AtomicU64, Mutex};
use crate::{
    KernelView, MemoryKind, RegisterError, TransportKind, memory::Memory, registrar::Registrar,
};

const JOURNAL_MAX: usize = 256;

/// Lists the regions, endpoints and imported keys of a process. Clones share one list.
#[derive(Clone)]
pub struct Ledger(Arc<Shared>);

struct Shared {
    budget: u64,
    opened: Instant,
    bytes_read: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    regions: BTreeMap<u64, RegionState>,
    /// The live regions. `regions` also has entries for quarantined ones.
    by_secret: HashMap<u128, Weak<Registered>>,
    peers: BTreeMap<u64, ListedPeer>,
    observed: observed::Observed,
    /// The part of the budget in use, by pools that are live, quarantined or being registered.
    reserved_bytes: u64,
    registered_total: u64,
    deregistered_total: u64,
    journal: VecDeque<JournalEntry>,
}

struct RegionState {
    /// A snapshot fills in its age and its holders.
    entry: RegionEntry,
    /// The bytes that count against the budget.
    charge: u64,
    since: Instant,
    counts: Arc<Counts>,
}

struct ListedPeer {
    /// A snapshot fills in its times.
    entry: PeerEntry,
    since: Instant,
    last_used: Option<Instant>,
}

impl ListedPeer {
    fn new(resource: PeerResource, transport: TransportKind, peer: String) -> Self {
        let entry = PeerEntry {
            resource,
            transport,
            peer,
            owner: None,
            count: 1,
            state: PeerState::Idle,
            age_seconds: 0.0,
            idle_seconds: None,
        };
        Self { entry, since: Instant::now(), last_used: None }
    }
}

impl State {
    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn add_to_journal(&mut self, opened: Instant, change: Change, region: u64) {
        let Some(RegionState { entry, .. }) = self.regions.get(&region) else { return };
        let (owner, bytes) = (entry.owner.clone(), entry.length);
        let at_seconds = opened.elapsed().as_secs_f64();
        push_bounded(&mut self.journal, JournalEntry { at_seconds, change, region, owner, bytes });
    }
}

fn push_bounded<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == JOURNAL_MAX {
        latest.pop_front();
    }
    latest.push_back(item);
}

impl Ledger {
    /// An empty ledger that lets pools of at most `budget_bytes` be registered.
    pub fn new(budget_bytes: u64) -> Self {
        Self(Arc::new(Shared {
            budget: budget_bytes,
            opened: Instant::now(),
            bytes_read: AtomicU64::new(0),
            state: Mutex::default(),
        }))
    }

    /// Maps `len` bytes for a pool, and registers them with `transport`.
    pub(crate) fn register(
        &self,
        transport: &dyn Registrar,
        len: usize,
        owner: &str,
    ) -> Result<Region, RegisterError> {
        let charge = len as u64;
        self.within_budget(charge, || self.register_memory(transport, map(len)?, charge, owner))
    }

    /// Registers an engine's own memory with `transport`.
    pub(crate) fn adopt(
        &self,
        transport: &dyn Registrar,
        memory: Memory,
        owner: &str,
    ) -> Result<Region, RegisterError> {
        if memory.kind() != MemoryKind::Host && transport.kind() != TransportKind::Ucx {
            return Err(RegisterError::DeviceMemory(transport.kind()));
        }
        let charge = memory.len() as u64;
        self.within_budget(charge, || self.register_memory(transport, memory, charge, owner))
    }

    /// Maps and registers a connection's buffers. They do not count against the budget, since the
    /// limit on connections bounds them.
    pub(crate) fn register_for_peer(
        &self,
        transport: &dyn Registrar,
        len: usize,
        owner: &str,
    ) -> Result<Region, RegisterError> {
        self.register_memory(transport, map(len)?, 0, owner)
    }

    fn register_memory(
        &self,
        transport: &dyn Registrar,
        memory: Memory,
        charge: u64,
        owner: &str,
    ) -> Result<Region, RegisterError> {
        // GPU memory does not count against the process's memlock limit.
        let pages = if memory.kind() == MemoryKind::Host { memory.whole_pages() } else { 0 };
        let memory = Arc::new(memory);
        // Pinning can take seconds, so the ledger's lock is not held during it.
        let registration = transport.register(Arc::clone(&memory)).map_err(|error| {
            let kernel = KernelView::of_process(std::process::id());
            kernel.memlock_refusal(pages, transport.devices_max()).unwrap_or(error.into())
        })?;
        let length = memory.len() as u64;
        let pinned_bytes = pages * registration.devices();

        let mut state = self.0.state.lock();
        let id = state.new_id();
        let registered = Arc::new(Registered::new(self.clone(), id, memory, registration));
        let entry = RegionEntry {
            id,
            owner: owner.to_owned(),
            address: registered.key.address,
            length,
            pinned_bytes,
            memory: registered.key.kind,
            transport: transport.kind(),
            age_seconds: 0.0,
            holders: Holders::default(),
            transfers: None,
            quarantined: false,
        };
        let counts = Arc::clone(&registered.counts);
        state.regions.insert(id, RegionState { entry, charge, since: Instant::now(), counts });
        state.by_secret.insert(registered.key.secret, Arc::downgrade(&registered));
        state.registered_total += length;
        state.add_to_journal(self.0.opened, Change::Registered, id);
        Ok(Region::new(registered, Holder::Pool))
    }

    /// Reserves `asked` bytes of the budget for `register`, and gives them back if it fails.
    fn within_budget(
        &self,
        asked: u64,
        register: impl FnOnce() -> Result<Region, RegisterError>,
    ) -> Result<Region, RegisterError> {
        let budget = self.0.budget;
        let mut state = self.0.state.lock();
        if asked > budget - state.reserved_bytes {
            return Err(RegisterError::OverBudget { asked, in_use: state.reserved_bytes, budget });
        }
        state.reserved_bytes += asked;
        drop(state);
        register().inspect_err(|_| self.0.state.lock().reserved_bytes -= asked)
    }

    /// Removes a region's entry, or marks it as quarantined if deregistration failed.
    fn on_region_dropped(&self, id: u64, secret: u128, deregistered: bool) {
        let mut state = self.0.state.lock();
        state.by_secret.remove(&secret);
        let change = if deregistered { Change::Deregistered } else { Change::Quarantined };
        state.add_to_journal(self.0.opened, change, id);
        if !deregistered {
            state.regions.entry(id).and_modify(|region| region.entry.quarantined = true);
        } else if let Some(RegionState { entry, charge, .. }) = state.regions.remove(&id) {
            state.reserved_bytes -= charge;
            state.deregistered_total += entry.length;
        }
    }

    /// The region that a peer's key names, held for one operation.
    pub(crate) fn find(&self, secret: u128) -> Option<Region> {
        let registered = self.0.state.lock().by_secret.get(&secret)?.upgrade()?;
        Some(Region::new(registered, Holder::Operation))
    }

    /// Lists an endpoint or an imported key, until the guard is dropped.
    pub(crate) fn track_peer(
        &self,
        resource: PeerResource,
        transport: TransportKind,
        peer: String,
    ) -> PeerGuard {
        let mut state = self.0.state.lock();
        let id = state.new_id();
        state.peers.insert(id, ListedPeer::new(resource, transport, peer));
        PeerGuard { ledger: self.clone(), id }
    }

    pub(crate) fn count_bytes_read(&self, bytes: u64) {
        self.0.bytes_read.fetch_add(bytes, Relaxed);
    }
}

fn map(len: usize) -> Result<Memory, RegisterError> {
    Memory::new(len).map_err(|error| RegisterError::Map(len, error))
}

/// Keeps an endpoint or an imported key on the ledger.
pub(crate) struct PeerGuard {
    ledger: Ledger,
    id: u64,
}

impl PeerGuard {
    /// Unique within the ledger.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for PeerGuard {
    fn drop(&mut self) {
        self.ledger.0.state.lock().peers.remove(&self.id);
    }
}

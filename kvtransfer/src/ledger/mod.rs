//! The only way to register memory, and the account of all that is registered or connected.

mod region;
mod snapshot;
mod socket;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Instant,
};

use self::region::{Counts, Registered};
pub(crate) use self::region::{Holder, Region, RegionKey};
pub use self::snapshot::{
    Change, Holders, JournalEntry, PeerEntry, PeerResource, RegionEntry, Snapshot,
};
use super::sync::{AtomicU64, Mutex};
use crate::{
    KernelView, MemoryKind, RegisterError,
    memory::Memory,
    transport::{Registrar, TransportKind},
};

const JOURNAL_MAX: usize = 256;

/// Counts the regions, endpoints and imported keys of a process. Clones share one account.
#[derive(Clone)]
pub struct Ledger(Arc<Shared>);

struct Shared {
    budget: u64,
    opened: Instant,
    bytes_read: AtomicU64,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    next_id: u64,
    regions: BTreeMap<u64, RegionLine>,
    /// Apart from `regions`, whose lines outlive a region that is quarantined.
    by_secret: HashMap<u128, Weak<Registered>>,
    peers: BTreeMap<u64, PeerLine>,
    /// Of the budget: pools that are live, quarantined, or being registered.
    committed_bytes: u64,
    registered_total: u64,
    deregistered_total: u64,
    journal: VecDeque<JournalEntry>,
}

struct RegionLine {
    owner: String,
    address: usize,
    memory: MemoryKind,
    len: u64,
    /// What it takes of the budget.
    charge: u64,
    pinned: u64,
    transport: TransportKind,
    since: Instant,
    counts: Arc<Counts>,
    quarantined: bool,
}

struct PeerLine {
    resource: PeerResource,
    transport: TransportKind,
    peer: String,
    since: Instant,
}

impl Books {
    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn note(&mut self, opened: Instant, change: Change, region: u64) {
        let Some(line) = self.regions.get(&region) else { return };
        if self.journal.len() == JOURNAL_MAX {
            self.journal.pop_front();
        }
        let (owner, bytes) = (line.owner.clone(), line.len);
        let at_seconds = opened.elapsed().as_secs_f64();
        self.journal.push_back(JournalEntry { at_seconds, change, region, owner, bytes });
    }
}

impl Ledger {
    /// An empty ledger that lets pools of at most `budget_bytes` be registered.
    pub fn new(budget_bytes: u64) -> Self {
        Self(Arc::new(Shared {
            budget: budget_bytes,
            opened: Instant::now(),
            bytes_read: AtomicU64::new(0),
            books: Mutex::default(),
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
        self.commit_budget(charge)?;
        map(len)
            .and_then(|memory| self.enter(transport, memory, charge, owner))
            .inspect_err(|_| self.0.books.lock().committed_bytes -= charge)
    }

    /// The same for an engine's own memory.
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
        self.commit_budget(charge)?;
        self.enter(transport, memory, charge, owner)
            .inspect_err(|_| self.0.books.lock().committed_bytes -= charge)
    }

    /// The same for a connection. The limit on connections bounds these, in place of the budget.
    pub(crate) fn register_for_peer(
        &self,
        transport: &dyn Registrar,
        len: usize,
        owner: &str,
    ) -> Result<Region, RegisterError> {
        self.enter(transport, map(len)?, 0, owner)
    }

    fn enter(
        &self,
        transport: &dyn Registrar,
        memory: Memory,
        charge: u64,
        owner: &str,
    ) -> Result<Region, RegisterError> {
        // A device's own memory is not charged to the process.
        let pages = if memory.kind() == MemoryKind::Host { memory.whole_pages() } else { 0 };
        let memory = Arc::new(memory);
        // Pinning can take seconds, so the books stay open meanwhile.
        let registration = transport.register(Arc::clone(&memory)).map_err(|error| {
            let kernel = KernelView::of_process(std::process::id());
            kernel.memlock_refusal(pages, transport.devices_max()).unwrap_or(error.into())
        })?;
        let (asked, pinned) = (memory.len() as u64, pages * registration.devices());

        let mut books = self.0.books.lock();
        let id = books.new_id();
        let registered = Arc::new(Registered::new(self.clone(), id, memory, registration));
        let line = RegionLine {
            owner: owner.to_owned(),
            address: registered.memory.address(),
            memory: registered.memory.kind(),
            len: asked,
            charge,
            pinned,
            transport: transport.kind(),
            since: Instant::now(),
            counts: Arc::clone(&registered.counts),
            quarantined: false,
        };
        books.regions.insert(id, line);
        books.by_secret.insert(registered.key.secret, Arc::downgrade(&registered));
        books.registered_total += asked;
        books.note(self.0.opened, Change::Registered, id);
        Ok(Region::new(registered, Holder::Pool))
    }

    fn commit_budget(&self, asked: u64) -> Result<(), RegisterError> {
        let (budget, mut books) = (self.0.budget, self.0.books.lock());
        if asked > budget - books.committed_bytes {
            return Err(RegisterError::OverBudget { asked, in_use: books.committed_bytes, budget });
        }
        books.committed_bytes += asked;
        Ok(())
    }

    /// Closes a region's line, or keeps it as quarantined if deregistration failed.
    fn settle(&self, id: u64, secret: u128, deregistered: bool) {
        let mut books = self.0.books.lock();
        books.by_secret.remove(&secret);
        let change = if deregistered { Change::Deregistered } else { Change::Quarantined };
        books.note(self.0.opened, change, id);
        if !deregistered {
            books.regions.entry(id).and_modify(|line| line.quarantined = true);
        } else if let Some(line) = books.regions.remove(&id) {
            books.committed_bytes -= line.charge;
            books.deregistered_total += line.len;
        }
    }

    /// The region that a peer's key names, held for one operation.
    pub(crate) fn find(&self, secret: u128) -> Option<Region> {
        let registered = self.0.books.lock().by_secret.get(&secret)?.upgrade()?;
        Some(Region::new(registered, Holder::Operation))
    }

    /// Lists something that is kept for a peer, until the guard is dropped.
    pub(crate) fn list_peer(
        &self,
        resource: PeerResource,
        transport: TransportKind,
        peer: String,
    ) -> PeerGuard {
        let mut books = self.0.books.lock();
        let id = books.new_id();
        books.peers.insert(id, PeerLine { resource, transport, peer, since: Instant::now() });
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
        self.ledger.0.books.lock().peers.remove(&self.id);
    }
}

//! Entries for what another library holds. The ledger lists them, and owns none of it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{
    Change, Counts, Holder, Holders, JournalEntry, Ledger, ListedPeer, PeerResource, PeerState,
    RegionEntry, RegionState, State, push_bounded,
};
use crate::{MemoryKind, TransportKind};

/// Past this many regions, or as many other entries, those of one owner share an entry. A leak
/// would otherwise make the snapshot too large to read.
const ENTRIES_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct Observed {
    /// The ids of the shared entries, by owner and kind. A region has no kind.
    shared: BTreeMap<(String, Option<PeerResource>), u64>,
    pub(super) leases: u64,
    pub(super) transfers: VecDeque<String>,
}

/// Memory that another library has registered.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) memory: MemoryKind,
    pub(crate) pinned_bytes: u64,
}

impl State {
    /// The id under which to list a new entry, in a list that has `listed` entries.
    fn id_for(&mut self, owner: &str, resource: Option<PeerResource>, listed: usize) -> u64 {
        let id = self.new_id();
        if listed < ENTRIES_MAX {
            return id;
        }
        *self.observed.shared.entry((owner.to_owned(), resource)).or_insert(id)
    }
}

impl Ledger {
    /// Lists a region that was registered at `since`, until the guard is dropped.
    pub(crate) fn observe_region(
        &self,
        transport: TransportKind,
        owner: &str,
        span: Span,
        since: Instant,
    ) -> ObservedRegion {
        let mut state = self.0.state.lock();
        let listed = state.regions.len();
        let id = state.id_for(owner, None, listed);
        let RegionState { entry, counts, .. } = state.regions.entry(id).or_insert_with(|| {
            let entry = RegionEntry {
                id,
                owner: owner.to_owned(),
                address: span.address,
                length: 0,
                pinned_bytes: 0,
                memory: span.memory,
                transport,
                age_seconds: 0.0,
                holders: Holders::default(),
                transfers: Some(0),
                quarantined: false,
            };
            RegionState { entry, charge: 0, since, counts: Arc::default() }
        });
        // The regions that share an entry are not one range of addresses.
        if entry.length > 0 {
            entry.address = 0;
        }
        entry.length = entry.length.wrapping_add(span.length);
        entry.pinned_bytes = entry.pinned_bytes.wrapping_add(span.pinned_bytes);
        counts.holders[Holder::Pool as usize].fetch_add(1, Relaxed);
        let counts = Arc::clone(counts);
        state.registered_total = state.registered_total.wrapping_add(span.length);
        state.add_to_journal(self.0.opened, Change::Registered, id);
        ObservedRegion { ledger: self.clone(), id, span, counts }
    }

    /// Lists a peer, a descriptor list or a handle, until the guard is dropped.
    pub(crate) fn observe_peer(
        &self,
        resource: PeerResource,
        transport: TransportKind,
        peer: &str,
        owner: &str,
    ) -> ObservedPeer {
        let mut state = self.0.state.lock();
        let listed = state.peers.len();
        let id = state.id_for(owner, Some(resource), listed);
        state.peers.entry(id).and_modify(|listed| listed.entry.count += 1).or_insert_with(|| {
            let mut listed = ListedPeer::new(resource, transport, peer.to_owned());
            listed.entry.owner = Some(owner.to_owned());
            listed
        });
        ObservedPeer { ledger: self.clone(), id }
    }

    /// Sets the number of requests whose blocks the engine holds for a peer.
    pub(crate) fn observe_leases(&self, open: usize) {
        self.0.state.lock().observed.leases = open as u64;
    }

    pub(crate) fn observe_transfer(&self, record: String) {
        push_bounded(&mut self.0.state.lock().observed.transfers, record);
    }
}

/// Keeps another library's region on the ledger.
pub(crate) struct ObservedRegion {
    ledger: Ledger,
    id: u64,
    pub(crate) span: Span,
    counts: Arc<Counts>,
}

impl ObservedRegion {
    pub(crate) fn user(&self) -> RegionUse {
        RegionUse(Arc::clone(&self.counts))
    }

    /// Removes the region, which the source line `by` has deregistered. Returns a description of
    /// the region if a transfer was still using it.
    pub(crate) fn deregister(self, by: &str) -> Option<String> {
        let holders = |holder: Holder| self.counts.holders[holder as usize].load(Relaxed);
        // In a shared entry, the transfer may be using another region.
        if holders(Holder::Operation) == 0 || holders(Holder::Pool) > 1 {
            return None;
        }
        let mut state = self.ledger.0.state.lock();
        let owner = format!("{}, deregistered by {by}", state.regions.get(&self.id)?.entry.owner);
        let entry = JournalEntry {
            at_seconds: self.ledger.0.opened.elapsed().as_secs_f64(),
            change: Change::DeregisteredInUse,
            region: self.id,
            owner: owner.clone(),
            bytes: self.span.length,
        };
        push_bounded(&mut state.journal, entry);
        Some(owner)
    }
}

impl Drop for ObservedRegion {
    fn drop(&mut self) {
        let mut state = self.ledger.0.state.lock();
        let holders = &self.counts.holders[Holder::Pool as usize];
        holders.fetch_sub(1, Relaxed);
        state.deregistered_total = state.deregistered_total.wrapping_add(self.span.length);
        state.add_to_journal(self.ledger.0.opened, Change::Deregistered, self.id);
        if holders.load(Relaxed) == 0 {
            state.regions.remove(&self.id);
        } else if let Some(RegionState { entry, .. }) = state.regions.get_mut(&self.id) {
            entry.length = entry.length.wrapping_sub(self.span.length);
            entry.pinned_bytes = entry.pinned_bytes.wrapping_sub(self.span.pinned_bytes);
        }
    }
}

/// Counts the transfers that use an observed region. It does not keep the region listed.
#[derive(Clone)]
pub(crate) struct RegionUse(Arc<Counts>);

impl RegionUse {
    pub(crate) fn begin(&self) {
        self.0.transfers.fetch_add(1, Relaxed);
        self.0.holders[Holder::Operation as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn end(&self) {
        self.0.holders[Holder::Operation as usize].fetch_sub(1, Relaxed);
    }
}

/// Keeps another library's peer, descriptor list or handle on the ledger.
pub(crate) struct ObservedPeer {
    ledger: Ledger,
    id: u64,
}

impl ObservedPeer {
    /// Records that a transfer has just used the entry, and left it in `state`.
    pub(crate) fn on_used(&self, state: PeerState) {
        self.update(|listed| {
            (listed.entry.state, listed.last_used) = (state, Some(Instant::now()))
        });
    }

    /// Records whether the peer's tap has answered a probe.
    pub(crate) fn on_probed(&self, has_answered: bool) {
        self.update(|ListedPeer { entry, .. }| match entry.state {
            _ if !has_answered => entry.state = PeerState::Departed,
            PeerState::Departed => entry.state = PeerState::Idle,
            _ => {}
        });
    }

    fn update(&self, change: impl FnOnce(&mut ListedPeer)) {
        let mut state = self.ledger.0.state.lock();
        // One state cannot describe all that share an entry.
        if let Some(listed) = state.peers.get_mut(&self.id).filter(|it| it.entry.count == 1) {
            change(listed);
        }
    }
}

impl Drop for ObservedPeer {
    fn drop(&mut self) {
        let mut state = self.ledger.0.state.lock();
        match state.peers.get_mut(&self.id) {
            Some(listed) if listed.entry.count > 1 => listed.entry.count -= 1,
            _ => drop(state.peers.remove(&self.id)),
        }
    }
}

//! What one instance of a library holds: its regions, peers and descriptor lists.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    calls::{Call, call},
    control::Tap,
    transfer::{Route, Transfer},
};
use crate::{
    Address, KernelView, Link, MemoryKind, PeerResource, TransportKind,
    ledger::{ObservedPeer, ObservedRegion, RegionUse, Span},
    memory::whole_pages,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// A NIXL agent, or a Mooncake transfer engine. Its entries leave the ledger when it is dropped.
pub struct Agent {
    tap: Tap,
    transport: TransportKind,
    lane: String,
    /// By address. The same memory can be registered more than once.
    regions: Mutex<BTreeMap<u64, Vec<ObservedRegion>>>,
    peers: Mutex<HashMap<String, Arc<ObservedPeer>>>,
}

/// The time and the pinned bytes just before a library registers memory.
pub struct Registration {
    began: Instant,
    pinned_bytes: u64,
}

impl Registration {
    /// Call this just before the library registers, to measure how much the library pins.
    pub fn begin() -> Self {
        Self { began: Instant::now(), pinned_bytes: KernelView::own_pinned_bytes() }
    }
}

/// A list of descriptors that transfers pick from. It leaves the ledger when it is dropped.
pub struct DescriptorList {
    _entry: ObservedPeer,
    regions: Vec<RegionUse>,
}

impl Agent {
    /// `lane` names what carries the library's transfers, as far as that is known.
    pub fn new(tap: &Tap, transport: TransportKind, lane: &str) -> Self {
        let (regions, peers) = Default::default();
        Self { tap: tap.clone(), transport, lane: lane.to_owned(), regions, peers }
    }

    /// Lists the regions that the source line `owner` has registered, by address and length.
    pub fn on_registered(
        &self,
        registration: &Registration,
        owner: &str,
        spans: &[(u64, u64, MemoryKind)],
    ) {
        // The kernel does not count GPU memory as pinned.
        let pages = |&(address, length, memory): &(u64, u64, MemoryKind)| match memory {
            MemoryKind::Host => whole_pages(address, length),
            MemoryKind::Cuda => 0,
        };
        // The library does not say how many devices it has pinned the pages for.
        let added = KernelView::own_pinned_bytes().saturating_sub(registration.pinned_bytes);
        let all_pages = spans.iter().map(pages).fold(0, u64::saturating_add);
        let devices = added.checked_div(all_pages).unwrap_or(0);
        let mut regions = self.regions.lock();
        for given @ &(address, length, memory) in spans {
            let span = Span { address, length, memory, pinned_bytes: pages(given) * devices };
            let region =
                self.tap.ledger().observe_region(self.transport, owner, span, registration.began);
            regions.entry(address).or_default().push(region);
        }
    }

    /// Removes the regions that the source line `by` has deregistered, by address and, if the
    /// library takes one, length. Returns a description of each region that a transfer was still
    /// using.
    pub fn on_deregistered(&self, by: &str, spans: &[(u64, Option<u64>)]) -> Vec<String> {
        let mut regions = self.regions.lock();
        let mut remove = |&(address, length): &(u64, Option<u64>)| {
            let alike = regions.get_mut(&address)?;
            let index = alike.iter().rposition(|it| length.is_none_or(|n| n == it.span.length))?;
            let region = alike.remove(index);
            if alike.is_empty() {
                regions.remove(&address);
            }
            region.deregister(by)
        };
        spans.iter().filter_map(&mut remove).collect()
    }

    /// Lists a peer that the library has added. `control` is the address of the peer's tap.
    pub fn add_peer(&self, name: &str, owner: &str, control: Option<Address>) {
        let mut peers = self.peers.lock();
        if peers.contains_key(name) {
            return;
        }
        let entry = Arc::new(self.entry(PeerResource::Endpoint, name, owner));
        if let Some(control) = control {
            let link = self.tap.link();
            link.runtime().spawn(probe(link.clone(), control, Arc::downgrade(&entry)));
        }
        peers.insert(name.to_owned(), entry);
    }

    /// Removes a peer that the library has removed.
    pub fn remove_peer(&self, name: &str) {
        self.peers.lock().remove(name);
    }

    /// Lists a descriptor list. For a list of local memory, `addresses` has a sample of its
    /// descriptors' addresses, which tells the regions that it uses.
    pub fn descriptor_list(&self, peer: &str, owner: &str, addresses: &[u64]) -> DescriptorList {
        let entry = self.entry(PeerResource::DescriptorList, peer, owner);
        DescriptorList { _entry: entry, regions: self.regions_at(addresses) }
    }

    /// A transfer that is yet to be posted. It uses the regions of `list`, and those at `addresses`.
    pub fn transfer(
        &self,
        peer: &str,
        owner: &str,
        list: Option<&DescriptorList>,
        addresses: &[u64],
    ) -> Transfer {
        let mut regions = self.regions_at(addresses);
        regions.extend(list.iter().flat_map(|list| &list.regions).cloned());
        let route = Route {
            tap: self.tap.clone(),
            transport: self.transport,
            lane: self.lane.clone(),
            peer: peer.to_owned(),
            peer_entry: self.peers.lock().get(peer).map(Arc::downgrade).unwrap_or_default(),
        };
        Transfer::new(route, self.entry(PeerResource::TransferHandle, peer, owner), regions)
    }

    fn entry(&self, resource: PeerResource, peer: &str, owner: &str) -> ObservedPeer {
        self.tap.ledger().observe_peer(resource, self.transport, peer, owner)
    }

    fn regions_at(&self, addresses: &[u64]) -> Vec<RegionUse> {
        let regions = self.regions.lock();
        let containing = |&address: &u64| {
            let (&start, alike) = regions.range(..=address).next_back()?;
            Some((start, alike.first().filter(|it| address - start < it.span.length)?))
        };
        let found: BTreeMap<_, _> = addresses.iter().filter_map(containing).collect();
        found.into_values().map(ObservedRegion::user).collect()
    }
}

/// Polls a peer's tap, to notice when the peer departs. This also opens the connection before the
/// first read needs it.
async fn probe(link: Link, control: Address, entry: Weak<ObservedPeer>) {
    while entry.strong_count() > 0 {
        let answer = call::<bool>(&link, &control, &Call::IsHeld { request: "" }).await;
        if let Some(entry) = entry.upgrade() {
            entry.on_probed(answer.is_ok());
        }
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
}

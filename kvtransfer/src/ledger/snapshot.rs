//! The ledger at one moment. It holds no key and no lease id.

use std::sync::atomic::Ordering::Relaxed;

use metrics::gauge;
use serde::{Deserialize, Serialize};

use super::{Holder, Ledger, ListedPeer, RegionState};
use crate::{MemoryKind, TransportKind};

pub(super) const VERSION: u32 = 1;

/// All that a process has registered and connected.
///
/// Always, `registered_bytes_total - deregistered_bytes_total` equals
/// `registered_bytes + quarantined_bytes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The version of this format.
    pub version: u32,
    /// Live and quarantined regions, oldest first.
    pub regions: Vec<RegionEntry>,
    /// Endpoints, imported keys and an observed library's handles, oldest first.
    pub peers: Vec<PeerEntry>,
    /// The size of the live regions.
    pub registered_bytes: u64,
    /// The size of the regions that could not be deregistered, and so are never freed.
    pub quarantined_bytes: u64,
    /// All that was ever registered.
    pub registered_bytes_total: u64,
    /// All that was ever deregistered.
    pub deregistered_bytes_total: u64,
    /// The most that pools may take, live or quarantined.
    pub budget_bytes: u64,
    /// Leases that are offered or claimed.
    pub leases_open: u64,
    /// The blocks of all pools.
    pub blocks: u64,
    /// Blocks that a request, a lease or a read holds.
    pub blocks_in_use: u64,
    /// Blocks in use by an abandoned read that is overdue, and may yet write to them.
    pub blocks_quarantined: u64,
    /// Bytes read from peers, in transfers that were confirmed.
    pub kv_bytes_read: u64,
    /// The latest changes, oldest first.
    pub journal: Vec<JournalEntry>,
    /// The records of the latest observed transfers, with their requests and peers, oldest first.
    pub transfers: Vec<String>,
}

/// One registered region.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RegionEntry {
    /// Its number in the journal.
    pub id: u64,
    /// The label that it was registered with.
    pub owner: String,
    /// Where it starts in the process.
    pub address: u64,
    /// Its size in bytes.
    pub length: u64,
    /// What the kernel should charge for it: whole pages, once for each RDMA device.
    #[serde(default)]
    pub pinned_bytes: u64,
    /// The kind of memory.
    pub memory: MemoryKind,
    /// What it is registered with.
    pub transport: TransportKind,
    /// The time since it was registered.
    pub age_seconds: f64,
    /// What keeps it registered.
    pub holders: Holders,
    /// How many transfers have used it. Only the tap counts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfers: Option<u64>,
    /// Whether deregistration failed.
    pub quarantined: bool,
}

/// The handles that keep a region registered, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holders {
    /// Its block pool, the connection whose messages it holds, or the observed library.
    pub pool: u64,
    /// Open leases.
    pub lease: u64,
    /// Reads in flight, into it or out of it.
    pub operation: u64,
}

/// Something that is held for a peer. Our own entries are removed when their peer disconnects.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerEntry {
    /// What it is.
    pub resource: PeerResource,
    /// What it belongs to.
    pub transport: TransportKind,
    /// The peer's socket address, or `incoming` where the transport does not tell.
    pub peer: String,
    /// The line of Python that made it, if the tap has observed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// How many resources the entry stands for: one, unless a leak has filled the list.
    #[serde(default = "one")]
    pub count: u64,
    /// What the tap last saw of it.
    #[serde(default)]
    pub state: PeerState,
    /// The time since it was made.
    pub age_seconds: f64,
    /// The time since the tap last saw a transfer use it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_seconds: Option<f64>,
}

fn one() -> u64 {
    1
}

/// What the tap last saw of a [`PeerEntry`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PeerState {
    /// Nothing is wrong, and no transfer is known to be under way.
    #[default]
    Idle,
    /// The handle's transfer is under way.
    InFlight,
    /// Its last transfer failed.
    Failed,
    /// The peer has a tap, which no longer answers.
    Departed,
}

/// The kinds of [`PeerEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PeerResource {
    /// A connection, or a peer that an observed library knows.
    Endpoint,
    /// An imported key to the peer's memory.
    RemoteKey,
    /// A list of descriptors that NIXL has prepared.
    DescriptorList,
    /// The handle of a transfer.
    TransferHandle,
}

/// One change to the regions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JournalEntry {
    /// When, since the ledger was opened.
    pub at_seconds: f64,
    /// What happened.
    pub change: Change,
    /// The region's id.
    pub region: u64,
    /// The region's label.
    pub owner: String,
    /// The region's size.
    pub bytes: u64,
}

/// What can happen to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// It was mapped and registered.
    Registered,
    /// It was deregistered and freed.
    Deregistered,
    /// Deregistration failed.
    Quarantined,
    /// An observed library was told to deregister it while a transfer used it.
    DeregisteredInUse,
}

impl Ledger {
    /// The ledger as it stands.
    pub fn snapshot(&self) -> Snapshot {
        let state = self.0.state.lock();
        let mut snapshot = Snapshot {
            version: VERSION,
            registered_bytes_total: state.registered_total,
            deregistered_bytes_total: state.deregistered_total,
            budget_bytes: self.0.budget,
            kv_bytes_read: self.0.bytes_read.load(Relaxed),
            journal: state.journal.iter().cloned().collect(),
            transfers: state.observed.transfers.iter().cloned().collect(),
            leases_open: state.observed.leases,
            ..Snapshot::default()
        };
        state.regions.values().for_each(|region| snapshot.add_region(region));
        for ListedPeer { entry, since, last_used } in state.peers.values() {
            let age_seconds = since.elapsed().as_secs_f64();
            let idle_seconds = last_used.map(|time| time.elapsed().as_secs_f64());
            snapshot.peers.push(PeerEntry { age_seconds, idle_seconds, ..entry.clone() });
        }
        snapshot
    }
}

impl Snapshot {
    fn add_region(&mut self, RegionState { entry, since, counts, .. }: &RegionState) {
        let held_by = |holder: Holder| counts.holders[holder as usize].load(Relaxed);
        let holders = Holders {
            pool: held_by(Holder::Pool),
            lease: held_by(Holder::Lease),
            operation: held_by(Holder::Operation),
        };
        if entry.quarantined {
            self.quarantined_bytes += entry.length;
        } else {
            self.registered_bytes += entry.length;
            self.blocks += counts.blocks.load(Relaxed);
        }
        self.leases_open += holders.lease;
        self.blocks_in_use += counts.blocks_in_use.load(Relaxed);
        self.blocks_quarantined += counts.blocks_quarantined.load(Relaxed);
        let age_seconds = since.elapsed().as_secs_f64();
        let transfers = entry.transfers.map(|_| counts.transfers.load(Relaxed));
        self.regions.push(RegionEntry { age_seconds, holders, transfers, ..entry.clone() });
    }

    /// What the kernel should have pinned for these regions.
    pub fn expected_pinned_bytes(&self) -> u64 {
        self.regions.iter().fold(0, |sum, region| sum.saturating_add(region.pinned_bytes))
    }

    /// Adds another process's figures and entries, except its journal and its records.
    pub fn merge(&mut self, other: Self) {
        self.regions.extend(other.regions);
        self.peers.extend(other.peers);
        for (total, more) in [
            (&mut self.registered_bytes, other.registered_bytes),
            (&mut self.quarantined_bytes, other.quarantined_bytes),
            (&mut self.registered_bytes_total, other.registered_bytes_total),
            (&mut self.deregistered_bytes_total, other.deregistered_bytes_total),
            (&mut self.budget_bytes, other.budget_bytes),
            (&mut self.leases_open, other.leases_open),
            (&mut self.blocks, other.blocks),
            (&mut self.blocks_in_use, other.blocks_in_use),
            (&mut self.blocks_quarantined, other.blocks_quarantined),
            (&mut self.kv_bytes_read, other.kv_bytes_read),
        ] {
            *total = total.saturating_add(more);
        }
    }

    /// Sets the `kvtransfer_*` gauges of the `metrics` recorder to these figures.
    pub fn publish(&self) {
        let count = |resource| -> f64 {
            let entries = self.peers.iter().filter(|peer| peer.resource == resource);
            entries.map(|peer| peer.count as f64).sum()
        };
        gauge!("kvtransfer_registered_bytes").set(self.registered_bytes as f64);
        gauge!("kvtransfer_quarantined_bytes").set(self.quarantined_bytes as f64);
        gauge!("kvtransfer_leases").set(self.leases_open as f64);
        gauge!("kvtransfer_blocks").set(self.blocks as f64);
        gauge!("kvtransfer_blocks_in_use").set(self.blocks_in_use as f64);
        gauge!("kvtransfer_blocks_quarantined").set(self.blocks_quarantined as f64);
        gauge!("kvtransfer_endpoints").set(count(PeerResource::Endpoint));
        gauge!("kvtransfer_remote_keys").set(count(PeerResource::RemoteKey));
        gauge!("kvtransfer_descriptor_lists").set(count(PeerResource::DescriptorList));
        gauge!("kvtransfer_transfer_handles").set(count(PeerResource::TransferHandle));
    }
}

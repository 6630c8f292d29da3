//! What a tap reports to `kvgate chaos`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::injector::Abilities;
use crate::{PeerResource, Snapshot};

/// The status of a tap that has a fault key. Anyone may ask for it, so it has no address or name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// What it can inject.
    pub abilities: Abilities,
    /// The versions of its engine and libraries, by name.
    pub versions: BTreeMap<String, String>,
    /// The faults that it has injected.
    pub injected: u64,
    /// The peers that its library knows.
    pub peers: u64,
    /// What else is on its ledger, by kind. These counts are constant in an idle engine.
    pub holdings: BTreeMap<String, u64>,
    pub(super) challenge: u64,
}

/// The [`Status::peers`] and the [`Status::holdings`] of a ledger.
pub(super) fn holdings(ledger: &Snapshot) -> (u64, BTreeMap<String, u64>) {
    let entries = |resource| ledger.peers.iter().filter(move |entry| entry.resource == resource);
    let count = |resource| entries(resource).map(|entry| entry.count).sum();
    // The number of descriptor lists, local ones too, varies with the peers. So only the lists
    // whose peer is gone are counted.
    let orphans = entries(PeerResource::DescriptorList).filter(|list| {
        list.peer != "local" && entries(PeerResource::Endpoint).all(|peer| peer.peer != list.peer)
    });
    let holdings = [
        ("regions", ledger.regions.iter().map(|region| region.holders.pool).sum()),
        ("leases", ledger.leases_open),
        ("transfer handles", count(PeerResource::TransferHandle)),
        ("descriptor lists of lost peers", orphans.map(|list| list.count).sum()),
    ];
    (count(PeerResource::Endpoint), holdings.map(|(what, count)| (what.to_owned(), count)).into())
}

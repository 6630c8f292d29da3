//! What the tap has seen an engine keep: peers, descriptor lists and handles, and the lines of
//! Python whose entries pile up.

use std::collections::BTreeMap;

use kvtransfer::{Change, PeerResource, PeerState, Snapshot};
use serde::Serialize;

use crate::text::printable;

/// An entry that is younger may belong to a request that is still open.
const SETTLED_SECONDS: f64 = 5.0;
/// An entry that is older says nothing of what its line does now.
const RECENT_SECONDS: f64 = 600.0;
/// A line of Python piles up entries once this many of its calls, over at least
/// [`SETTLED_SECONDS`], have left some behind.
const CALLS_MIN: usize = 5;
/// Entries whose ages differ by less than this are taken to come from one call.
const ONE_CALL_SECONDS: f64 = 0.02;

/// Entries of one process that have the same kind, owner, peer and state.
#[derive(Clone, Debug, Serialize)]
pub struct Handles {
    /// The process.
    pub pid: u32,
    /// What they are.
    pub kind: PeerResource,
    /// The line of Python that made them, and its callers.
    pub owner: String,
    /// The library's name for the peer.
    pub peer: String,
    /// What was last seen of them.
    pub state: PeerState,
    /// How many there are.
    pub count: u64,
    /// The age of the oldest.
    pub age_seconds: f64,
    /// The time since a transfer last used the oldest, if one has.
    pub idle_seconds: Option<f64>,
}

/// What to call entries of this kind.
pub(crate) fn plural(kind: PeerResource) -> &'static str {
    match kind {
        PeerResource::DescriptorList => "descriptor lists",
        PeerResource::TransferHandle => "transfer handles",
        _ => "peers",
    }
}

pub(crate) fn groups(pid: u32, ledger: &Snapshot) -> impl Iterator<Item = Handles> {
    let mut groups = BTreeMap::new();
    for entry in &ledger.peers {
        let Some(owner) = &entry.owner else { continue };
        let key = (entry.resource, owner, &entry.peer, entry.state);
        let group = groups.entry(key).or_insert_with(|| Handles {
            pid,
            kind: entry.resource,
            owner: printable(owner),
            peer: printable(&entry.peer),
            state: entry.state,
            count: 0,
            age_seconds: entry.age_seconds,
            idle_seconds: entry.idle_seconds,
        });
        group.count = group.count.saturating_add(entry.count);
    }
    groups.into_values()
}

/// A sentence for each fault that a process's ledger shows.
pub(crate) fn findings(pid: u32, ledger: &Snapshot) -> impl Iterator<Item = String> {
    let piles = piles(ledger).map(move |((what, owner, _), count)| {
        let owner = printable(owner);
        format!("Process {pid} holds {count} {what} from {owner}, and has kept adding more. Release each after its use.")
    });
    let departed = ledger.peers.iter().filter(|entry| entry.state == PeerState::Departed);
    let departed = departed.map(move |entry| {
        let [peer, owner] = [&entry.peer, entry.owner.as_deref().unwrap_or("?")].map(printable);
        format!("Process {pid} still holds the peer {peer}, which no longer answers. It was added by {owner}.")
    });
    let in_use = ledger.journal.iter().filter(|entry| entry.change == Change::DeregisteredInUse);
    let in_use = in_use.map(move |entry| {
        format!(
            "Process {pid} lost a region while a transfer used it: that of {}.",
            printable(&entry.owner)
        )
    });
    in_use.chain(piles).chain(departed)
}

/// The kind, owner and peer of each pile, with its size. An engine makes entries for each new peer,
/// so only those of one peer are compared.
fn piles(ledger: &Snapshot) -> impl Iterator<Item = ((&'static str, &str, &str), u64)> {
    let regions = ledger.regions.iter().filter(|region| region.transfers.is_some());
    let regions = regions.map(|it| (("regions", &*it.owner, ""), it.age_seconds, it.holders.pool));
    let others = ledger.peers.iter().filter(|entry| entry.state != PeerState::InFlight);
    let others = others.filter_map(|it| {
        Some(((plural(it.resource), it.owner.as_deref()?, &*it.peer), it.age_seconds, it.count))
    });
    let mut lines = BTreeMap::<_, (Vec<f64>, u64, bool)>::new();
    for (key, age, count) in regions.chain(others) {
        let (ages, total, has_filled_the_list) = lines.entry(key).or_default();
        ages.extend(Some(age).filter(|age| (SETTLED_SECONDS..RECENT_SECONDS).contains(age)));
        *total = total.saturating_add(count);
        *has_filled_the_list |= count > 1;
    }
    lines.into_iter().filter_map(|(key, (mut ages, total, has_filled_the_list))| {
        ages.dedup_by(|next, first| (*first - *next).abs() < ONE_CALL_SECONDS);
        let span = ages.first().zip(ages.last()).map_or(0.0, |(oldest, newest)| oldest - newest);
        let is_pile = ages.len() >= CALLS_MIN && span >= SETTLED_SECONDS;
        (is_pile || (has_filled_the_list && total > 1000)).then_some((key, total))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn findings_of(entries: impl Iterator<Item = (f64, String, &'static str)>) -> Vec<String> {
        let peers = entries.map(|(age, peer, state)| {
            json!({"resource": "transfer_handle", "transport": "nixl", "owner": "a.py:1",
                "peer": peer, "state": state, "age_seconds": age})
        });
        let ledger = serde_json::from_value(json!({"peers": Vec::from_iter(peers)})).unwrap();
        findings(7, &ledger).collect()
    }

    #[test]
    fn only_a_line_that_keeps_adding_is_a_pile() {
        let steady = || (0..12).rev().map(f64::from);
        let found = findings_of(steady().map(|age| (age, "p".into(), "idle")));
        assert!(found.concat().contains("holds 12 transfer handles from a.py:1"), "{found:?}");
        for harmless in [
            findings_of(steady().map(|_| (60.0, "p".into(), "idle"))),
            findings_of(steady().map(|age| (age + 700.0, "p".into(), "idle"))),
            findings_of(steady().map(|age| (age, age.to_string(), "idle"))),
            findings_of(steady().map(|age| (age, "p".into(), "in_flight"))),
        ] {
            assert_eq!(harmless, [""; 0]);
        }
    }
}

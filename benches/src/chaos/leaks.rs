//! What an idle cluster holds beyond what it started with.

use std::collections::BTreeMap;

use kvtransfer::{FaultSite, KernelView, PeerResource, Snapshot, TransportKind};

use super::{
    cluster::{Cluster, ENGINES_PER_ROLE},
    config::ChaosError,
    process::Process,
};

/// Counts of held resources, by process and kind.
pub(super) type Holdings = BTreeMap<String, u64>;

/// What `held` has more of than `earlier`.
pub(super) fn beyond(held: &Holdings, earlier: &Holdings) -> Holdings {
    let more = held.iter().filter_map(|(what, count)| {
        let more = count.checked_sub(earlier.get(what).copied().unwrap_or(0))?;
        (more > 0).then(|| (what.clone(), more))
    });
    more.collect()
}

const GATEWAY_GAUGES: [(&str, &str); 4] = [
    ("load counts", "kvgate_worker_load"),
    ("hand-offs", "kvgate_worker_leases"),
    ("requests", "kvgate_requests_open"),
    ("buffered bytes", "kvgate_buffered_bytes"),
];

impl Cluster<'_> {
    pub(super) async fn holdings(&self) -> Result<Holdings, ChaosError> {
        let mut holdings = Holdings::new();
        for process in &self.processes {
            let held = held_by(process).await?.unwrap_or_else(|| vec![("unanswered scrapes", 1)]);
            let held = held.into_iter().filter(|&(_, count)| count > 0);
            holdings
                .extend(held.map(|(what, count)| (format!("{what} of {}", process.name), count)));
        }
        Ok(holdings)
    }
}

/// `None` if the process does not answer.
async fn held_by(process: &Process) -> Result<Option<Vec<(&'static str, u64)>>, ChaosError> {
    let gauges: &[_] = match process.site {
        FaultSite::Gateway => &GATEWAY_GAUGES,
        FaultSite::Shim => &[("slots", "kvgate_shim_slots_in_use")],
        _ => {
            let ledger =
                process.get("/ledger").await.and_then(|json| serde_json::from_str(&json).ok());
            return Ok(ledger.zip(process.pid()).map(|(ledger, pid)| {
                held_by_engine(process.site, &ledger, &KernelView::of_process(pid))
            }));
        }
    };
    let Some(metrics) = process.metrics().await else { return Ok(None) };
    gauges.iter().map(|&(what, name)| Ok(Some((what, process.sum(&metrics, name)?)))).collect()
}

/// What an engine holds beyond the expected: its pool, and for each live peer an endpoint, a key,
/// and on verbs a region.
fn held_by_engine(
    site: FaultSite,
    ledger: &Snapshot,
    kernel: &KernelView,
) -> Vec<(&'static str, u64)> {
    let count =
        |resource| ledger.peers.iter().filter(|peer| peer.resource == resource).count() as u64;
    // On UCX and verbs, the gateway also has a TCP connection to prefill's control address.
    let transport = ledger.regions.first().map(|pool| pool.transport);
    let control =
        ledger.peers.iter().filter(|peer| Some(peer.transport) != transport).count() as u64;
    let endpoints = count(PeerResource::Endpoint).saturating_sub(control);
    let regions = ledger.regions.len() as u64;
    let live_peers = ENGINES_PER_ROLE as u64 + u64::from(site == FaultSite::Prefill);
    let is_verbs = ledger.regions.iter().any(|region| region.transport == TransportKind::Verbs);
    let in_kernel = kernel.regions.as_ref().filter(|_| is_verbs).map(|listed| listed.len() as u64);
    vec![
        ("leases", ledger.leases_open),
        ("blocks", ledger.blocks_in_use),
        ("reads", ledger.regions.iter().map(|region| region.holders.operation).sum()),
        ("regions", regions.saturating_sub(1 + if is_verbs { endpoints } else { 0 })),
        ("endpoints", endpoints.saturating_sub(live_peers)),
        ("control connections", control.saturating_sub(u64::from(site == FaultSite::Prefill))),
        ("keys", count(PeerResource::RemoteKey).saturating_sub(endpoints)),
        (
            "regions in dispute with the kernel",
            in_kernel.map_or(0, |count| count.abs_diff(regions)),
        ),
    ]
}

//! The taps of a drill's workers.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::try_join_all;
use kvtransfer::{
    Address, FaultPlan, FaultRule, TransportKind,
    tap::{Abilities, RemoteTap, Status},
};

use super::Worker;
use crate::chaos::{ChaosError, leaks::Holdings};

/// Where an engine with a fault key lists its taps. `python/kvtransfer/tap` serves it.
pub(super) const DIRECTORY_PATH: &str = "/kvtransfer/taps";
/// A plan ends this long after it was last sent, so a drill that dies leaves none behind.
const PLAN_TIME: Duration = Duration::from_secs(10);
pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

struct Tap {
    /// Its worker's role and URL.
    name: String,
    remote: RemoteTap,
    abilities: Abilities,
}

pub(super) struct Taps<'a> {
    taps: Vec<Tap>,
    key: &'a str,
    pub(super) versions: BTreeMap<String, BTreeSet<String>>,
}

impl<'a> Taps<'a> {
    /// Finds each worker's taps, and checks that they accept the key.
    pub(super) async fn find(workers: &[Worker], key: &'a str) -> Result<Self, ChaosError> {
        let mut found = Self { taps: Vec::new(), key, versions: BTreeMap::new() };
        for Worker { site, endpoint } in workers {
            let name = format!("{} {}", site.name(), endpoint.origin());
            let no_tap = |cause: String| ChaosError::NoTap(name.clone(), cause);
            let mut page =
                endpoint.get(DIRECTORY_PATH).await.map_err(|error| no_tap(error.to_string()))?;
            let addresses: Vec<Address> =
                serde_json::from_value(page["addresses"].take()).unwrap_or_default();
            if addresses.is_empty() {
                return Err(no_tap("its list is empty".into()));
            }
            for address in addresses {
                let failed = |error| ChaosError::Tap(name.clone(), error);
                let remote = RemoteTap::new(address).map_err(|error| failed(error.into()))?;
                let Status { mut abilities, versions, .. } =
                    remote.status().await.map_err(failed)?;
                // An engine that was started for both roles has only one role in this cluster.
                abilities.sites = vec![*site];
                for (library, version) in versions {
                    found.versions.entry(library).or_default().insert(version);
                }
                found.taps.push(Tap { name: name.clone(), remote, abilities });
            }
        }
        found.send(0, &[]).await?;
        Ok(found)
    }

    pub(super) fn transport(&self) -> TransportKind {
        self.taps.first().map_or(TransportKind::Nixl, |tap| tap.abilities.transport)
    }

    pub(super) fn can_inject(&self, rule: &FaultRule) -> bool {
        self.taps.iter().any(|tap| tap.abilities.injects(rule))
    }

    /// Gives each tap the rules that are for it.
    pub(super) async fn send(&self, seed: u32, rules: &[FaultRule]) -> Result<(), ChaosError> {
        let send = async |Tap { name, remote, abilities }: &Tap| {
            let own = rules.iter().filter(|rule| abilities.injects(rule)).cloned();
            let sent = remote.send(&FaultPlan::new(seed, own.collect()), PLAN_TIME, self.key).await;
            sent.map_err(|error| ChaosError::Tap(name.clone(), error))
        };
        try_join_all(self.taps.iter().map(send)).await.map(drop)
    }

    /// The faults that all have injected so far, and what they hold.
    pub(super) async fn read(&self) -> Result<(u64, Holdings), ChaosError> {
        let (mut injected, mut holdings) = (0, Holdings::new());
        for Tap { name, remote, .. } in &self.taps {
            let status =
                remote.status().await.map_err(|error| ChaosError::Tap(name.clone(), error))?;
            injected = status.injected.saturating_add(injected);
            // One peer entry for each tap of the cluster is expected. Only more than that is a
            // leak.
            let strangers =
                ("peers".to_owned(), status.peers.saturating_sub(self.taps.len() as u64));
            for (what, count) in status.holdings.into_iter().chain([strangers]) {
                let sum = holdings.entry(format!("{what} of {name}")).or_default();
                *sum = sum.saturating_add(count);
            }
        }
        Ok((injected, holdings))
    }
}

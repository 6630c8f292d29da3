//! One worker for each address of a name, such as a headless Service's.

use std::{net::SocketAddr, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    net::lookup_host,
    time::{Interval, MissedTickBehavior, interval},
};

use super::source::{DiscoveryError, Source};
use crate::config::WorkerSpec;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct DnsName {
    pattern: WorkerSpec,
    ticks: Interval,
}

impl DnsName {
    pub(super) fn new(pattern: WorkerSpec) -> Self {
        let mut ticks = interval(LOOKUP_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { pattern, ticks }
    }
}

impl Source for DnsName {
    fn next(&mut self) -> BoxFuture<'_, Result<Vec<WorkerSpec>, DiscoveryError>> {
        Box::pin(async {
            self.ticks.tick().await;
            let url = &self.pattern.url;
            // The system's resolver bounds its own wait.
            let found = lookup_host(url.authority()).await;
            let failed =
                |error: std::io::Error| DiscoveryError::Dns(url.host().into(), error.to_string());
            let mut addresses: Vec<_> = found.map_err(failed)?.collect();
            // A host with both kinds of address is one worker.
            if addresses.iter().any(SocketAddr::is_ipv4) {
                addresses.retain(SocketAddr::is_ipv4);
            }
            addresses.sort_unstable();
            let worker = |address| WorkerSpec { url: url.at(address), ..self.pattern.clone() };
            Ok(addresses.into_iter().map(worker).collect())
        })
    }
}

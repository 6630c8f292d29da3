//! The front door: admits a request, chooses its workers, runs its two legs and relays the answer.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod account;
mod admission;
mod config;
mod exchange;
mod fleet;
mod links;
pub mod policy;
mod routes;
mod transfers;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use kvgate_protocol::http::Listener;
use metrics::gauge;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use crate::config::{Config, Limits, PrefillWorker, Timeouts};
use crate::{
    admission::Admission,
    exchange::Releases,
    fleet::{Fleet, Monitor},
    links::Links,
};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A gateway. Clones are the same one.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    config: Config,
    admission: Admission,
    fleet: Fleet,
    links: Links,
    releases: Releases,
    connections: Arc<AtomicUsize>,
}

impl Gateway {
    /// Looks at each worker once. The future then serves until `stop`, and after that until the open
    /// requests have ended and their orphans are released.
    pub async fn start(
        config: Config,
        listener: Listener,
        stop: CancellationToken,
    ) -> (Self, impl Future<Output = ()>) {
        let shared = Arc::new(Shared {
            admission: Admission::new(&config.limits),
            fleet: Fleet::new(&config),
            links: Links::new(config.link.clone()),
            releases: Releases::new(),
            connections: listener.open_connections(),
            config,
        });
        let workers = shared.fleet.workers();
        let mut monitors: Vec<_> = workers.map(|worker| Monitor::new(&shared, worker)).collect();
        join_all(monitors.iter_mut().map(Monitor::check)).await;

        let gateway = Self(Arc::clone(&shared));
        let serving = async move {
            let mut background: JoinSet<()> = monitors.into_iter().map(Monitor::run).collect();
            background.spawn(close_idle_connections(Arc::clone(&shared)));
            let (listener, served) =
                (listener.with_client_timeout(shared.config.timeouts.client), Arc::clone(&shared));
            listener.serve(stop, move |request| routes::handle(Arc::clone(&served), request)).await;
            shared.releases.finish().await;
        };
        (gateway, serving)
    }

    /// Sets the gauges that describe this moment. Call it before rendering metrics.
    pub fn publish_gauges(&self) {
        gauge!("kvgate_connections").set(self.0.connections.load(Relaxed) as f64);
        self.0.admission.publish_gauges();
        self.0.fleet.workers().for_each(|worker| worker.publish_gauges());
    }
}

async fn close_idle_connections(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        shared.fleet.workers().for_each(|worker| worker.client.close_idle());
    }
}

//! The front door: admits a request, chooses its workers, runs its two legs and relays the answer.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod account;
mod admin;
mod admission;
mod clients;
mod config;
pub mod discovery;
mod exchange;
mod fleet;
mod kv_events;
mod links;
pub mod policy;
mod routes;
mod traces;
mod transfers;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use kvgate_protocol::http::Listener;
use metrics::gauge;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    admission::Admission,
    clients::Clients,
    discovery::DiscoveryError,
    exchange::Releases,
    fleet::{Fleet, Roll},
    links::Links,
    traces::Exporter,
};
pub use crate::{
    clients::{ClientKey, Rate},
    config::{Config, Keys, Limits, Routing, Timeouts},
    traces::TraceConfig,
};

/// A gateway. Clones are the same one.
#[derive(Clone)]
pub struct Gateway(Arc<Root>);

struct Root {
    current: ArcSwap<Shared>,
    roll: Roll,
    connections: Arc<AtomicUsize>,
}

/// One reading of the settings, and the state that lasts. A request keeps the one that it began with.
struct Shared {
    config: Config,
    admission: Arc<Admission>,
    clients: Clients,
    fleet: Arc<Fleet>,
    links: Arc<Links>,
    releases: Arc<Releases>,
    exporter: Option<Arc<Exporter>>,
}

impl Gateway {
    /// Finds the workers, and looks at each once. The future then serves until `stop`, and after that
    /// until the open requests have ended and their orphans are released.
    pub async fn start(
        config: Config,
        listener: Listener,
        stop: CancellationToken,
    ) -> Result<(Self, impl Future<Output = ()>), DiscoveryError> {
        let shared = Arc::new(Shared {
            admission: Arc::new(Admission::new(&config.limits)),
            clients: Clients::new(&config.keys.clients, None),
            fleet: Arc::new(Fleet::new(&config.routing)),
            links: Arc::new(Links::new(config.link.clone())),
            releases: Arc::new(Releases::new()),
            exporter: config.traces.clone().map(Exporter::start),
            config,
        });
        let gateway = Self(Arc::new(Root {
            current: ArcSwap::new(Arc::clone(&shared)),
            roll: Roll::new(),
            connections: listener.open_connections(),
        }));
        let mut background = JoinSet::new();
        gateway.set_members(discovery::NAMED, shared.config.workers.clone());
        discovery::start(&gateway, &shared.config.discovery, &mut background).await?;
        background.spawn(gateway.clone().keep_roll());
        shared.fleet.until_checked().await;

        let served = gateway.clone();
        let serving = async move {
            let listener = listener.with_client_timeout(shared.config.timeouts.client);
            listener.serve(stop, move |request| routes::handle(served.clone(), request)).await;
            shared.releases.finish().await;
            if let Some(exporter) = &shared.exporter {
                exporter.flush().await;
            }
            drop(background);
        };
        Ok((gateway, serving))
    }

    /// Gives later requests these settings. The dialect, discovery, links and traces must be as before.
    pub fn reload(&self, config: Config) {
        let old = self.current();
        let admission = match config.limits == old.config.limits {
            true => Arc::clone(&old.admission),
            false => Arc::new(Admission::new(&config.limits)),
        };
        old.fleet.set_policies(&config.routing);
        let workers = config.workers.clone();
        self.0.current.store(Arc::new(Shared {
            admission,
            clients: Clients::new(&config.keys.clients, Some(&old.clients)),
            fleet: Arc::clone(&old.fleet),
            links: Arc::clone(&old.links),
            releases: Arc::clone(&old.releases),
            exporter: old.exporter.clone(),
            config,
        }));
        self.set_members(discovery::NAMED, workers);
    }

    /// The answer to `GET /workers`.
    pub fn workers(&self) -> serde_json::Value {
        self.current().fleet.describe()
    }

    /// Sets the gauges that describe this moment, and returns the workers' series as text.
    ///
    /// Those stay out of the recorder, which would keep a departed worker's for ever.
    pub fn publish_gauges(&self) -> String {
        gauge!("kvgate_connections").set(self.0.connections.load(Relaxed) as f64);
        let shared = self.current();
        shared.admission.publish_gauges();
        shared.fleet.render_series()
    }

    fn current(&self) -> Arc<Shared> {
        self.0.current.load_full()
    }
}

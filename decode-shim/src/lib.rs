//! Stands before a decode engine: one limit on its requests for all gateways, hand-offs from
//! gateways alone, the accounts of its memory, and a drain before that runs out. It never touches
//! KV bytes.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod control;
mod drain;
mod front;
mod gauges;
mod link;
mod monitor;
mod reports;
mod reservations;
mod slots;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use kvgate_audit::{Accounts, Audit, AuditError, Mode};
use kvgate_http::{Client, ClientTls, Key, Listener, Origin, RenderMetrics};
use kvgate_protocol::shim::Description;
use kvgate_stored::values;
use kvtransfer::{Ledger, Link, LinkConfig, TransportError, TransportKind};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{control::Watchers, link::LinkService, slots::Slots};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// The most requests at once that need no slot: health checks, tokenizing, embeddings.
const OTHER_REQUESTS_MAX: usize = 1024;
const IDLE_WAITS_MAX: usize = 64;

/// A shim's settings.
#[derive(Clone)]
pub struct Config {
    /// The engine's HTTP server.
    pub engine: Origin,
    /// For an `https://` engine, in place of the system's certificates.
    pub engine_tls: Option<ClientTls>,
    /// How many generation requests the engine is given at once.
    pub slots: u32,
    /// The largest request body.
    pub max_payload_bytes: usize,
    /// The link's transport.
    pub link: LinkConfig,
    /// Where the link listens.
    pub link_address: SocketAddr,
    /// When and how it drains.
    pub drain: DrainConfig,
    /// What an operator's request for a drain must carry. Without one, all are refused.
    pub admin_key: Option<Key>,
}

/// When and how a shim drains.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Draining before the OOM kill")]
pub struct DrainConfig {
    /// The limit on the engine's memory [default: that of its cgroup]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub memory_limit: Option<usize>,

    /// Drain when the limit is forecast this near; 0 never does
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = values::time_or_zero)]
    pub drain_before: Duration,

    /// Drain without a gateway's grant when the limit is forecast this near, even as the last
    /// decode; 0 never does
    #[arg(long, default_value = "0", value_name = "TIME", value_parser = values::time_or_zero)]
    pub force_drain_before: Duration,

    /// How long open requests may take to finish in a drain
    #[arg(long, default_value = "180s", value_name = "TIME", value_parser = values::time)]
    pub drain_timeout: Duration,

    /// Where each drain's report is saved [default: ~/.local/state/kvgate/reports]
    #[arg(long, value_name = "FOLDER")]
    pub report_dir: Option<PathBuf>,

    /// Never pause a thread of the engine. Owners of growth are then uncertain, and have no Python
    /// stacks
    #[arg(long)]
    pub no_pause: bool,
}

impl DrainConfig {
    fn audit_options(&self) -> kvgate_audit::Options {
        kvgate_audit::Options {
            mode: Mode::Continuous,
            memory_limit: self.memory_limit.map(|bytes| bytes as u64),
            may_pause: !self.no_pause,
        }
    }
}

/// Why a shim cannot start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The link cannot listen.
    #[error(transparent)]
    Link(#[from] TransportError),
    /// The engine's process cannot be audited.
    #[error("cannot audit the engine")]
    Audit(#[from] AuditError),
}

/// A shim whose link is listening.
pub struct Shim {
    config: Config,
    engine: Client,
    /// Replaced when the engine is restarted.
    audit: Mutex<Audit>,
    slots: Arc<Slots>,
    /// For the requests that need no slot.
    others: Arc<Semaphore>,
    /// For the calls of `/idle`.
    idle_waits: Semaphore,
    watchers: Watchers,
    is_drain_ending: std::sync::atomic::AtomicBool,
    description: Description,
    link: Link,
}

impl Shim {
    /// Starts the link, and the audit of the engine's process and its descendants.
    pub async fn start(config: Config, pid: u32) -> Result<Arc<Self>, StartError> {
        let audit = Audit::start(pid, config.drain.audit_options()).await?;
        let secret: [u8; 32] = rand::random();
        let slots = Arc::new(Slots::new(config.slots as usize));
        let service = Arc::new(LinkService::new(&secret, &slots));
        let (link, address) =
            Link::listen(&config.link, config.link_address, service, &Ledger::new(0))?;
        let description = Description {
            link_address: address.to_string(),
            link_key: secret.to_vec().into(),
            incarnation: format!("{:016x}", rand::random::<u64>()),
            slots: config.slots,
        };
        Ok(Arc::new(Self {
            engine: Client::with_tls(
                config.engine.clone(),
                CONNECT_TIMEOUT,
                config.engine_tls.clone(),
            ),
            audit: Mutex::new(audit),
            slots,
            others: Arc::new(Semaphore::new(OTHER_REQUESTS_MAX)),
            idle_waits: Semaphore::new(IDLE_WAITS_MAX),
            watchers: Watchers::new(),
            is_drain_ending: false.into(),
            description,
            link,
            config,
        }))
    }

    /// The link's transport.
    pub fn transport(&self) -> TransportKind {
        self.link.transport()
    }

    /// Serves HTTP and gRPC until `stop`, and then until the open requests have ended.
    pub async fn serve(
        self: &Arc<Self>,
        listener: Listener,
        metrics: RenderMetrics,
        stop: CancellationToken,
    ) {
        let upkeep = async {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                self.slots.expire();
                self.engine.close_idle();
                if stop.is_cancelled() {
                    self.watchers.dismiss();
                }
            }
        };
        let served = Arc::clone(self);
        let handler =
            move |request| front::handle(Arc::clone(&served), Arc::clone(&metrics), request);
        tokio::select! {
            () = listener.serve(stop.clone(), handler) => {}
            () = upkeep => {}
        }
    }

    fn is_idle(&self) -> bool {
        self.slots.is_idle() && self.others.available_permits() == OTHER_REQUESTS_MAX
    }

    fn audit(&self) -> Audit {
        self.audit.lock().clone()
    }

    fn accounts(&self) -> Arc<Accounts> {
        self.audit.lock().accounts().borrow().clone()
    }
}

#[cfg(test)]
mod tests;

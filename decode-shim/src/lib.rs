//! Stands before a decode engine: one limit on its requests for all gateways, hand-offs from
//! gateways alone, and figures on its memory. It never touches KV bytes.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod control;
mod front;
mod link;
mod memory;
mod slots;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use kvgate_protocol::{
    http::{Client, Listener, Origin, RenderMetrics},
    shim::{Description, ShimServer},
};
use kvtransfer::{Ledger, Link, LinkConfig, TransportError, TransportKind};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{control::Control, link::Desk};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// The most requests at once that need no slot: health checks, tokenizing, embeddings.
const OTHER_REQUESTS_MAX: usize = 1024;

/// A shim's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The engine's HTTP server.
    pub engine: Origin,
    /// The engine's process, whose descendants count as part of it.
    pub pid: u32,
    /// How many generation requests the engine is given at once.
    pub slots: u32,
    /// The largest request body.
    pub max_payload_bytes: usize,
    /// The link's transport.
    pub link: LinkConfig,
    /// Where the link listens.
    pub link_address: SocketAddr,
}

/// A shim whose link is listening.
pub struct Shim {
    config: Config,
    engine: Client,
    desk: Arc<Desk>,
    others: Arc<Semaphore>,
    control: ShimServer<Control>,
    incarnation: String,
    link: Link,
}

impl Shim {
    /// Starts the link. It must be called inside a runtime.
    pub fn start(config: Config) -> Result<Self, TransportError> {
        let secret: [u8; 32] = rand::random();
        let desk = Desk::new(&secret, config.slots as usize);
        let service = Arc::new(link::Service(Arc::clone(&desk)));
        let (link, address) =
            Link::listen(&config.link, config.link_address, service, &Ledger::new(0))?;
        let incarnation = format!("{:016x}", rand::random::<u64>());
        let control = ShimServer::new(Control(Description {
            link_address: address.to_string(),
            link_key: secret.to_vec().into(),
            incarnation: incarnation.clone(),
            slots: config.slots,
        }));
        let engine = Client::new(config.engine.clone(), CONNECT_TIMEOUT);
        let others = Arc::new(Semaphore::new(OTHER_REQUESTS_MAX));
        Ok(Self { config, engine, desk, others, control, incarnation, link })
    }

    /// The link's transport.
    pub fn transport(&self) -> TransportKind {
        self.link.transport()
    }

    /// Serves HTTP and gRPC until `stop`, and then until the open requests have ended.
    pub async fn serve(self, listener: Listener, metrics: RenderMetrics, stop: CancellationToken) {
        let shim = Arc::new(self);
        let upkeep = async {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                shim.desk.expire();
                shim.engine.close_idle();
            }
        };
        let served = Arc::clone(&shim);
        let handler =
            move |request| front::handle(Arc::clone(&served), Arc::clone(&metrics), request);
        tokio::select! {
            () = listener.serve(stop, handler) => {}
            () = upkeep => {}
        }
    }
}

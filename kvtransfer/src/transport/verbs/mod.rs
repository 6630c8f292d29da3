//! RDMA without UCX. Each connection is a few reliable queue pairs, driven by a task that sleeps on
//! their completion channel. Calls travel as sends, and blocks as one-sided reads. With several
//! devices there is one connection on each, as the [rails](super::rails) to that peer.
//!
//! The handshake runs over TCP. That socket stays open, so that each side learns at once when the
//! other's process ends.

mod driver;
pub(super) mod handshake;
mod reads;
#[cfg(test)]
mod tests;

use std::{any::Any, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use kvgate_rdma::{Access, Device, PathSettings, Selection};
use tokio::{
    net::TcpStream,
    sync::mpsc::{self, error::TrySendError},
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::driver::Driver;
use super::{
    Address, Connection, Connector, Failure, ReadRequest, Registrar, Registration, Service, Setup,
    Transport, TransportError, TransportKind,
    channel::Channel,
    listener,
    rails::{RAILS_MAX, Rails},
};
use crate::{
    Ledger, kernel,
    ledger::{Region, RegionKey},
    memory::Memory,
};

/// The most incoming connections. Each pins 128 KiB for its messages.
const INCOMING_MAX: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

struct Verbs {
    shared: Shared,
    _stop_on_drop: DropGuard,
}

/// What all of a transport's connections share.
#[derive(Clone)]
struct Shared {
    pools: DeviceRegistrar,
    ledger: Ledger,
    stop: CancellationToken,
}

pub(super) fn start(setup: Setup) -> Result<Transport, Failure> {
    let devices = open_devices(&setup)?;
    let access = if setup.moves_blocks { Access::RemoteRead } else { Access::Local };
    let pools = DeviceRegistrar { devices, access };
    let shared = Shared { pools, ledger: setup.ledger, stop: CancellationToken::new() };

    let mut address = None;
    if let Some((wanted, service)) = setup.listen {
        let (listener, socket) = listener::bind(wanted)?;
        let serving = shared.clone();
        let serve = move |socket, from| serving.clone().serve(socket, from, Arc::clone(&service));
        let accepting = listener::accept_forever(listener, INCOMING_MAX, serve);
        tokio::spawn(shared.stop.clone().run_until_cancelled_owned(accepting));
        address = Some(Address::new(TransportKind::Verbs, socket));
    }
    let registrar = Arc::new(shared.pools.clone());
    let connector = Box::new(Verbs { _stop_on_drop: shared.stop.clone().drop_guard(), shared });
    Ok(Transport { connector, registrar, address })
}

/// One device for each rail. A link that moves no blocks needs only the first.
fn open_devices(setup: &Setup) -> Result<Vec<Arc<Device>>, kvgate_rdma::Error> {
    let config = &setup.config;
    let mut selections = match &config.rdma_device {
        Some(list) => list.split(',').map(str::parse).collect::<Result<_, _>>()?,
        None => vec![Selection::default()],
    };
    if selections.len() > RAILS_MAX {
        return Err(kvgate_rdma::Error::Misuse("a link can have 16 RDMA devices at most"));
    }
    selections.truncate(if setup.moves_blocks { RAILS_MAX } else { 1 });
    let own_address = setup.listen.as_ref().map(|(address, _)| address.ip());
    let path = PathSettings {
        traffic_class: config.rdma_traffic_class,
        service_level: config.rdma_service_level,
        pkey_index: config.rdma_pkey_index,
    };
    let open = |selection| {
        Device::open(selection, own_address, config.rank, path)
            .inspect(|device| tracing::info!(%device, "started verbs"))
    };
    selections.iter().map(open).collect()
}

impl Shared {
    fn moves_blocks(&self) -> bool {
        self.pools.access == Access::RemoteRead
    }

    fn rail_count(&self) -> usize {
        self.pools.devices.len()
    }

    async fn serve(self, socket: TcpStream, from: SocketAddr, service: Arc<dyn Service>) {
        let established = timeout(HANDSHAKE_TIMEOUT, handshake::accept(socket, &self)).await;
        match established.unwrap_or(Err(TransportError::TimedOut)) {
            Ok(established) => Driver::new(established, from, &self, Some(service)).0.run().await,
            Err(error) => tracing::warn!(%from, %error, "refused a verbs connection"),
        }
    }

    /// Connects one rail. Also returns how many rails both sides have.
    async fn connect(
        self,
        peer: SocketAddr,
        rail: usize,
    ) -> Result<(Arc<dyn Connection>, usize), TransportError> {
        let established = handshake::dial(peer, rail, &self).await?;
        let rail_count = established.rail_count;
        let (driver, client) = Driver::new(established, peer, &self, None);
        tokio::spawn(driver.run());
        Ok((Arc::new(client), rail_count))
    }
}

#[async_trait]
impl Connector for Verbs {
    async fn connect(&self, peer: &Address) -> Result<Arc<dyn Connection>, TransportError> {
        let shared = self.shared.clone();
        let peer = peer.socket;
        // Any rail will do for a start, since the first device may be the one that is down.
        let mut index = 0;
        let (first, count) = loop {
            match shared.clone().connect(peer, index).await {
                Err(_) if index + 1 < shared.rail_count() => index += 1,
                connected => break connected?,
            }
        };
        if count == 1 {
            return Ok(first);
        }
        let connect = move |index| {
            let connecting = shared.clone().connect(peer, index);
            async { Ok(connecting.await?.0) }
        };
        Ok(Arc::new(Rails::start(first, index, count, connect).await))
    }
}

/// Registers memory with each of some devices.
#[derive(Clone)]
struct DeviceRegistrar {
    devices: Vec<Arc<Device>>,
    access: Access,
}

impl Registrar for DeviceRegistrar {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn devices_max(&self) -> u64 {
        self.devices.len() as u64
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        let Self { devices, access } = self.clone();
        let regions = kernel::on_registration_thread(move || {
            let register =
                |device: &Arc<Device>| device.register(memory.clone(), access).map(Arc::new);
            devices.iter().map(register).collect::<Result<Vec<_>, _>>()
        });
        let regions = regions.map_err(TransportError::registration)?;
        Ok(Box::new(VerbsRegistration(regions.map_err(TransportError::registration)?)))
    }
}

/// One region for each rail.
struct VerbsRegistration(Vec<Arc<kvgate_rdma::Region>>);

impl Registration for VerbsRegistration {
    fn keys(&self) -> Vec<Bytes> {
        self.0.iter().map(|region| region.remote_key().to_be_bytes().to_vec().into()).collect()
    }

    fn devices(&self) -> u64 {
        self.0.len() as u64
    }

    fn deregister(&mut self) -> Result<(), TransportError> {
        self.0.drain(..).try_for_each(|region| match Arc::into_inner(region) {
            Some(region) => region.deregister().map_err(TransportError::registration),
            None => Err(TransportError::registration("a queue pair has not finished with it")),
        })
    }
}

/// The region as the device of `rail` has it, unless another transport registered it.
fn device_region(
    region: &Region,
    rail: usize,
) -> Result<&Arc<kvgate_rdma::Region>, TransportError> {
    let registration = (region.registration() as &dyn Any).downcast_ref::<VerbsRegistration>();
    registration.and_then(|regions| regions.0.get(rail)).ok_or(TransportError::Access)
}

struct Client {
    channel: Arc<Channel>,
    reads: mpsc::Sender<Box<ReadRequest>>,
}

impl Connection for Client {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        Box::pin(self.channel.call(request))
    }

    fn read(&self, request: ReadRequest) {
        match self.reads.try_send(Box::new(request)) {
            Ok(()) => {}
            Err(TrySendError::Full(read)) => read.destination.finish(Err(TransportError::Busy)),
            Err(TrySendError::Closed(read)) => {
                read.destination.finish(Err(TransportError::closed()))
            }
        }
    }

    fn lane(&self, _: &RegionKey, _: &RegionKey) -> String {
        "rc".into()
    }

    fn close(&self) {
        self.channel.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.channel.closed.is_cancelled()
    }
}

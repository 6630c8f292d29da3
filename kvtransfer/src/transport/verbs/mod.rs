//! RDMA without UCX. Each connection is a reliable queue pair, driven by a task that sleeps on its
//! completion channel. Calls travel as sends, and blocks as one-sided reads.
//!
//! The handshake runs over TCP. That socket stays open, so that each side learns at once when the
//! other's process ends.

mod driver;
pub(super) mod frame;
mod handshake;
mod reads;

use std::{any::Any, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use kvgate_rdma::{Access, Device, Selection};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::{
    driver::{Command, Driver},
    handshake::Role,
};
use super::{
    Address, Cancel, Connection, Destination, Registrar, Registration, Service, Setup, Transport,
    TransportError, TransportKind,
};
use crate::{
    Ledger,
    extents::Extents,
    kernel,
    ledger::{Region, RegionKey},
    memory::Memory,
};

/// The most incoming connections. Each pins 128 KiB for its messages.
const INCOMING_MAX: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Verbs {
    shared: Shared,
    address: Option<Address>,
    _stop_on_drop: DropGuard,
}

/// What all of a transport's connections share.
#[derive(Clone)]
struct Shared {
    pools: DeviceRegistrar,
    ledger: Ledger,
    stop: CancellationToken,
}

impl Verbs {
    pub(super) fn start(setup: Setup) -> Result<Self, String> {
        let Setup { listen, moves_blocks, rdma_device, ledger, .. } = setup;
        let selection = rdma_device.as_deref().map(str::parse::<Selection>).transpose();
        let own_address = listen.as_ref().map(|(at, _)| at.ip());
        let device = selection
            .and_then(|selection| Device::open(&selection.unwrap_or_default(), own_address));
        let device = device.map_err(|error| error.to_string())?;
        tracing::info!(%device, "started verbs");
        let access = if moves_blocks { Access::RemoteRead } else { Access::Local };
        let shared = Shared {
            pools: DeviceRegistrar { device, access },
            ledger,
            stop: CancellationToken::new(),
        };

        let mut address = None;
        if let Some((at, service)) = listen {
            let (listener, socket) =
                bind(at).map_err(|error| format!("cannot listen on {at}: {error}"))?;
            let accepting = accept(listener, shared.clone(), service);
            tokio::spawn(shared.stop.clone().run_until_cancelled_owned(accepting));
            address = Some(Address { transport: TransportKind::Verbs, socket, fingerprint: None });
        }
        Ok(Self { _stop_on_drop: shared.stop.clone().drop_guard(), shared, address })
    }
}

fn bind(at: SocketAddr) -> std::io::Result<(TcpListener, SocketAddr)> {
    let socket = if at.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(at)?;
    let bound = socket.local_addr()?;
    Ok((socket.listen(INCOMING_MAX as u32)?, bound))
}

async fn accept(listener: TcpListener, shared: Shared, service: Arc<dyn Service>) {
    let permits = Arc::new(Semaphore::new(INCOMING_MAX));
    loop {
        let Ok((socket, from)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(permit) = Arc::clone(&permits).try_acquire_owned() else { continue };
        let shared = shared.clone();
        let service = Arc::clone(&service);
        tokio::spawn(async move {
            let established =
                timeout(HANDSHAKE_TIMEOUT, handshake::perform(socket, Role::Listener, &shared))
                    .await;
            match established.unwrap_or(Err(TransportError::TimedOut)) {
                Ok(established) => {
                    Driver::new(established, from, &shared, Some(service)).0.run().await
                }
                Err(error) => tracing::warn!(%from, %error, "refused a verbs connection"),
            }
            drop(permit);
        });
    }
}

impl Registrar for Verbs {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn devices_max(&self) -> u64 {
        1
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        self.shared.pools.register(memory)
    }
}

impl Transport for Verbs {
    fn address(&self) -> Option<Address> {
        self.address.clone()
    }

    fn connect<'a>(
        &'a self,
        peer: &'a Address,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>, TransportError>> {
        Box::pin(async move {
            let socket =
                TcpStream::connect(peer.socket).await.map_err(TransportError::connection)?;
            let established = handshake::perform(socket, Role::Dialer, &self.shared).await?;
            let (driver, client) = Driver::new(established, peer.socket, &self.shared, None);
            tokio::spawn(driver.run());
            Ok(Arc::new(client) as Arc<dyn Connection>)
        })
    }
}

/// Registers memory with the device.
#[derive(Clone)]
struct DeviceRegistrar {
    device: Arc<Device>,
    access: Access,
}

impl Registrar for DeviceRegistrar {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn devices_max(&self) -> u64 {
        1
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        let Self { device, access } = self.clone();
        let region = kernel::on_registration_thread(move || device.register(memory, access));
        let region =
            region.map_err(TransportError::registration)?.map_err(TransportError::registration)?;
        Ok(Box::new(VerbsRegistration(Some(Arc::new(region)))))
    }
}

struct VerbsRegistration(Option<Arc<kvgate_rdma::Region>>);

impl Registration for VerbsRegistration {
    fn packed_key(&self) -> Bytes {
        self.0.iter().flat_map(|region| region.remote_key().to_be_bytes()).collect()
    }

    fn devices(&self) -> u64 {
        1
    }

    fn deregister(&mut self) -> Result<(), TransportError> {
        match self.0.take().and_then(Arc::into_inner) {
            Some(region) => region.deregister().map_err(TransportError::registration),
            None => Err(TransportError::registration("a queue pair has not finished with it")),
        }
    }
}

/// The device's own region, unless another transport registered it.
fn device_region(region: &Region) -> Result<&Arc<kvgate_rdma::Region>, TransportError> {
    let device_region = (region.registration() as &dyn Any).downcast_ref::<VerbsRegistration>();
    device_region.and_then(|device_region| device_region.0.as_ref()).ok_or(TransportError::Access)
}

struct Client {
    commands: mpsc::Sender<Command>,
    closed: CancellationToken,
}

impl Client {
    fn post(&self, command: Command) {
        match self.commands.try_send(command) {
            Ok(()) => {}
            Err(mpsc::error::TrySendError::Full(command)) => command.refuse(TransportError::Busy),
            Err(closed) => closed.into_inner().refuse(TransportError::closed()),
        }
    }
}

impl Connection for Client {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        Box::pin(async move {
            let (responder, reply) = oneshot::channel();
            self.post(Command::Call { request, responder });
            reply.await.map_err(|_| TransportError::closed())?
        })
    }

    fn read(&self, key: RegionKey, source: Extents, destination: Destination) -> Cancel {
        let cancelled = CancellationToken::new();
        let request = reads::ReadRequest { key, source, destination, cancelled: cancelled.clone() };
        self.post(Command::Read(Box::new(request)));
        Box::new(move || cancelled.cancel())
    }

    fn lane(&self) -> String {
        "rc".into()
    }

    fn close(&self) {
        self.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }
}

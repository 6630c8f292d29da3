//! UCX. One thread owns the worker, and sleeps on its event descriptor when there is no work.
//!
//! Where the lane has remote memory access, a read is batches of gets, straight into the blocks.
//! Elsewhere UCX would emulate each get, so the owner sends the blocks as large messages instead.

mod driver;
pub(super) mod frame;
mod mailbox;
mod reads;
mod same_host;
mod serving;
mod settings;

use std::{
    any::Any,
    collections::HashSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use kvgate_ucx::{Context, Features, Lane, Library, Mapping};
use tokio::sync::oneshot;

use self::{
    driver::Driver,
    mailbox::{Command, Mailbox},
    same_host::SameHost,
};
use super::{
    Address, Cancel, Connection, Landing, Registrar, Registration, Setup, Transport,
    TransportError, TransportKind,
};
use crate::{
    KernelView, MemoryKind,
    extents::Extents,
    kernel,
    ledger::{Region, RegionKey},
    memory::Memory,
};

pub(super) struct Ucx {
    context: Arc<Context>,
    mailbox: Arc<Mailbox>,
    same_host: SameHost,
    address: Option<Address>,
    thread: Option<JoinHandle<()>>,
}

impl Ucx {
    pub(super) fn start(setup: Setup) -> Result<Self, String> {
        let version = Library::load().map_err(|error| error.to_string())?.version();
        let features =
            if setup.moves_blocks { Features::MessagesAndRma } else { Features::Messages };
        let context = Context::new(features, &settings::choose(version, &setup))
            .map_err(|error| error.to_string())?;
        let mailbox = Arc::new(Mailbox::new().map_err(|error| error.to_string())?);

        let (report, started) = mpsc::sync_channel(1);
        let for_thread = (Arc::clone(&context), Arc::clone(&mailbox));
        let thread = thread::Builder::new().name("kvtransfer-ucx".into()).spawn(move || {
            match Driver::new(&for_thread.0, for_thread.1, setup) {
                Ok((driver, socket)) => {
                    let _ = report.send(Ok(socket));
                    driver.run();
                }
                Err(error) => drop(report.send(Err(error.to_string()))),
            }
        });
        let thread = Some(thread.map_err(|error| error.to_string())?);
        let socket = started.recv().map_err(|error| error.to_string())??;
        tracing::debug!(%version, "started UCX");
        let address = socket.map(|socket| Address {
            transport: TransportKind::Ucx,
            socket,
            fingerprint: None,
        });
        Ok(Self { context, mailbox, same_host: SameHost::new(), address, thread })
    }
}

impl Registrar for Ucx {
    fn kind(&self) -> TransportKind {
        TransportKind::Ucx
    }

    fn devices_max(&self) -> u64 {
        kernel::rdma_devices()
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        let (context, pid) = (Arc::clone(&self.context), std::process::id());
        let lengths = memory.len() as u64..=memory.whole_pages();
        let mapping = kernel::on_lasting_thread(move || context.map(memory));
        let mapping =
            mapping.map_err(TransportError::registration)?.map_err(TransportError::registration)?;
        let mut key = mapping.packed_key().map_err(TransportError::registration)?;
        key.extend(pid.to_be_bytes());
        // UCX does not tell which devices it chose.
        let regions = KernelView::of_process(pid).regions.unwrap_or_default();
        let alike = regions.iter().filter(|it| lengths.contains(&it.length));
        let devices = alike.map(|region| &region.device).collect::<HashSet<_>>().len() as u64;
        Ok(Box::new(Mapped { mapping: Some(Arc::new(mapping)), key: key.into(), devices }))
    }
}

impl Transport for Ucx {
    fn address(&self) -> Option<Address> {
        self.address.clone()
    }

    fn connect<'a>(
        &'a self,
        peer: &'a Address,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>, TransportError>> {
        Box::pin(async move {
            let (done, connected) = oneshot::channel();
            self.mailbox.post(Command::Connect { to: peer.socket, done });
            let endpoint = connected.await.map_err(|_| TransportError::closed())??;
            Ok(Arc::new(Client { endpoint, same_host: self.same_host.clone() })
                as Arc<dyn Connection>)
        })
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        self.mailbox.post(Command::Stop);
        // Waited for, so that UCX is never at work while the process exits.
        if let Some(thread) =
            self.thread.take().filter(|it| it.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

struct Mapped {
    mapping: Option<Arc<Mapping>>,
    /// UCX's key, and then this process's id.
    key: Bytes,
    devices: u64,
}

/// Device memory at either end leaves only UCX's own gets, whatever the lane.
fn is_host_memory(key: &RegionKey, landing: &Landing) -> bool {
    (key.kind, landing.region().memory().kind()) == (MemoryKind::Host, MemoryKind::Host)
}

/// The two parts of [`Mapped::key`].
fn unpack(key: &RegionKey) -> Option<(&[u8], i32)> {
    let (packed, &pid) = key.packed.split_last_chunk()?;
    (!packed.is_empty()).then_some((packed, i32::from_be_bytes(pid)))
}

impl Registration for Mapped {
    fn packed_key(&self) -> Bytes {
        self.key.clone()
    }

    fn devices(&self) -> u64 {
        self.devices
    }

    fn deregister(&mut self) -> Result<(), TransportError> {
        match self.mapping.take().and_then(Arc::into_inner) {
            Some(mapping) => mapping.unmap().map_err(TransportError::registration),
            None => Err(TransportError::Registration("UCX has not finished with it".into())),
        }
    }
}

/// The region's mapping, unless another transport registered it.
fn mapping_of(region: &Region) -> Option<&Arc<Mapping>> {
    (region.registration() as &dyn Any).downcast_ref::<Mapped>()?.mapping.as_ref()
}

/// What the driver tells a connection's users.
#[derive(Default)]
struct Status {
    lane: OnceLock<Lane>,
    closed: AtomicBool,
}

/// An endpoint that we dialled. It closes on drop.
struct Dialled {
    id: kvgate_ucx::EndpointId,
    status: Arc<Status>,
    mailbox: Arc<Mailbox>,
}

impl Dialled {
    fn close(&self) {
        if !self.status.closed.swap(true, Relaxed) {
            self.mailbox.post(Command::Close(self.id));
        }
    }
}

struct Client {
    endpoint: Dialled,
    same_host: SameHost,
}

/// Names reads and served reads, in every worker of the process.
fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Connection for Client {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        Box::pin(async move {
            let (done, reply) = oneshot::channel();
            self.endpoint.mailbox.post(Command::Call { to: self.endpoint.id, request, done });
            reply.await.map_err(|_| TransportError::closed())?
        })
    }

    fn read(&self, key: RegionKey, source: Extents, landing: Landing) -> Cancel {
        if self.endpoint.status.lane.get().is_some_and(|lane| lane.name == "cma")
            && is_host_memory(&key, &landing)
            && let Some((_, pid)) = unpack(&key)
        {
            return self.same_host.read(pid, key, source, landing);
        }
        let (id, mailbox) = (new_id(), Arc::clone(&self.endpoint.mailbox));
        let order = Box::new(reads::Order { id, from: self.endpoint.id, key, source, landing });
        mailbox.post(Command::Read(order));
        Box::new(move || mailbox.post(Command::Cancel(id)))
    }

    fn lane(&self) -> String {
        self.endpoint.status.lane.get().map_or("unknown", |lane| &lane.name).to_owned()
    }

    fn close(&self) {
        self.endpoint.close();
    }

    fn is_closed(&self) -> bool {
        self.endpoint.status.closed.load(Relaxed)
    }
}

impl Drop for Dialled {
    fn drop(&mut self) {
        self.close();
    }
}

//! UCX. One thread owns the worker, and sleeps on its event descriptor when there is no work.
//!
//! Where the lane has remote memory access, a read is batches of gets, straight into the blocks.
//! Elsewhere UCX would emulate each get, so the owner sends the blocks as large messages instead.

mod cma;
mod command_queue;
mod driver;
pub(super) mod frame;
mod reads;
mod served_reads;
mod settings;
pub(crate) mod wakeup;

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

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use kvgate_ucx::{Context, Features, Lanes, Library, Mapping};
use tokio::sync::oneshot;

use self::{
    cma::CmaReader,
    command_queue::{Command, CommandQueue},
    driver::Driver,
    settings::Environment,
    wakeup::Wakeup,
};
use super::{
    Address, Connection, Connector, Failure, ReadRequest, Registrar, Registration, Setup,
    Transport, TransportError, TransportKind,
};
use crate::{
    KernelView, MemoryKind, kernel,
    ledger::{Region, RegionKey},
    memory::Memory,
};

struct Ucx {
    command_queue: Arc<CommandQueue>,
    thread: Option<JoinHandle<()>>,
}

pub(super) fn start(setup: Setup) -> Result<Transport, Failure> {
    let version = Library::load()?.version();
    let features = if setup.moves_blocks { Features::MessagesAndRma } else { Features::Messages };
    let context = Context::new(features, &Environment::of_process(version).settings(&setup))?;
    let registrar = Arc::new(UcxRegistrar(Arc::clone(&context)));
    let wakeup = Wakeup::for_context(&context);
    let command_queue = Arc::new(CommandQueue::new()?);
    let cma = CmaReader::new();

    let (report, started) = mpsc::sync_channel(1);
    let thread_queue = Arc::clone(&command_queue);
    let thread = thread::Builder::new().name("kvtransfer-ucx".into()).spawn(move || {
        match Driver::new(&context, thread_queue, cma, setup) {
            Ok((driver, socket)) => {
                let _ = report.send(Ok(socket));
                driver.run(wakeup);
            }
            Err(error) => drop(report.send(Err(error))),
        }
    })?;
    let address = started.recv()??.map(|socket| Address::new(TransportKind::Ucx, socket));
    tracing::debug!(%version, "started UCX");
    let connector = Box::new(Ucx { command_queue, thread: Some(thread) });
    Ok(Transport { connector, registrar, address })
}

struct UcxRegistrar(Arc<Context>);

impl Registrar for UcxRegistrar {
    fn kind(&self) -> TransportKind {
        TransportKind::Ucx
    }

    fn devices_max(&self) -> u64 {
        kernel::rdma_devices()
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        let context = Arc::clone(&self.0);
        let pid = std::process::id();
        let lengths = memory.len() as u64..=memory.whole_pages();
        let mapping = kernel::on_registration_thread(move || context.map(memory));
        let mapping =
            mapping.map_err(TransportError::registration)?.map_err(TransportError::registration)?;
        let mut key = mapping.packed_key().map_err(TransportError::registration)?;
        key.extend(pid.to_be_bytes());
        // UCX does not tell which devices it chose, so find the region in the kernel's list.
        let regions = KernelView::of_process(pid).regions.unwrap_or_default();
        let same_size = regions.iter().filter(|region| lengths.contains(&region.length));
        let devices = same_size.map(|region| &region.device).collect::<HashSet<_>>().len() as u64;
        Ok(Box::new(UcxRegistration { mapping: Some(Arc::new(mapping)), key: key.into(), devices }))
    }
}

#[async_trait]
impl Connector for Ucx {
    async fn connect(&self, peer: &Address) -> Result<Arc<dyn Connection>, TransportError> {
        let (responder, connected) = oneshot::channel();
        self.command_queue.post(Command::Connect { to: peer.socket, responder });
        Ok(Arc::new(connected.await.map_err(|_| TransportError::closed())??))
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        self.command_queue.post(Command::Stop);
        // Join the thread, so that the port is free when this returns.
        if let Some(thread) =
            self.thread.take().filter(|driver| driver.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

struct UcxRegistration {
    mapping: Option<Arc<Mapping>>,
    /// UCX's key, and then this process's id.
    key: Bytes,
    devices: u64,
}

/// Whether both ends are in host memory. With GPU memory at either end, only UCX's own gets can
/// move the bytes.
fn is_host_memory(ReadRequest { key, destination, .. }: &ReadRequest) -> bool {
    (key.kind, destination.region().memory().kind()) == (MemoryKind::Host, MemoryKind::Host)
}

/// Splits a packed key into UCX's own key and the owner's process id.
fn unpack(key: &RegionKey) -> Option<(&[u8], i32)> {
    let (packed, &pid) = key.packed.split_last_chunk()?;
    (!packed.is_empty()).then_some((packed, i32::from_be_bytes(pid)))
}

impl Registration for UcxRegistration {
    fn keys(&self) -> Vec<Bytes> {
        vec![self.key.clone()]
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
    (region.registration() as &dyn Any).downcast_ref::<UcxRegistration>()?.mapping.as_ref()
}

/// The state of an endpoint, which the driver's thread shares with its users.
#[derive(Default)]
struct Status {
    lanes: OnceLock<Lanes>,
    closed: AtomicBool,
    /// By the kinds of memory of the source and the destination: see [`Self::emulated`].
    emulated: [[AtomicBool; 2]; 2],
}

impl Status {
    fn direct_host_lane(&self) -> Option<&str> {
        self.lanes.get()?.direct_for_host_memory()
    }

    /// Whether UCX emulated the latest read between these kinds of memory.
    fn emulated(&self, source: MemoryKind, destination: MemoryKind) -> &AtomicBool {
        let index = |kind| usize::from(kind != MemoryKind::Host);
        &self.emulated[index(source)][index(destination)]
    }
}

/// An endpoint that we dialled. It closes on drop.
struct Client {
    id: kvgate_ucx::EndpointId,
    status: Arc<Status>,
    command_queue: Arc<CommandQueue>,
    cma: CmaReader,
}

/// An id for a read or a served read, unique in the process.
fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Connection for Client {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        Box::pin(async move {
            let (responder, reply) = oneshot::channel();
            self.command_queue.post(Command::Call { to: self.id, request, responder });
            reply.await.map_err(|_| TransportError::closed())?
        })
    }

    fn read(&self, request: ReadRequest) {
        if self.status.direct_host_lane() == Some("cma")
            && is_host_memory(&request)
            && let Some((_, pid)) = unpack(&request.key)
        {
            return self.cma.read(pid, request);
        }
        self.command_queue.post(Command::Read { from: self.id, request: Box::new(request) });
    }

    fn on_read_cancelled(&self) {
        self.command_queue.post(Command::StopCancelledReads);
    }

    fn calls_can_carry_blocks(&self) -> bool {
        self.status.direct_host_lane().is_none()
    }

    fn lane(&self, source: &RegionKey, destination: &RegionKey) -> String {
        let status = &self.status;
        match status.lanes.get() {
            None => "unknown".into(),
            Some(lanes) if [source.kind, destination.kind] == [MemoryKind::Host; 2] => {
                lanes.for_host_memory().into()
            }
            Some(lanes) if status.emulated(source.kind, destination.kind).load(Relaxed) => {
                lanes.staged()
            }
            Some(lanes) => lanes.for_gpu_memory(&source.packed, &destination.packed),
        }
    }

    fn close(&self) {
        if !self.status.closed.swap(true, Relaxed) {
            self.command_queue.post(Command::Close(self.id));
        }
    }

    fn is_closed(&self) -> bool {
        self.status.closed.load(Relaxed)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

//! UCX. One thread owns the worker, and sleeps on its event descriptor when there is no work.
//!
//! Where the lane has remote memory access, a read is batches of gets, straight into the blocks.
//! Elsewhere UCX would emulate each get, so the owner sends the blocks as large messages instead.

mod driver;
mod frame;
mod mailbox;
mod reads;
mod serving;
mod settings;

use std::{
    any::Any,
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
};
use super::{
    Address, Cancel, Connection, Landing, Registration, Setup, Transport, TransportError,
    TransportKind,
};
use crate::{
    extents::Extents,
    ledger::{Region, RegionKey},
    memory::Memory,
};

pub(super) struct Ucx {
    context: Arc<Context>,
    mailbox: Arc<Mailbox>,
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
        Ok(Self { context, mailbox, address, thread })
    }
}

impl Transport for Ucx {
    fn kind(&self) -> TransportKind {
        TransportKind::Ucx
    }

    fn address(&self) -> Option<Address> {
        self.address.clone()
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        let mapping = self.context.map(memory).map_err(registration_error)?;
        let key = mapping.packed_key().map_err(registration_error)?.into();
        Ok(Box::new(Mapped { mapping: Some(Arc::new(mapping)), key }))
    }

    fn connect<'a>(
        &'a self,
        peer: &'a Address,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>, TransportError>> {
        Box::pin(async move {
            let (done, connected) = oneshot::channel();
            self.mailbox.post(Command::Connect { to: peer.socket, done });
            Ok(Arc::new(connected.await.map_err(|_| stopped())??) as Arc<dyn Connection>)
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
    key: Bytes,
}

impl Registration for Mapped {
    fn packed_key(&self) -> Bytes {
        self.key.clone()
    }

    fn deregister(&mut self) -> Result<(), TransportError> {
        match self.mapping.take().and_then(Arc::into_inner) {
            Some(mapping) => mapping.unmap().map_err(registration_error),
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

struct Client {
    endpoint: kvgate_ucx::EndpointId,
    status: Arc<Status>,
    mailbox: Arc<Mailbox>,
}

/// Names calls, reads and served reads, in every worker of the process.
fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Connection for Client {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        Box::pin(async move {
            let (done, reply) = oneshot::channel();
            self.mailbox.post(Command::Call { to: self.endpoint, request, done });
            reply.await.map_err(|_| stopped())?
        })
    }

    fn read(&self, key: RegionKey, source: Extents, landing: Landing) -> Cancel {
        let (id, mailbox) = (new_id(), Arc::clone(&self.mailbox));
        let order = Box::new(reads::Order { id, from: self.endpoint, key, source, landing });
        mailbox.post(Command::Read(order));
        Box::new(move || mailbox.post(Command::Cancel(id)))
    }

    fn lane(&self) -> String {
        self.status.lane.get().map_or("unknown", |lane| &lane.name).to_owned()
    }

    fn close(&self) {
        if !self.status.closed.swap(true, Relaxed) {
            self.mailbox.post(Command::Close(self.endpoint));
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

fn stopped() -> TransportError {
    TransportError::connection("the connection is closed")
}

fn registration_error(error: kvgate_ucx::Error) -> TransportError {
    TransportError::Registration(error.to_string())
}

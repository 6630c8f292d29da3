//! What a transport does: calls, and scatter reads.

mod address;
mod calls;
mod landing;
mod pulse;
mod quic;
mod ucx;
mod verbs;

use std::{any::Any, net::SocketAddr, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub use self::address::{Address, TransportKind};
pub(crate) use self::landing::{Landing, read};
pub use self::quic::{Credentials, CredentialsError};
use crate::{
    Ledger, MemoryKind,
    extents::Extents,
    ledger::{Region, RegionKey},
    memory::Memory,
};

/// The largest request or reply.
pub(crate) const MESSAGE_BYTES_MAX: usize = 4 << 20;

/// Why a transport could not do something.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransportError {
    /// The library is missing, or it or the socket would not start.
    #[error("the {0} transport is not available: {1}")]
    Unavailable(TransportKind, String),
    /// Peers are told the listening address, so it must be one that they can dial.
    #[error("the transport must listen on one particular address, which its peers can reach")]
    Unspecified,
    /// Traffic beyond this host was not allowed.
    #[error(
        "{0} is not on loopback, and peers are not authenticated: give --cluster-cert, or allow it with --insecure"
    )]
    OffLoopback(SocketAddr),
    /// The two sides use different transports.
    #[error("the peer uses {theirs} and this side {ours}: give both the same --transport")]
    Differs {
        /// This side's.
        ours: TransportKind,
        /// The peer's.
        theirs: TransportKind,
    },
    /// Text that should be an [`Address`] is none.
    #[error("not a transport address, such as ucx://127.0.0.1:5600")]
    BadAddress,
    /// The connection could not be made, or broke.
    #[error("the connection failed: {0}")]
    Connection(String),
    /// The memory could not be registered or deregistered.
    #[error("registration failed: {0}")]
    Registration(String),
    /// The key or the range names no registered memory of the peer.
    #[error("the peer refused to be read there")]
    Access,
    /// The peer sent something that the protocol does not allow.
    #[error("the peer sent a malformed message")]
    Malformed,
    /// The message is over the limit.
    #[error("the message is larger than {MESSAGE_BYTES_MAX} bytes")]
    TooLarge,
    /// A bound on connections or operations was reached.
    #[error("too many connections or operations are under way")]
    Busy,
    /// The peer did not answer in time.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// The read was given up.
    #[error("the read was cancelled")]
    Cancelled,
}

impl TransportError {
    pub(crate) fn connection(cause: impl std::fmt::Display) -> Self {
        Self::Connection(cause.to_string())
    }

    fn closed() -> Self {
        Self::connection("the connection is closed")
    }

    pub(crate) fn registration(cause: impl std::fmt::Display) -> Self {
        Self::Registration(cause.to_string())
    }
}

impl From<tokio::time::error::Elapsed> for TransportError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::TimedOut
    }
}

/// Names one incoming connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u64);

/// Answers a link's calls. Its methods run on the transport's own thread, and must not block.
pub trait Service: Send + Sync + 'static {
    /// Takes one request. The reply may be sent later, from any thread.
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply);

    /// The peer's connection has closed, and no more of its calls will come.
    fn peer_gone(&self, peer: PeerId);
}

/// The way back to a caller. If it is dropped, the call fails.
pub struct Reply(pub(crate) Box<dyn FnOnce(Bytes) + Send>);

impl Reply {
    /// Sends the reply, of at most 4 MiB.
    pub fn send(self, reply: Bytes) {
        (self.0)(reply);
    }
}

pub(crate) struct Setup {
    pub(crate) listen: Option<(SocketAddr, Arc<dyn Service>)>,
    /// If not, remote memory access stays off.
    pub(crate) moves_blocks: bool,
    pub(crate) loopback_only: bool,
    pub(crate) rdma_device: Option<String>,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) ledger: Ledger,
}

pub(crate) fn start(
    kind: TransportKind,
    setup: Setup,
) -> Result<Box<dyn Transport>, TransportError> {
    let unavailable = |cause| TransportError::Unavailable(kind, cause);
    Ok(match kind {
        TransportKind::Quic => Box::new(quic::Quic::start(setup).map_err(unavailable)?),
        TransportKind::Ucx => Box::new(ucx::Ucx::start(setup).map_err(unavailable)?),
        TransportKind::Verbs => Box::new(verbs::Verbs::start(setup).map_err(unavailable)?),
    })
}

/// The part of a transport that is for the ledger alone to call.
pub(crate) trait Registrar: Send + Sync {
    fn kind(&self) -> TransportKind;

    /// For how many devices it may pin a region.
    fn devices_max(&self) -> u64 {
        0
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError>;
}

/// One way to move bytes. Dropping it closes its connections.
pub(crate) trait Transport: Registrar {
    /// Where it listens, if it does.
    fn address(&self) -> Option<Address>;

    fn connect<'a>(
        &'a self,
        peer: &'a Address,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>, TransportError>>;
}

/// A transport's hold on registered memory.
pub(crate) trait Registration: Any + Send + Sync {
    fn packed_key(&self) -> Bytes;

    /// For how many devices the memory is pinned.
    fn devices(&self) -> u64 {
        0
    }

    /// Called once, when no operation is left.
    fn deregister(&mut self) -> Result<(), TransportError>;
}

/// Asks a read to stop. It is over only when its [`Landing`] is finished.
pub(crate) type Cancel = Box<dyn FnOnce() + Send + Sync>;

pub(crate) trait Connection: Send + Sync {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>>;

    /// Starts to copy `source`, which fits the key's region and is as long as the landing.
    fn read(&self, key: RegionKey, source: Extents, landing: Landing) -> Cancel;

    /// What carries reads.
    fn lane(&self) -> String;

    /// Fails all that is under way, which provokes each read's completion.
    fn close(&self);

    fn is_closed(&self) -> bool;
}

/// Asks a region's owner to send parts of it, where the lane cannot read them directly.
#[derive(Serialize, Deserialize)]
struct ServedRead {
    secret: u128,
    source: Extents,
}

impl ServedRead {
    fn encode(&self) -> Vec<u8> {
        // Writing to a vector cannot fail, and an empty request would be refused.
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// The region and the ranges that a request names, if it may read them.
    fn admit(request: &[u8], ledger: &Ledger) -> Option<(Region, Extents)> {
        let Self { secret, source } = postcard::from_bytes(request).ok()?;
        let region = ledger.find(secret)?;
        let memory = region.memory();
        (source.fits(memory.len()) && memory.kind() == MemoryKind::Host).then_some((region, source))
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn decode_every_way(bytes: &[u8], ledger: &Ledger) {
    assert!(ServedRead::admit(bytes, ledger).is_none());
    let _ = (ucx::frame::Frame::decode(bytes), kvgate_rdma::Hello::from_bytes(bytes));
    let mut inbox = verbs::frame::Inbox::default();
    for part in bytes.chunks(7) {
        inbox.push(part);
        while let Ok(Some(_)) = inbox.next_frame() {}
    }
}

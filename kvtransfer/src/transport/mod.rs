//! What a transport does: calls, and scatter reads.

mod address;
mod calls;
mod channel;
mod config;
mod credentials;
mod destination;
pub(crate) mod faulty;
mod faulty_reads;
mod frame;
mod heartbeat;
mod listener;
mod quic;
mod rails;
mod tcp;
mod tls;
pub(crate) mod ucx;
mod verbs;
mod version;

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

pub use self::address::Address;
pub use self::config::LinkConfig;
pub use self::credentials::{Credentials, CredentialsError};
pub(crate) use self::destination::{Destination, copy_in, read};
pub(crate) use self::rails::RAILS_MAX;
use crate::{
    Ledger, MemoryKind, TransportError, TransportKind,
    extents::Extents,
    ledger::{Region, RegionKey},
};
pub(crate) use crate::{
    errors::MESSAGE_BYTES_MAX,
    registrar::{Registrar, Registration},
};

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

/// Sends the reply to one call. If it is dropped unused, the call fails.
pub struct Reply(pub(crate) Box<dyn FnOnce(Bytes) + Send>);

impl Reply {
    /// Sends the reply, of at most 4 MiB.
    pub fn send(self, reply: Bytes) {
        (self.0)(reply);
    }
}

pub(crate) struct Setup {
    pub(crate) listen: Option<(SocketAddr, Arc<dyn Service>)>,
    /// Whether the link carries KV blocks. If not, remote memory access stays off.
    pub(crate) moves_blocks: bool,
    pub(crate) loopback_only: bool,
    pub(crate) config: LinkConfig,
    pub(crate) ledger: Ledger,
}

/// Why a transport or its TLS cannot start.
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(crate) fn start(kind: TransportKind, setup: Setup) -> Result<Transport, TransportError> {
    let started = match kind {
        TransportKind::Quic => quic::start(setup),
        TransportKind::Tcp => tcp::start(&setup),
        TransportKind::Ucx => ucx::start(setup),
        TransportKind::Verbs => verbs::start(setup),
        TransportKind::Nixl | TransportKind::Mooncake => Err("it can only be observed".into()),
    };
    started.map_err(|cause| TransportError::Unavailable(kind, cause.to_string()))
}

/// One way to move bytes.
pub(crate) struct Transport {
    pub(crate) connector: Box<dyn Connector>,
    pub(crate) registrar: Arc<dyn Registrar>,
    /// Where it listens, if it does.
    pub(crate) address: Option<Address>,
}

/// Dropping it stops the transport, and closes its connections.
#[async_trait]
pub(crate) trait Connector: Send + Sync {
    async fn connect(&self, peer: &Address) -> Result<Arc<dyn Connection>, TransportError>;
}

/// A copy from a peer's region.
pub(crate) struct ReadRequest {
    pub(crate) key: RegionKey,
    /// It must fit the key's region, and be as long as the destination.
    pub(crate) source: Extents,
    pub(crate) destination: Destination,
    /// Asks the read to stop. It is over only when its destination is finished.
    pub(crate) cancelled: CancellationToken,
}

pub(crate) trait Connection: Send + Sync {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>>;

    fn read(&self, request: ReadRequest);

    /// Whether a few blocks may come in a call's reply, in place of a read. That is so where reads
    /// are not one-sided: the peer sends their bytes on the same lane as its replies.
    fn calls_can_carry_blocks(&self) -> bool {
        false
    }

    /// Called after a read is cancelled, for a transport whose thread cannot wait on the token.
    fn on_read_cancelled(&self) {}

    /// The name of the lane that carries reads between these two regions, such as `cma` or `tcp`.
    fn lane(&self, source: &RegionKey, destination: &RegionKey) -> String;

    /// Fails every call and read in flight. Each read still completes through its destination.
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

    /// Decodes a request. `None` unless it names host memory that is registered and in bounds.
    fn admit(request: &[u8], ledger: &Ledger) -> Option<(Region, Extents)> {
        let Self { secret, source } = postcard::from_bytes(request).ok()?;
        let region = ledger.find(secret)?;
        let memory = region.memory();
        (source.fits(memory.len()) && memory.kind() == MemoryKind::Host).then_some((region, source))
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn decode_all_frames(bytes: &[u8], ledger: &Ledger) {
    assert!(ServedRead::admit(bytes, ledger).is_none());
    let _ = ucx::frame::Frame::decode(bytes);
    let _ = kvgate_rdma::Hello::from_bytes(bytes);
    let _ = postcard::from_bytes::<verbs::handshake::Extension>(bytes);
    let _ = postcard::from_bytes::<tcp::Welcome>(bytes);
    let mut decoder = frame::FrameDecoder::default();
    for part in bytes.chunks(7) {
        decoder.push(part);
        while let Ok(Some(_)) = decoder.next_frame() {}
    }
}

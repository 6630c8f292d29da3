//! What a transport does: calls, and scatter reads.

mod address;
mod calls;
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

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub use self::address::Address;
pub use self::config::LinkConfig;
pub use self::credentials::{Credentials, CredentialsError};
pub(crate) use self::destination::{Destination, read};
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

pub(crate) fn start(
    kind: TransportKind,
    setup: Setup,
) -> Result<Box<dyn Transport>, TransportError> {
    let unavailable = |cause| TransportError::Unavailable(kind, cause);
    Ok(match kind {
        TransportKind::Quic => Box::new(quic::Quic::start(setup).map_err(unavailable)?),
        TransportKind::Tcp => Box::new(tcp::Tcp::start(setup).map_err(unavailable)?),
        TransportKind::Ucx => Box::new(ucx::Ucx::start(setup).map_err(unavailable)?),
        TransportKind::Verbs => Box::new(verbs::Verbs::start(setup).map_err(unavailable)?),
    })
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

/// QUIC and TCP pin nothing: the ledger's own entry is all that a served read needs.
struct NoRegistration;

impl Registration for NoRegistration {
    fn packed_key(&self) -> Bytes {
        Bytes::new()
    }

    fn deregister(&mut self) -> Result<(), TransportError> {
        Ok(())
    }
}

/// Asks a read to stop. It is over only when its [`Destination`] is finished.
pub(crate) type Cancel = Box<dyn FnOnce() + Send + Sync>;

pub(crate) trait Connection: Send + Sync {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>>;

    /// Starts to copy `source`, which must fit the key's region and be as long as the destination.
    fn read(&self, key: RegionKey, source: Extents, destination: Destination) -> Cancel;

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

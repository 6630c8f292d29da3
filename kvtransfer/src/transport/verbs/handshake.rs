//! Connects queue pairs by exchanging their parameters over TCP. The dialer sends first.

use std::{net::SocketAddr, sync::Arc};

use kvgate_rdma::{
    Access, Hello, MESSAGE_MEMORY_BYTES, PreparedQueuePairs, QUEUE_PAIRS_MAX, QueuePairs,
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::spawn_blocking,
};

use super::{DeviceRegistrar, Shared, device_region};
use crate::{TransportError, ledger::Region, transport::version};

/// Both sides send this, then a [`Hello`], then an [`Extension`] with its length before it. A listener
/// of another version answers with its own greeting alone.
const GREETING: &version::Greeting = b"kvtransfer/rc/2\n";
/// The label, on the ledger, of a connection's message buffers.
const OWNER: &str = "verbs-messages";
/// With 16 outstanding reads on each, 4 KiB blocks keep 512 KiB on the wire. That fills 400 Gbps at
/// a round trip of 10 µs.
pub(super) const QUEUE_PAIRS_FOR_BLOCKS: usize = 8;

#[derive(Serialize, Deserialize)]
pub(in crate::transport) struct Extension {
    /// The connection joins each side's device of this index.
    rail: usize,
    /// How many devices the sender reads or lends through.
    rail_count: usize,
    requires_grh: bool,
    extra_queue_pairs: Vec<u32>,
}

/// The fields drop in order, so the pairs let go of their buffers before those are deregistered.
pub(super) struct Established {
    pub(super) pairs: QueuePairs,
    pub(super) messages: Region,
    pub(super) socket: TcpStream,
    pub(super) rail: usize,
    /// How many rails both sides have.
    pub(super) rail_count: usize,
}

pub(super) async fn dial(
    peer: SocketAddr,
    rail: usize,
    shared: &Shared,
) -> Result<Established, TransportError> {
    let mut socket = TcpStream::connect(peer).await?;
    let count = if shared.moves_blocks() { QUEUE_PAIRS_FOR_BLOCKS } else { 1 };
    let preparing = shared.clone();
    // A tuple drops in order, so on any failure the pairs let go of their buffers first.
    let prepared = blocking(move || prepare(&preparing, rail, count, Access::Local)).await?;
    send(&mut socket, &prepared.0.hello(), rail, shared).await?;
    let (hello, theirs) = receive(&mut socket).await?;
    let rail_count = theirs.rail_count.min(shared.rail_count()).max(rail + 1);
    // The buffers move into the blocking task, so that they outlive the pairs even if this future
    // is dropped.
    let (pairs, messages) = blocking(move || connect_pairs(prepared, &hello)).await?;
    Ok(Established { pairs, messages, socket, rail, rail_count })
}

/// The listener pins memory only after a valid hello, and replies only once it can receive.
pub(super) async fn accept(
    mut socket: TcpStream,
    shared: &Shared,
) -> Result<Established, TransportError> {
    let received = receive(&mut socket).await;
    if let Err(TransportError::Version(_)) = received {
        version::refuse(&mut socket, GREETING).await;
    }
    let (theirs, Extension { rail, .. }) = received?;
    let asked = 1 + theirs.extra_numbers.len();
    let count = if shared.moves_blocks() { asked.min(QUEUE_PAIRS_MAX) } else { 1 };
    let preparing = shared.clone();
    let (hello, (pairs, messages)) = blocking(move || {
        let prepared = prepare(&preparing, rail, count, preparing.pools.access)?;
        Ok((prepared.0.hello(), connect_pairs(prepared, &theirs)?))
    })
    .await?;
    let mut established =
        Established { pairs, messages, socket, rail, rail_count: shared.rail_count() };
    send(&mut established.socket, &hello, rail, shared).await?;
    Ok(established)
}

fn prepare(
    shared: &Shared,
    rail: usize,
    count: usize,
    access: Access,
) -> Result<(PreparedQueuePairs, Region), TransportError> {
    let device = shared.pools.devices.get(rail).ok_or(TransportError::Malformed)?;
    let registrar = DeviceRegistrar { devices: vec![Arc::clone(device)], access: Access::Local };
    let messages = shared.ledger.register_for_peer(&registrar, MESSAGE_MEMORY_BYTES, OWNER);
    let messages = messages.map_err(TransportError::connection)?;
    let buffers = Arc::clone(device_region(&messages, 0)?);
    let prepared = PreparedQueuePairs::new(buffers, count, access, rand::random());
    Ok((prepared.map_err(TransportError::connection)?, messages))
}

fn connect_pairs(
    (prepared, messages): (PreparedQueuePairs, Region),
    peer: &Hello,
) -> Result<(QueuePairs, Region), TransportError> {
    Ok((prepared.connect(peer).map_err(TransportError::connection)?, messages))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, TransportError> + Send + 'static,
) -> Result<T, TransportError> {
    spawn_blocking(work).await.map_err(TransportError::connection)?
}

async fn send(
    socket: &mut TcpStream,
    hello: &Hello,
    rail: usize,
    shared: &Shared,
) -> Result<(), TransportError> {
    let extension = Extension {
        rail,
        rail_count: shared.rail_count(),
        requires_grh: hello.requires_grh,
        extra_queue_pairs: hello.extra_numbers.clone(),
    };
    let extension = postcard::to_stdvec(&extension).map_err(TransportError::connection)?;
    let bytes = [GREETING, &*hello.to_bytes(), &[extension.len() as u8], &extension].concat();
    socket.set_nodelay(true)?;
    Ok(socket.write_all(&bytes).await?)
}

pub(super) async fn receive(socket: &mut TcpStream) -> Result<(Hello, Extension), TransportError> {
    let unanswered = |error| {
        TransportError::Connection(format!(
            "no verbs hello came ({error}): the peer's log says why, which may be another wire version"
        ))
    };
    let mut greeting = version::Greeting::default();
    socket.read_exact(&mut greeting).await.map_err(unanswered)?;
    version::check_greeting(&greeting, GREETING)?;
    let mut hello = [0; Hello::BYTES];
    socket.read_exact(&mut hello).await.map_err(unanswered)?;
    let mut hello = Hello::from_bytes(&hello).ok_or(TransportError::Malformed)?;
    let mut extension = vec![0; socket.read_u8().await.map_err(unanswered)?.into()];
    socket.read_exact(&mut extension).await.map_err(unanswered)?;
    let extension: Extension =
        postcard::from_bytes(&extension).map_err(|_| TransportError::Malformed)?;
    hello.requires_grh = extension.requires_grh;
    hello.extra_numbers = extension.extra_queue_pairs.clone();
    Ok((hello, extension))
}

//! Connects queue pairs by exchanging their parameters over TCP. The dialer sends first.
//!
//! Version 2 adds an [`Extension`] to the hello of version 1. A listener of release 0.1.0 closes the
//! socket on version 2, and the dialer then tries version 1, which has one rail and one queue pair.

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
use crate::{TransportError, ledger::Region};

const GREETING_V1: &[u8; 16] = b"kvtransfer/rc/1\n";
const GREETING_V2: &[u8; 16] = b"kvtransfer/rc/2\n";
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

struct Greeting {
    hello: Hello,
    /// The rail and the sender's number of rails, or `None` in version 1.
    rails: Option<(usize, usize)>,
}

pub(super) async fn dial(
    peer: SocketAddr,
    rail: usize,
    shared: &Shared,
) -> Result<Established, TransportError> {
    let connect = async || TcpStream::connect(peer).await.map_err(TransportError::connection);
    let mut socket = connect().await?;
    let count = if shared.moves_blocks() { QUEUE_PAIRS_FOR_BLOCKS } else { 1 };
    let preparing = shared.clone();
    // A tuple drops in order, so on any failure the pairs let go of their buffers first.
    let prepared = blocking(move || prepare(&preparing, rail, count, Access::Local)).await?;
    let mut ours = Greeting { hello: prepared.0.hello(), rails: Some((rail, shared.rail_count())) };
    let mut theirs = exchange(&mut socket, &ours).await;
    if theirs.is_err() && rail == 0 {
        ours.rails = None;
        socket = connect().await?;
        theirs = exchange(&mut socket, &ours).await;
    }
    let Greeting { hello, rails } = theirs?;
    let rail_count = rails.map_or(1, |(_, count)| count).min(shared.rail_count()).max(rail + 1);
    // The buffers move along, so that they outlive the pairs even if this future is dropped.
    let (pairs, messages) = blocking(move || connect_pairs(prepared, &hello)).await?;
    Ok(Established { pairs, messages, socket, rail, rail_count })
}

/// The listener pins memory only after a valid hello, and replies only once it can receive.
pub(super) async fn accept(
    mut socket: TcpStream,
    shared: &Shared,
) -> Result<Established, TransportError> {
    let theirs = receive(&mut socket).await?;
    let rail = theirs.rails.map_or(0, |(rail, _)| rail);
    let rails = theirs.rails.map(|_| (rail, shared.rail_count()));
    let asked = 1 + theirs.hello.extra_numbers.len();
    let count = if shared.moves_blocks() { asked.min(QUEUE_PAIRS_MAX) } else { 1 };
    let preparing = shared.clone();
    let (hello, (pairs, messages)) = blocking(move || {
        let prepared = prepare(&preparing, rail, count, preparing.pools.access)?;
        Ok((prepared.0.hello(), connect_pairs(prepared, &theirs.hello)?))
    })
    .await?;
    let mut established =
        Established { pairs, messages, socket, rail, rail_count: shared.rail_count() };
    send(&mut established.socket, &Greeting { hello, rails }).await?;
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

async fn exchange(socket: &mut TcpStream, ours: &Greeting) -> Result<Greeting, TransportError> {
    send(socket, ours).await?;
    receive(socket).await
}

async fn send(
    socket: &mut TcpStream,
    Greeting { hello, rails }: &Greeting,
) -> Result<(), TransportError> {
    let bytes = match *rails {
        None => [GREETING_V1, &*hello.to_bytes()].concat(),
        Some((rail, rail_count)) => {
            let extension = Extension {
                rail,
                rail_count,
                requires_grh: hello.requires_grh,
                extra_queue_pairs: hello.extra_numbers.clone(),
            };
            let extension = postcard::to_stdvec(&extension).map_err(TransportError::connection)?;
            [GREETING_V2, &*hello.to_bytes(), &[extension.len() as u8], &extension].concat()
        }
    };
    socket.set_nodelay(true).map_err(TransportError::connection)?;
    socket.write_all(&bytes).await.map_err(TransportError::connection)
}

async fn receive(socket: &mut TcpStream) -> Result<Greeting, TransportError> {
    let unanswered = |error| TransportError::Connection(format!("no verbs hello came: {error}"));
    let mut bytes = [0; GREETING_V1.len() + Hello::BYTES];
    socket.read_exact(&mut bytes).await.map_err(unanswered)?;
    let (version, hello) = bytes.split_at(GREETING_V1.len());
    let mut hello = Hello::from_bytes(hello).ok_or(TransportError::Malformed)?;
    if version == GREETING_V1 {
        return Ok(Greeting { hello, rails: None });
    }
    if version != GREETING_V2 {
        return Err(TransportError::Malformed);
    }
    let mut extension = vec![0; socket.read_u8().await.map_err(unanswered)?.into()];
    socket.read_exact(&mut extension).await.map_err(unanswered)?;
    let extension: Extension =
        postcard::from_bytes(&extension).map_err(|_| TransportError::Malformed)?;
    hello.requires_grh = extension.requires_grh;
    hello.extra_numbers = extension.extra_queue_pairs;
    Ok(Greeting { hello, rails: Some((extension.rail, extension.rail_count)) })
}

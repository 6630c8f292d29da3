//! From a TCP socket to a connected queue pair: each side says hello, the dialer first.

use std::sync::Arc;

use kvgate_rdma::{Access, Hello, MESSAGE_MEMORY_BYTES, Prepared, QueuePair};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::spawn_blocking,
};

use super::{Host, Pinner, pinned};
use crate::{TransportError, ledger::Region};

/// Carries the version of the meeting and of the frames.
const GREETING: &[u8; 16] = b"kvtransfer/rc/1\n";
/// The label, on the ledger, of a connection's message buffers.
const OWNER: &str = "verbs-messages";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Dialer,
    Listener,
}

/// The fields drop in order, so the pair lets go of its buffers before they are deregistered.
pub(super) struct Wire {
    pub(super) pair: QueuePair,
    pub(super) messages: Region,
    pub(super) socket: TcpStream,
}

pub(super) async fn meet(
    mut socket: TcpStream,
    side: Side,
    host: &Host,
) -> Result<Wire, TransportError> {
    socket.set_nodelay(true).map_err(TransportError::connection)?;
    let (pair, messages) = match side {
        Side::Dialer => {
            let host = host.clone();
            let prepared = blocking(move || prepare(&host, Access::Local)).await?;
            say(&mut socket, prepared.0.hello()).await?;
            let peer = hear(&mut socket).await?;
            blocking(move || connect(prepared, peer)).await?
        }
        // It pins nothing for a stranger, and answers only once it can receive.
        Side::Listener => {
            let (peer, host) = (hear(&mut socket).await?, host.clone());
            let (hello, connected) = blocking(move || {
                let prepared = prepare(&host, host.pools.access)?;
                Ok((prepared.0.hello(), connect(prepared, peer)?))
            })
            .await?;
            say(&mut socket, hello).await?;
            connected
        }
    };
    Ok(Wire { pair, messages, socket })
}

fn prepare(host: &Host, access: Access) -> Result<(Prepared, Region), TransportError> {
    let pinner = Pinner { device: Arc::clone(&host.pools.device), access: Access::Local };
    let messages = host.ledger.register_for_peer(&pinner, MESSAGE_MEMORY_BYTES, OWNER);
    let messages = messages.map_err(TransportError::connection)?;
    let prepared = Prepared::new(Arc::clone(pinned(&messages)?), access, rand::random());
    Ok((prepared.map_err(TransportError::connection)?, messages))
}

fn connect(
    (prepared, messages): (Prepared, Region),
    peer: Hello,
) -> Result<(QueuePair, Region), TransportError> {
    Ok((prepared.connect(peer).map_err(TransportError::connection)?, messages))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, TransportError> + Send + 'static,
) -> Result<T, TransportError> {
    spawn_blocking(work).await.map_err(TransportError::connection)?
}

async fn say(socket: &mut TcpStream, hello: Hello) -> Result<(), TransportError> {
    let bytes = [GREETING, hello.to_bytes().as_slice()].concat();
    socket.write_all(&bytes).await.map_err(TransportError::connection)
}

async fn hear(socket: &mut TcpStream) -> Result<Hello, TransportError> {
    let mut bytes = [0; GREETING.len() + Hello::BYTES];
    let unanswered = |error| TransportError::Connection(format!("no verbs hello came: {error}"));
    socket.read_exact(&mut bytes).await.map_err(unanswered)?;
    bytes.strip_prefix(GREETING).and_then(Hello::from_bytes).ok_or(TransportError::Malformed)
}

//! Connects two queue pairs by exchanging their parameters over TCP. The dialer sends first.

use std::sync::Arc;

use kvgate_rdma::{Access, Hello, MESSAGE_MEMORY_BYTES, PreparedQueuePair, QueuePair};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::spawn_blocking,
};

use super::{DeviceRegistrar, Shared, device_region};
use crate::{TransportError, ledger::Region};

/// Carries the version of the handshake and of the frames.
const GREETING: &[u8; 16] = b"kvtransfer/rc/1\n";
/// The label, on the ledger, of a connection's message buffers.
const OWNER: &str = "verbs-messages";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Dialer,
    Listener,
}

/// The fields drop in order, so the pair lets go of its buffers before they are deregistered.
pub(super) struct Established {
    pub(super) pair: QueuePair,
    pub(super) messages: Region,
    pub(super) socket: TcpStream,
}

pub(super) async fn perform(
    mut socket: TcpStream,
    role: Role,
    shared: &Shared,
) -> Result<Established, TransportError> {
    socket.set_nodelay(true).map_err(TransportError::connection)?;
    let (pair, messages) = match role {
        Role::Dialer => {
            let shared = shared.clone();
            let prepared = blocking(move || prepare(&shared, Access::Local)).await?;
            send_hello(&mut socket, prepared.0.hello()).await?;
            let peer = receive_hello(&mut socket).await?;
            blocking(move || connect(prepared, peer)).await?
        }
        // The listener pins memory only after a valid hello, and replies only once it can receive.
        Role::Listener => {
            let peer = receive_hello(&mut socket).await?;
            let shared = shared.clone();
            let (hello, connected) = blocking(move || {
                let prepared = prepare(&shared, shared.pools.access)?;
                Ok((prepared.0.hello(), connect(prepared, peer)?))
            })
            .await?;
            send_hello(&mut socket, hello).await?;
            connected
        }
    };
    Ok(Established { pair, messages, socket })
}

fn prepare(shared: &Shared, access: Access) -> Result<(PreparedQueuePair, Region), TransportError> {
    let registrar =
        DeviceRegistrar { device: Arc::clone(&shared.pools.device), access: Access::Local };
    let messages = shared.ledger.register_for_peer(&registrar, MESSAGE_MEMORY_BYTES, OWNER);
    let messages = messages.map_err(TransportError::connection)?;
    let prepared =
        PreparedQueuePair::new(Arc::clone(device_region(&messages)?), access, rand::random());
    Ok((prepared.map_err(TransportError::connection)?, messages))
}

fn connect(
    (prepared, messages): (PreparedQueuePair, Region),
    peer: Hello,
) -> Result<(QueuePair, Region), TransportError> {
    Ok((prepared.connect(peer).map_err(TransportError::connection)?, messages))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, TransportError> + Send + 'static,
) -> Result<T, TransportError> {
    spawn_blocking(work).await.map_err(TransportError::connection)?
}

async fn send_hello(socket: &mut TcpStream, hello: Hello) -> Result<(), TransportError> {
    let bytes = [GREETING, hello.to_bytes().as_slice()].concat();
    socket.write_all(&bytes).await.map_err(TransportError::connection)
}

async fn receive_hello(socket: &mut TcpStream) -> Result<Hello, TransportError> {
    let mut bytes = [0; GREETING.len() + Hello::BYTES];
    let unanswered = |error| TransportError::Connection(format!("no verbs hello came: {error}"));
    socket.read_exact(&mut bytes).await.map_err(unanswered)?;
    bytes.strip_prefix(GREETING).and_then(Hello::from_bytes).ok_or(TransportError::Malformed)
}

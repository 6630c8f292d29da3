//! A transport with its connections: requests and replies between processes.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::OnceCell, time::timeout};

use crate::{
    Address, Ledger, RegisterError, Service, Ticket, TransferError, TransportError, TransportKind,
    lease,
    ledger::Region,
    transport::{self, Connection, MESSAGE_BYTES_MAX, Setup, Transport},
};

/// How long a connection, or an answer that needs no waiting, may take.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTIONS_MAX: usize = 4096;

/// Which transport a link uses, and whom it may reach.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LinkConfig {
    /// `None` takes UCX if it loads, and else QUIC. A named one never falls back.
    pub transport: Option<TransportKind>,
    /// Allows QUIC off loopback, where it encrypts but lets anyone connect. Also lets a link that
    /// does not listen off loopback dial there.
    pub insecure: bool,
}

/// Shared by all who want the same peer, so that they make one connection.
type Slot = Arc<OnceCell<Arc<dyn Connection>>>;

/// Calls peers, and connects to them as needed. It stops when its last clone is dropped.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    transport: Box<dyn Transport>,
    ledger: Ledger,
    loopback_only: bool,
    connections: Mutex<HashMap<Address, Slot>>,
    runtime: Handle,
}

impl Link {
    /// A link that only calls. Like the others, it must be made inside a Tokio runtime.
    pub fn dial_only(config: &LinkConfig, ledger: &Ledger) -> Result<Self, TransportError> {
        Self::start(config, None, false, ledger)
    }

    /// A link that also answers calls at `address`, with remote memory access left off.
    pub fn listen(
        config: &LinkConfig,
        address: SocketAddr,
        service: Arc<dyn Service>,
        ledger: &Ledger,
    ) -> Result<(Self, Address), TransportError> {
        Self::start(config, Some((address, service)), false, ledger)?.with_address()
    }

    pub(crate) fn for_blocks(
        config: &LinkConfig,
        address: SocketAddr,
        service: Arc<dyn Service>,
        ledger: &Ledger,
    ) -> Result<(Self, Address), TransportError> {
        Self::start(config, Some((address, service)), true, ledger)?.with_address()
    }

    fn start(
        config: &LinkConfig,
        listen: Option<(SocketAddr, Arc<dyn Service>)>,
        moves_blocks: bool,
        ledger: &Ledger,
    ) -> Result<Self, TransportError> {
        let kind = config.transport.unwrap_or_else(TransportKind::best_available);
        let exposed = listen.as_ref().map(|(at, _)| *at).filter(|at| !at.ip().is_loopback());
        match exposed {
            Some(at) if at.ip().is_unspecified() => return Err(TransportError::Unspecified),
            Some(at) if kind == TransportKind::Quic && !config.insecure => {
                return Err(TransportError::OffLoopback(at));
            }
            _ => {}
        }
        let loopback_only = exposed.is_none() && !config.insecure;
        let setup = Setup { listen, moves_blocks, loopback_only, ledger: ledger.clone() };
        Ok(Self(Arc::new(Shared {
            transport: transport::start(kind, setup)?,
            ledger: ledger.clone(),
            loopback_only,
            connections: Mutex::default(),
            runtime: Handle::current(),
        })))
    }

    fn with_address(self) -> Result<(Self, Address), TransportError> {
        let address = self.0.transport.address().ok_or(TransportError::Unspecified)?;
        Ok((self, address))
    }

    /// The transport in use.
    pub fn transport(&self) -> TransportKind {
        self.0.transport.kind()
    }

    /// Sends `request`, of at most 4 MiB, and returns the reply of the peer's [`Service`].
    ///
    /// `wait` is how long the service may take, beyond the usual time for an answer.
    pub async fn call(
        &self,
        peer: &Address,
        request: Bytes,
        wait: Duration,
    ) -> Result<Bytes, TransportError> {
        if request.len() > MESSAGE_BYTES_MAX {
            return Err(TransportError::TooLarge);
        }
        let connection = self.connection(peer).await?;
        timeout(CALL_TIMEOUT.saturating_add(wait), connection.call(request)).await?
    }

    /// Ends a lease, claimed or not. One that has ended already is no error.
    pub async fn release(&self, ticket: &Ticket) -> Result<(), TransferError> {
        lease::release(self, ticket, None).await
    }

    pub(crate) async fn connection(
        &self,
        peer: &Address,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        if peer.transport() != self.transport() {
            return Err(TransportError::Differs {
                ours: self.transport(),
                theirs: peer.transport(),
            });
        }
        if self.0.loopback_only && !peer.socket().ip().is_loopback() {
            return Err(TransportError::OffLoopback(peer.socket()));
        }
        let slot = self.slot(peer)?;
        let connect = slot.get_or_try_init(|| self.0.transport.connect(peer));
        timeout(CALL_TIMEOUT, connect).await?.cloned()
    }

    fn slot(&self, peer: &Address) -> Result<Slot, TransportError> {
        let in_use = |slot: &Slot| match slot.get() {
            Some(connection) => !connection.is_closed(),
            None => Arc::strong_count(slot) > 1,
        };
        let mut connections = self.0.connections.lock();
        if let Some(slot) = connections.get(peer).filter(|slot| in_use(slot)) {
            return Ok(Arc::clone(slot));
        }
        // A closed connection has given up its resources already; only its slot is left.
        connections.retain(|_, slot| in_use(slot));
        if connections.len() >= CONNECTIONS_MAX {
            return Err(TransportError::Busy);
        }
        Ok(Arc::clone(connections.entry(peer.clone()).or_default()))
    }

    #[cfg(test)]
    pub(crate) fn replace_connection(&self, peer: &Address, with: Arc<dyn Connection>) {
        self.0.connections.lock().insert(peer.clone(), Arc::new(with.into()));
    }

    pub(crate) fn register(&self, len: usize, owner: &str) -> Result<Region, RegisterError> {
        self.0.ledger.register(&*self.0.transport, len, owner)
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    /// For guards, which may be dropped on any thread.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.runtime.spawn(task);
    }
}

//! A transport with its connections: requests and replies between processes.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{runtime::Handle, time::timeout};

use crate::{
    Address, Ledger, LinkConfig, Memory, RegisterError, Service, TransportError, TransportKind,
    connections::Connections,
    ledger::Region,
    transport::{self, Connection, MESSAGE_BYTES_MAX, Setup, Transport},
};

/// Calls peers, and connects to them as needed. It stops when its last clone is dropped.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    transport: Transport,
    ledger: Ledger,
    loopback_only: bool,
    call_timeout: Duration,
    connections: Connections,
    runtime: Handle,
}

impl Link {
    /// Starts a link that makes calls and does not listen. Every link must be made inside a Tokio
    /// runtime.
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
        let link = Self::start(config, Some((address, service)), false, ledger)?;
        link.address().map(|address| (link, address))
    }

    pub(crate) fn start(
        config: &LinkConfig,
        listen: Option<(SocketAddr, Arc<dyn Service>)>,
        moves_blocks: bool,
        ledger: &Ledger,
    ) -> Result<Self, TransportError> {
        let kind = config.transport.unwrap_or_else(TransportKind::best_available);
        let allows_off_loopback = config.insecure || config.credentials.is_some();
        if !config.rail_hosts.is_empty() && kind != TransportKind::Tcp {
            let cause = "only tcp takes further hosts: on verbs, list several RDMA devices";
            return Err(TransportError::Unavailable(kind, cause.into()));
        }
        let mut listens_off_loopback = false;
        if let Some((main, _)) = &listen {
            let rails = config.rail_hosts.iter().map(|&host| SocketAddr::new(host, main.port()));
            for address in rails.chain([*main]).filter(|address| !address.ip().is_loopback()) {
                if address.ip().is_unspecified() {
                    return Err(TransportError::Unspecified);
                }
                if matches!(kind, TransportKind::Quic | TransportKind::Tcp) && !allows_off_loopback
                {
                    return Err(TransportError::OffLoopback(address));
                }
                listens_off_loopback = true;
            }
        }
        let loopback_only = !listens_off_loopback && !allows_off_loopback;
        let setup = Setup {
            listen,
            moves_blocks,
            loopback_only,
            config: config.clone(),
            ledger: ledger.clone(),
        };
        let transport = match &config.faults {
            Some(faults) => transport::faulty::start(kind, setup, faults)?,
            None => transport::start(kind, setup)?,
        };
        Ok(Self(Arc::new(Shared {
            transport,
            ledger: ledger.clone(),
            loopback_only,
            call_timeout: config.call_timeout,
            connections: Connections::default(),
            runtime: Handle::current(),
        })))
    }

    pub(crate) fn address(&self) -> Result<Address, TransportError> {
        self.0.transport.address.clone().ok_or(TransportError::Unspecified)
    }

    /// The transport in use.
    pub fn transport(&self) -> TransportKind {
        self.0.transport.registrar.kind()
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
        timeout(self.0.call_timeout.saturating_add(wait), connection.call(request)).await?
    }

    pub(crate) async fn connection(
        &self,
        peer: &Address,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        let Shared { transport, call_timeout, connections, .. } = &*self.0;
        let (ours, theirs) = (self.transport(), peer.transport());
        if ours != theirs {
            return Err(TransportError::Differs { ours, theirs });
        }
        if self.0.loopback_only && !peer.socket().ip().is_loopback() {
            return Err(TransportError::OffLoopback(peer.socket()));
        }
        let connect = async { timeout(*call_timeout, transport.connector.connect(peer)).await? };
        // The timeout is doubled because this caller may first wait for another caller's attempt.
        timeout(call_timeout.saturating_mul(2), connections.to(peer, connect)).await?
    }

    #[cfg(test)]
    pub(crate) fn replace_connection(&self, peer: &Address, with: Arc<dyn Connection>) {
        self.0.connections.replace(peer, with);
    }

    pub(crate) fn register(&self, len: usize, owner: &str) -> Result<Region, RegisterError> {
        self.0.ledger.register(&*self.0.transport.registrar, len, owner)
    }

    pub(crate) fn adopt(&self, memory: Memory, owner: &str) -> Result<Region, RegisterError> {
        self.0.ledger.adopt(&*self.0.transport.registrar, memory, owner)
    }

    pub(crate) fn call_timeout(&self) -> Duration {
        self.0.call_timeout
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    /// Drop guards spawn on this, since they may run on any thread.
    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }
}

//! A transport with its connections: requests and replies between processes.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::{runtime::Handle, time::timeout};

use crate::{
    Address, Credentials, Faults, Ledger, Memory, Record, RegisterError, Service, Ticket,
    TransferError, TransportError, TransportKind,
    connections::Connections,
    faults, lease,
    ledger::Region,
    transport::{self, Connection, MESSAGE_BYTES_MAX, Setup, Transport},
};

/// Which transport a link uses, and whom it may reach.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinkConfig {
    /// `None` picks UCX if its library loads, and else QUIC. A named transport never falls back.
    pub transport: Option<TransportKind>,
    /// Allows QUIC and TCP off loopback without credentials. Anyone can then connect, and TCP is
    /// not encrypted. Also lets a link that listens on loopback, or not at all, dial other hosts.
    pub insecure: bool,
    /// Turns on mutual TLS for QUIC and TCP, and allows all that `insecure` does. UCX and verbs do
    /// not encrypt or authenticate.
    pub credentials: Option<Credentials>,
    /// The timeout for connecting, and for a reply that needs no waiting: 5 s by default.
    pub call_timeout: Duration,
    /// For verbs, `DEVICE[:PORT[:GID_INDEX]]`. What is left open is chosen: the RoCE port that has
    /// the listening address, or else the first active one. UCX has `UCX_NET_DEVICES`.
    ///
    /// With several, separated by commas, reads spread over them and survive the loss of one. Each
    /// is paired with the peer's device at the same place in its list.
    pub rdma_device: Option<String>,
    /// For verbs: this process's rank on its host. Ranks take equally good ports in turn.
    pub rank: usize,
    /// For verbs: the traffic class, which on RoCE v2 is the IP header's byte of DSCP and ECN.
    pub rdma_traffic_class: u8,
    /// For verbs: the service level, from 0 to 15.
    pub rdma_service_level: u8,
    /// For verbs: the index of the partition key.
    pub rdma_pkey_index: u16,
    /// For a node on TCP: further addresses of this host to lend on, with the same port. Reads
    /// spread over them and survive the loss of one.
    pub rail_hosts: Vec<IpAddr>,
    /// The faults to inject. By default, none.
    pub faults: Option<Faults>,
}

impl Default for LinkConfig {
    fn default() -> Self {
        let call_timeout = Duration::from_secs(5);
        Self {
            transport: None,
            insecure: false,
            credentials: None,
            call_timeout,
            rdma_device: None,
            rank: 0,
            rdma_traffic_class: 0,
            rdma_service_level: 0,
            rdma_pkey_index: 0,
            rail_hosts: Vec::new(),
            faults: None,
        }
    }
}

/// Calls peers, and connects to them as needed. It stops when its last clone is dropped.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    transport: Box<dyn Transport>,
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
        let call_timeout = config.call_timeout;
        let setup = Setup {
            listen,
            moves_blocks,
            loopback_only,
            config: config.clone(),
            ledger: ledger.clone(),
        };
        let transport = match &config.faults {
            Some(faults) => faults::start(kind, setup, faults, call_timeout)?,
            None => transport::start(kind, setup)?,
        };
        Ok(Self(Arc::new(Shared {
            transport,
            ledger: ledger.clone(),
            loopback_only,
            call_timeout,
            connections: Connections::default(),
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
        timeout(self.0.call_timeout.saturating_add(wait), connection.call(request)).await?
    }

    /// Ends a lease, claimed or not. Releasing a lease that has already ended succeeds.
    pub async fn release(&self, ticket: &Ticket) -> Result<(), TransferError> {
        lease::release(self, ticket, None).await
    }

    /// The record of a ticket's transfer, if its reader has
    /// [left](crate::NodeConfig::report_to_lender) one with the lender.
    pub async fn record_of(&self, ticket: &Ticket) -> Result<Option<Record>, TransferError> {
        lease::record_of(self, ticket).await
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
        let connect = async { timeout(self.0.call_timeout, self.0.transport.connect(peer)).await? };
        // The timeout is doubled because this caller may first wait for another caller's attempt.
        timeout(self.0.call_timeout.saturating_mul(2), self.0.connections.to(peer, connect)).await?
    }

    #[cfg(test)]
    pub(crate) fn replace_connection(&self, peer: &Address, with: Arc<dyn Connection>) {
        self.0.connections.replace(peer, with);
    }

    pub(crate) fn register(&self, len: usize, owner: &str) -> Result<Region, RegisterError> {
        self.0.ledger.register(&*self.0.transport, len, owner)
    }

    pub(crate) fn adopt(&self, memory: Memory, owner: &str) -> Result<Region, RegisterError> {
        self.0.ledger.adopt(&*self.0.transport, memory, owner)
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

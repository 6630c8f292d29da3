//! QUIC: each call and each read is one stream, and the region's owner serves the reads.

mod client;
mod config;
mod server;

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use quinn::{Endpoint, VarInt};

use self::server::Server;
use super::{
    Address, Connection, Connector, Credentials, Failure, Setup, Transport, TransportError,
    TransportKind, tls,
};
use crate::{Ledger, registrar::Unpinned};

/// The first byte of a stream.
const CALL: u8 = 0;
const READ: u8 = 1;

/// Resets the stream of a request that is refused.
const REFUSED: VarInt = VarInt::from_u32(1);
const CLOSED: VarInt = VarInt::from_u32(0);

struct Quic {
    listener: Option<Endpoint>,
    /// The client sockets, by local address, so that dialling loopback binds only loopback.
    dialers: Mutex<HashMap<IpAddr, Endpoint>>,
    credentials: Option<Credentials>,
    ledger: Ledger,
}

pub(super) fn start(Setup { listen, config, ledger, .. }: Setup) -> Result<Transport, Failure> {
    let credentials = config.credentials;
    let (mut listener, mut address) = (None, None);
    if let Some((at, service)) = listen {
        let (tls, fingerprint) = match &credentials {
            // No certificate is pinned, but a random fingerprint makes the address change with each
            // restart.
            Some(credentials) => (credentials.server(), rand::random()),
            None => tls::self_signed().map(|(tls, fingerprint)| (tls.into(), fingerprint))?,
        };
        let cannot_listen = |error| format!("cannot listen on {at}: {error}");
        let endpoint = config::endpoint(at, Some(config::server(tls)?)).map_err(cannot_listen)?;
        let socket = endpoint.local_addr().map_err(cannot_listen)?;
        let server = Server { credentials: credentials.clone(), service, ledger: ledger.clone() };
        tokio::spawn(Arc::new(server).accept(endpoint.clone()));
        listener = Some(endpoint);
        let fingerprint = Some(fingerprint);
        address = Some(Address { transport: TransportKind::Quic, socket, fingerprint });
    }
    let connector = Box::new(Quic { listener, dialers: Mutex::default(), credentials, ledger });
    Ok(Transport { connector, registrar: Arc::new(Unpinned(TransportKind::Quic)), address })
}

impl Quic {
    fn dialer(&self, peer: SocketAddr) -> std::io::Result<Endpoint> {
        let local: IpAddr = match (peer.is_ipv4(), peer.ip().is_loopback()) {
            (true, true) => Ipv4Addr::LOCALHOST.into(),
            (true, false) => Ipv4Addr::UNSPECIFIED.into(),
            (false, true) => Ipv6Addr::LOCALHOST.into(),
            (false, false) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut dialers = self.dialers.lock();
        if let Some(endpoint) = dialers.get(&local) {
            return Ok(endpoint.clone());
        }
        let endpoint = config::endpoint((local, 0).into(), None)?;
        Ok(dialers.entry(local).or_insert(endpoint).clone())
    }
}

#[async_trait]
impl Connector for Quic {
    async fn connect(&self, peer: &Address) -> Result<Arc<dyn Connection>, TransportError> {
        let fingerprint = peer.fingerprint.ok_or(TransportError::BadAddress)?;
        let config = config::client(fingerprint, self.credentials.as_ref())
            .map_err(TransportError::connection)?;
        let connecting =
            self.dialer(peer.socket)?.connect_with(config, peer.socket, tls::SERVER_NAME);
        let connection = connecting.map_err(TransportError::connection)?.await;
        let connection = connection.map_err(tls::quic_error)?;
        Ok(Arc::new(client::Client::new(connection, &self.ledger)))
    }
}

impl Drop for Quic {
    fn drop(&mut self) {
        for endpoint in self.dialers.get_mut().values().chain(&self.listener) {
            endpoint.close(CLOSED, b"");
        }
    }
}

//! QUIC: each call and each read is one stream, and the region's owner serves the reads.

mod client;
mod config;
mod server;

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use quinn::{Endpoint, VarInt};

use super::{
    Address, Connection, Credentials, NoRegistration, Registrar, Registration, Setup, Transport,
    TransportError, TransportKind, tls,
};
use crate::{Ledger, memory::Memory};

/// The first byte of a stream.
const CALL: u8 = 0;
const READ: u8 = 1;

/// Resets the stream of a request that is refused.
const REFUSED: VarInt = VarInt::from_u32(1);
const CLOSED: VarInt = VarInt::from_u32(0);

pub(super) struct Quic {
    listener: Option<(Endpoint, Address)>,
    /// The client sockets, by local address, so that dialling loopback binds only loopback.
    dialers: Mutex<HashMap<IpAddr, Endpoint>>,
    credentials: Option<Credentials>,
    ledger: Ledger,
}

impl Quic {
    pub(super) fn start(setup: Setup) -> Result<Self, String> {
        let Setup { listen, config, ledger, .. } = setup;
        let credentials = config.credentials;
        let mut listener = None;
        if let Some((at, service)) = listen {
            let (server, fingerprint) =
                config::server(credentials.as_ref()).map_err(|error| error.to_string())?;
            let cannot_listen = |error| format!("cannot listen on {at}: {error}");
            let endpoint = config::endpoint(at, Some(server)).map_err(cannot_listen)?;
            let socket = endpoint.local_addr().map_err(cannot_listen)?;
            tokio::spawn(server::accept(endpoint.clone(), service, ledger.clone()));
            let address =
                Address { transport: TransportKind::Quic, socket, fingerprint: Some(fingerprint) };
            listener = Some((endpoint, address));
        }
        Ok(Self { listener, dialers: Mutex::default(), credentials, ledger })
    }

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

impl Registrar for Quic {
    fn kind(&self) -> TransportKind {
        TransportKind::Quic
    }

    fn register(&self, _: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        Ok(Box::new(NoRegistration))
    }
}

impl Transport for Quic {
    fn address(&self) -> Option<Address> {
        self.listener.as_ref().map(|(_, address)| address.clone())
    }

    fn connect<'a>(
        &'a self,
        peer: &'a Address,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>, TransportError>> {
        Box::pin(async move {
            let fingerprint = peer.fingerprint.ok_or(TransportError::BadAddress)?;
            let config = config::client(fingerprint, self.credentials.as_ref())
                .map_err(TransportError::connection)?;
            let dialer = self.dialer(peer.socket).map_err(TransportError::connection)?;
            let connecting = dialer.connect_with(config, peer.socket, tls::SERVER_NAME);
            let connection = connecting.map_err(TransportError::connection)?.await;
            let connection = connection.map_err(tls::quic_error)?;
            Ok(Arc::new(client::Client::new(connection, &self.ledger)) as Arc<dyn Connection>)
        })
    }
}

impl Drop for Quic {
    fn drop(&mut self) {
        let listener = self.listener.iter().map(|(endpoint, _)| endpoint);
        for endpoint in self.dialers.get_mut().values().chain(listener) {
            endpoint.close(CLOSED, b"");
        }
    }
}

//! QUIC's tuning.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use quinn::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
    VarInt,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};

use crate::{
    Credentials,
    transport::{
        Failure,
        address::Fingerprint,
        heartbeat::{HEARTBEAT_INTERVAL, MISSED_HEARTBEATS_MAX},
        tls::{self, Trust},
    },
};

const IDLE_TIMEOUT_MS: u32 = HEARTBEAT_INTERVAL.as_millis() as u32 * MISSED_HEARTBEATS_MAX;
/// The largest packet that MTU discovery tries. quinn sends ten packets in one 64 KiB datagram.
const PACKET_BYTES_MAX: u16 = 6400;
const STREAMS_MAX: u32 = 4096;
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;
const SOCKET_BUFFER: usize = 8 << 20;

pub(super) fn endpoint(at: SocketAddr, server: Option<ServerConfig>) -> io::Result<Endpoint> {
    let socket = std::net::UdpSocket::bind(at)?;
    // The kernel lowers both to its own limits.
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(PACKET_BYTES_MAX).map_err(io::Error::other)?;
    Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime))
}

fn transport(incoming_streams: u32) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(PACKET_BYTES_MAX);
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
        .keep_alive_interval(Some(HEARTBEAT_INTERVAL))
        .initial_rtt(Duration::from_millis(10))
        .mtu_discovery_config(Some(discovery))
        .max_concurrent_bidi_streams(incoming_streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(STREAM_WINDOW.into())
        .receive_window(CONNECTION_WINDOW.into())
        .send_window(CONNECTION_WINDOW.into());
    Arc::new(config)
}

pub(super) fn server(tls: Arc<rustls::ServerConfig>) -> Result<ServerConfig, Failure> {
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport(STREAMS_MAX));
    Ok(config)
}

/// Trusts the authority of `credentials`, or without them only the `expected` certificate.
pub(super) fn client(
    expected: Fingerprint,
    credentials: Option<&Credentials>,
) -> Result<ClientConfig, Failure> {
    let mut tls = match credentials {
        Some(credentials) => Arc::unwrap_or_clone(credentials.client()),
        None => tls::client(Trust::Pin(expected), None)?,
    };
    // All peers have one server name, so a session of one would be offered to the others.
    tls.resumption = rustls::client::Resumption::disabled();
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport(0));
    Ok(config)
}

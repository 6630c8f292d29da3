//! QUIC's tuning and its TLS. With credentials, TLS is mutual. Without them, the listener makes a
//! new certificate at each start, and its address holds the fingerprint.

use std::{error::Error, io, net::SocketAddr, sync::Arc, time::Duration};

use quinn::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
    VarInt,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use rustls::{
    CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{ParsedCertificate, WebPkiClientVerifier},
};

use super::Credentials;
use crate::transport::{
    address::Fingerprint,
    heartbeat::{HEARTBEAT_INTERVAL, MISSED_HEARTBEATS_MAX},
};

pub(super) const SERVER_NAME: &str = "kvtransfer";
/// Carries the version of the stream format.
const PROTOCOL: &[u8] = b"kvtransfer/1";

const IDLE_TIMEOUT_MS: u32 = HEARTBEAT_INTERVAL.as_millis() as u32 * MISSED_HEARTBEATS_MAX;
/// The largest packet that MTU discovery tries. quinn sends ten packets in one 64 KiB datagram.
const PACKET_BYTES_MAX: u16 = 6400;
const STREAMS_MAX: u32 = 4096;
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;
const SOCKET_BUFFER: usize = 8 << 20;

type Failure = Box<dyn Error + Send + Sync>;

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

#[allow(deprecated, reason = "the post-quantum provider would add a long C build")]
pub(super) fn provider() -> Arc<CryptoProvider> {
    let mut provider = crypto::ring::default_provider();
    // The fastest where the CPU has AES instructions, as servers do.
    provider.cipher_suites = vec![crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(provider)
}

fn fingerprint(certificate: &[u8]) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    fingerprint.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, certificate).as_ref());
    fingerprint
}

pub(super) fn server(
    credentials: Option<&Credentials>,
) -> Result<(ServerConfig, Fingerprint), Failure> {
    let builder = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    let (mut tls, fingerprint) = match credentials {
        Some(Credentials { identity, roots }) => {
            let clients =
                WebPkiClientVerifier::builder_with_provider(Arc::clone(roots), provider());
            let tls = builder.with_client_cert_verifier(clients.build()?);
            // No certificate is pinned, but a random fingerprint makes the address change with each
            // restart.
            (tls.with_cert_resolver(Arc::clone(identity) as _), rand::random())
        }
        None => {
            // rcgen's default, P-384, is far slower in ring, and each handshake would pay for it.
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let certificate =
                rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&key)?;
            let key = PrivatePkcs8KeyDer::from(key.serialize_der());
            let chain = vec![certificate.der().clone()];
            let tls = builder.with_no_client_auth().with_single_cert(chain, key.into())?;
            (tls, fingerprint(certificate.der()))
        }
    };
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport(STREAMS_MAX));
    Ok((config, fingerprint))
}

pub(super) fn client(
    expected: Fingerprint,
    credentials: Option<&Credentials>,
) -> Result<ClientConfig, Failure> {
    let provider = provider();
    let trust = credentials
        .map_or(Trust::Pin(expected), |credentials| Trust::Roots(Arc::clone(&credentials.roots)));
    let verifier = Verifier { trust, algorithms: provider.signature_verification_algorithms };
    let builder = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut tls = match credentials {
        Some(credentials) => {
            builder.with_client_cert_resolver(Arc::clone(&credentials.identity) as _)
        }
        None => builder.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport(0));
    Ok(config)
}

#[derive(Debug)]
enum Trust {
    /// Only the certificate with this fingerprint.
    Pin(Fingerprint),
    /// Any certificate that one of these authorities has signed.
    Roots(Arc<RootCertStore>),
}

/// Accepts a trusted certificate, from a server that proves it has the key.
#[derive(Debug)]
struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.trust {
            Trust::Pin(expected) if fingerprint(certificate) == *expected => {}
            Trust::Pin(_) => return Err(CertificateError::ApplicationVerificationFailure.into()),
            Trust::Roots(roots) => rustls::client::verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(certificate)?,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

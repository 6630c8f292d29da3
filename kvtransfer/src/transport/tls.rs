//! The TLS of QUIC and TCP. With credentials it is mutual. Without them, a QUIC listener makes a
//! new certificate at each start, and its address holds the fingerprint.

use std::{io, sync::Arc};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore,
    ServerConfig, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::{Failure, address::Fingerprint};
use crate::{TransportError, VersionMismatch};

pub(super) const SERVER_NAME: &str = "kvtransfer";
/// The ALPN name. It carries the version of the stream format.
const PROTOCOL: &[u8] = b"kvtransfer/1";

/// A chain of certificates, and the key of the first.
pub(super) type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

#[allow(deprecated, reason = "the post-quantum provider would add a long C build")]
pub(super) fn provider() -> Arc<CryptoProvider> {
    let mut provider = crypto::ring::default_provider();
    // The fastest where the CPU has AES instructions, as servers do.
    provider.cipher_suites = vec![crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(provider)
}

/// The error for an ALPN mismatch. TLS does not tell either side the other's protocol name.
fn other_protocol() -> TransportError {
    VersionMismatch::new("a different one", PROTOCOL.escape_ascii()).into()
}

/// Why a handshake on a TCP socket failed.
pub(super) fn tcp_error(error: io::Error) -> TransportError {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(
            rustls::Error::NoApplicationProtocol
            | rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol),
        ) => other_protocol(),
        _ => TransportError::connection(error),
    }
}

/// Why a QUIC handshake failed.
pub(super) fn quic_error(error: quinn::ConnectionError) -> TransportError {
    let alert = quinn::TransportErrorCode::crypto(AlertDescription::NoApplicationProtocol.into());
    match error {
        quinn::ConnectionError::TransportError(ours) if ours.code == alert => other_protocol(),
        quinn::ConnectionError::ConnectionClosed(theirs) if theirs.error_code == alert => {
            other_protocol()
        }
        error => TransportError::connection(error),
    }
}

fn fingerprint(certificate: &[u8]) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    fingerprint.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, certificate).as_ref());
    fingerprint
}

pub(super) fn server(
    clients: Arc<dyn ClientCertVerifier>,
    (chain, key): Identity,
) -> Result<ServerConfig, rustls::Error> {
    let mut tls = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key)?;
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    Ok(tls)
}

/// A server for any client, with a new certificate.
pub(super) fn self_signed() -> Result<(ServerConfig, Fingerprint), Failure> {
    // rcgen's default, P-384, is far slower in ring, and each handshake would pay for it.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&key)?;
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let identity = (vec![certificate.der().clone()], key.into());
    Ok((server(WebPkiClientVerifier::no_client_auth(), identity)?, fingerprint(certificate.der())))
}

pub(super) fn client(
    trust: Trust,
    identity: Option<Identity>,
) -> Result<ClientConfig, rustls::Error> {
    let provider = provider();
    let verifier = Verifier { trust, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut tls = match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
        None => builder.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    Ok(tls)
}

#[derive(Debug)]
pub(super) enum Trust {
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

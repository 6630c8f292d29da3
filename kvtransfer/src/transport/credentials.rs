//! The certificates with which the members of a cluster authenticate each other.

use std::{fmt, sync::Arc};

use parking_lot::RwLock;
use rustls::{
    DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme,
    client::{ResolvesClientCert, danger::HandshakeSignatureValid},
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{
        ClientHello, ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};

#[allow(deprecated, reason = "the post-quantum provider would add a long C build")]
pub(super) fn provider() -> Arc<CryptoProvider> {
    let mut provider = crypto::ring::default_provider();
    // The fastest where the CPU has AES instructions, as servers do.
    provider.cipher_suites = vec![crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(provider)
}

/// Why [`Credentials`] cannot be made. It holds none of the key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CredentialsError(String);

/// A certificate, and the authority whose certificates are accepted. With these, QUIC and TCP use
/// mutual TLS.
///
/// Names are not checked: whoever the authority has certified is a peer. So give the cluster an
/// authority of its own.
#[derive(Clone)]
pub struct Credentials {
    pub(super) current: Arc<Current>,
}

/// The certificates in use. Each handshake looks here, so that they can be renewed under a listener.
#[derive(Debug)]
pub(super) struct Current(RwLock<Certificates>);

#[derive(Clone, Debug)]
struct Certificates {
    identity: Arc<CertifiedKey>,
    roots: Arc<RootCertStore>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl Credentials {
    /// From the text of three PEM files. The certificate must be good for servers and for clients.
    pub fn from_pem(chain: &[u8], key: &[u8], authority: &[u8]) -> Result<Self, CredentialsError> {
        let missing = |kind| CredentialsError(format!("no {kind} in PEM was found"));
        let unusable =
            |error| CredentialsError(format!("the certificates cannot be used: {error}"));
        let certificates = |pem, kind| {
            let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
            all.ok().filter(|all| !all.is_empty()).ok_or_else(|| missing(kind))
        };
        let mut roots = RootCertStore::empty();
        for certificate in certificates(authority, "CA certificate")? {
            roots.add(certificate).map_err(unusable)?;
        }
        let key =
            PrivateKeyDer::from_pem_slice(key).map_err(|_| missing("unencrypted private key"))?;
        let chain = certificates(chain, "certificate")?;
        let identity = Arc::new(CertifiedKey::from_der(chain, key, &provider()).map_err(unusable)?);
        let roots = Arc::new(roots);
        let clients = WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), provider());
        let clients = clients.build().map_err(|_| missing("CA certificate"))?;
        let certificates = Certificates { identity, roots, clients };
        Ok(Self { current: Arc::new(Current(RwLock::new(certificates))) })
    }

    /// Renews these credentials and all their clones. Open connections stay, and new ones use the
    /// certificates of `newer`.
    pub fn replace(&self, newer: &Self) {
        let certificates = newer.current.0.read().clone();
        *self.current.0.write() = certificates;
    }
}

impl Current {
    pub(super) fn roots(&self) -> Arc<RootCertStore> {
        Arc::clone(&self.0.read().roots)
    }

    fn identity(&self) -> Arc<CertifiedKey> {
        Arc::clone(&self.0.read().identity)
    }

    fn clients(&self) -> Arc<dyn ClientCertVerifier> {
        Arc::clone(&self.0.read().clients)
    }
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.identity())
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.identity())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl ClientCertVerifier for Current {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.clients().verify_client_cert(certificate, intermediates, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.clients().verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.clients().verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.clients().supported_verify_schemes()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

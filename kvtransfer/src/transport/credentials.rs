//! The certificates with which the members of a cluster authenticate each other.

use std::{fmt, sync::Arc};

use parking_lot::RwLock;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use super::tls::{self, Trust};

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
pub struct Credentials(Arc<RwLock<Configs>>);

/// Each handshake reads these again, so that certificates can be renewed while a listener runs.
#[derive(Clone)]
struct Configs {
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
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
        let roots = Arc::new(roots);
        let clients =
            WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), tls::provider());
        let clients =
            clients.clear_root_hint_subjects().build().map_err(|_| missing("CA certificate"))?;
        let server = tls::server(clients, (chain.clone(), key.clone_key())).map_err(unusable)?;
        let client = tls::client(Trust::Roots(roots), Some((chain, key))).map_err(unusable)?;
        Ok(Self(Arc::new(RwLock::new(Configs { server: server.into(), client: client.into() }))))
    }

    /// Renews these credentials and all their clones. Open connections stay, and new ones use the
    /// certificates of `newer`.
    pub fn replace(&self, newer: &Self) {
        let configs = newer.0.read().clone();
        *self.0.write() = configs;
    }

    pub(super) fn server(&self) -> Arc<ServerConfig> {
        Arc::clone(&self.0.read().server)
    }

    pub(super) fn client(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.0.read().client)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

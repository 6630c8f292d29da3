//! The certificates with which the members of a cluster authenticate each other.

use std::{fmt, sync::Arc};

use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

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
    pub(super) identity: Arc<SingleCertAndKey>,
    pub(super) roots: Arc<RootCertStore>,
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
        let identity = CertifiedKey::from_der(chain, key, &super::tls::provider());
        Ok(Self { identity: Arc::new(identity.map_err(unusable)?.into()), roots: Arc::new(roots) })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

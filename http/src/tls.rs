//! TLS for listeners and for clients, from PEM.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use arc_swap::ArcSwap;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

pub(super) const HTTP2: &[u8] = b"h2";

/// Why TLS cannot be set up. No message holds any of a key.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// A file has nothing of the kind that is needed.
    #[error("no {0} in PEM was found")]
    Missing(&'static str),
    /// The name can be in no certificate.
    #[error("{0:?} is neither a DNS name nor an address")]
    Name(String),
    /// The parts do not work together.
    #[error("the certificate and the key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

/// A certificate and its key, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity {
    /// Its certificate, and then any intermediate ones.
    pub chain: Vec<u8>,
    /// Its private key.
    pub key: Vec<u8>,
}

impl Identity {
    fn parse(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), TlsError> {
        let key = PrivateKeyDer::from_pem_slice(&self.key);
        let key = key.map_err(|_| TlsError::Missing("unencrypted private key"))?;
        Ok((certificates(&self.chain, "certificate")?, key))
    }
}

fn certificates(pem: &[u8], kind: &'static str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or(TlsError::Missing(kind))
}

fn roots(pem: &[u8]) -> Result<Arc<RootCertStore>, TlsError> {
    let mut roots = RootCertStore::empty();
    certificates(pem, "CA certificate")?.into_iter().try_for_each(|root| roots.add(root))?;
    Ok(Arc::new(roots))
}

fn system_roots() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
}

#[allow(deprecated, reason = "the post-quantum provider would add a long C build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A listener's TLS settings. Clones share it, so that [`Self::replace`] reaches a running listener.
#[derive(Clone)]
pub struct ServerTls {
    config: Arc<ArcSwap<ServerConfig>>,
    is_mutual: bool,
}

impl ServerTls {
    /// With an `authority`, every route but a kubelet's needs a certificate that it has signed.
    pub fn new(identity: &Identity, authority: Option<&[u8]>) -> Result<Self, TlsError> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let builder = match authority {
            None => builder.with_no_client_auth(),
            Some(pem) => {
                // The handshake passes without a client certificate, since a kubelet's probe has none.
                let verifier = WebPkiClientVerifier::builder_with_provider(roots(pem)?, provider());
                let verifier = verifier.allow_unauthenticated().build();
                builder.with_client_cert_verifier(
                    verifier.map_err(|_| TlsError::Missing("CA certificate"))?,
                )
            }
        };
        let (chain, key) = identity.parse()?;
        let mut config = builder.with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP2.into(), b"http/1.1".into()];
        Ok(Self { config: Arc::new(ArcSwap::from_pointee(config)), is_mutual: authority.is_some() })
    }

    /// New connections get the certificate of `newer`.
    pub fn replace(&self, newer: &Self) {
        self.config.store(newer.config.load_full());
    }

    /// The connection, and whether its client may use every route.
    pub(super) async fn accept(
        &self,
        stream: TcpStream,
    ) -> io::Result<(server::TlsStream<TcpStream>, bool)> {
        let stream = TlsAcceptor::from(self.config.load_full()).accept(stream).await?;
        let is_admitted = !self.is_mutual || stream.get_ref().1.peer_certificates().is_some();
        Ok((stream, is_admitted))
    }
}

/// How `https://` servers are verified, and which client certificate they are sent.
#[derive(Clone)]
pub struct ClientTls {
    config: Arc<ArcSwap<ClientConfig>>,
    name: Option<ServerName<'static>>,
}

impl ClientTls {
    /// Trusts `authority`, or else the system's. Servers must have `name`, or else their URL's host.
    pub fn new(
        authority: Option<&[u8]>,
        identity: Option<&Identity>,
        name: Option<&str>,
    ) -> Result<Self, TlsError> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(authority.map_or_else(|| Ok(system_roots()), roots)?);
        let config = match identity.map(Identity::parse).transpose()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        let config = Arc::new(ArcSwap::from_pointee(config));
        Ok(Self { config, name: name.map(server_name).transpose()? })
    }

    /// New connections, of every clone, use the certificates of `newer`.
    pub fn replace(&self, newer: &Self) {
        self.config.store(newer.config.load_full());
    }

    pub(super) fn of_system() -> io::Result<&'static Self> {
        static SYSTEM: LazyLock<Result<ClientTls, TlsError>> =
            LazyLock::new(|| ClientTls::new(None, None, None));
        SYSTEM.as_ref().map_err(io::Error::other)
    }

    pub(super) async fn connect(
        &self,
        host: &str,
        stream: TcpStream,
        protocol: &[u8],
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let name = self.name.clone().map_or_else(|| server_name(host), Ok);
        let connector = TlsConnector::from(self.config.load_full());
        let connector = connector.with_alpn(vec![protocol.into()]);
        connector.connect(name.map_err(io::Error::other)?, stream).await
    }
}

fn server_name(name: &str) -> Result<ServerName<'static>, TlsError> {
    ServerName::try_from(name.trim_matches(['[', ']']).to_owned())
        .map_err(|_| TlsError::Name(name.into()))
}

//! The flags for certificates, and their files.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use kvgate_http::{ClientTls, Identity, ServerTls};
use kvgate_stored::Watch;
use kvtransfer::Credentials;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The certificates with which a cluster's gateways, shims and engines authenticate each other.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Security")]
pub(crate) struct ClusterFlags {
    /// This process's certificate, in PEM, for mutual TLS inside the cluster
    #[arg(long, value_name = "FILE", requires_all = ["cluster_key", "cluster_ca"])]
    cluster_cert: Option<PathBuf>,

    /// The private key of --cluster-cert
    #[arg(long, value_name = "FILE", requires = "cluster_cert")]
    cluster_key: Option<PathBuf>,

    /// The authority that signs the cluster's certificates [default for https:// workers: the
    /// system's]
    #[arg(long, value_name = "FILE")]
    cluster_ca: Option<PathBuf>,

    /// The name in the certificates of https:// workers [default: the host in each URL]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,

    /// Allow QUIC, TCP and gRPC off loopback without certificates, where anyone who reaches them can use
    /// them
    #[arg(long)]
    pub(crate) insecure: bool,
}

/// The loaded certificates, as settings for an HTTP server, an HTTP client and a `kvtransfer` link.
#[derive(Clone, Default)]
pub(crate) struct ClusterTls {
    pub(crate) server: Option<ServerTls>,
    pub(crate) client: Option<ClientTls>,
    pub(crate) link: Option<Credentials>,
}

impl ClusterTls {
    /// New connections get the certificates of `newer`.
    fn replace(&self, newer: &Self) {
        self.server.iter().zip(&newer.server).for_each(|(old, new)| old.replace(new));
        self.client.iter().zip(&newer.client).for_each(|(old, new)| old.replace(new));
        self.link.iter().zip(&newer.link).for_each(|(old, new)| old.replace(new));
    }
}

impl ClusterFlags {
    /// Reads the certificates, and from then on renews them whenever their files change.
    pub(crate) fn load(&self) -> anyhow::Result<ClusterTls> {
        let paths = [&self.cluster_cert, &self.cluster_key, &self.cluster_ca];
        let files = Watch::new(paths.into_iter().flatten().cloned());
        let tls = self.read_files()?;
        if !files.paths().is_empty() {
            tokio::spawn(self.clone().follow(files, tls.clone()));
        }
        Ok(tls)
    }

    async fn follow(self, mut files: Watch, tls: ClusterTls) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if files.poll() {
                match self.read_files().map(|newer| tls.replace(&newer)) {
                    Ok(()) => tracing::info!("the cluster's certificates are reloaded"),
                    Err(error) => tracing::error!("keeping the old certificates: {error:#}"),
                }
            }
        }
    }

    fn read_files(&self) -> anyhow::Result<ClusterTls> {
        let authority = self.cluster_ca.as_deref().map(read).transpose()?;
        let identity = identity(self.cluster_cert.as_deref(), self.cluster_key.as_deref())?;
        let authority = authority.as_deref();
        let name = self.cluster_name.as_deref();
        let mut tls = ClusterTls::default();
        let flags = "--cluster-cert, --cluster-key, --cluster-ca or --cluster-name";
        if authority.is_some() || name.is_some() {
            tls.client = Some(ClientTls::new(authority, identity.as_ref(), name).context(flags)?);
        }
        if let (Some(identity), Some(authority)) = (identity, authority) {
            tls.server = Some(ServerTls::new(&identity, Some(authority)).context(flags)?);
            tls.link = Some(
                Credentials::from_pem(&identity.chain, &identity.key, authority).context(flags)?,
            );
        }
        Ok(tls)
    }
}

pub(crate) fn identity(
    chain: Option<&Path>,
    key: Option<&Path>,
) -> anyhow::Result<Option<Identity>> {
    chain
        .zip(key)
        .map(|(chain, key)| Ok(Identity { chain: read(chain)?, key: read(key)? }))
        .transpose()
}

/// TLS settings for a client that trusts `authority` and has no certificate of its own.
pub(crate) fn trusting(authority: &Path) -> anyhow::Result<ClientTls> {
    Ok(ClientTls::new(Some(&read(authority)?), None, None)?)
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(kvgate_stored::decode(&bytes).map_or(bytes, String::into_bytes))
}

/// A throwaway certificate, for clients that insist on TLS and verify nothing.
pub(crate) fn self_signed() -> anyhow::Result<ServerTls> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["kvgate".to_owned()])?.self_signed(&key)?;
    let identity = Identity { chain: certificate.pem().into(), key: key.serialize_pem().into() };
    Ok(ServerTls::new(&identity, None)?)
}

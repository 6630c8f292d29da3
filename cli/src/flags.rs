//! Values and flags that several commands share.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use clap::ValueEnum;
pub(crate) use kvgate_gateway::flags::{dialects, policies};
use kvgate_http::Key;
pub(crate) use kvgate_stored::values::{
    count, count_or_zero, count_u64, host, number, size, time, time_or_zero,
};
use kvtransfer::{FaultPlan, FaultSite, Faults, LinkConfig, TransportKind, Verify};
use tracing::level_filters::LevelFilter;

use crate::tls::{ClusterFlags, ClusterTls};

/// `HOST:PORT`.
pub(crate) fn socket(text: &str) -> Result<SocketAddr, String> {
    let (name, port) = text.trim().rsplit_once(':').ok_or("expected HOST:PORT")?;
    Ok((host(name)?, port.parse().map_err(|_| "expected a port after the colon")?).into())
}

/// Parses a secret. This is not a `value_parser`, because clap prints the values that it rejects.
pub(crate) fn key(flag: &str, text: Option<&str>) -> anyhow::Result<Option<Key>> {
    text.filter(|text| !text.is_empty()).map(str::parse).transpose().context(flag.to_owned())
}

/// Also accepts Python's names for levels, as vllm-router does.
pub(crate) fn log_level(text: &str) -> Result<LevelFilter, String> {
    match &*text.to_lowercase() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        _ => text.parse().map_err(|_| "expected off, error, warn, info or debug".into()),
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Transport {
    /// UCX if its library loads, and else QUIC
    Auto,
    /// InfiniBand, RoCE, shared memory or TCP, through libucp
    Ucx,
    /// InfiniBand or RoCE, through libibverbs alone
    Verbs,
    /// Encrypted, over UDP
    Quic,
    /// Several TCP connections; with the cluster's certificate, mutual TLS
    Tcp,
}

impl Transport {
    pub(crate) fn resolve(self) -> TransportKind {
        match self {
            Self::Auto => TransportKind::best_available(),
            Self::Ucx => TransportKind::Ucx,
            Self::Verbs => TransportKind::Verbs,
            Self::Quic => TransportKind::Quic,
            Self::Tcp => TransportKind::Tcp,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Verification {
    /// The lender confirms that it held the blocks throughout
    Lease,
    /// The lender confirms, and the blocks' checksum also matches
    Checksum,
}

impl From<Verification> for Verify {
    fn from(verification: Verification) -> Self {
        if verification == Verification::Lease { Self::Lease } else { Self::Checksum }
    }
}

/// Where a `kvtransfer` link listens.
#[derive(clap::Args)]
#[command(next_help_heading = "Transport")]
pub(crate) struct LinkFlags {
    /// What carries KV blocks and offers
    #[arg(long, default_value = "auto")]
    transport: Transport,

    /// This machine's address, at which peers reach the transport. It cannot be 0.0.0.0
    #[arg(long, default_value = "127.0.0.1", value_name = "HOST", value_parser = host)]
    transport_host: IpAddr,

    /// The transport's port; 0 takes a free one
    #[arg(long, default_value_t = 0, value_name = "PORT")]
    transport_port: u16,

    #[command(flatten)]
    dial: DialFlags,
}

/// The flags of every `kvtransfer` link, whether it listens or only connects.
#[derive(clap::Args)]
#[command(next_help_heading = "Transport")]
pub(crate) struct DialFlags {
    /// The device for verbs. Give several, separated by commas, to spread reads over them [default: the one with
    /// --transport-host's address, or else the first]
    #[arg(long, value_name = "DEVICE[:PORT[:GID_INDEX]]")]
    pub(crate) rdma_device: Option<String>,

    /// The traffic class for verbs; on RoCE v2, the DSCP times four
    #[arg(long, default_value_t = 0, value_name = "N")]
    rdma_traffic_class: u8,

    /// The service level for verbs
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = clap::value_parser!(u8).range(..16))]
    rdma_service_level: u8,

    /// The index of the partition key for verbs
    #[arg(long, default_value_t = 0, value_name = "N")]
    rdma_pkey_index: u16,

    /// How long the transport waits for a connection, or for the answer to a message
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = time)]
    pub(crate) transport_timeout: Duration,

    /// Inject the faults of this TOML file, and follow its changes
    #[arg(long, value_name = "PLAN", value_parser = fault_plan)]
    pub(crate) faults: Option<(PathBuf, FaultPlan)>,

    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

fn fault_plan(path: &str) -> Result<(PathBuf, FaultPlan), kvtransfer::PlanError> {
    Ok((path.into(), FaultPlan::read_file(path.as_ref())?.parse()?))
}

impl DialFlags {
    /// `sites` says which faults of a plan are meant for this process.
    pub(crate) fn config(&self, sites: &[FaultSite]) -> anyhow::Result<(LinkConfig, ClusterTls)> {
        let mut config = LinkConfig::default();
        let tls = self.cluster.load()?;
        config.insecure = self.cluster.insecure;
        config.call_timeout = self.transport_timeout;
        config.credentials.clone_from(&tls.link);
        config.rdma_device.clone_from(&self.rdma_device);
        config.rdma_traffic_class = self.rdma_traffic_class;
        config.rdma_service_level = self.rdma_service_level;
        config.rdma_pkey_index = self.rdma_pkey_index;
        if let Some((path, plan)) = &self.faults {
            tracing::warn!(plan = %path.display(), "faults are being injected");
            let faults = config.faults.insert(Faults::new(sites));
            tokio::spawn(faults.follow(path.clone(), plan));
        }
        Ok((config, tls))
    }
}

impl LinkFlags {
    pub(crate) fn config(&self, sites: &[FaultSite]) -> anyhow::Result<(LinkConfig, ClusterTls)> {
        let (mut config, tls) = self.dial.config(sites)?;
        config.transport = Some(self.transport.resolve());
        Ok((config, tls))
    }

    pub(crate) fn address(&self) -> SocketAddr {
        (self.transport_host, self.transport_port).into()
    }
}

//! The flags and the wiring that `bench fabric` and `bench transfer` share.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use kvgate_benches::fabric::{
    self, Agent, AgentConfig, FleetConfig, Point, Prompt, Shape, Workload,
};
use kvgate_http::Listener;
use kvgate_ucx::Library;
use kvtransfer::{FaultSite, MemoryKind, TransportKind};
use serde::Serialize;

use crate::{
    flags::{self, DialFlags, Verification},
    output, report_file, service,
    tls::ClusterTls,
};

const DEFAULT_ROUND_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Transport {
    /// UCX if its library loads, and else QUIC
    Auto,
    Ucx,
    Verbs,
    Quic,
    Tcp,
    /// Stock NIXL, in the Python of --python
    Nixl,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Memory {
    Host,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CacheType {
    /// Two bytes for each value
    Auto,
    Fp8,
}

#[derive(clap::Args)]
pub(super) struct TransportFlags {
    /// What carries the blocks
    #[arg(long, default_value = "auto")]
    transport: Transport,

    /// The size of a block. Give several, separated by commas, to compare them
    #[arg(long, default_value = "32KiB", value_name = "SIZE", value_delimiter = ',', value_parser = flags::size)]
    block_size: Vec<usize>,

    /// The blocks in one transfer [default: as many as make 64 MiB in one round]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    blocks: Option<usize>,

    /// How many transfers run at once in each round. Give several to compare them
    #[arg(long, default_value = "1", value_name = "N", value_delimiter = ',', value_parser = flags::count)]
    concurrency: Vec<usize>,

    /// How many new peers connect, fetch a block and leave during each round
    #[arg(long, default_value = "0", value_name = "N", value_parser = flags::count_or_zero)]
    churn: usize,

    /// The size of the pool that blocks are drawn from; with --listen, the most that is allowed
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = flags::size)]
    pool: usize,

    /// How each transfer is verified. NIXL and GPU memory have no checksums
    #[arg(long, default_value = "checksum")]
    verify: Verification,

    /// How many rounds are timed
    #[arg(long, default_value = "15", value_name = "N", value_parser = flags::count)]
    pub(super) rounds: usize,

    /// Soak for this long in place of --rounds: errors are counted, and the run goes on
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    pub(super) duration: Option<Duration>,

    /// Where the blocks are. GPU memory needs torch, and with --transport ucx also the kvtransfer package
    #[arg(long, default_value = "host")]
    memory: Memory,

    /// The Python that has NIXL or torch, on this machine
    #[arg(long, default_value = "python3", value_name = "PROGRAM")]
    python: PathBuf,

    /// With --transport tcp, further addresses of the lender's machine. Reads spread over them
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = flags::host)]
    pub(super) transport_rail: Vec<IpAddr>,

    /// Draw the runs in this SVG file
    #[arg(long, value_name = "FILE", conflicts_with = "listen")]
    plot: Option<PathBuf>,

    /// Print one JSON object: the run, or for a sweep its `runs`
    #[arg(long, conflicts_with = "listen")]
    json: bool,

    #[command(flatten)]
    model: ModelFlags,

    #[command(flatten)]
    pub(super) dial: DialFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Shape from a model")]
struct ModelFlags {
    /// A model's config.json, or its folder. Each round then moves one prompt's KV cache, divided as vLLM would divide it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["block_size", "blocks", "concurrency"])]
    model: Option<PathBuf>,

    /// The tensor-parallel size of prefill
    #[arg(long, default_value = "1", value_name = "N", value_parser = flags::count, requires = "model")]
    prefill_tp: usize,

    /// The tensor-parallel size of decode
    #[arg(long, default_value = "1", value_name = "N", value_parser = flags::count, requires = "model")]
    decode_tp: usize,

    /// The tokens in a block
    #[arg(long, default_value = "16", value_name = "N", value_parser = flags::count, requires = "model")]
    block_tokens: usize,

    /// The length of the prompt
    #[arg(long, default_value = "1024", value_name = "N", value_parser = flags::count, requires = "model")]
    prompt_tokens: usize,

    /// The data type of the KV cache
    #[arg(long, default_value = "auto", value_name = "TYPE", requires = "model")]
    kv_cache_dtype: CacheType,
}

impl TransportFlags {
    /// `None` stands for `auto`.
    fn transport(&self) -> Option<TransportKind> {
        match self.transport {
            Transport::Auto => None,
            Transport::Ucx => Some(TransportKind::Ucx),
            Transport::Verbs => Some(TransportKind::Verbs),
            Transport::Quic => Some(TransportKind::Quic),
            Transport::Tcp => Some(TransportKind::Tcp),
            Transport::Nixl => Some(TransportKind::Nixl),
        }
    }

    fn shapes(&self) -> anyhow::Result<Vec<Shape>> {
        if let Some(path) = &self.model.model {
            let prompt = Prompt {
                tokens: self.model.prompt_tokens,
                block_tokens: self.model.block_tokens,
                prefill_ranks: self.model.prefill_tp,
                decode_ranks: self.model.decode_tp,
                is_fp8: self.model.kv_cache_dtype == CacheType::Fp8,
            };
            return Ok(vec![prompt.shape(path).with_context(|| path.display().to_string())?]);
        }
        let shape = |block_size: usize, concurrency: usize| {
            let blocks = (DEFAULT_ROUND_BYTES / block_size / concurrency).max(1);
            Shape { block_size, blocks: self.blocks.unwrap_or(blocks), concurrency }
        };
        let of_size = |&size| self.concurrency.iter().map(move |&at_once| shape(size, at_once));
        Ok(self.block_size.iter().flat_map(of_size).collect())
    }

    /// The runs of the sweep.
    pub(super) fn workloads(&self) -> anyhow::Result<Vec<Workload>> {
        let is_on_host = self.memory == Memory::Host;
        let workload = |shape| {
            let workload = Workload {
                transport: self.transport(),
                memory: if is_on_host { MemoryKind::Host } else { MemoryKind::Cuda },
                shape,
                churn: self.churn,
                pool_bytes: self.pool,
                checksums: is_on_host && self.verify == Verification::Checksum,
            };
            workload.check()?;
            Ok(workload)
        };
        self.shapes()?.into_iter().map(workload).collect()
    }

    /// An agent whose transport listens on `host`. It injects the plan's faults for `sites`.
    pub(super) fn agent(
        &self,
        host: Option<IpAddr>,
        sites: &[FaultSite],
    ) -> anyhow::Result<(Arc<Agent>, ClusterTls)> {
        let (mut link, tls) = self.dial.config(sites)?;
        link.transport = self.transport();
        if sites.contains(&FaultSite::Prefill) {
            link.rail_hosts.clone_from(&self.transport_rail);
        }
        let config = AgentConfig {
            link,
            host: host.filter(|host| !host.is_unspecified()),
            pool_bytes_max: self.pool,
            tls: tls.client.clone(),
            python: self.python.clone(),
            ucx_version: || Some(Library::load().ok()?.version().to_string()),
        };
        Ok((Agent::new(config), tls))
    }

    pub(super) fn fleet(&self, tls: &ClusterTls) -> FleetConfig {
        service::raise_descriptor_limit();
        let (tls, timeout) = (tls.client.clone(), self.dial.transport_timeout);
        FleetConfig { tls, timeout, soak: self.duration, faults: None }
    }

    /// Off loopback, the connection to an agent needs the cluster's certificates or `--insecure`.
    pub(super) fn check_reach(&self, address: SocketAddr, tls: &ClusterTls) -> anyhow::Result<()> {
        ensure!(
            address.ip().is_loopback() || self.dial.cluster.insecure || tls.server.is_some(),
            "{address} is not on loopback: give --cluster-cert, or allow it with --insecure"
        );
        Ok(())
    }

    pub(super) fn listen(&self, address: SocketAddr, tls: &ClusterTls) -> anyhow::Result<Listener> {
        self.check_reach(address, tls)?;
        service::bind(address, "--listen")
    }

    pub(super) fn check_plot_writable(&self) -> anyhow::Result<()> {
        report_file::check_writable("--plot", self.plot.as_deref())
    }

    /// Prints the runs, as JSON or as `text` renders them, and draws their plot.
    pub(super) fn print(
        &self,
        runs: &[impl Serialize],
        points: &[Point],
        text: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        match runs {
            [run] if self.json => output::line(serde_json::to_string(run)?),
            _ if self.json => output::line(serde_json::json!({"version": 1, "runs": runs})),
            _ => output::line(output::printable(&text())),
        }
        self.plot.iter().try_for_each(|path| report_file::write(path, &fabric::plot(points)?))
    }
}

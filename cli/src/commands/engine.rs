//! `kvgate engine`.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::Context;
use clap::ValueEnum;
use kvgate_engine::{Config, Engine, Limits, Role, SimConfig, Source, download};
use kvtransfer::{FaultSite, LinkConfig, NodeConfig};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::{
    flags::{self, LinkFlags, Verification},
    output,
    service::{self, Signals},
    telemetry,
};

pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnFailure {
    /// Compute the prompt here
    Recompute,
    /// Answer 500
    Fail,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which legs of a split request to take. Every role also serves whole requests
    #[arg(long, default_value = "both")]
    role: Role,

    /// Where to listen for HTTP
    #[arg(long, default_value = "127.0.0.1", value_parser = flags::host)]
    host: IpAddr,

    /// The HTTP port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,

    /// A Llama model: its name on Hugging Face's hub, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,

    /// The model's name in requests [default: as given to --model, or "sim"]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,

    /// The size of the KV pool [default: 512MiB, or 64MiB with --sim]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    pool: Option<usize>,

    #[command(flatten)]
    limits: Limits,

    /// How long lent blocks wait for their claim, and then for each renewal
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = flags::time)]
    kv_lease: Duration,

    /// How long the read of one transfer may take
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = flags::time)]
    kv_read_timeout: Duration,

    /// Divide each transfer among this many readers of one lease, to simulate unequal tensor parallelism. Set it on both sides
    #[arg(long, default_value = "1", value_name = "N", value_parser = flags::count)]
    kv_readers: usize,

    /// How a transfer is verified before the model sees its blocks
    #[arg(long, default_value = "checksum")]
    verify: Verification,

    /// What to do when a transfer fails
    #[arg(long, default_value = "recompute", value_name = "ACTION")]
    on_transfer_failure: OnFailure,

    /// Require this bearer token on every route but /health and /metrics
    #[arg(long, env = "KVGATE_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,

    /// Leak this much each second, up to 1 GiB, to try out an audit or a drain
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    leak: Option<usize>,

    #[command(flatten)]
    sim: SimFlags,

    #[command(flatten)]
    link: LinkFlags,

    /// With --transport tcp, further addresses of this machine to lend on. Reads spread over them
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = flags::host, help_heading = "Transport")]
    transport_rail: Vec<IpAddr>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Simulation")]
struct SimFlags {
    /// Run a fast stand-in for a model, whose answer changes with any wrong KV byte
    #[arg(long, conflicts_with = "model")]
    sim: bool,

    #[command(flatten)]
    config: SimConfig,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let metrics = telemetry::start_metrics()?;
    let sites: &[_] = match args.role {
        Role::Prefill => &[FaultSite::Prefill],
        Role::Decode => &[FaultSite::Decode],
        Role::Both => &[FaultSite::Prefill, FaultSite::Decode],
    };
    let (link, tls) = args.link.config(sites)?;
    let listener = service::bind((args.host, args.port).into(), "--port")?.with_tls(tls.server);
    if let Some(rate) = args.leak {
        tokio::spawn(crate::leak::leak_steadily(rate));
    }
    let config = args.config(link).await?;
    let engine = spawn_blocking(|| Engine::start(config)).await??;
    tokio::spawn(engine.ledger().serve().context("cannot serve the ledger on its local socket")?);

    let signals = Signals::catch()?;
    let stop = CancellationToken::new();
    service::announce(format_args!("the engine, on {},", engine.transport()), &listener.origin());
    signals.drain(engine.serve(listener, metrics, stop.clone()), stop, GRACE).await;
    Ok(())
}

impl Args {
    async fn config(self, link: LinkConfig) -> anyhow::Result<Config> {
        let (source, name, pool_bytes) = if self.sim.sim {
            (Source::Sim(self.sim.config), "sim".to_owned(), 64 << 20)
        } else {
            (Source::Folder(fetch_model(self.model.clone()).await?), self.model, 512 << 20)
        };
        let mut node = NodeConfig::default();
        node.link = link;
        node.link.rail_hosts = self.transport_rail;
        node.listen = self.link.address();
        node.read_timeout = self.kv_read_timeout;
        // An error reply has no record of its transfer, so the gateway asks the lender.
        node.report_to_lender = self.on_transfer_failure == OnFailure::Fail;
        node.lease_ttl = self.kv_lease;
        node.verify = self.verify.into();
        Ok(Config {
            role: self.role,
            source,
            served_name: self.served_model_name.unwrap_or(name),
            pool_bytes: self.pool.unwrap_or(pool_bytes) as u64,
            limits: self.limits,
            kv_readers: self.kv_readers,
            recompute: self.on_transfer_failure == OnFailure::Recompute,
            api_key: flags::key("--api-key", self.api_key.as_deref())?,
            node,
        })
    }
}

/// The model's folder, after a download with a progress bar if it is not here yet.
pub(crate) async fn fetch_model(model: String) -> anyhow::Result<PathBuf> {
    let located = spawn_blocking(move || {
        let mut bar = None;
        download::locate(&model, &mut |file, done, size| {
            let bar = bar.get_or_insert_with(|| {
                output::note(format_args!("Fetching {model}"));
                output::progress(0, "{binary_bytes} of {binary_total_bytes}")
            });
            bar.set_message(file.to_owned());
            bar.set_length(size.unwrap_or(done));
            bar.set_position(done);
        })
    });
    located.await?.map_err(|error| anyhow::anyhow!("{error}\nTo run without a model, add --sim."))
}

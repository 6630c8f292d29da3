//! `kvgate bench transfer`.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Stdio,
};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use kvgate_benches::{
    child,
    transfer::{self, Config, ControlChannel, ProcessConfig, Report},
};
use kvtransfer::FaultSite;
use tokio::net::{TcpListener, TcpStream, unix::pipe};

use crate::{
    flags::{self, DialFlags, Transport, Verification},
    output,
};

const DEFAULT_TRANSFER_BYTES: usize = 64 << 20;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What carries the blocks
    #[arg(long, default_value = "auto")]
    transport: Transport,

    /// The size of a block. Several, with commas between, are swept
    #[arg(long, default_value = "32KiB", value_name = "SIZE", value_delimiter = ',', value_parser = flags::size)]
    block_size: Vec<usize>,

    /// The blocks in one transfer [default: as many as make 64 MiB in one round]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    blocks: Option<usize>,

    /// The transfers in one round, which run at once. Several are swept
    #[arg(long, default_value = "1", value_name = "N", value_delimiter = ',', value_parser = flags::count)]
    concurrency: Vec<usize>,

    /// The new peers that connect, fetch a block and leave, during each round
    #[arg(long, default_value = "0", value_name = "N", value_parser = flags::count_or_zero)]
    churn: usize,

    /// The size of the pool that blocks are drawn from; with --listen, the most that is allowed
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = flags::size)]
    pool: usize,

    /// What each transfer must pass
    #[arg(long, default_value = "checksum")]
    verify: Verification,

    /// The timed rounds
    #[arg(long, default_value = "15", value_name = "N", value_parser = flags::count)]
    rounds: usize,

    /// Only lend, to one reader that connects to this address of this host, and then exit
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::socket, conflicts_with_all = ["connect", "json", "plot"])]
    listen: Option<SocketAddr>,

    /// Read from a lender that was started with --listen, and not from a child process
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::socket)]
    connect: Option<SocketAddr>,

    /// With --transport tcp, further addresses of the lender's machine. Reads spread over them
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = flags::host, conflicts_with = "connect")]
    transport_rail: Vec<IpAddr>,

    /// Draw the runs in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    /// Print one JSON object: the run, or for a sweep its `runs`
    #[arg(long)]
    json: bool,

    /// Be the child process that lends
    #[arg(long, hide = true)]
    hold: bool,

    #[command(flatten)]
    dial: DialFlags,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    for address in args.listen.iter().chain(&args.connect) {
        let is_allowed = address.ip().is_loopback() || args.dial.cluster.insecure;
        ensure!(is_allowed, "{address} is not on loopback: allow it with --insecure");
    }
    if args.hold || args.listen.is_some() {
        return args.lend().await;
    }
    let configs = args.configs()?;
    let mut lender = None;
    let (mut pipe, own_host) = match args.connect {
        Some(address) => {
            let socket = TcpStream::connect(address).await;
            control_channel(socket.with_context(|| format!("no lender at {address}"))?)?
        }
        None => {
            let mut command = child::kvgate(std::env::current_exe()?, &[]);
            command.args(std::env::args_os().skip(1)).arg("--hold");
            let child =
                lender.insert(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
            let pipes = child.stdout.take().zip(child.stdin.take()).context("no pipes")?;
            (ControlChannel::new(pipes.0, pipes.1), LOOPBACK)
        }
    };
    let host = args.host(FaultSite::Decode, own_host)?;
    let mut runs = Vec::new();
    let bar = output::progress((args.rounds * configs.len()) as u64, "{pos} of {len} rounds");
    for config in &configs {
        runs.push(transfer::measure(config, &host, &mut pipe, || bar.inc(1)).await?);
    }
    drop(bar);
    if let Some(mut lender) = lender {
        lender.kill().await?;
    }
    args.report(&runs)
}

/// Returns the control channel over `socket`, and this host's address as the peer sees it.
fn control_channel(socket: TcpStream) -> std::io::Result<(ControlChannel, IpAddr)> {
    socket.set_nodelay(true)?;
    let own = socket.local_addr()?.ip().to_canonical();
    let (input, output) = socket.into_split();
    Ok((ControlChannel::new(input, output), own))
}

impl Args {
    fn host(&self, site: FaultSite, host: IpAddr) -> anyhow::Result<ProcessConfig> {
        let (mut link, _) = self.dial.config(&[site])?;
        if site == FaultSite::Prefill {
            link.rail_hosts.clone_from(&self.transport_rail);
        }
        Ok(ProcessConfig { link, listen: (host, 0).into(), budget_bytes: self.pool as u64 })
    }

    fn configs(&self) -> Result<Vec<Config>, transfer::BenchError> {
        let config = |block_size: usize, concurrency: usize| Config {
            transport: self.transport.resolve(),
            block_size,
            blocks: self
                .blocks
                .unwrap_or((DEFAULT_TRANSFER_BYTES / block_size / concurrency).max(1)),
            concurrency,
            churn: self.churn,
            pool_bytes: self.pool,
            checksums: self.verify == Verification::Checksum,
            rounds: self.rounds,
        };
        let of_size = |&size| self.concurrency.iter().map(move |&at_once| config(size, at_once));
        self.block_size
            .iter()
            .flat_map(of_size)
            .map(|config| config.check().map(|()| config))
            .collect()
    }

    async fn lend(&self) -> anyhow::Result<()> {
        let (pipe, own_host) = match self.listen {
            Some(address) => {
                let listener = TcpListener::bind(address).await;
                let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
                output::line(format_args!("waiting for a reader on {}", listener.local_addr()?));
                control_channel(listener.accept().await?.0)?
            }
            None => {
                let commands = pipe::Receiver::from_owned_fd(rustix::io::dup(std::io::stdin())?)?;
                let replies = pipe::Sender::from_file(output::results()?)?;
                (ControlChannel::new(commands, replies), LOOPBACK)
            }
        };
        Ok(transfer::run_lender(&self.host(FaultSite::Prefill, own_host)?, pipe).await?)
    }

    fn report(&self, runs: &[Report]) -> anyhow::Result<()> {
        match runs {
            [run] if self.json => output::line(serde_json::to_string(run)?),
            _ if self.json => output::line(serde_json::json!({"version": 1, "runs": runs})),
            _ => print_table(runs),
        }
        if let Some(path) = &self.plot {
            std::fs::write(path, transfer::plot(runs)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        ensure!(runs.iter().all(|run| run.verified), "some bytes arrived wrong");
        ensure!(runs.iter().all(|run| run.leaked == 0), "the lender kept leases or endpoints");
        Ok(())
    }
}

fn print_table(runs: &[Report]) {
    let Some(Report { transport, lane, verify, .. }) = runs.first() else { return };
    output::line(format_args!("Over {transport}, lane {lane}, verified by {verify}"));
    output::line("    block  blocks  at once   GB/s  CPU s/GB  p50 ms  p99 ms   idle  bytes");
    for run in runs {
        let Report { blocks, concurrency, gb_per_s, cpu_s_per_gb, latency_ms, .. } = run;
        let size = ByteSize(run.block_size as u64).to_string();
        let idle = run.idle_cores * 100.0;
        output::line(format_args!(
            "{size:>9}{blocks:>8}{concurrency:>9}{gb_per_s:>7.2}{cpu_s_per_gb:>10.2}{:>8.1}{:>8.1}{idle:>6.1}%  {}",
            latency_ms.p50,
            latency_ms.p99,
            if run.verified { "right" } else { "WRONG" },
        ));
    }
    let churned: u64 = runs.iter().map(|run| run.peers_churned as u64).sum();
    let leaked: u64 = runs.iter().map(|run| run.leaked).sum();
    if churned + leaked > 0 {
        output::line(format_args!(
            "{churned} peers came and went, and left {leaked} leases or endpoints"
        ));
    }
}

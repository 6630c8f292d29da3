//! `kvgate bench transfer`: a fleet of two agents, of which this process is the reader.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use kvgate_benches::{
    child::{self, Service},
    fabric::{self, Fleet, Flow, Member, PairReport, Shape},
};
use kvgate_http::Origin;
use kvgate_scheduler::Role;
use kvtransfer::{FaultSite, TransportKind};
use tokio_util::sync::CancellationToken;

use super::transport::TransportFlags;
use crate::{flags, output, service, tls::ClusterTls};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Be the lender: wait at this address for one reader, and exit after its run
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::socket, conflicts_with = "connect")]
    listen: Option<SocketAddr>,

    /// Read from a lender that was started with --listen, and not from a child process
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::socket, conflicts_with = "transport_rail")]
    connect: Option<SocketAddr>,

    /// Be the child process that lends
    #[arg(long, hide = true)]
    hold: bool,

    #[command(flatten)]
    transport: TransportFlags,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(address) = args.listen.or(args.hold.then(|| (Ipv4Addr::LOCALHOST, 0).into())) {
        return args.lend(address).await;
    }
    let flags = &args.transport;
    let workloads = flags.workloads()?;
    flags.check_plot_writable()?;
    let (reader, tls) = flags.agent(None, &[FaultSite::Decode])?;
    let (lender, own_host, _child) = match args.connect {
        Some(address) => {
            flags.check_reach(address, &tls)?;
            let own = own_address(address).with_context(|| format!("no route to {address}"))?;
            (Origin::from(address).with_tls(args.has_tls(address, &tls)), own, None)
        }
        None => {
            let mut command = child::kvgate(std::env::current_exe()?, &[]);
            command.args(std::env::args_os().skip(1)).arg("--hold");
            let lender = Service::start(&mut command).await?.context("the lender did not start")?;
            (lender.url, Ipv4Addr::LOCALHOST.into(), Some(lender.child))
        }
    };
    let members = vec![
        Member { url: lender, role: Role::Prefill, local: None },
        Member {
            url: SocketAddr::new(own_host, 0).into(),
            role: Role::Decode,
            local: Some(reader),
        },
    ];
    let fleet = Fleet::open(members, flags.fleet(&tls)).await;
    let mut runs = Vec::new();
    let bar = output::progress(workloads.len() as u64, "{pos} of {len} runs");
    for mut workload in workloads {
        workload.transport.get_or_insert_with(TransportKind::best_available);
        runs.push(fabric::measure_pair(&fleet, workload, flags.rounds).await?);
        bar.inc(1);
    }
    drop(bar);
    fleet.close().await;

    flags.print(&runs, &Vec::from_iter(runs.iter().map(PairReport::point)), || table(&runs))?;
    ensure!(runs.iter().all(|run| run.verified), "some bytes arrived wrong");
    if let Some(error) = runs.iter().find_map(|run| run.flow.last_error.as_ref()) {
        bail!("a transfer failed: {}", output::printable(error));
    }
    ensure!(runs.iter().all(|run| run.leaked == 0), "the lender kept leases or endpoints");
    Ok(())
}

/// This host's address on its route to `peer`. No packet is sent.
fn own_address(peer: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip().to_canonical())
}

impl Args {
    /// The connection to the lender's agent uses TLS only where it must, so that elsewhere the
    /// certificates need not name the lender.
    fn has_tls(&self, lender: SocketAddr, tls: &ClusterTls) -> bool {
        tls.server.is_some() && !lender.ip().is_loopback() && !self.transport.dial.cluster.insecure
    }

    async fn lend(&self, address: SocketAddr) -> anyhow::Result<()> {
        let (agent, tls) = self.transport.agent(Some(address.ip()), &[FaultSite::Prefill])?;
        let listener = self.transport.listen(address, &tls)?;
        let listener =
            listener.with_tls(tls.server.clone().filter(|_| self.has_tls(address, &tls)));
        if self.hold {
            service::announce("the lender", &listener.origin());
        } else {
            output::line(format_args!("waiting for a reader on {}", listener.address()));
        }
        let stop = CancellationToken::new();
        let one_run = async {
            agent.until_a_run_ends().await;
            stop.cancel();
        };
        tokio::join!(agent.clone().serve(listener, stop.clone()), one_run);
        Ok(())
    }
}

fn table(runs: &[PairReport]) -> String {
    let Some(PairReport { transport, flow, verify, .. }) = runs.first() else {
        return String::new();
    };
    let mut lines = vec![
        format!("Over {transport}, lane {}, verified by {verify}", flow.lane),
        "    block  blocks  at once   GB/s  CPU s/GB  p50 ms  p99 ms   idle  bytes".into(),
    ];
    for PairReport { shape, flow, idle_cores, verified, .. } in runs {
        let Shape { block_size, blocks, concurrency } = *shape;
        let Flow { gb_per_s, wrong_bytes, outages, recovery_seconds, .. } = flow;
        let cpu_s_per_gb = flow.cpu_s_per_gb.unwrap_or(0.0);
        let size = ByteSize(block_size as u64).to_string();
        let (p50, p99) = flow.latency_ms.map_or((0.0, 0.0), |latency| (latency.p50, latency.p99));
        lines.push(format!(
            "{size:>9}{blocks:>8}{concurrency:>9}{gb_per_s:>7.2}{cpu_s_per_gb:>10.2}{p50:>8.1}{p99:>8.1}{:>6.1}%  {}",
            idle_cores * 100.0,
            if *verified { "right" } else { "WRONG" },
        ));
        let failed: u64 = flow.errors.values().sum();
        if failed + wrong_bytes + outages > 0 {
            lines.push(format!(
                "{failed} transfers failed, {wrong_bytes} wrong bytes got through, and the longest of {outages} outages took {recovery_seconds:.1} s"
            ));
        }
    }
    let churned: u64 = runs.iter().map(|run| run.peers_churned).sum();
    let leaked: u64 = runs.iter().map(|run| run.leaked).sum();
    if churned + leaked > 0 {
        lines.push(format!("{churned} peers came and went, and left {leaked} leases or endpoints"));
    }
    lines.join("\n")
}

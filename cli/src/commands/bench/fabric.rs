//! `kvgate bench fabric`.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, ensure};
use kvgate_benches::fabric::{self, Criteria, Fleet, FleetConfig, Member, Pattern, Plan, Report};
use kvgate_gateway::find_workers;
use kvgate_http::Origin;
use kvgate_scheduler::Role;
use kvtransfer::FaultSite;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::transport::TransportFlags;
use crate::{
    commands::serve::{self, DiscoveryFlags},
    flags, output, report_file,
    service::{self, Signals},
    tls::ClusterTls,
};

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// An agent ends its run as it stops, so it only has replies left to send.
const STOP_GRACE: Duration = Duration::from_secs(2);
const HOSTS_MAX: usize = 1024;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run this host's agent, which stays up and waits for a driver at this address
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::socket, conflicts_with_all = ["hosts", "html", "min_rate", "lane", "duration"])]
    listen: Option<SocketAddr>,

    /// The address of the agent's transport [default: the host of --listen]
    #[arg(long, value_name = "HOST", value_parser = flags::host, requires = "listen")]
    transport_host: Option<IpAddr>,

    /// Drive the agents at these addresses. The first half stand for prefills, and the rest for decodes
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', num_args = 1..)]
    hosts: Vec<Origin>,

    /// Which flows run together [default: all]
    #[arg(long, value_delimiter = ',', conflicts_with = "duration")]
    pattern: Vec<Pattern>,

    /// The lowest rate at which a pair passes, such as 20GB/s or 160Gbit/s [default: 60% of the fleet's]
    #[arg(long, value_name = "RATE", value_parser = gb_per_s)]
    min_rate: Option<f64>,

    /// The lane that every pair must use, such as rc_mlx5
    #[arg(long, value_name = "NAME")]
    lane: Option<String>,

    /// Also draw the matrix of pairs, as an HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    transport: TransportFlags,

    #[command(flatten)]
    discovery: DiscoveryFlags,
}

/// Bytes or bits a second. A plain number is in GB/s, as in the report.
fn gb_per_s(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let amount = text.strip_suffix("/s").or(text.strip_suffix("ps"));
    let in_bits = amount.unwrap_or(text).strip_suffix("bit");
    let rate = match in_bits.or(amount.and_then(|amount| amount.strip_suffix('b'))) {
        Some(bits) => flags::size(bits).ok().map(|bits| bits as f64 / 8e9),
        None if text.parse::<f64>().is_ok() => flags::number(0.0, 1e6)(text).ok(),
        None => flags::size(amount.unwrap_or(text)).ok().map(|bytes| bytes as f64 / 1e9),
    };
    rate.ok_or_else(|| "expected a rate, such as 20GB/s or 160Gbit/s".into())
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    match args.listen {
        Some(address) => args.serve(address).await,
        None => args.drive().await,
    }
}

impl Args {
    async fn serve(&self, address: SocketAddr) -> anyhow::Result<()> {
        let host = self.transport_host.unwrap_or(address.ip());
        let sites = [FaultSite::Prefill, FaultSite::Decode];
        let (agent, tls) = self.transport.agent(Some(host), &sites)?;
        let listener = self.transport.listen(address, &tls)?.with_tls(tls.server);
        let (signals, stop) = (Signals::catch()?, CancellationToken::new());
        service::announce("the agent", &listener.origin());
        signals.drain(agent.serve(listener, stop.clone()), stop, STOP_GRACE).await;
        Ok(())
    }

    async fn drive(&self) -> anyhow::Result<()> {
        let flags = &self.transport;
        let workloads = flags.workloads()?;
        ensure!(
            flags.dial.rdma_device.is_none() && flags.transport_rail.is_empty(),
            "give --rdma-device and --transport-rail to each agent"
        );
        ensure!(
            self.html.is_none() || workloads.len() == 1,
            "--html draws one run: give one --block-size and --concurrency, or use --plot"
        );
        report_file::check_writable("--html", self.html.as_deref())?;
        flags.check_plot_writable()?;
        let tls = flags.dial.cluster.load()?;
        let members = self.members(&tls).await?;
        let all = [Pattern::Rails, Pattern::Incast, Pattern::PrefillDecode];
        let plan = Plan {
            patterns: if self.pattern.is_empty() { all.into() } else { self.pattern.clone() },
            rounds: flags.rounds,
            criteria: Criteria { min_gb_per_s: self.min_rate, lane: self.lane.clone() },
        };
        let steps = flags.duration.map_or(2 * members.len() as u64, |time| time.as_secs());
        let faults = flags.dial.faults.as_ref().map(|(path, _)| path.clone());
        let fleet = Fleet::open(members, FleetConfig { faults, ..flags.fleet(&tls) }).await;
        let mut runs = Vec::new();
        for workload in workloads {
            let bar = output::progress(steps, "{elapsed}");
            let on_step = |done| {
                bar.set_length(steps.max(done + 1));
                bar.set_position(done);
            };
            runs.push(fabric::survey(&fleet, workload, &plan, &on_step).await);
        }
        fleet.close().await;

        let text = || Vec::from_iter(runs.iter().map(Report::text)).join("\n\n");
        flags.print(&runs, &Vec::from_iter(runs.iter().filter_map(Report::point)), text)?;
        if let (Some(path), [run]) = (&self.html, &runs[..]) {
            report_file::write(path, &run.html())?;
        }
        ensure!(runs.iter().all(|run| run.ok), "the fabric did not pass");
        Ok(())
    }

    async fn members(&self, tls: &ClusterTls) -> anyhow::Result<Vec<Member>> {
        let discovery = serve::discovery_config(&self.discovery)?;
        let found = timeout(DISCOVERY_TIMEOUT, find_workers(&discovery)).await;
        let found = found.context("discovery gave no answer")??;
        let listed = self.hosts.iter().map(|url| (url.clone(), Role::Regular));
        let mut seen = HashSet::new();
        let mut members = Vec::new();
        for (url, role) in listed.chain(found.into_iter().map(|worker| (worker.url, worker.role))) {
            // A name that does not resolve is reported with the other hosts that cannot be reached.
            if let Ok(address) = flags::socket(&url.authority()) {
                self.transport.check_reach(address, tls)?;
            }
            if seen.insert(url.authority()) {
                let is_tls = url.is_tls() || tls.server.is_some();
                members.push(Member { url: url.with_tls(is_tls), role, local: None });
            }
        }
        ensure!(
            (2..=HOSTS_MAX).contains(&members.len()),
            "a fabric has 2 to {HOSTS_MAX} agents, and {} were found: start them with --listen, and name them with --hosts or by discovery",
            members.len()
        );
        Ok(members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bytes_or_in_bits() {
        for text in ["20", "20GB/s", "20GB", "20000MBps", "160Gbit/s", "160gbit", "160Gbps"] {
            assert_eq!(gb_per_s(text), Ok(20.0), "{text}");
        }
        assert!(["", "fast", "-1", "NaN", "bit"].iter().all(|text| gb_per_s(text).is_err()));
    }
}

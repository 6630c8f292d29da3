//! An agent's transport and pool, for one workload.

use std::{
    net::IpAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use kvgate_http::{Client, ClientTls};
use kvtransfer::{Faults, LinkConfig, MemoryKind, NodeConfig, TransportKind, Verify};
use rustix::time::ClockId;
use serde_json::json;
use tokio::{
    sync::Semaphore,
    task::block_in_place,
    time::{sleep, timeout},
};

use super::{host, native::Native, python::Python};
use crate::fabric::{
    client::ask,
    flow::{Flow, Round, Tally},
    orders::{BenchError, Envelope, Leaks, Lent, Order, Prepared, Setup, Until, Usage},
    workload::Workload,
};

const PAUSE_AFTER_OUTAGE: Duration = Duration::from_millis(50);

/// The settings that an agent takes from its own flags.
#[derive(Clone)]
pub struct AgentConfig {
    /// The link's settings. A driver may override its transport and its faults.
    pub link: LinkConfig,
    /// Where its transport listens. By default, at the address by which the driver reached it.
    pub host: Option<IpAddr>,
    /// The largest pool that a driver may ask for.
    pub pool_bytes_max: usize,
    /// How it calls other agents.
    pub tls: Option<ClientTls>,
    /// The interpreter that has NIXL or torch.
    pub python: PathBuf,
    /// The version of UCX. It is called only once UCX is in use.
    pub ucx_version: fn() -> Option<String>,
}

enum Endpoint {
    Native(Box<Native>),
    Python(Box<Python>),
}

pub(super) struct Station {
    workload: Workload,
    endpoint: Endpoint,
    salt: u32,
    /// One permit for each round that has room to be read into.
    slots: Semaphore,
    /// How many endpoints a connection to one peer takes.
    endpoints_per_peer: usize,
    call_timeout: Duration,
}

impl Station {
    pub(super) async fn start(
        agent: &AgentConfig,
        setup: &Setup,
        faults: Option<Faults>,
    ) -> Result<(Self, Prepared), BenchError> {
        let workload = setup.workload;
        workload.check()?;
        if workload.pool_bytes > agent.pool_bytes_max {
            return Err(BenchError::Refused("the run's --pool is larger than the agent's"));
        }
        let transport = workload.transport.or(agent.link.transport);
        let transport = transport.unwrap_or_else(TransportKind::best_available);
        let mut config = node_config(agent, setup, transport)?;
        config.link.faults = faults.or(config.link.faults);
        let rails = take_rail(&mut config, setup.rail)?;
        let needs_python = transport == TransportKind::Nixl || workload.memory != MemoryKind::Host;
        if needs_python && !matches!(transport, TransportKind::Nixl | TransportKind::Ucx) {
            return Err(BenchError::Refused("only ucx and nixl move GPU memory"));
        }
        if needs_python && (workload.churn > 0 || config.link.faults.is_some()) {
            return Err(BenchError::Refused("NIXL and GPU memory take no --churn or --faults"));
        }

        // Huge pages are off, as they are when NIXL and Mooncake are measured.
        rustix::thread::disable_transparent_huge_pages(true).map_err(std::io::Error::from)?;
        let slots = setup.flows.min(workload.pool_bytes / workload.shape.round_bytes());
        let salt = rand::random();
        let (endpoint, libraries) = if needs_python {
            let python = Python::start(&agent.python, &config, setup, slots, salt).await?;
            let libraries = python.libraries.clone();
            (Endpoint::Python(Box::new(python)), libraries)
        } else {
            let native = block_in_place(|| Native::start(config, setup, slots, salt))?;
            let mut libraries = host::rdma_libraries();
            // An earlier run on another transport may have loaded the RDMA libraries.
            libraries.retain(|_, _| matches!(transport, TransportKind::Ucx | TransportKind::Verbs));
            let ucx = (transport == TransportKind::Ucx).then(agent.ucx_version).flatten();
            libraries.extend(ucx.map(|version| ("ucx".into(), version)));
            (Endpoint::Native(Box::new(native)), libraries)
        };
        let is_striped = setup.rail.is_none() && transport != TransportKind::Ucx;
        let station = Self {
            workload,
            endpoint,
            salt,
            slots: Semaphore::new(slots.max(1)),
            endpoints_per_peer: if is_striped { rails.len().max(1) } else { 1 },
            call_timeout: agent.link.call_timeout,
        };
        Ok((station, Prepared { transport, rails, libraries }))
    }

    pub(super) async fn lend(&self, transfers: &[Vec<u32>]) -> Result<Lent, BenchError> {
        if transfers.len() != self.workload.shape.concurrency + self.workload.churn {
            return Err(BenchError::Mismatch);
        }
        let tickets = match &self.endpoint {
            Endpoint::Native(native) => serde_json::to_value(native.lend(transfers).await?)?,
            Endpoint::Python(python) => python.call("lend", json!([transfers])).await?,
        };
        Ok(Lent { salt: self.salt, tickets })
    }

    pub(super) async fn flow(
        &self,
        run: u64,
        lender: &Client,
        until: Until,
        counts_cpu: bool,
    ) -> Flow {
        let mut tally = Tally::new(self.workload.shape);
        let (start, mut cpu_before) = (Instant::now(), None);
        while !tally.is_done(until, start.elapsed()) {
            let slot = self.slots.acquire().await;
            let round_start = start.elapsed();
            let round = self.round(run, lender).await;
            let round = round.unwrap_or_else(|error| Round::failed("agent", error));
            let is_outage = round.is_outage();
            tally.add(round, round_start, start.elapsed());
            drop(slot);
            if is_outage {
                sleep(PAUSE_AFTER_OUTAGE).await;
            } else if counts_cpu && cpu_before.is_none() {
                cpu_before = self.cpu_with(run, lender).await;
            }
        }
        let cpu = async { self.cpu_with(run, lender).await?.checked_sub(cpu_before?) };
        tally.finish(if cpu_before.is_some() { cpu.await } else { None })
    }

    /// The CPU time that this agent and `lender` have used.
    async fn cpu_with(&self, run: u64, lender: &Client) -> Option<Duration> {
        let order = Envelope { run, order: Order::Usage };
        let theirs: Usage = timeout(self.call_timeout, ask(lender, &order)).await.ok()?.ok()?;
        theirs.cpu.checked_add(self.usage().await.ok()?.cpu)
    }

    async fn round(&self, run: u64, lender: &Client) -> Result<Round, BenchError> {
        let transfers = self.workload.draw();
        let order = Envelope { run, order: Order::Lend { transfers: transfers.clone() } };
        let lend = async { timeout(self.call_timeout, ask::<Lent>(lender, &order)).await? };
        match &self.endpoint {
            Endpoint::Native(native) => native.round(&transfers, lend).await,
            Endpoint::Python(python) => {
                let Lent { salt, tickets } = lend.await?;
                python.call("round", json!([transfers, tickets, salt])).await
            }
        }
    }

    pub(super) async fn usage(&self) -> Result<Usage, BenchError> {
        let mut cpu = host::cpu_time(ClockId::ProcessCPUTime);
        let mut held_bytes = host::held_bytes(std::process::id());
        if let Endpoint::Python(python) = &self.endpoint {
            let seconds = python.call("cpu_seconds", json!([])).await?;
            cpu += Duration::try_from_secs_f64(seconds).unwrap_or_default();
            held_bytes += python.pid().map_or(0, host::held_bytes);
        }
        Ok(Usage { cpu, held_bytes })
    }

    pub(super) async fn settle(&self, connections: usize) -> Option<Leaks> {
        let Endpoint::Native(native) = &self.endpoint else { return None };
        Some(native.settle(connections.saturating_mul(self.endpoints_per_peer)).await)
    }

    pub(super) async fn stop(self) -> Option<Leaks> {
        let Endpoint::Native(native) = self.endpoint else { return None };
        Some(native.stop().await)
    }
}

fn node_config(
    agent: &AgentConfig,
    setup: &Setup,
    transport: TransportKind,
) -> Result<NodeConfig, BenchError> {
    let reached_at = || block_in_place(|| kvgate_stored::values::host(&setup.host));
    let host = agent.host.map_or_else(reached_at, Ok).map_err(BenchError::Remote)?;
    let mut config = NodeConfig::default();
    config.link = agent.link.clone();
    config.link.transport = Some(transport);
    config.listen = (host, 0).into();
    // Tickets are claimed at once, so a short lease only shortens the wait for a lost one.
    config.lease_ttl = config.lease_ttl.min(2 * agent.link.call_timeout);
    config.verify = if setup.workload.checksums { Verify::Checksum } else { Verify::Lease };
    Ok(config)
}

/// Returns the names of the node's rails. If a rail is `chosen`, the node is restricted to it.
fn take_rail(config: &mut NodeConfig, chosen: Option<usize>) -> Result<Vec<String>, BenchError> {
    let split = |list: &str| Vec::from_iter(list.split(',').map(String::from));
    let link = &mut config.link;
    let mut hosts = vec![config.listen.ip()];
    hosts.extend(link.rail_hosts.iter().filter(|&&host| host != config.listen.ip()));
    let rails = match link.transport {
        Some(TransportKind::Tcp) => hosts.iter().map(IpAddr::to_string).collect(),
        Some(TransportKind::Verbs) => link.rdma_device.as_deref().map(split).unwrap_or_default(),
        Some(TransportKind::Ucx | TransportKind::Nixl) => {
            let list = std::env::var("UCX_NET_DEVICES").ok().filter(|it| !it.starts_with('^'));
            let mut devices = list.as_deref().map(split).unwrap_or_default();
            // If the list has RDMA ports, its network interfaces serve only to set up connections.
            if devices.iter().any(|device| device.contains(':')) {
                devices.retain(|device| device.contains(':'));
            }
            devices
        }
        _ => Vec::new(),
    };
    let Some(index) = chosen else { return Ok(rails) };
    let rail = rails.get(index).cloned().ok_or(BenchError::Refused("there is no such rail"))?;
    match link.transport {
        Some(TransportKind::Tcp) => {
            config.listen.set_ip(hosts[index]);
            link.rail_hosts.clear();
        }
        Some(TransportKind::Verbs) => link.rdma_device = Some(rail),
        _ => link.ucx_devices = Some(rail),
    }
    Ok(rails)
}

//! Two prefill engines, two decode engines behind their shims, and a gateway, on one fault plan.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    net::Ipv4Addr,
    time::Duration,
};

use kvgate_http::{Client, Origin};
use kvtransfer::{FaultPlan, FaultSite};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::{
    config::{ChaosError, Config},
    process::Process,
};

pub(super) const ENGINES_PER_ROLE: usize = 2;
/// Shims follow the decode engines, in the same order.
const FIRST_DECODE: usize = ENGINES_PER_ROLE;
/// The gateway follows the shims.
const GATEWAY: usize = 3 * ENGINES_PER_ROLE;
const FIRST_PORT: u16 = 8100;
const GATEWAY_PORT: u16 = 8200;
const PLAN_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Cluster<'a> {
    pub(super) config: &'a Config,
    pub(super) processes: Vec<Process>,
    pub(super) gateway: Origin,
    /// The faults injected since the last [`Self::take_faults`], including those of processes that
    /// have ended.
    pub(super) faults: u64,
    pub(super) crashes: Vec<String>,
    pub(super) folder: TempDir,
    /// Open at the first byte that has not been reviewed.
    gateway_log: File,
}

impl<'a> Cluster<'a> {
    /// Prepares the processes' command lines. [`Self::heal`] starts them.
    pub(super) fn new(config: &'a Config) -> Result<Self, ChaosError> {
        // A loopback address of its own, so that nobody takes the port of a process that is down.
        let host = Ipv4Addr::new(127, rand::random_range(1..255), rand::random(), rand::random());
        let origin = |port| url(host, port).parse::<Origin>().map_err(io::Error::other);
        let folder = tempfile::Builder::new().prefix("kvgate-chaos-").tempdir()?;
        let sites = [FaultSite::Prefill, FaultSite::Decode, FaultSite::Shim];
        let sites =
            sites.into_iter().flat_map(|site| (1..=ENGINES_PER_ROLE).map(move |n| (site, n)));
        let mut processes = Vec::new();
        for (port, (site, number)) in (FIRST_PORT..).zip(sites.chain([(FaultSite::Gateway, 1)])) {
            let name = format!("{}-{number}", site.name());
            let flags = config.flags(site, number, host, port);
            let mut arguments: Vec<OsString> = flags.split_whitespace().map(Into::into).collect();
            arguments.extend(["--faults".into(), folder.path().join("plan.toml").into()]);
            let log = folder.path().join(format!("{name}.log"));
            let client = Client::new(origin(port)?, config.patience * 8);
            processes.push(Process {
                name,
                site,
                arguments,
                client,
                log,
                child: None,
                faults_counted: 0,
            });
        }
        let gateway = origin(GATEWAY_PORT)?;
        let gateway_log = File::create_new(&processes[GATEWAY].log)?;
        Ok(Self { config, processes, gateway, faults: 0, crashes: Vec::new(), folder, gateway_log })
    }

    /// Installs a fault plan, and waits until every running process reports the plan's seed.
    pub(super) async fn set_plan(&mut self, plan: &FaultPlan) -> Result<(), ChaosError> {
        let path = |name| self.folder.path().join(name);
        std::fs::write(path("next.toml"), plan.to_string())?;
        std::fs::rename(path("next.toml"), path("plan.toml"))?;
        let deadline = Instant::now() + PLAN_TIMEOUT;
        for process in &mut self.processes {
            while process.child.is_some() {
                if let Some(metrics) = process.metrics().await
                    && process.sum(&metrics, "kvtransfer_fault_seed")? == u64::from(plan.seed)
                {
                    break;
                }
                if Instant::now() > deadline {
                    return Err(ChaosError::Hung(process.name.clone()));
                }
                self.crashes.extend(process.crash());
                sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }

    /// Takes the faults away, and starts whatever is down.
    pub(super) async fn heal(&mut self) -> Result<(), ChaosError> {
        self.set_plan(&FaultPlan::new(0, Vec::new())).await?;
        self.note_crashes();
        self.restart_stopped().await
    }

    pub(super) fn note_crashes(&mut self) {
        self.crashes.extend(self.processes.iter_mut().filter_map(Process::crash));
    }

    pub(super) async fn restart_stopped(&mut self) -> Result<(), ChaosError> {
        for index in 0..self.processes.len() {
            if self.processes[index].child.is_some() {
                continue;
            }
            let mut more = Vec::new();
            match self.processes[index].site {
                // A shim watches one process, so it starts again with its engine, as in a pod.
                FaultSite::Decode => self.end(index + ENGINES_PER_ROLE, Signal::KILL).await,
                FaultSite::Shim => {
                    let engine = self.processes[index - FIRST_DECODE].pid().unwrap_or_default();
                    more = vec!["--pid".into(), engine.to_string()];
                }
                _ => {}
            }
            let process = &mut self.processes[index];
            if !process.start(&[], &more).await? {
                return Err(ChaosError::Start(process.name.clone(), process.last_log_line()));
            }
        }
        Ok(())
    }

    pub(super) async fn end(&mut self, index: usize, signal: Signal) {
        self.faults += self.processes[index].new_faults().await;
        self.processes[index].end(signal).await;
    }

    pub(super) async fn all_workers_are_in_use(&self) -> Result<bool, ChaosError> {
        let gateway = &self.processes[GATEWAY];
        let Some(metrics) = gateway.metrics().await else { return Ok(false) };
        Ok(gateway.sum(&metrics, "kvgate_worker_healthy")? == 2 * ENGINES_PER_ROLE as u64
            && gateway.sum(&metrics, "kvgate_worker_breaker_open")? == 0
            && gateway.sum(&metrics, "kvgate_worker_pairs_open")? == 0)
    }

    pub(super) async fn take_faults(&mut self) -> u64 {
        for process in &mut self.processes {
            self.faults += process.new_faults().await;
        }
        std::mem::take(&mut self.faults)
    }

    /// What the gateway has logged since this was last asked.
    pub(super) fn take_gateway_log(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.gateway_log.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The gateway goes first, so that its log does not end in failures.
    pub(super) async fn stop(&mut self) {
        for process in self.processes.iter_mut().rev() {
            process.end(Signal::KILL).await;
        }
    }
}

fn url(host: Ipv4Addr, port: u16) -> String {
    format!("http://{host}:{port}")
}

impl Config {
    /// Every time limit is a multiple of the patience. Pools are small, so that blocks are reused.
    fn flags(&self, site: FaultSite, number: usize, host: Ipv4Addr, port: u16) -> String {
        let url = |port| url(host, port);
        let times = |count: u32| format!("{}ms", (self.patience * count).as_millis());
        let [p1, p2, p3, p4, p8, p20] = [1, 2, 3, 4, 8, 20].map(times);
        let per_role = ENGINES_PER_ROLE as u16;
        let transport = format!("--port {port} --transport {}", self.transport);
        let own = match site {
            FaultSite::Prefill | FaultSite::Decode => format!(
                "engine {transport} --role {} --sim --sim-token-size 256 --sim-step-time {}ms \
                 --pool 2MiB --kv-lease {p3} --kv-read-timeout {p1} --queue-timeout {p4} \
                 --verify {} --on-transfer-failure {} --kv-readers {}",
                site.name(),
                u8::from(self.resumes),
                if self.checksums { "checksum" } else { "lease" },
                if number == 1 { "recompute" } else { "fail" },
                self.readers,
            ),
            FaultSite::Shim => format!("shim {transport} --engine {}", url(port - per_role)),
            _ => {
                let workers = (FIRST_PORT..FIRST_PORT + per_role).map(|port| {
                    format!("--prefill {} --decode {} ", url(port), url(port + 2 * per_role))
                });
                format!(
                    "serve --port {GATEWAY_PORT} --prometheus-port {port} --kv-connector kvtransfer \
                     {} --policy random --kv-lease {p3} --health-check-interval-secs {p1} \
                     --health-check-timeout-secs {p1} --connect-timeout {p2} \
                     --queue-timeout-secs {p4} --first-token-timeout {p8} --token-gap-timeout {p8} \
                     --request-timeout-secs {p20} --resume-max {} --prometheus-host {host}",
                    workers.collect::<String>(),
                    if self.resumes { 3 } else { 0 },
                )
            }
        };
        let log = if site == FaultSite::Gateway { "--log-format json" } else { "--log-level warn" };
        let device = match site {
            FaultSite::Decode | FaultSite::Shim => self.rdma_devices.last(),
            _ => self.rdma_devices.first(),
        };
        let device = device.map(|name| format!("--rdma-device={name}")).unwrap_or_default();
        format!("{own} {device} --transport-timeout {p1} {log} --host {host}")
    }
}

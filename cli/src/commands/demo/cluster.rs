//! The demo's four processes.

use std::{net::TcpListener, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use futures_util::future::select_all;
use kvgate_http::{Client, Origin};
use kvgate_protocol::prometheus::Scrape;
use kvtransfer::TransportKind;
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    time::{sleep, timeout},
};

use super::scenarios::LEAK_RATE;
use crate::{child, service::READY};

const DEFAULT_PORT: u16 = 30000;
const DEFAULT_METRICS_PORT: u16 = 29000;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const PLAN_TIMEOUT: Duration = Duration::from_secs(30);
const START_TIMEOUT: Duration = Duration::from_secs(600);
const STOP_GRACE: Duration = Duration::from_millis(500);

pub(super) struct ClusterOptions<'a> {
    /// With `None`, the engines simulate a model.
    pub(super) model: Option<&'a str>,
    pub(super) transport: TransportKind,
    /// Whether the cluster stays up after the first answer. The gateway then takes its default
    /// ports, if they are free.
    pub(super) keeps_serving: bool,
    pub(super) leaks: bool,
    pub(super) has_faults: bool,
}

pub(super) struct Addresses {
    pub(super) gateway: Origin,
    pub(super) metrics: Origin,
    pub(super) prefill: Origin,
    pub(super) decode: Origin,
    pub(super) decode_pid: u32,
}

#[derive(Default)]
pub(super) struct Cluster {
    /// In the order in which they were started.
    processes: Vec<(&'static str, Child)>,
    /// The fault plan, which the decode engine reloads when it changes.
    plan: Option<NamedTempFile>,
}

impl Cluster {
    pub(super) async fn start(
        &mut self,
        options: &ClusterOptions<'_>,
    ) -> anyhow::Result<Addresses> {
        let link = ["--port", "0", "--transport", options.transport.name()];
        let source = options.model.map_or(vec!["--sim"], |model| vec!["--model", model]);
        let engine = |role| [&["engine", "--role", role][..], &link, &source].concat();
        let plan = options.has_faults.then(|| self.empty_plan()).transpose()?;
        let mut decode = engine("decode");
        decode.extend(
            plan.as_ref().map_or(["--on-transfer-failure", "fail"], |plan| ["--faults", plan]),
        );
        decode.extend(["--leak", LEAK_RATE].iter().filter(|_| options.leaks));
        // The demo reports deliberate failures itself, so the processes' warnings are turned off.
        let log = if options.leaks || options.has_faults { "error" } else { "warn" };

        self.spawn("prefill engine", &engine("prefill"), log)?;
        let decode_pid = self.spawn("decode engine", &decode, log)?;
        let prefill = self.wait_until_ready(0).await?.0;
        let decode = self.wait_until_ready(1).await?.0;
        let shim =
            ["shim", "--engine", &decode, "--pid", &decode_pid.to_string(), "--drain-before", "0"];
        self.spawn("shim", &[&shim[..], &link].concat(), log)?;
        let (shim, _) = self.wait_until_ready(2).await?;

        let is_free =
            |port: &u16| options.keeps_serving && TcpListener::bind(("127.0.0.1", *port)).is_ok();
        let port_or_any = |port| Some(port).filter(is_free).unwrap_or(0).to_string();
        let port = port_or_any(DEFAULT_PORT);
        let metrics_port = port_or_any(DEFAULT_METRICS_PORT);
        let serve = ["serve", "--port", &port, "--prometheus-port", &metrics_port];
        let workers = ["--kv-connector", "kvtransfer", "--prefill", &prefill, "--decode", &shim];
        self.spawn("gateway", &[&serve[..], &workers].concat(), log)?;
        let (gateway, before) = self.wait_until_ready(3).await?;
        let metrics = before.rsplit(' ').next().unwrap_or_default().trim_end_matches("/metrics,");
        Ok(Addresses {
            gateway: gateway.parse()?,
            metrics: metrics.parse()?,
            prefill: prefill.parse()?,
            decode: decode.parse()?,
            decode_pid,
        })
    }

    fn empty_plan(&mut self) -> anyhow::Result<String> {
        let path = self.plan.insert(NamedTempFile::new()?).path();
        std::fs::write(path, "version = 1")?;
        Ok(path.display().to_string())
    }

    /// Writes the fault plan, and waits until the decode engine has loaded it.
    pub(super) async fn inject(&self, plan: &str, decode: &Origin) -> anyhow::Result<()> {
        std::fs::write(self.plan.as_ref().context("decode follows no plan")?, plan)?;
        let client = Client::new(decode.clone(), START_TIMEOUT);
        let taken = async {
            let rules =
                |page: &[u8]| Scrape::parse(page).sum("kvtransfer_fault_rules").unwrap_or(0.0);
            while rules(client.get("/metrics").await?.body()) == 0.0 {
                sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        timeout(PLAN_TIMEOUT, taken).await.context("decode did not take the fault plan")?
    }

    /// Returns the process's id.
    fn spawn(&mut self, name: &'static str, arguments: &[&str], log: &str) -> anyhow::Result<u32> {
        let mut command = child::tethered(std::env::current_exe()?)?;
        command
            .args(arguments)
            .args(["--log-level", log])
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        // A user's settings for their own gateway, such as its keys, are not meant for this one.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"KVGATE_"))
        {
            command.env_remove(name);
        }
        let process = command.spawn().with_context(|| format!("cannot start the {name}"))?;
        let pid = process.id().unwrap_or_default();
        self.processes.push((name, process));
        Ok(pid)
    }

    /// Reads a process's ready line, and returns its URL and the text before the URL. A process
    /// that fails to start prints the reason on stderr itself.
    async fn wait_until_ready(&mut self, index: usize) -> anyhow::Result<(String, String)> {
        let (name, process) = &mut self.processes[index];
        let mut line = String::new();
        if let Some(stdout) = process.stdout.take() {
            let _ = timeout(START_TIMEOUT, BufReader::new(stdout).read_line(&mut line)).await;
        }
        let (before, url) =
            line.split_once(READY).with_context(|| format!("the {name} did not start"))?;
        Ok((url.trim().to_owned(), before.to_owned()))
    }

    /// Fails as soon as any process ends.
    pub(super) async fn wait_for_exit(&mut self) -> anyhow::Result<()> {
        let ends = self
            .processes
            .iter_mut()
            .map(|(name, process)| Box::pin(async move { (*name, process.wait().await) }));
        let ((name, status), ..) = select_all(ends).await;
        bail!("the {name} has ended ({})", status?)
    }

    /// Stops the gateway first, so that it does not log its workers' exits as failures.
    pub(super) async fn stop(&mut self) {
        for (_, process) in self.processes.iter_mut().rev() {
            child::stop(process, STOP_GRACE).await;
        }
    }
}

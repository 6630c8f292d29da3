//! The demo's four processes.

use std::{net::TcpListener, time::Duration};

use anyhow::{Context, bail};
use futures_util::future::select_all;
use kvgate_benches::child::{self, Service};
use kvgate_http::{Client, Origin};
use kvgate_protocol::prometheus::Scrape;
use kvtransfer::TransportKind;
use tempfile::NamedTempFile;
use tokio::{
    process::Child,
    time::{sleep, timeout},
};

use super::Args;

const LEAK_RATE: &str = "4MiB";
const DEFAULT_PORT: u16 = 30000;
const DEFAULT_METRICS_PORT: u16 = 29000;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const PLAN_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_GRACE: Duration = Duration::from_millis(500);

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
        args: &Args,
        transport: TransportKind,
    ) -> anyhow::Result<Addresses> {
        let link = ["--port", "0", "--transport", transport.name()];
        let source = if args.sim { vec!["--sim"] } else { vec!["--model", &args.model] };
        let engine = |role| [&["engine", "--role", role][..], &link, &source].concat();
        let plan = args.faults.then(|| self.empty_plan()).transpose()?;
        let mut decode = engine("decode");
        decode.extend(
            plan.as_ref().map_or(["--on-transfer-failure", "fail"], |plan| ["--faults", plan]),
        );
        decode.extend(["--leak", LEAK_RATE].iter().filter(|_| args.leak));
        // The demo reports deliberate failures itself, so the processes' warnings are turned off.
        let log = if args.leak || args.faults { "error" } else { "warn" };

        let prefill = engine("prefill");
        let (prefill, decode) = tokio::try_join!(
            launch("prefill engine", &prefill, log),
            launch("decode engine", &decode, log),
        )?;
        let decode_pid = decode.child.id().unwrap_or_default();
        self.processes.extend([("prefill engine", prefill.child), ("decode engine", decode.child)]);
        let (prefill, decode) = (prefill.url, decode.url);
        let (engine, pid) = (decode.to_string(), decode_pid.to_string());
        let shim = ["shim", "--engine", &engine, "--pid", &pid, "--drain-before", "0"];
        let shim = launch("shim", &[&shim[..], &link].concat(), log).await?;
        self.processes.push(("shim", shim.child));

        // A gateway that keeps serving takes its default ports, if they are free.
        let is_free =
            |port: &u16| args.keeps_serving() && TcpListener::bind(("127.0.0.1", *port)).is_ok();
        let [port, metrics_port] = [DEFAULT_PORT, DEFAULT_METRICS_PORT]
            .map(|port| Some(port).filter(is_free).unwrap_or(0));
        let serve = format!(
            "serve --port {port} --prometheus-port {metrics_port} --kv-connector kvtransfer \
             --prefill {prefill} --decode {}",
            shim.url
        );
        let gateway = launch("gateway", &Vec::from_iter(serve.split(' ')), log).await?;
        self.processes.push(("gateway", gateway.child));
        Ok(Addresses {
            gateway: gateway.url,
            metrics: gateway.metrics,
            prefill,
            decode,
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
        let client = Client::new(decode.clone(), PLAN_TIMEOUT);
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

async fn launch(name: &str, arguments: &[&str], log: &str) -> anyhow::Result<Service> {
    let mut command = child::kvgate(std::env::current_exe()?, &[]);
    let started = Service::start(command.args(arguments).args(["--log-level", log])).await;
    started
        .with_context(|| format!("cannot start the {name}"))?
        .with_context(|| format!("the {name} did not start"))
}

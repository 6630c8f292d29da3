//! The demo's four processes.

use std::{net::TcpListener, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use futures_util::future::select_all;
use kvgate_protocol::http::Origin;
use kvtransfer::TransportKind;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    time::timeout,
};

use crate::{child, service::READY};

const USUAL_PORT: u16 = 30000;
const START_TIMEOUT: Duration = Duration::from_secs(600);
const STOP_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Addresses {
    pub(super) gateway: Origin,
    pub(super) decode: Origin,
}

/// In the order in which they were started.
#[derive(Default)]
pub(super) struct Cluster(Vec<(&'static str, Child)>);

impl Cluster {
    /// Without a `model`, the engines simulate one. A gateway that `stays_up` tries the usual port.
    pub(super) async fn start(
        &mut self,
        model: Option<&str>,
        transport: TransportKind,
        stays_up: bool,
    ) -> anyhow::Result<Addresses> {
        let link = ["--port", "0", "--transport", transport.name()];
        let source = model.map_or(vec!["--sim"], |model| vec!["--model", model]);
        let engine = |role| {
            [&["engine", "--role", role, "--on-transfer-failure", "fail"][..], &link, &source]
                .concat()
        };
        self.spawn("prefill engine", &engine("prefill"))?;
        let pid = self.spawn("decode engine", &engine("decode"))?.to_string();
        let (prefill, decode) = (self.ready(0).await?, self.ready(1).await?);

        self.spawn("shim", &[&["shim", "--engine", &decode, "--pid", &pid][..], &link].concat())?;
        let shim = self.ready(2).await?;

        let port = if stays_up && TcpListener::bind(("127.0.0.1", USUAL_PORT)).is_ok() {
            USUAL_PORT
        } else {
            0
        };
        let workers = ["--kv-connector", "kvtransfer", "--prefill", &prefill, "--decode", &shim];
        self.spawn(
            "gateway",
            &[&["serve", "--port", &port.to_string(), "--prometheus-port", "0"][..], &workers]
                .concat(),
        )?;
        Ok(Addresses { gateway: self.ready(3).await?.parse()?, decode: decode.parse()? })
    }

    /// Returns the process's id.
    fn spawn(&mut self, name: &'static str, arguments: &[&str]) -> anyhow::Result<u32> {
        let mut command = child::tethered(std::env::current_exe()?)?;
        command
            .args(arguments)
            .args(["--log-level", "warn"])
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let process = command.spawn().with_context(|| format!("cannot start the {name}"))?;
        let pid = process.id().unwrap_or_default();
        self.0.push((name, process));
        Ok(pid)
    }

    /// Waits for a process to say its URL. If it fails, it has said why on stderr.
    async fn ready(&mut self, index: usize) -> anyhow::Result<String> {
        let (name, process) = &mut self.0[index];
        let mut line = String::new();
        if let Some(stdout) = process.stdout.take() {
            let _ = timeout(START_TIMEOUT, BufReader::new(stdout).read_line(&mut line)).await;
        }
        let (_, url) =
            line.split_once(READY).with_context(|| format!("the {name} did not start"))?;
        Ok(url.trim().to_owned())
    }

    /// Fails as soon as any process ends.
    pub(super) async fn watch(&mut self) -> anyhow::Result<()> {
        let ends = self
            .0
            .iter_mut()
            .map(|(name, process)| Box::pin(async move { (*name, process.wait().await) }));
        let ((name, status), ..) = select_all(ends).await;
        bail!("the {name} has ended ({})", status?)
    }

    /// The gateway goes first, so that it never sees its workers fail.
    pub(super) async fn stop(&mut self) {
        for (_, process) in self.0.iter_mut().rev() {
            child::stop(process, STOP_GRACE).await;
        }
    }
}

use std::ops::Deref;

use kvgate_benches::child::{self, Service};
use kvgate_protocol::prometheus::{Sample, Scrape};
use rustix::process::Signal;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{Server, until};

const MANUAL: &str = include_str!("../../../../docs/metrics.md");

/// This build, unless `TEST_BINARY` names another, such as the last release.
fn binary() -> String {
    std::env::var("TEST_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_kvgate").into())
}

/// `kvgate` with these words as arguments. It is killed when the test's thread ends.
pub(crate) fn kvgate(arguments: &str) -> Command {
    let mut command = child::kvgate(binary(), &[]);
    command.args(arguments.split_whitespace());
    // The RDMA VM names its own devices.
    if !std::env::var("UCX_NET_DEVICES").is_ok_and(|devices| devices.starts_with("rxe")) {
        command.env("UCX_NET_DEVICES", "lo");
    }
    command
}

/// What a command that must succeed prints.
pub(crate) async fn output_of(mut command: Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) async fn json_of(command: Command) -> serde_json::Value {
    super::json(&output_of(command).await)
}

/// What a command that must be refused says.
pub(crate) async fn failure_of(mut command: Command) -> String {
    let output = command.output().await.unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// A running service.
pub(crate) struct Process {
    pub(crate) child: Child,
    server: Server,
    pub(crate) metrics: Server,
    log: NamedTempFile,
}

impl Process {
    pub(crate) async fn start(arguments: &str) -> Self {
        Self::of(kvgate(arguments)).await
    }

    pub(crate) async fn of(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let started = Service::start(command.stderr(log.reopen().unwrap())).await.unwrap();
        let Service { child, url, metrics } = started
            .unwrap_or_else(|| panic!("{command:?}: {}", std::fs::read_to_string(&log).unwrap()));
        let [server, metrics] = [url, metrics].map(|url| Server::at(&url.to_string()));
        Self { child, server, metrics, log }
    }

    /// `kvgate serve` before these workers.
    pub(crate) async fn gateway(prefill: &[String], decode: &[String], flags: &str) -> Self {
        let prefill = prefill.join(" --prefill ");
        let decode = decode.join(" --decode ");
        Self::serve(&format!("--prefill {prefill} --decode {decode} {flags}")).await
    }

    /// `kvgate serve` on free ports.
    pub(crate) async fn serve(flags: &str) -> Self {
        Self::start(&format!("serve --port 0 --prometheus-port 0 {flags}")).await
    }

    /// A gateway's list of its workers.
    pub(crate) async fn workers(&self) -> Vec<serde_json::Value> {
        self.get("/workers").await.json()["workers"].as_array().unwrap().clone()
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// The most memory that it has had.
    pub(crate) fn peak_kib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        child::signal(&self.child, signal).unwrap();
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// A thread of its own writes the log, so a line can come after the reply that it is about.
    pub(crate) async fn until_logged(&self, text: &str) {
        until(true, async || self.log().contains(text)).await;
    }

    pub(crate) async fn scrape(&self) -> Scrape {
        Scrape::parse(self.metrics.get("/metrics").await.body)
    }

    /// The sum of a metric's series, or of those in which a label has the value `label`.
    ///
    /// A counter or a histogram appears with its first event, so one that the manual names may be
    /// missing. Any other missing name is a mistake in the test.
    pub(crate) async fn metric(&self, name: &str, label: &str) -> u64 {
        let scrape = self.scrape().await;
        let counter = name.strip_suffix("_count").or(name.ends_with("_total").then_some(name));
        let is_in_manual =
            |name| ['`', '{'].iter().any(|end| MANUAL.contains(&format!("`{name}{end}")));
        assert!(
            scrape.sum(name).is_some() || counter.is_some_and(is_in_manual),
            "no metric {name}"
        );
        let has_label = |sample: &&Sample| {
            label.is_empty() || sample.labels.iter().any(|(_, value)| value == label)
        };
        scrape.samples(name).filter(has_label).map(|sample| sample.value).sum::<f64>() as u64
    }
}

impl Deref for Process {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(48).collect();
            eprintln!("--- the log of {}, last line first:\n{}", self.url(), tail.join("\n"));
        }
    }
}

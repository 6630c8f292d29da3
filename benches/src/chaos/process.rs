//! One service of the cluster, which can be ended and started again at the same address.

use std::{ffi::OsString, fs::File, path::PathBuf, time::Duration};

use kvgate_http::Client;
use kvgate_protocol::prometheus::Scrape;
use kvtransfer::FaultSite;
use rustix::process::Signal;
use tokio::{process::Child, time::timeout};

use super::config::ChaosError;
use crate::child::{self, Service};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Process {
    pub(super) name: String,
    pub(super) site: FaultSite,
    pub(super) arguments: Vec<OsString>,
    /// For `/metrics`, and an engine's `/ledger`.
    pub(super) client: Client,
    pub(super) log: PathBuf,
    pub(super) child: Option<Child>,
    /// How many of its injected faults are in the report already.
    pub(super) faults_counted: u64,
}

impl Process {
    /// Starts it under `wrapper`, which may be empty. Returns whether it became ready.
    pub(super) async fn start(
        &mut self,
        wrapper: &[String],
        more: &[String],
    ) -> Result<bool, ChaosError> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        let mut command = child::kvgate(std::env::current_exe()?, wrapper);
        command.args(&self.arguments).args(more).stderr(log);
        self.child = Service::start(&mut command).await?.map(|service| service.child);
        self.faults_counted = 0;
        Ok(self.child.is_some())
    }

    pub(super) fn pid(&self) -> Option<u32> {
        self.child.as_ref()?.id()
    }

    pub(super) fn signal(&self, signal: Signal) {
        let _ = self.child.as_ref().map(|child| child::signal(child, signal));
    }

    /// Sends `signal`, and waits for the end. It is killed if it takes too long.
    pub(super) async fn end(&mut self, signal: Signal) {
        self.signal(signal);
        if let Some(mut child) = self.child.take()
            && timeout(DRAIN_TIMEOUT, child.wait()).await.is_err()
        {
            let _ = child.kill().await;
        }
    }

    /// Says how it ended, if it has and we did not end it.
    pub(super) fn crash(&mut self) -> Option<String> {
        let status = self.child.as_mut()?.try_wait().ok()??;
        self.child = None;
        Some(format!("{} ended by itself ({status}): {}", self.name, self.last_log_line()))
    }

    pub(super) fn last_log_line(&self) -> String {
        let log = std::fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(&log).lines().next_back().unwrap_or("it logged nothing").to_owned()
    }

    pub(super) async fn get(&self, path: &'static str) -> Option<String> {
        self.child.as_ref()?;
        let response = timeout(SCRAPE_TIMEOUT, self.client.get(path)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(response.body()).into_owned())
    }

    /// `None` if it does not answer.
    pub(super) async fn metrics(&self) -> Option<Scrape> {
        self.get("/metrics").await.map(Scrape::parse)
    }

    /// A missing metric is an error: taken for zero, it would pass any check for leaks.
    pub(super) fn sum(&self, metrics: &Scrape, name: &'static str) -> Result<u64, ChaosError> {
        let sum = metrics.sum(name).map(|sum| sum as u64);
        sum.ok_or_else(|| ChaosError::NoMetric(self.name.clone(), name))
    }

    /// The faults that it has injected since this was last asked.
    pub(super) async fn new_faults(&mut self) -> u64 {
        let Some(metrics) = self.metrics().await else { return 0 };
        // This counter appears with the first fault.
        let total = self.sum(&metrics, "kvtransfer_faults_injected_total").unwrap_or(0);
        total.saturating_sub(std::mem::replace(&mut self.faults_counted, total))
    }
}

//! `kvgate doctor`.

mod host;
mod pairs;
mod probe;
mod transfer_settings;
mod ucx_transfer;

use std::{fmt::Display, time::Duration};

use anyhow::ensure;
use kvgate_audit::render::wrapped;
use serde::Serialize;
use serde_json::json;

use crate::{
    commands::{
        serve::Layers,
        worker_flags::{WorkerFlags, own_gateway},
    },
    flags::{self, DialFlags},
    output::{self, printable},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: WorkerFlags,

    /// How long each request may take
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = flags::time, help_heading = "Workers")]
    timeout: Duration,

    #[command(flatten)]
    dial: DialFlags,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Something cannot be used, or may do harm.
    Warn,
    /// Requests fail.
    Fail,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    subject: String,
    found: String,
    /// What to do. Only a finding that is ok has none.
    advice: Option<String>,
    /// Only a pair's finding has one, and only if the bytes are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    transfer: Option<Transfer>,
}

#[derive(Serialize)]
struct Transfer {
    bytes: u64,
    bytes_per_second: Option<f64>,
}

impl Finding {
    fn ok(subject: impl Display, found: impl Display) -> Self {
        let (subject, found) = (subject.to_string(), found.to_string());
        Self { level: Level::Ok, subject, found, advice: None, transfer: None }
    }

    fn warn(subject: impl Display, found: impl Display, advice: impl Display) -> Self {
        Self { level: Level::Warn, advice: Some(advice.to_string()), ..Self::ok(subject, found) }
    }

    fn fail(subject: impl Display, found: impl Display, advice: impl Display) -> Self {
        Self { level: Level::Fail, ..Self::warn(subject, found, advice) }
    }

    fn print(&self) {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warn => "warn",
            Level::Fail => "FAIL",
        };
        output::line(printable(&format!("{level:<5}{}: {}", self.subject, self.found)));
        for line in self.advice.iter().flat_map(|advice| wrapped(advice, 74)) {
            output::line(format_args!("     {line}"));
        }
    }
}

pub(crate) async fn run(args: Args, layers: &Layers) -> anyhow::Result<()> {
    let config = own_gateway(layers)?;
    let mut findings = Vec::new();
    let mut report = |finding: Finding| {
        if !args.json {
            finding.print();
        }
        findings.push(finding);
    };
    host::findings().await.into_iter().for_each(&mut report);
    if let Some(mut config) = config {
        config.retries = 0;
        config.timeouts.request = args.timeout;
        config.engine_load_interval = None;
        // With the default routing, no request skips its prefill.
        config.scheduler.routing = kvgate_scheduler::Routing::default();
        pairs::check(config, &mut report).await?;
    }
    if args.json {
        output::line(json!({"version": 1, "findings": findings}));
    }
    let failed = findings.iter().filter(|finding| finding.level == Level::Fail).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}

//! `kvgate audit`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use kvgate_audit::{
    Audit, Comparison, Mode, Options, SavedReport,
    render::{Page, headline},
};
use kvgate_benches::child;
use kvgate_stored::Document;
use tokio::time::sleep;

use crate::{
    flags, output, report_file,
    service::{self, Signals},
};

const COMMAND_GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The process to audit, with its descendants
    #[arg(long, value_name = "N", required_unless_present = "command", conflicts_with = "command")]
    pid: Option<u32>,

    /// How long to watch. Ctrl-C ends it early, with a report
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = flags::time)]
    duration: Duration,

    /// The memory limit to forecast against [default: that of the target's cgroup]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    memory_limit: Option<usize>,

    /// Say which owners have gone, stayed or come since this earlier JSON report
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,

    /// Never pause a thread of the target. Owners are then uncertain, and have no Python stacks
    #[arg(long)]
    no_pause: bool,

    #[command(flatten)]
    outputs: OutputFlags,

    /// A command to start and audit, in place of --pid. It is stopped when the audit ends
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// Where the report is written.
#[derive(clap::Args)]
pub(crate) struct OutputFlags {
    /// Also write the report as one HTML page, with a plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The verdict was `growing`, which has an exit code of its own.
#[derive(Debug, thiserror::Error)]
#[error("memory is growing")]
pub(crate) struct Growing;

impl OutputFlags {
    pub(crate) fn check_writable(&self) -> anyhow::Result<()> {
        report_file::check_writable("--html", self.html.as_deref())
    }

    /// Writes the report, and then fails with [`Growing`] if that is the verdict.
    pub(crate) fn write(&self, page: &Page, json: &str) -> anyhow::Result<()> {
        if self.json {
            output::line(json);
        } else {
            output::text(page.text());
        }
        if let Some(path) = &self.html {
            report_file::write(path, &page.html())?;
        }
        if page.trend.is_growing() { Err(Growing.into()) } else { Ok(()) }
    }
}

fn read_report(path: &Path) -> anyhow::Result<SavedReport> {
    let document = Document::read(path).context("--compare")?;
    SavedReport::parse(document.text()).with_context(|| format!("--compare: {}", path.display()))
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let earlier = args.compare.as_deref().map(read_report).transpose()?;
    args.outputs.check_writable()?;
    let mut signals = Signals::catch()?;
    let mut command = child::start(&args.command)?;
    // Raised after the spawn, so that the command does not inherit the higher limit.
    service::raise_descriptor_limit();
    let pid = args.pid.or_else(|| command.as_ref()?.id()).context("the command has ended")?;
    let report = async {
        let memory_limit = args.memory_limit.map(|bytes| bytes as u64);
        let options = Options { mode: Mode::OnDemand, memory_limit, may_pause: !args.no_pause };
        let audit = Audit::start(pid, options).await?;
        tokio::select! {
            () = show_progress(&audit, args.duration) => {}
            () = sleep(args.duration) => {}
            () = signals.next() => {}
        }
        audit.report().await
    }
    .await;

    if let Some(command) = &mut command {
        let has_no_verdict =
            !report.as_ref().is_ok_and(|report| report.accounts.trend.window_seconds > 0.0);
        match command.try_wait()? {
            Some(status) if has_no_verdict && !status.success() => {
                bail!("the command failed ({status})")
            }
            Some(status) => output::note(format_args!("The command ended by itself ({status}).")),
            None => child::stop(command, COMMAND_GRACE).await,
        }
    }
    let mut report = report?;
    report.comparison = earlier.map(|earlier| Comparison::of(&earlier, &report));
    args.outputs.write(&Page::of(&report), &serde_json::to_string(&report)?)
}

/// Shows the current verdict in a progress bar. Returns when the target has ended.
async fn show_progress(audit: &Audit, duration: Duration) {
    let bar = output::progress(duration.as_millis() as u64, "{percent}%");
    let mut accounts = audit.accounts();
    loop {
        let latest = accounts.borrow_and_update().clone();
        bar.set_message(format!("{}\n", headline(&latest)));
        bar.set_position((latest.seconds * 1000.0) as u64);
        if latest.has_ended || accounts.changed().await.is_err() {
            return;
        }
    }
}

//! The process's log, which goes to stderr.

mod json;
mod writer;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

pub(crate) use self::writer::{dropped_lines, flush};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn start(level: LevelFilter, format: LogFormat) -> std::io::Result<()> {
    writer::start()?;
    let ours = Targets::new().with_target("kvgate", level).with_target("kvtransfer", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| writer::Queued)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    let log = tracing_subscriber::registry().with(ours);
    match format {
        LogFormat::Text => log.with(lines).init(),
        LogFormat::Json => log.with(lines.event_format(json::JsonLine)).init(),
    }
    Ok(())
}

//! The process's log, which goes to stderr.

mod json;
mod writer;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt::MakeWriter, prelude::*};

pub(crate) use self::writer::{dropped_lines, flush};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn start(level: LevelFilter, format: LogFormat) -> std::io::Result<()> {
    writer::start()?;
    start_on(|| writer::Queued, level, format);
    Ok(())
}

/// Like [`start`], but the lines go to `writer`.
pub(crate) fn start_on(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
    level: LevelFilter,
    format: LogFormat,
) {
    let ours = Targets::new().with_target("kvgate", level).with_target("kvtransfer", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    let log = tracing_subscriber::registry().with(ours);
    match format {
        LogFormat::Text => log.with(lines).init(),
        LogFormat::Json => log.with(lines.event_format(json::JsonLine)).init(),
    }
}

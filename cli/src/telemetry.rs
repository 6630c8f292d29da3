//! The process's log and metrics.

use std::{sync::Arc, time::Duration};

use kvgate_protocol::http::RenderMetrics;
use metrics::gauge;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::runtime::Handle;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::allocator;

/// Every histogram is of seconds.
const BUCKETS: [f64; 18] = [
    0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    30.0, 60.0, 300.0,
];
/// Histograms queue their samples until upkeep, so it has to run whether anybody scrapes or not.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn start_log(level: LevelFilter, format: LogFormat) {
    let ours = Targets::new().with_target("kvgate", level).with_target("kvtransfer", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    let log = tracing_subscriber::registry().with(ours);
    match format {
        LogFormat::Text => log.with(lines).init(),
        LogFormat::Json => log.with(lines.json().flatten_event(true)).init(),
    }
}

/// Installs the recorder. It must come before anything that records.
pub(crate) fn start_metrics() -> anyhow::Result<RenderMetrics> {
    let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    crate::metric_help::describe_all();
    let kept = recorder.clone();
    let runtime = Handle::current();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            kept.run_upkeep();
        }
    });
    Ok(Arc::new(move || {
        allocator::publish_gauges();
        gauge!("kvgate_tasks")
            .set((runtime.metrics().num_alive_tasks() + crate::threads::tasks()) as f64);
        recorder.render()
    }))
}

//! The process's metrics.

use std::{sync::Arc, time::Duration};

use kvgate_gateway::LATENCY_BUCKETS;
use kvgate_http::RenderMetrics;
use metrics::{counter, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::runtime::Handle;

use crate::allocator;

/// Histograms queue their samples until upkeep, so it has to run whether anybody scrapes or not.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Installs the recorder. Call it before anything records a metric.
pub(crate) fn start_metrics() -> anyhow::Result<RenderMetrics> {
    let recorder = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.install_recorder()?;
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
        counter!("kvgate_log_lines_dropped_total").absolute(crate::log::dropped_lines());
        gauge!("kvgate_tasks")
            .set((runtime.metrics().num_alive_tasks() + crate::threads::tasks()) as f64);
        recorder.render()
    }))
}

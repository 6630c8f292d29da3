//! Sends traces to a collector, in batches. A collector that is down or slow costs requests nothing.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, header};
use kvgate_http::{Client, collect};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::trace::{Trace, attribute};
use crate::config::TraceConfig;

const WAITING_MAX: usize = 8192;
const BATCH_MAX: usize = 256;
const INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_BYTES_MAX: usize = 1 << 20;

pub(crate) struct Exporter {
    config: TraceConfig,
    client: Client,
    waiting: Mutex<Vec<Trace>>,
    /// Whether the last batch failed. It is held while sending, so that a flush waits for that.
    is_failing: tokio::sync::Mutex<bool>,
}

impl Exporter {
    pub(crate) fn start(config: TraceConfig) -> Arc<Self> {
        let client = Client::new(config.origin.clone(), TIMEOUT);
        let exporter = Arc::new(Self {
            config,
            client,
            waiting: Mutex::default(),
            is_failing: Default::default(),
        });
        let running = Arc::clone(&exporter);
        tokio::spawn(async move {
            loop {
                sleep(INTERVAL).await;
                running.flush().await;
            }
        });
        exporter
    }

    pub(crate) fn samples(&self) -> bool {
        rand::random::<f64>() < self.config.sample_ratio
    }

    pub(crate) fn send(&self, trace: Trace) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < WAITING_MAX { waiting.push(trace) } else { count("dropped", 1) }
    }

    /// Sends the traces that wait. After one failure, the rest is dropped.
    pub(crate) async fn flush(&self) {
        let mut is_failing = self.is_failing.lock().await;
        let traces = std::mem::take(&mut *self.waiting.lock());
        for (index, batch) in traces.chunks(BATCH_MAX).enumerate() {
            let outcome = timeout(TIMEOUT, self.post(batch)).await;
            let outcome = outcome.unwrap_or_else(|_| Err("did not answer in time".into()));
            let was_failing = std::mem::replace(&mut *is_failing, outcome.is_err());
            if let Err(problem) = outcome {
                if !was_failing {
                    tracing::warn!(
                        "traces are lost: the collector at {} {problem}",
                        self.config.origin
                    );
                }
                return count("failed", traces.len() - index * BATCH_MAX);
            }
            count("sent", batch.len());
        }
    }

    async fn post(&self, batch: &[Trace]) -> Result<(), String> {
        let body = json!({"resourceSpans": [{
            "resource": {"attributes": [attribute("service.name", "kvgate")]},
            "scopeSpans": [{
                "scope": {"name": "kvgate", "version": env!("CARGO_PKG_VERSION")},
                "spans": Vec::from_iter(batch.iter().flat_map(Trace::encode)),
            }],
        }]});
        let path = self.config.path.path_and_query().map_or("/", |path| path.as_str());
        let json = (&header::CONTENT_TYPE, &HeaderValue::from_static("application/json"));
        let message = self.client.post(path, [json], Bytes::from(body.to_string()).into());
        let (head, body) = message.send().await.map_err(|error| error.to_string())?.into_parts();
        // The body is read so that the connection can be used again.
        let _ = collect(body, REPLY_BYTES_MAX).await;
        head.status.is_success().then_some(()).ok_or_else(|| format!("answered {}", head.status))
    }
}

fn count(outcome: &'static str, traces: usize) {
    metrics::counter!("kvgate_traces_total", "outcome" => outcome).increment(traces as u64);
}

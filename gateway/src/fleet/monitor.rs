//! Keeps asking a worker how it is, what it serves, and whether its blocks were read late.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::StatusCode;
use kvgate_protocol::{
    Leg,
    dialect::{LATE_READS_METRIC, engine_ids},
    http::{Client, ClientError},
    shim::INCARNATION_HEADER,
};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::{ShimError, Worker, shim::ShimLink, watcher::Watcher, worker::Facts};
use crate::Shared;

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// A busy engine may miss a check or two. One that refuses connections is out at once.
const MISSES_TO_FAIL: u32 = 3;
/// The time between checks of a worker that is down or under suspicion.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
enum Ailment {
    #[error("it {0}")]
    Unreachable(#[from] ClientError),
    #[error("its /health answered {0}")]
    Status(StatusCode),
    #[error("it is a shim, and {0}")]
    Shim(#[from] ShimError),
    #[error("its bootstrap server, on port {0}, names no engine")]
    Bootstrap(u16),
    #[error("it did not answer in time")]
    Silent,
}

pub(crate) struct Monitor {
    shared: Arc<Shared>,
    worker: Arc<Worker>,
    /// `None` before the first check.
    misses: Option<u32>,
    late_reads: LateReads,
    watcher: Option<Watcher>,
}

impl Monitor {
    pub(crate) fn new(shared: &Arc<Shared>, worker: &Arc<Worker>) -> Self {
        let (shared, worker) = (Arc::clone(shared), Arc::clone(worker));
        Self { shared, worker, misses: None, late_reads: LateReads::default(), watcher: None }
    }

    pub(crate) async fn run(mut self) {
        let interval = self.shared.config.health_interval;
        loop {
            if self.misses == Some(0) {
                let _ = timeout(interval, self.worker.suspected.notified()).await;
            }
            self.check().await;
            sleep(RECHECK_INTERVAL.min(interval)).await;
        }
    }

    pub(crate) async fn check(&mut self) {
        let outcome = timeout(CHECK_TIMEOUT, self.examine()).await.unwrap_or(Err(Ailment::Silent));
        let (url, before) = (&self.worker.url, self.misses);
        match outcome {
            Ok(facts) => {
                let models_changed = self.worker.facts.read().models != facts.models;
                if self.worker.role == Leg::Decode {
                    Watcher::renew(
                        &mut self.watcher,
                        &self.shared,
                        &self.worker,
                        facts.shim.as_ref(),
                    );
                }
                *self.worker.facts.write() = facts;
                if models_changed {
                    self.shared.fleet.on_models_changed();
                }
                self.misses = Some(0);
                if !self.worker.healthy.swap(true, Relaxed) {
                    tracing::info!(worker = %url, "a {} worker is up", self.worker.role.name());
                }
                self.watch_late_reads().await;
            }
            Err(ailment) => {
                let misses = before.unwrap_or(0).saturating_add(1);
                self.misses = Some(misses);
                let is_down = misses >= MISSES_TO_FAIL
                    || matches!(ailment, Ailment::Unreachable(ClientError::Connect(_)));
                if before.is_none() || (is_down && self.worker.healthy.swap(false, Relaxed)) {
                    tracing::warn!(worker = %url, "a {} worker is down: {ailment}", self.worker.role.name());
                }
            }
        }
    }

    async fn examine(&self) -> Result<Facts, Ailment> {
        let (client, mut facts) = (&self.worker.client, self.worker.facts.read().clone());
        let health = client.get("/health").await?;
        if !health.status().is_success() {
            return Err(Ailment::Status(health.status()));
        }
        facts.shim = match (health.headers().get(INCARNATION_HEADER), facts.shim) {
            (None, _) => None,
            (Some(incarnation), Some(known)) if known.incarnation == *incarnation => Some(known),
            (Some(_), _) => {
                Some(Arc::new(ShimLink::describe(client.origin(), &self.shared.links).await?))
            }
        };
        facts.models = models(client).await.unwrap_or(facts.models);

        // At each check, because an engine that restarts comes back with a new id.
        if self.worker.role == Leg::Prefill && self.shared.config.dialect.traits().needs_engine_id {
            let port = self.worker.bootstrap_port;
            let reply =
                Client::new(client.origin().with_port(port), CHECK_TIMEOUT).get("/query").await;
            let ids = reply.ok().and_then(|reply| engine_ids(reply.body()));
            facts.engine_ids = ids.filter(|ids| !ids.is_empty()).ok_or(Ailment::Bootstrap(port))?;
        }
        Ok(facts)
    }

    async fn watch_late_reads(&mut self) {
        let worker = &self.worker;
        if worker.role != Leg::Prefill || !self.shared.config.dialect.traits().counts_late_reads {
            return;
        }
        let Ok(Ok(page)) = timeout(CHECK_TIMEOUT, worker.client.get("/metrics")).await else {
            return;
        };
        let Some(total) = sum_of(LATE_READS_METRIC, &String::from_utf8_lossy(page.body())) else {
            return;
        };
        let late = self.late_reads.observe(total, worker.doubtful_releases.swap(0, Relaxed));
        metrics::counter!("kvgate_late_reads_total", "worker" => worker.url.clone())
            .increment(late);
        if late > 0 {
            tracing::error!(
                worker = %worker.url,
                count = late,
                "a decode read KV blocks after their lease had ended, so answers may have been wrong: \
                 raise the engines' kv_lease_duration, or lighten the load on decode"
            );
        }
    }
}

async fn models(client: &Client) -> Option<Vec<String>> {
    #[derive(Deserialize)]
    struct List {
        data: Vec<Model>,
    }
    #[derive(Deserialize)]
    struct Model {
        id: String,
    }
    let list: List = serde_json::from_slice(client.get("/v1/models").await.ok()?.body()).ok()?;
    Some(list.data.into_iter().map(|model| model.id).collect())
}

/// The sum over all series of a metric, in Prometheus's text format.
fn sum_of(metric: &str, page: &str) -> Option<u64> {
    let values = page.lines().filter_map(|line| {
        let rest = line.strip_prefix(metric).filter(|rest| rest.starts_with(['{', ' ']))?;
        rest.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok()
    });
    values.reduce(|a, b| a + b).map(|sum| sum as u64)
}

/// Turns an engine's counter into news. A release of ours that came second counts there too.
#[derive(Default)]
struct LateReads {
    last_total: Option<u64>,
    /// Releases from before the last look, which the engine may not have counted yet.
    unmatched_releases: u64,
}

impl LateReads {
    fn observe(&mut self, total: u64, releases: u64) -> u64 {
        let risen = match self.last_total.replace(total) {
            None => 0,
            // A counter that fell has restarted from zero.
            Some(last) => total.checked_sub(last).unwrap_or(total),
        };
        let after_older = risen.saturating_sub(self.unmatched_releases);
        self.unmatched_releases = releases.saturating_sub(after_older);
        after_older.saturating_sub(releases)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_releases_explain_a_rise_for_one_more_look_only() {
        let mut late = LateReads::default();
        let looks = [(7, 0), (8, 0), (9, 3), (10, 0), (11, 0), (2, 0)];
        assert_eq!(
            looks.map(|(total, releases)| late.observe(total, releases)),
            [0, 1, 0, 0, 1, 2]
        );
    }

    #[test]
    fn series_are_summed_and_longer_names_left_out() {
        let page = "# HELP m x\nm{engine=\"0\",name=\"a} b\"} 1.0\nm{engine=\"1\"} 2.0 17\nm_created 9e9\n";
        assert_eq!((sum_of("m", page), sum_of("other", page)), (Some(3), None));
    }
}

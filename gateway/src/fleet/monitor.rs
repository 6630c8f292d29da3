//! Keeps asking a worker how it is, what it serves, and whether its blocks were read late.

use std::{
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::StatusCode;
use kvgate_protocol::{
    Key, Leg,
    dialect::{LATE_READS_METRIC, engine_ids},
    http::{Client, ClientError},
    shim::INCARNATION_HEADER,
};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{Count, ShimError, Worker, shim::ShimLink, watcher::Watcher, worker::Facts};
use crate::{Gateway, Shared, kv_events::Subscription, policy::PolicyKind};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// A busy engine may miss a check or two. One that refuses connections is out at once.
const MISSES_TO_FAIL: u32 = 3;
/// The time between checks of a worker that is down or under suspicion.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);
/// One that has been down for this many checks is asked ever more seldom, up to the usual interval.
const EAGER_RECHECKS: u32 = 40;
/// A worker that stays up is asked for its models at one check in this many.
const CHECKS_PER_MODELS: u32 = 6;
/// Checks are made in this many batches an interval, since waking up costs more than a check.
const BATCHES: u32 = 16;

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
    #[error("it refuses this gateway: see --api-key and --cluster-cert")]
    Refuses,
    #[error("it did not answer in time")]
    Silent,
}

pub(super) struct Monitor {
    gateway: Gateway,
    /// As of this check.
    shared: Arc<Shared>,
    worker: Arc<Worker>,
    /// `None` before the first check.
    misses: Option<u32>,
    late_reads: LateReads,
    checks: u32,
    /// The worker's count of requests, at the last check.
    turns: usize,
    watcher: Option<Watcher>,
    events: Option<Subscription>,
}

impl Monitor {
    pub(super) fn new(gateway: &Gateway, worker: &Arc<Worker>) -> Self {
        Self {
            gateway: gateway.clone(),
            shared: gateway.current(),
            worker: Arc::clone(worker),
            misses: None,
            late_reads: LateReads::default(),
            checks: 0,
            turns: 0,
            watcher: None,
            events: None,
        }
    }

    pub(super) async fn run(mut self) {
        // The first wait is cut by chance, so that a large fleet is not checked all at once.
        let mut share = rand::random_range(0.5..1.0);
        loop {
            self.check().await;
            self.worker.checked.cancel();
            let (interval, misses) = (self.shared.config.health_interval, self.misses.unwrap_or(0));
            let pause = RECHECK_INTERVAL * misses.saturating_sub(EAGER_RECHECKS).max(1);
            let earliest = Instant::now() + pause.min(interval);
            if misses == 0 {
                let rest = interval.mul_f64(std::mem::replace(&mut share, 1.0));
                let due = on_grid(Instant::now() + rest, interval / BATCHES);
                if timeout_at(due, self.worker.suspected.notified()).await.is_ok() {
                    self.checks = 0;
                }
            }
            sleep_until(earliest).await;
        }
    }

    async fn check(&mut self) {
        self.shared = self.gateway.current();
        let outcome = timeout(CHECK_TIMEOUT, self.examine()).await.unwrap_or(Err(Ailment::Silent));
        let before = self.misses;
        *self.worker.ailment.lock() = outcome.as_ref().err().map(Ailment::to_string);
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
                (self.misses, self.checks) = (Some(0), (self.checks + 1) % CHECKS_PER_MODELS);
                self.follow_events();
                if !self.worker.healthy.swap(true, Relaxed) {
                    tracing::info!(worker = %self.worker.url, "a {} worker is up", self.worker.role.name());
                }
                self.watch_late_reads().await;
            }
            Err(ailment) => {
                let misses = before.unwrap_or(0).saturating_add(1);
                (self.misses, self.checks) = (Some(misses), 0);
                let is_down = misses >= MISSES_TO_FAIL
                    || matches!(ailment, Ailment::Unreachable(ClientError::Connect(_)));
                if before.is_none() || (is_down && self.worker.healthy.swap(false, Relaxed)) {
                    tracing::warn!(worker = %self.worker.url, "a {} worker is down: {ailment}", self.worker.role.name());
                }
            }
        }
    }

    fn follow_events(&mut self) {
        let (routing, worker) = (&self.shared.config.routing, &self.worker);
        if routing.policy(worker.role) != PolicyKind::KvAware {
            self.events = None;
        } else if self.events.is_none() {
            self.events = Some(Subscription::start(worker, routing.kv_ports));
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
            (Some(_), _) => Some(Arc::new(ShimLink::describe(client, &self.shared.links).await?)),
        };
        if self.checks == 0 || self.shared.fleet.has_several_models.load(Relaxed) {
            let key = self.shared.config.keys.engine.as_ref();
            facts.models = models(client, key).await?.unwrap_or(facts.models);
        }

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
        // An engine's page is large, so one that has had no work from us is asked seldom.
        let turns = worker.turn.load(Relaxed);
        let is_in_use =
            std::mem::replace(&mut self.turns, turns) != turns || worker.count(Count::Leases) > 0;
        if !is_in_use && self.checks != 1 {
            return;
        }
        let Ok(Ok(page)) = timeout(CHECK_TIMEOUT, worker.client.get("/metrics")).await else {
            return;
        };
        let Some(total) = sum_of(LATE_READS_METRIC, &String::from_utf8_lossy(page.body())) else {
            return;
        };
        let late = self.late_reads.observe(total, worker.doubtful_releases.swap(0, Relaxed));
        worker.late_reads.fetch_add(late, Relaxed);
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

/// The next time from `time` on that all monitors with this `step` share.
fn on_grid(time: Instant, step: Duration) -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let step = step.max(Duration::from_millis(1));
    *ORIGIN + step.mul_f64((time - *ORIGIN).div_duration_f64(step).ceil())
}

/// `None` if it will not tell, as when it wants a key that only clients have.
async fn models(client: &Client, key: Option<&Key>) -> Result<Option<Arc<[String]>>, Ailment> {
    #[derive(Deserialize)]
    struct List {
        data: Vec<Model>,
    }
    #[derive(Deserialize)]
    struct Model {
        id: String,
    }
    let Ok(reply) = client.get_with("/v1/models", key).await else { return Ok(None) };
    let wants_certificate = || reply.body().windows(14).any(|word| word == b"no_certificate");
    if reply.status() == StatusCode::UNAUTHORIZED && (key.is_some() || wants_certificate()) {
        return Err(Ailment::Refuses);
    }
    let list = serde_json::from_slice::<List>(reply.body()).ok();
    Ok(list.map(|list| list.data.into_iter().map(|model| model.id).collect()))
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

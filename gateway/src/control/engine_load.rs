//! Reads how busy an engine is from its metrics. That includes what other replicas have given it.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use crate::{
    config::{Config, LiveConfig},
    dispatch::Dispatcher,
    engines::{EngineMetrics, Page},
    upstream::Worker,
};

/// In a larger fleet the time between scrapes grows, so that their total cost stays the same.
const WORKERS_AT_FULL_RATE: usize = 128;
/// After this long without a request, the gateway scrapes once in each health interval, and only if
/// it waits for full engines.
pub(super) const IDLE_AFTER: Duration = Duration::from_secs(60);

/// The time between scrapes, if the settings have any use for this worker's load.
pub(super) fn interval_for(worker: &Worker, config: &Config) -> Option<Duration> {
    let scheduler = &config.scheduler;
    config.engine_load_interval.filter(|_| {
        scheduler.waits_for_full_engines || scheduler.routing.heeds_engine_load(worker.role())
    })
}

/// The time between scrapes in a fleet of this size.
pub(super) fn scaled(interval: Duration, dispatcher: &Dispatcher) -> Duration {
    interval * dispatcher.worker_count().div_ceil(WORKERS_AT_FULL_RATE).max(1) as u32
}

/// Scrapes the worker's load until a reload leaves no use for it.
pub(super) async fn follow(config: LiveConfig, dispatcher: Arc<Dispatcher>, worker: Arc<Worker>) {
    let mut next_idle_read = Instant::now();
    loop {
        let config = config.load_full();
        let Some(interval) = interval_for(&worker, &config) else {
            return tell_scheduler(&dispatcher, &worker, &config, None);
        };
        let is_active = dispatcher.has_had_request_within(IDLE_AFTER);
        if is_active || Instant::now() >= next_idle_read {
            next_idle_read = Instant::now() + config.health_interval;
            let is_wanted = is_active || config.scheduler.waits_for_full_engines;
            let metrics = if is_wanted { scrape(&worker, &config).await } else { None };
            tell_scheduler(&dispatcher, &worker, &config, metrics);
        }
        sleep(scaled(interval, &dispatcher)).await;
    }
}

async fn scrape(worker: &Worker, config: &Config) -> Option<EngineMetrics> {
    let page = timeout(config.health_timeout, worker.pages(config).get(Page::Metrics)).await;
    Some((worker.engine().read_metrics)(page.ok()?.ok()?.body()))
}

/// Without `metrics`, the scheduler forgets the last load, and keeps the size of the cache.
fn tell_scheduler(
    dispatcher: &Arc<Dispatcher>,
    worker: &Worker,
    config: &Config,
    metrics: Option<EngineMetrics>,
) {
    let picks_ranks = worker.info.read().ranks.unwrap_or(config.scheduler.ranks) > 1;
    let EngineMetrics { load, progress, .. } = metrics.unwrap_or_default();
    dispatcher.update_fleet(|fleet, now| {
        if let Some(metrics) = metrics {
            fleet.set_cache_tokens(worker.id, metrics.cache_tokens(picks_ranks));
        }
        fleet.on_engine_load(worker.id, load);
        fleet.on_engine_progress(worker.id, progress, now);
    });
}

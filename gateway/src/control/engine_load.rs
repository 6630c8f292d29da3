//! Reads how busy an engine is from its metrics. That includes what other replicas have given it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kvgate_protocol::prometheus::Scrape;
use kvgate_scheduler::EngineLoad;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    config::{Config, LiveConfig},
    dispatch::Dispatcher,
    engines::Engine,
    upstream::Worker,
};

/// The gauges of running requests, waiting requests and KV use.
const VLLM_GAUGES: [&str; 3] =
    ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"];
const SGLANG_GAUGES: [&str; 3] =
    ["sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"];

/// In a larger fleet the time between readings grows, so that their cost stays the same.
const WORKERS_AT_FULL_RATE: usize = 128;
/// A gateway that has had no request for this long reads only what its gauges need.
const IDLE_AFTER: Duration = Duration::from_secs(60);

/// The time between readings, if the settings have any use for this worker's load.
pub(super) fn interval_for(worker: &Worker, config: &Config) -> Option<Duration> {
    let scheduler = &config.scheduler;
    config.engine_load_interval.filter(|_| {
        scheduler.waits_for_full_engines || scheduler.routing.heeds_engine_load(worker.role())
    })
}

/// Runs for as long as the settings ask for it.
pub(super) async fn follow(config: LiveConfig, dispatcher: Arc<Dispatcher>, worker: Arc<Worker>) {
    let mut next_idle_read = Instant::now();
    loop {
        let config = config.load_full();
        let Some(interval) = interval_for(&worker, &config) else { break };
        let is_active = dispatcher.has_had_request_within(IDLE_AFTER);
        if is_active || Instant::now() >= next_idle_read {
            next_idle_read = Instant::now() + config.health_interval;
            let is_wanted = is_active || config.scheduler.waits_for_full_engines;
            let load = if is_wanted { read(&worker, &config).await } else { None };
            dispatcher.update_fleet(|fleet, _| fleet.on_engine_load(worker.id, load));
        }
        sleep(interval * dispatcher.worker_count().div_ceil(WORKERS_AT_FULL_RATE).max(1) as u32)
            .await;
    }
    dispatcher.update_fleet(|fleet, _| fleet.on_engine_load(worker.id, None));
}

async fn read(worker: &Worker, config: &Config) -> Option<EngineLoad> {
    let path = if worker.shim().is_some() { "/engine/metrics" } else { "/metrics" };
    let page =
        timeout(config.health_timeout, worker.client.get_with(path, config.keys.engine.as_ref()));
    parse(worker.dialect.traits().engine, page.await.ok()?.ok()?.body())
}

fn parse(engine: Engine, page: &[u8]) -> Option<EngineLoad> {
    let names = if engine == Engine::Sglang { SGLANG_GAUGES } else { VLLM_GAUGES };
    let scrape = Scrape::of(page, &names);
    // SGLang can repeat a figure for each tensor-parallel and pipeline rank, and split it by priority.
    let values = |name| {
        let samples = scrape.samples(name).filter(|sample| {
            sample.label("priority").is_none_or(str::is_empty)
                && sample.label("pp_rank").is_none_or(|rank| rank == "0")
        });
        let mut by_rank = BTreeMap::new();
        for sample in samples {
            by_rank
                .entry(sample.label("engine").or(sample.label("dp_rank")))
                .or_insert(sample.value);
        }
        Vec::from_iter(by_rank.into_values())
    };
    let [running, waiting, kv_usage] = names.map(values);
    (!waiting.is_empty()).then(|| EngineLoad {
        running: running.iter().sum::<f64>() as usize,
        waiting: waiting.iter().sum::<f64>() as usize,
        // A worker has room while any of its ranks has.
        kv_usage: kv_usage
            .into_iter()
            .filter(|usage| usage.is_finite())
            .reduce(f64::min)
            .unwrap_or(0.0),
        ranks: waiting.len(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_data_parallel_rank_counts_once() {
        let page = br#"
sglang:num_queue_reqs{dp_rank="0",tp_rank="0",pp_rank="0",priority="3"} 1
sglang:num_queue_reqs{dp_rank="0",tp_rank="0",pp_rank="0",priority=""} 5
sglang:num_queue_reqs{dp_rank="0",tp_rank="1",pp_rank="0",priority=""} 5
sglang:num_queue_reqs{dp_rank="1",tp_rank="0",pp_rank="0",priority=""} 2
sglang:token_usage{dp_rank="0"} 0.9
sglang:token_usage{dp_rank="1"} 0.5
vllm:num_requests_waiting_by_reason{engine="0"} 9
"#;
        assert_eq!(
            parse(Engine::Sglang, page),
            Some(EngineLoad { running: 0, waiting: 7, kv_usage: 0.5, ranks: 2 })
        );
        assert_eq!(parse(Engine::Vllm, page), None);
    }
}

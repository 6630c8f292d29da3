//! Reads how busy an engine is from its metrics. That includes what other replicas have given it.

use std::sync::Arc;

use kvgate_protocol::{dialect::Engine, prometheus::Scrape};
use kvgate_scheduler::EngineLoad;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    config::{Config, LiveConfig},
    dispatch::Dispatcher,
    upstream::Worker,
};

/// The gauges of running requests, waiting requests and KV use.
const VLLM_GAUGES: [&str; 3] =
    ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"];
const SGLANG_GAUGES: [&str; 3] =
    ["sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"];

/// Runs for as long as the settings ask for it. An idle worker is read only as often as it is checked.
pub(super) async fn follow(config: LiveConfig, dispatcher: Arc<Dispatcher>, worker: Arc<Worker>) {
    let mut next_idle_read = Instant::now();
    while let Some(interval) = config.load().engine_load_interval {
        let config = config.load_full();
        let status = dispatcher.with_fleet(|fleet, now| fleet.status(worker.id, now));
        let is_busy =
            status.is_some_and(|status| status.requests > 0 || status.is_limited_by_engine);
        if is_busy || Instant::now() >= next_idle_read {
            next_idle_read = Instant::now() + config.health_interval;
            let load = read(&worker, &config).await;
            dispatcher.update_fleet(|fleet, _| fleet.on_engine_load(worker.id, load));
        }
        sleep(interval).await;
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
        let mut by_rank = std::collections::BTreeMap::new();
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

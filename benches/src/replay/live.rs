//! Plays a trace against any OpenAI endpoint, each request at its own time.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use kvgate_http::{Key, Origin};
use kvgate_scheduler::Targets;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;
use tokio::time::{sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub use super::workers::Modelled;
use super::{
    report::{Report, Times, share},
    trace::Trace,
    workers::{MODEL, Workers},
};
use crate::endpoint::{AskError, Endpoint, NoModel};

/// Past this, later requests wait, and the wait counts in their times.
const OPEN_MAX: usize = 8192;
const GATEWAY_PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Where and how to play.
#[derive(Clone, Debug)]
pub struct Config {
    /// The endpoints, at least one. Each request takes one of them by chance.
    pub urls: Vec<Origin>,
    /// What goodput is measured by.
    pub targets: Targets,
    /// By default, the first model that the endpoint lists.
    pub model: Option<String>,
    /// A bearer token.
    pub api_key: Option<Key>,
    /// How many times faster than in the trace requests arrive.
    pub load: f64,
    /// How long one request may take.
    pub timeout: Duration,
    /// Workers to run for the gateway, if it has none of its own.
    pub workers: Option<Modelled>,
}

/// Why a replay could not begin.
#[derive(Debug, thiserror::Error)]
pub enum LiveError {
    /// The endpoint named no model.
    #[error(transparent)]
    Load(#[from] NoModel),
    /// A port is taken.
    #[error("cannot start the modelled workers (see --workers-from-port): {0}")]
    Workers(#[from] io::Error),
    /// No request got through.
    #[error("no gateway at {0} serves the modelled workers ({1})")]
    NoGateway(Origin, AskError),
}

/// Returns the report, and the failures by cause. It calls `on_done` after each request.
pub async fn run(
    trace: &Trace,
    config: &Config,
    on_done: impl Fn(),
) -> Result<(Report, BTreeMap<String, u64>), LiveError> {
    let endpoint = |url| Arc::new(Endpoint::new(url, config.api_key.as_ref(), config.timeout));
    let endpoints = Vec::from_iter(config.urls.iter().map(endpoint));
    let (model, workers) = prepare(config, &endpoints).await?;
    let choices = SmallRng::seed_from_u64(1).random_iter::<u32>();
    let start = Instant::now();
    let speed = config.workers.as_ref().map_or(1.0, |workers| workers.speed);
    let due = stream::iter(trace.0.iter().zip(choices)).map(async |(request, choice)| {
        let due = start + request.arrival(config.load * speed);
        sleep_until(due.into()).await;
        let endpoint = Arc::clone(&endpoints[choice as usize % endpoints.len()]);
        let body = request.body(&model);
        let ask = async move {
            let answer = endpoint.chat(body, true).await.map_err(|cause| cause.to_string())?;
            Ok((answer, due, due.elapsed()))
        };
        AbortOnDropHandle::new(tokio::spawn(ask))
            .await
            .unwrap_or_else(|error| Err(error.to_string()))
    });

    let mut times = Times::new(config.targets);
    let mut failed = BTreeMap::new();
    let mut usage = [0, 0];
    let mut outcomes = due.buffer_unordered(OPEN_MAX);
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok((answer, due, end)) => {
                let first_token = answer.token_times.first().map_or(end, |&first| first - due);
                times.add(first_token.mul_f64(speed), end.mul_f64(speed), answer.tokens());
                if let Some(cached) =
                    answer.usage["prompt_tokens_details"]["cached_tokens"].as_u64()
                {
                    let prompt = answer.usage["prompt_tokens"].as_u64().unwrap_or(0);
                    usage = [cached.saturating_add(usage[0]), prompt.saturating_add(usage[1])];
                }
            }
            Err(cause) => *failed.entry(cause).or_default() += 1,
        }
        on_done();
    }
    let tallies = workers.map(|workers| workers.take_tallies()).unwrap_or_default();
    let mut report = Report::of(trace, config.load, &tallies, times);
    report.prefix_hit_rate = report.prefix_hit_rate.or(share(usage[0] as f64, usage[1] as f64));
    [report.prefill_workers, report.decode_workers] =
        [0, 1].map(|role| config.workers.as_ref().map(|workers| workers.counts[role]));
    Ok((report, failed))
}

async fn prepare(
    config: &Config,
    endpoints: &[Arc<Endpoint>],
) -> Result<(String, Option<Workers>), LiveError> {
    let Some(modelled) = &config.workers else {
        let model = endpoints[0].model(config.model.as_deref()).await?;
        return Ok((model, None));
    };
    let workers = Workers::start(modelled)?;
    let start = Instant::now();
    let probe =
        json!({"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "?"}]});
    for (endpoint, url) in endpoints.iter().zip(&config.urls) {
        while let Err(cause) = endpoint.chat(probe.to_string().into(), false).await {
            if start.elapsed() > GATEWAY_PATIENCE {
                return Err(LiveError::NoGateway(url.clone(), cause));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
    // A gateway serves as soon as it has one worker of each role. The rest need their checks too.
    sleep(8 * POLL_INTERVAL).await;
    workers.take_tallies();
    Ok((MODEL.into(), Some(workers)))
}

//! Plays a trace against any OpenAI endpoint, each request at its own time.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use kvgate_http::Origin;
use kvgate_stored::values;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;
use tokio::time::{sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{
    cluster::{Cluster, GIVE_UP_AFTER, RETRY_PAUSE},
    report::{Report, Times, imbalance, share},
    trace::{Request, Trace},
    workers::{MODEL, Modelled, Workers},
};
use crate::endpoint::{Answer, AskError, Endpoint, SetupError};

/// Past this, later requests wait, and the wait counts in their times.
const OPEN_MAX: usize = 8192;
const GATEWAY_PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Where and how to play.
#[derive(clap::Args)]
#[command(next_help_heading = "Live")]
pub struct Config {
    /// Play in real time against this gateway, without /v1. With several, each request takes one by chance
    #[arg(long, value_delimiter = ',')]
    pub url: Vec<Origin>,

    /// The model [default: the first that the gateway lists]
    #[arg(long, requires = "url")]
    model: Option<String>,

    /// A bearer token for the gateway
    #[arg(long, requires = "url", value_name = "KEY")]
    api_key: Option<String>,

    /// How long one request may take
    #[arg(long, requires = "url", default_value = "600s", value_name = "TIME", value_parser = values::time)]
    timeout: Duration,

    /// Run the modelled workers for it, on loopback from this port on: prefill's, and then decode's
    #[arg(long, requires = "url", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    workers_from_port: Option<u16>,

    /// Run them and the trace this many times faster. Times are reported as if it were 1
    #[arg(long, requires = "workers_from_port", default_value = "1", value_name = "FACTOR", value_parser = values::number(0.01, 1e4))]
    speed: f64,
}

/// Why a replay could not begin.
#[derive(Debug, thiserror::Error)]
pub enum LiveError {
    /// The endpoint named no model, or the key is malformed.
    #[error(transparent)]
    Load(#[from] SetupError),
    /// A port is taken.
    #[error("cannot start the modelled workers (see --workers-from-port): {0}")]
    Workers(#[from] io::Error),
    /// No request got through.
    #[error("no gateway at {0} serves the modelled workers ({1})")]
    NoGateway(Origin, AskError),
}

/// Returns the report, and the failures by cause. It calls `on_done` after each request.
///
/// `cluster` gives the load, the targets and any modelled workers. Its gateways' settings are not used.
pub async fn run(
    trace: &Trace,
    cluster: &Cluster,
    config: &Config,
    on_done: impl Fn(),
) -> Result<(Report, BTreeMap<String, u64>), LiveError> {
    let Config { ref api_key, timeout, speed, .. } = *config;
    let Cluster { shape, model, load, .. } = *cluster;
    let endpoint = |url| Endpoint::new(url, timeout).with_key(api_key.as_deref()).map(Arc::new);
    let endpoints = config.url.iter().map(endpoint).collect::<Result<Vec<_>, _>>()?;
    let modelled = config.workers_from_port.map(|first_port| Modelled {
        first_port,
        prefills: shape.prefill,
        decodes: shape.decode,
        model,
        block_tokens: trace.block_tokens(),
        speed,
    });
    let (model, workers) = prepare(config, modelled.as_ref(), &endpoints).await?;
    let start = Instant::now();
    let rng = Mutex::new(SmallRng::seed_from_u64(1));
    let tally = Mutex::new(Tally { times: Times::new(cluster), ..Tally::default() });
    let player = Player { trace, endpoints, model, speed, start, rng, tally, on_done };
    let is_closed_loop = cluster.is_closed_loop;
    let firsts = trace.requests.iter().filter(|it| !(is_closed_loop && it.is_later_turn));
    // A session is polled only once it is due, so that a long trace does not start with a crowd.
    let due = stream::iter(firsts).then(async |request| {
        let due = start + request.arrival(load * speed);
        sleep_until(due.into()).await;
        (request, due)
    });
    due.for_each_concurrent(OPEN_MAX, |(request, due)| player.play(request, due, is_closed_loop))
        .await;

    let Tally { times, failed, prompt_tokens, cached_tokens } = player.tally.into_inner();
    let tallies = workers.map(|workers| workers.take_tallies()).unwrap_or_default();
    let mut report = Report::of(trace, load, &tallies, times);
    report.imbalance = tallies.get(..shape.prefill).and_then(imbalance);
    report.prefix_hit_rate =
        report.prefix_hit_rate.or(share(cached_tokens as f64, prompt_tokens as f64));
    report.prefill_workers = modelled.map(|modelled| modelled.prefills);
    report.decode_workers = modelled.map(|modelled| modelled.decodes);
    Ok((report, failed))
}

#[derive(Default)]
struct Tally {
    times: Times,
    failed: BTreeMap<String, u64>,
    /// Summed over the answers whose `usage` reports cached tokens.
    prompt_tokens: u64,
    cached_tokens: u64,
}

struct Player<'a, F> {
    trace: &'a Trace,
    endpoints: Vec<Arc<Endpoint>>,
    model: String,
    speed: f64,
    start: Instant,
    rng: Mutex<SmallRng>,
    tally: Mutex<Tally>,
    on_done: F,
}

impl<F: Fn()> Player<'_, F> {
    /// Plays one request, and in a closed loop the rest of its session.
    async fn play(&self, first: &Request, began: Instant, is_closed_loop: bool) {
        let (mut request, mut due) = (first, began);
        loop {
            self.tally.lock().times.last_arrival = (due - self.start).mul_f64(self.speed);
            let mut outcome = self.ask(request).await;
            while is_closed_loop
                && matches!(outcome, Err(AskError::Status(429 | 503, _)))
                && due.elapsed() < GIVE_UP_AFTER.div_f64(self.speed)
            {
                sleep(RETRY_PAUSE.div_f64(self.speed)).await;
                outcome = self.ask(request).await;
            }
            (self.on_done)();
            let end = match outcome {
                Ok((answer, end)) => {
                    self.count(&answer, due, end);
                    end
                }
                Err(error) => {
                    return *self.tally.lock().failed.entry(error.to_string()).or_default() += 1;
                }
            };
            let Some((next, pause)) = request.next_turn.filter(|_| is_closed_loop) else {
                let time = (end - began).mul_f64(self.speed);
                return self.tally.lock().times.sessions.iter_mut().for_each(|all| all.push(time));
            };
            (request, due) = (&self.trace.requests[next], end + pause.div_f64(self.speed));
            sleep_until(due.into()).await;
        }
    }

    /// The answer, and when it ended.
    async fn ask(&self, request: &Request) -> Result<(Answer, Instant), AskError> {
        let endpoint = self.rng.lock().random_range(0..self.endpoints.len());
        let (endpoint, body) = (Arc::clone(&self.endpoints[endpoint]), request.body(&self.model));
        let ask = async move { Ok((endpoint.chat(body, true).await?, Instant::now())) };
        AbortOnDropHandle::new(tokio::spawn(ask)).await.unwrap_or(Err(AskError::Broken))
    }

    fn count(&self, answer: &Answer, due: Instant, end: Instant) {
        let since_due = |time: Instant| (time - due).mul_f64(self.speed);
        let first_token = answer.token_times.first().copied().unwrap_or(end);
        let Tally { times, prompt_tokens, cached_tokens, .. } = &mut *self.tally.lock();
        times.add(since_due(first_token), since_due(end), answer.tokens());
        if let Some(cached) = answer.usage["prompt_tokens_details"]["cached_tokens"].as_u64() {
            let prompt = answer.usage["prompt_tokens"].as_u64().unwrap_or(0);
            *prompt_tokens = prompt_tokens.saturating_add(prompt);
            *cached_tokens = cached_tokens.saturating_add(cached);
        }
    }
}

async fn prepare(
    config: &Config,
    modelled: Option<&Modelled>,
    endpoints: &[Arc<Endpoint>],
) -> Result<(String, Option<Workers>), LiveError> {
    let Some(modelled) = modelled else {
        let model = endpoints[0].model(config.model.as_deref()).await?;
        return Ok((model, None));
    };
    let workers = Workers::start(modelled)?;
    let start = Instant::now();
    let probe =
        json!({"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "?"}]});
    for (endpoint, url) in endpoints.iter().zip(&config.url) {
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

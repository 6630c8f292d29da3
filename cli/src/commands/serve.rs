//! `kvgate serve`.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use clap::{
    ArgAction, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use kvgate_gateway::{Config, Gateway, Limits, PrefillWorker, Timeouts, policy::PolicyKind};
use kvgate_protocol::{
    ApiError,
    dialect::{self, DEFAULT_BOOTSTRAP_PORT, Dialect},
    http::{Origin, json_response, metrics_response},
};
use tokio_util::sync::CancellationToken;

use crate::{
    flags,
    service::{self, Signals},
    telemetry, threads,
};

const THREADS_MAX: usize = 32;

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Policy {
    RoundRobin,
    Random,
    PowerOfTwo,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to listen for clients
    #[arg(long, default_value = "127.0.0.1", value_parser = flags::host)]
    host: IpAddr,

    /// The port for clients; 0 takes a free one
    #[arg(long, default_value_t = 30000)]
    port: u16,

    /// A prefill worker, and for SGLang or Mooncake its bootstrap port (8998). Repeat for more
    #[arg(long, required = true, num_args = 1..=2, value_names = ["URL", "BOOTSTRAP_PORT"], action = ArgAction::Append)]
    prefill: Vec<String>,

    /// A decode worker, or its shim. Repeat for more
    #[arg(long, required = true, value_name = "URL")]
    decode: Vec<Origin>,

    /// The engines' P/D protocol [default: nixl, or sglang with --pd-disaggregation]
    #[arg(long, value_name = "DIALECT", value_parser = dialects())]
    kv_connector: Option<&'static dyn Dialect>,

    /// How long prefill keeps blocks for decode: the engines' own setting
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = flags::time)]
    kv_lease: Duration,

    /// How workers are chosen
    #[arg(long, default_value = "round_robin")]
    policy: Policy,

    /// How prefill workers are chosen, if not by --policy
    #[arg(long, value_name = "POLICY")]
    prefill_policy: Option<Policy>,

    /// How decode workers are chosen, if not by --policy
    #[arg(long, value_name = "POLICY")]
    decode_policy: Option<Policy>,

    /// The data-parallel ranks of each worker, which then get requests in turn
    #[arg(long, default_value = "1", value_name = "N", value_parser = flags::count)]
    intra_node_data_parallel_size: usize,

    /// Where to serve metrics
    #[arg(long, default_value = "127.0.0.1", value_name = "HOST", value_parser = flags::host)]
    prometheus_host: IpAddr,

    /// The port for metrics; 0 takes a free one
    #[arg(long, default_value_t = 29000, value_name = "PORT")]
    prometheus_port: u16,

    /// The bearer token for draining workers. Without it, those routes are off
    #[arg(long, env = "KVGATE_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    admin_key: Option<String>,

    /// Allow links to shims and lenders off loopback, which do not authenticate their peers
    #[arg(long)]
    insecure: bool,

    /// Accepted from vllm-router's command lines: requests are always split
    #[arg(long)]
    vllm_pd_disaggregation: bool,

    /// Accepted from SGLang's router's command lines; it makes sglang the default dialect
    #[arg(long)]
    pd_disaggregation: bool,

    #[command(flatten)]
    limits: LimitFlags,

    #[command(flatten)]
    failure: FailureFlags,

    #[command(flatten)]
    dial: flags::DialFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// The threads that serve clients [default: one for each core, up to 32]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    threads: Option<u8>,

    /// The most requests that are served at once
    #[arg(long, default_value = "32768", value_name = "N", value_parser = flags::count)]
    max_concurrent_requests: usize,

    /// The largest request body
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = flags::size)]
    max_payload_size: usize,

    /// The most bytes of request bodies that are held at once
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = flags::size)]
    max_buffered_size: usize,

    /// The most requests that this gateway gives one decode worker at once
    #[arg(long, default_value = "4096", value_name = "N", value_parser = flags::count)]
    decode_slots: usize,

    /// The most requests that wait for admission; more get a 429
    #[arg(long, default_value = "1024", value_name = "N", value_parser = flags::count_or_zero)]
    queue_size: usize,

    /// How long a request may wait for admission, and again for a decode slot
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = flags::time)]
    queue_timeout_secs: Duration,

    /// How long a client may take over its headers, pause in its body, or sit idle
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = flags::time)]
    client_timeout: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Failure")]
struct FailureFlags {
    /// How long a request may go without the first byte of its answer. It never cuts a stream
    #[arg(long, default_value = "1800s", value_name = "TIME", value_parser = flags::time)]
    request_timeout_secs: Duration,

    /// How long a connection to a worker may take
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = flags::time)]
    connect_timeout: Duration,

    /// How long prefill's reply may take, and then a stream's first event
    #[arg(long, default_value = "300s", value_name = "TIME", value_parser = flags::time)]
    first_token_timeout: Duration,

    /// How long a stream may be silent after that
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = flags::time)]
    token_gap_timeout: Duration,

    /// How often a request is tried again before its first byte
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u32).range(..=16))]
    retry_max_retries: u32,

    /// Never try again
    #[arg(long)]
    disable_retries: bool,

    /// How often a healthy worker is checked, and how long a breaker stays open
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = flags::time)]
    health_check_interval_secs: Duration,

    /// How long open requests may go on after SIGTERM
    #[arg(long, default_value = "180s", value_name = "TIME", value_parser = flags::time_or_zero)]
    shutdown_grace_period_secs: Duration,
}

fn dialects() -> impl TypedValueParser<Value = &'static dyn Dialect> {
    PossibleValuesParser::new(dialect::ALL.map(|dialect| dialect.traits().name)).try_map(|name| {
        dialect::ALL
            .into_iter()
            .find(|dialect| dialect.traits().name == name)
            .ok_or("no such dialect")
    })
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let metrics = telemetry::start_metrics()?;
    let config = args.config()?;
    let cores =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(THREADS_MAX));
    let threads = threads::start(args.limits.threads.map_or(cores, usize::from))?;
    let listener = service::bind((args.host, args.port).into(), "--port")?.spread_over(threads);
    let scraped =
        service::bind((args.prometheus_host, args.prometheus_port).into(), "--prometheus-port")?;
    let (address, metrics_address) = (listener.address(), scraped.address());

    let (signals, stop) = (Signals::catch()?, CancellationToken::new());
    let (gateway, serving) = Gateway::start(config, listener, stop.clone()).await;
    // It is never stopped, so that a drain can be watched.
    tokio::spawn(scraped.serve(CancellationToken::new(), move |request| {
        let (gateway, metrics) = (gateway.clone(), Arc::clone(&metrics));
        async move {
            match request.uri().path() {
                "/metrics" | "/" => {
                    gateway.publish_gauges();
                    metrics_response(metrics())
                }
                "/health" => {
                    json_response(http::StatusCode::OK, &serde_json::json!({"status": "ok"}))
                }
                _ => ApiError::no_route().response(),
            }
        }
    }));
    service::announce(
        format_args!("the gateway, with metrics on http://{metrics_address}/metrics,"),
        address,
    );
    signals.drain(serving, stop, args.failure.shutdown_grace_period_secs).await;
    Ok(())
}

impl Args {
    fn config(&self) -> anyhow::Result<Config> {
        let (limits, failure) = (&self.limits, &self.failure);
        let policy = |own: Option<Policy>| match own.unwrap_or(self.policy) {
            Policy::RoundRobin => PolicyKind::RoundRobin,
            Policy::Random => PolicyKind::Random,
            Policy::PowerOfTwo => PolicyKind::PowerOfTwo,
        };
        let is_sglang_router = self.pd_disaggregation && !self.vllm_pd_disaggregation;
        let implied: &dyn Dialect =
            if is_sglang_router { &dialect::Sglang } else { &dialect::NixlPull };
        Ok(Config {
            prefill: prefill_workers(&self.prefill)?,
            decode: self.decode.clone(),
            dialect: self.kv_connector.unwrap_or(implied),
            prefill_policy: policy(self.prefill_policy),
            decode_policy: policy(self.decode_policy),
            ranks: self.intra_node_data_parallel_size as u32,
            kv_lease: self.kv_lease,
            retries: if failure.disable_retries { 0 } else { failure.retry_max_retries },
            health_interval: failure.health_check_interval_secs,
            admin_key: self.admin_key.clone().filter(|key| !key.is_empty()),
            link: self.dial.config(&[kvtransfer::FaultSite::Gateway], self.insecure),
            limits: Limits {
                requests: limits.max_concurrent_requests,
                queue: limits.queue_size,
                payload_bytes: limits.max_payload_size,
                buffered_bytes: limits.max_buffered_size,
                decode_slots: limits.decode_slots,
            },
            timeouts: Timeouts {
                client: limits.client_timeout,
                queue: limits.queue_timeout_secs,
                connect: failure.connect_timeout,
                first_token: failure.first_token_timeout,
                token_gap: failure.token_gap_timeout,
                request: failure.request_timeout_secs,
            },
        })
    }
}

/// The values of all `--prefill` flags: URLs, each perhaps followed by a port or by `none`.
fn prefill_workers(values: &[String]) -> anyhow::Result<Vec<PrefillWorker>> {
    let mut workers: Vec<PrefillWorker> = Vec::new();
    for value in values.iter().filter(|value| !value.eq_ignore_ascii_case("none")) {
        if value.bytes().all(|byte| byte.is_ascii_digit()) {
            let worker =
                workers.last_mut().context("--prefill takes a URL before its bootstrap port")?;
            worker.bootstrap_port =
                value.parse().with_context(|| format!("--prefill: {value:?} is no port"))?;
        } else {
            let origin = value.parse().with_context(|| format!("--prefill {value}"))?;
            workers.push(PrefillWorker { origin, bootstrap_port: DEFAULT_BOOTSTRAP_PORT });
        }
    }
    ensure!(!workers.is_empty(), "--prefill takes a URL");
    Ok(workers)
}

//! `kvgate serve` and `kvgate picker`.

mod config;
mod discovery;
mod keys;
mod layers;
pub(crate) mod moving_in;
mod other_routers;
mod protections;
mod reload;

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use arc_swap::ArcSwap;
use http::{Request, Response, StatusCode};
pub(crate) use kvgate_gateway::flags::DiscoveryFlags;
use kvgate_gateway::{Config, Gateway, Mode, check_sources};
use kvgate_http::{Body, RenderMetrics, error_response, json_response, metrics_response};
use kvgate_protocol::ApiError;
use kvtransfer::FaultSite;
use rustix::fs::{Access, access};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    config::Args,
    discovery::discovery_config,
    layers::{Layers, StartupLayers},
};
use self::{
    config::Settings,
    reload::{Reloader, watch_files},
};
use crate::{
    output,
    service::{self, Signals},
    telemetry, threads,
};

const THREADS_MAX: usize = 32;
const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// `args` were parsed from `layers.merged`.
pub(crate) async fn run(args: Args, mode: Mode, layers: StartupLayers) -> anyhow::Result<()> {
    protections::check_environment()?;
    let metrics = telemetry::start_metrics()?;
    let files = watch_files(&args);
    let (link, cluster) = args.dial.config(&[FaultSite::Gateway])?;
    let settings = args.settings(link, cluster.client)?;
    if args.check {
        check(&args, &settings.gateway).await?;
        output::line("The settings are good.");
        return Ok(());
    }
    let config = settings.gateway.clone();
    let tls = settings.tls.clone();
    if config.keys.engine.is_some() && config.keys.clients.is_empty() {
        tracing::warn!(
            "clients need no key: --api-key is for the workers, and --client-key for them"
        );
    }
    let cores =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(THREADS_MAX));
    let threads = threads::start(args.limits.threads.map_or(cores, usize::from))?;
    let listener = service::bind((args.host, args.port).into(), "--port")?;
    let listener = match (&tls, mode) {
        // Gateway controllers call a picker over TLS, and by default take any certificate.
        (None, Mode::Picker) => listener.with_optional_tls(crate::tls::self_signed()?),
        _ => listener.with_tls(tls.clone()),
    };
    let listener = listener.spread_over(threads);
    let startup_limit = args.worker_startup_timeout_secs.filter(|_| !config.workers.is_empty());
    let scraped = (args.prometheus_host, args.prometheus_port).into();
    let scraped = service::bind(scraped, "--prometheus-port")?.with_tls(tls);
    let origin = listener.origin();
    let metrics_origin = scraped.origin();

    let signals = Signals::catch()?;
    let hangups = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let settings = Arc::new(ArcSwap::from_pointee(settings));
    let (gateway, serving) = Gateway::start(config, mode, listener, stop.clone()).await?;
    let startup_failure = startup_failure(gateway.clone(), startup_limit);
    let reloader = Reloader {
        gateway: gateway.clone(),
        given: layers.given,
        running: layers.merged,
        settings: Arc::clone(&settings),
        files,
    };
    tokio::spawn(reloader.run(hangups));
    // The metrics port is never stopped, so that a drain can be watched.
    tokio::spawn(scraped.serve(CancellationToken::new(), move |request| {
        let response = metrics_routes(&gateway, &settings.load(), &metrics, &request);
        std::future::ready(response.unwrap_or_else(error_response))
    }));
    let name = if mode == Mode::Picker { "picker" } else { "gateway" };
    service::announce(
        format_args!("the {name}, with metrics on {metrics_origin}/metrics,"),
        &origin,
    );
    tokio::select! {
        () = signals.drain(serving, stop, args.shutdown_grace_period_secs) => Ok(()),
        error = startup_failure => Err(error),
    }
}

/// Returns only if `limit` passes before the gateway can first serve.
async fn startup_failure(gateway: Gateway, limit: Option<Duration>) -> anyhow::Error {
    let started = async {
        while !gateway.can_serve() {
            sleep(STARTUP_POLL_INTERVAL).await;
        }
    };
    match limit {
        Some(limit) if timeout(limit, started).await.is_err() => {
            anyhow!("the workers did not come up within --worker-startup-timeout-secs")
        }
        _ => pending().await,
    }
}

/// Finds the mistakes that would stop a start with these settings. A port that is in use is not a
/// mistake, since the gateway may be running already.
async fn check(args: &Args, config: &Config) -> anyhow::Result<()> {
    check_sources(&config.discovery).await?;
    for (host, flag) in [(args.host, "--host"), (args.prometheus_host, "--prometheus-host")] {
        service::bind((host, 0).into(), flag)?;
    }
    let share_address = args.host == args.prometheus_host
        || args.host.is_unspecified()
        || args.prometheus_host.is_unspecified();
    ensure!(
        args.port == 0 || args.port != args.prometheus_port || !share_address,
        "--port and --prometheus-port are the same"
    );
    if let Some(recording) = &config.recording {
        let path = std::path::absolute(&recording.path)?;
        let existing = if path.exists() { &path } else { path.parent().unwrap_or(&path) };
        ensure!(!path.is_dir(), "--record-trace is a folder");
        access(existing, Access::WRITE_OK).context("cannot write to --record-trace")?;
    }
    Ok(())
}

/// The gateway that these settings describe. `None` if they name no worker and no source of workers.
pub(crate) fn gateway_config(layers: &Layers) -> anyhow::Result<Option<Config>> {
    let args = layers.serve_args()?;
    if !args.names_workers() {
        return Ok(None);
    }
    let (link, cluster) = args.dial.config(&[FaultSite::Gateway])?;
    args.gateway(link, cluster.client).map(Some)
}

fn metrics_routes<B>(
    gateway: &Gateway,
    settings: &Settings,
    metrics: &RenderMetrics,
    request: &Request<B>,
) -> Result<Response<Body>, ApiError> {
    let path = request.uri().path();
    if let Some(key) = settings.metrics_key.as_ref().filter(|_| path != "/health") {
        key.check("metrics", request.headers())?;
    }
    match path {
        "/health" => Ok(json_response(StatusCode::OK, &serde_json::json!({"status": "ok"}))),
        "/workers" => Ok(json_response(StatusCode::OK, &gateway.workers())),
        "/metrics" | "/" => {
            let workers = gateway.publish_gauges();
            Ok(metrics_response(metrics() + &workers))
        }
        _ => Err(ApiError::no_route()),
    }
}

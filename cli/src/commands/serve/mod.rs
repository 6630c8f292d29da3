//! `kvgate serve`.

mod args;
mod config;
mod layers;
mod reload;
pub(crate) mod vllm_router;

use std::sync::Arc;

use anyhow::{anyhow, bail};
use arc_swap::ArcSwap;
use clap::Parser;
use http::{Request, Response, StatusCode};
use kvgate_gateway::{Config, Gateway};
use kvgate_protocol::{
    ApiError,
    http::{Body, RenderMetrics, json_response, metrics_response},
};
use kvtransfer::FaultSite;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{args::Args, layers::Layers};
use self::{
    config::Settings,
    reload::{Files, Reloader},
};
use crate::{
    Cli, Command,
    flags::DialFlags,
    output,
    service::{self, Signals},
    telemetry, threads,
};

const THREADS_MAX: usize = 32;

/// `given` is the command line, and `running` is that with the other layers, which gave `args`.
pub(crate) async fn run(args: Args, [given, running]: [Layers; 2]) -> anyhow::Result<()> {
    let metrics = telemetry::start_metrics()?;
    let files = Files::of(&args);
    let (link, cluster) = args.dial.config(&[FaultSite::Gateway])?;
    let settings = args.settings(link, cluster.client)?;
    if args.check {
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
    let listener = listener.spread_over(threads).with_tls(tls.clone());
    let scraped = (args.prometheus_host, args.prometheus_port).into();
    let scraped = service::bind(scraped, "--prometheus-port")?.with_tls(tls);
    let origin = listener.origin();
    let metrics_origin = scraped.origin();

    let signals = Signals::catch()?;
    let hangups = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let settings = Arc::new(ArcSwap::from_pointee(settings));
    let (gateway, serving) = Gateway::start(config, listener, stop.clone()).await?;
    let reloader = Reloader {
        gateway: gateway.clone(),
        given,
        running,
        settings: Arc::clone(&settings),
        files,
    };
    tokio::spawn(reloader.run(hangups));
    // It is never stopped, so that a drain can be watched.
    tokio::spawn(scraped.serve(CancellationToken::new(), move |request| {
        let response = observe(&gateway, &settings.load(), &metrics, &request);
        std::future::ready(response.unwrap_or_else(|error| error.response()))
    }));
    service::announce(
        format_args!("the gateway, with metrics on {metrics_origin}/metrics,"),
        &origin,
    );
    signals.drain(serving, stop, args.failure.shutdown_grace_period_secs).await;
    Ok(())
}

/// The settings that these flags give, with no file or variable under them.
pub(crate) fn config_of(
    flags: impl Iterator<Item = String>,
    dial: &DialFlags,
) -> anyhow::Result<Config> {
    let words = ["kvgate".into(), "serve".into()].into_iter().chain(flags);
    let cli =
        Cli::try_parse_from(words).map_err(|error| anyhow!(layers::first_paragraph(&error)))?;
    let Command::Serve(args) = cli.command else { bail!("these are no flags of serve") };
    let (link, cluster) = dial.config(&[FaultSite::Gateway])?;
    Ok(args.settings(link, cluster.client)?.gateway)
}

/// The routes of the metrics port.
fn observe<B>(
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

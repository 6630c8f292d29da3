//! `kvgate shim`.

use std::{convert::Infallible, ffi::OsString, net::IpAddr, time::Duration};

use anyhow::{Context, bail, ensure};
use kvgate_benches::child;
use kvgate_http::Origin;
use kvgate_shim::{Config, DrainConfig, Shim};
use kvtransfer::FaultSite;
use tokio::process::Child;
use tokio_util::sync::CancellationToken;

use crate::{
    engine_process,
    flags::{self, LinkFlags},
    service::{self, Signals},
    telemetry,
};

const GRACE: Duration = Duration::from_secs(180);
const ENGINE_GRACE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("process").args(["pid", "find_engine", "command"]).required(true))]
pub(crate) struct Args {
    /// Where to listen for HTTP and gRPC
    #[arg(long, default_value = "127.0.0.1", value_parser = flags::host)]
    host: IpAddr,

    /// The port that a gateway's --decode points to; 0 takes a free one
    #[arg(long, default_value_t = 8001)]
    port: u16,

    /// The decode engine's HTTP server
    #[arg(long, value_name = "URL")]
    engine: Origin,

    /// The engine's process, if it is running already
    #[arg(long, value_name = "N")]
    pid: Option<u32>,

    /// Find the engine's process by its port, as a sidecar must, and again after each restart
    #[arg(long)]
    find_engine: bool,

    /// The bearer token that a request to drain needs. Without it, such requests are refused
    #[arg(long, env = "KVGATE_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    admin_key: Option<String>,

    /// How many generation requests the engine is given at once, by all gateways together
    #[arg(long, default_value = "256", value_name = "N", value_parser = flags::count)]
    slots: usize,

    /// The largest request body
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = flags::size)]
    max_payload_size: usize,

    /// The command that starts the engine. The shim restarts the engine after a drain, and stops it on exit
    #[arg(last = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    drain: DrainConfig,

    #[command(flatten)]
    link: LinkFlags,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let metrics = telemetry::start_metrics()?;
    let (link, tls) = args.link.config(&[FaultSite::Shim])?;
    ensure!(
        args.host.is_loopback() || link.insecure || tls.server.is_some(),
        "{} is not on loopback, and gRPC there would give anyone the link's key: \
         give --cluster-cert, or allow it with --insecure",
        args.host
    );
    ensure!(
        args.drain.force_drain_before <= args.drain.drain_before,
        "--force-drain-before must not be longer than --drain-before"
    );
    let admin_key = flags::key("--admin-key", args.admin_key.as_deref())?;
    let listener = service::bind((args.host, args.port).into(), "--port")?.with_tls(tls.server);
    let port = args.find_engine.then(|| args.engine.port());
    let found = match port {
        Some(port) => Some(engine_process::wait_for_listener(port).await),
        None => args.pid,
    };
    let signals = Signals::catch()?;
    let stop = CancellationToken::new();
    let mut engine = child::start(&args.command)?;
    let pid = found.or_else(|| engine.as_ref()?.id()).context("the engine has ended")?;

    let config = Config {
        engine: args.engine,
        slots: args.slots as u32,
        max_payload_bytes: args.max_payload_size,
        link,
        link_address: args.link.address(),
        engine_tls: tls.client,
        drain: args.drain,
        admin_key,
    };
    let shim = Shim::start(config, pid).await?;
    service::announce(format_args!("the shim, on {},", shim.transport()), &listener.origin());
    tokio::select! {
        () = signals.drain(shim.serve(listener, metrics, stop.clone()), stop, GRACE) => {}
        failure = supervise(&shim, &mut engine, &args.command, port) => match failure? {},
    }
    if let Some(engine) = &mut engine {
        child::stop(engine, ENGINE_GRACE).await;
    }
    Ok(())
}

/// Restarts the engine after each drain, if the shim started it. Otherwise it waits for whoever
/// started the engine to restart it. `port` is the engine's port, with `--find-engine`.
async fn supervise(
    shim: &Shim,
    engine: &mut Option<Child>,
    command: &[OsString],
    port: Option<u16>,
) -> anyhow::Result<Infallible> {
    loop {
        let Some(running) = engine else {
            let Some(port) = port else {
                shim.run_until_drained().await;
                shim.wait_for_external_restart().await;
                tracing::warn!(
                    "the engine has ended: its successor is served, but audited only with --find-engine"
                );
                continue;
            };
            tokio::select! {
                () = shim.run_until_drained() => shim.wait_for_external_restart().await,
                () = shim.wait_for_engine_exit() => {}
            }
            shim.on_restarted(engine_process::wait_for_listener(port).await).await?;
            continue;
        };
        tokio::select! {
            () = shim.run_until_drained() => child::stop(running, ENGINE_GRACE).await,
            status = running.wait() => bail!("the engine has ended ({})", status?),
        }
        *engine = child::start(command)?;
        let pid = engine.as_ref().and_then(Child::id).context("the engine has ended")?;
        shim.on_restarted(pid).await?;
    }
}

//! `kvgate shim`.

use std::{ffi::OsString, net::IpAddr, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, bail, ensure};
use kvgate_protocol::http::Origin;
use kvgate_shim::{Config, Shim};
use tokio_util::sync::CancellationToken;

use crate::{
    child,
    flags::{self, LinkFlags},
    service::{self, Signals},
    telemetry,
};

const GRACE: Duration = Duration::from_secs(180);
const ENGINE_GRACE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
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
    #[arg(long, value_name = "N", required_unless_present = "command", conflicts_with = "command")]
    pid: Option<u32>,

    /// How many generation requests the engine is given at once, by all gateways together
    #[arg(long, default_value = "256", value_name = "N", value_parser = flags::count)]
    slots: usize,

    /// The largest request body
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = flags::size)]
    max_payload_size: usize,

    /// The command that starts the engine, which then ends with the shim
    #[arg(last = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    link: LinkFlags,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.host.is_loopback() || args.link.insecure,
        "{} is not on loopback, and gRPC there would give anyone the link's key: allow it with --insecure",
        args.host
    );
    let metrics = telemetry::start_metrics()?;
    let listener = service::bind((args.host, args.port).into(), "--port")?;
    let (signals, stop) = (Signals::catch()?, CancellationToken::new());
    let mut engine = match args.command.split_first() {
        Some((program, rest)) => {
            Some(child::tethered(program)?.args(rest).stdin(Stdio::null()).spawn()?)
        }
        None => None,
    };
    let pid = args.pid.or_else(|| engine.as_ref()?.id()).context("the engine has ended")?;
    ensure!(Path::new(&format!("/proc/{pid}")).exists(), "there is no process {pid} (see --pid)");

    let (link, link_address) = args.link.config();
    let (slots, max_payload_bytes) = (args.slots as u32, args.max_payload_size);
    let shim = Shim::start(Config {
        engine: args.engine,
        pid,
        slots,
        max_payload_bytes,
        link,
        link_address,
    })?;
    service::announce(format_args!("the shim, on {},", shim.transport()), listener.address());
    let serving = signals.drain(shim.serve(listener, metrics, stop.clone()), stop, GRACE);
    let Some(engine) = &mut engine else {
        serving.await;
        return Ok(());
    };
    tokio::select! {
        () = serving => child::stop(engine, ENGINE_GRACE).await,
        status = engine.wait() => bail!("the engine has ended ({})", status?),
    }
    Ok(())
}

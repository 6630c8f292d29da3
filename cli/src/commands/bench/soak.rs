//! `kvgate bench soak`.

use std::time::Duration;

use kvgate_benches::soak::{self, MetricsEndpoint};

use super::load::RequestFlags;
use crate::{commands::audit::OutputFlags, flags, output};

const REQUESTS_PER_USER: usize = 5;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The process to watch, with its descendants. It may be any that the load reaches
    #[arg(long, value_name = "N")]
    pid: u32,

    /// How many requests are open at once
    #[arg(long, default_value = "400", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    users: u16,

    /// How many rounds of load and rest there are. A verdict takes three
    #[arg(long, default_value = "10", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,

    /// How many requests are sent in each round [default: 5 for each user]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    requests: Option<usize>,

    /// The rest after each load
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = flags::time)]
    idle: Duration,

    /// Where the process serves /metrics, for its allocator's and tasks' figures [default: --url]
    #[arg(long, value_name = "URL")]
    metrics_url: Option<MetricsEndpoint>,

    /// Read no metrics, to see whether the process grows when nobody does
    #[arg(long, conflicts_with = "metrics_url")]
    no_scrape: bool,

    #[command(flatten)]
    request: RequestFlags,

    #[command(flatten)]
    outputs: OutputFlags,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    args.outputs.check_writable()?;
    crate::service::raise_descriptor_limit();
    let requests = args.requests.unwrap_or(REQUESTS_PER_USER * usize::from(args.users));
    let load = args.request.config(args.users, requests)?;
    let metrics = args.metrics_url.unwrap_or_else(|| MetricsEndpoint(load.url.clone()));
    let bar = output::progress(load.requests * u64::from(args.rounds), "{pos} of {len} requests");
    let config = soak::Config {
        load,
        pid: args.pid,
        rounds: args.rounds.into(),
        idle: args.idle,
        metrics: (!args.no_scrape).then_some(metrics),
    };
    let report = soak::run(&config, move || bar.inc(1)).await?;
    args.outputs.write(&report.page(), &serde_json::to_string(&report)?)
}

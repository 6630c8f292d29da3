//! `kvgate chaos` on stock engines: the user's own, or simulated ones.

use std::{
    fs::File,
    io::{IsTerminal, stdin},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use kvgate_benches::{
    chaos::{
        Report,
        drill::{self, Drill, Outlook, Simulated},
    },
    endpoint::Endpoint,
};
use kvgate_gateway::{Config, Gateway, Mode};
use kvgate_http::{Client, Listener, Origin};
use kvtransfer::FaultSite;
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;

use super::NamedPlan;
use crate::{
    commands::{
        serve::Layers,
        worker_flags::{WorkerFlags, own_gateway},
    },
    flags,
    log::{self, LogFormat},
    output,
    tls::ClusterFlags,
    workers::{Worker, Workers},
};

#[derive(clap::Args)]
#[group(id = "drill")]
#[command(next_help_heading = "Real workers")]
pub(super) struct Args {
    /// The engines' KVTRANSFER_FAULT_KEY, which may also be in that variable
    #[arg(long, value_name = "KEY")]
    fault_key: Option<String>,

    /// Send the requests through this router, and not through a gateway of the drill's own
    #[arg(long, value_name = "URL")]
    url: Option<Origin>,

    /// The model to ask [default: the first that is listed]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,

    /// A request that takes longer has hung
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = flags::time)]
    timeout: Duration,

    /// Begin without asking
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    workers: WorkerFlags,

    /// How long the engines keep lent blocks. The length of a phase depends on it
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = flags::time, help_heading = "Workers")]
    kv_lease: Duration,

    #[command(flatten)]
    cluster: ClusterFlags,
}

/// `None` if the command line asks for no stock engines.
pub(super) async fn run(args: &super::Args, given: Layers) -> anyhow::Result<Option<Report>> {
    // Only the command line can choose real workers: a `KVGATE_*` variable may be meant for `serve`.
    if given.has("config") || own_gateway(&given)?.is_some() {
        let config = own_gateway(&given.completed()?)?.context("--config names no workers")?;
        let key =
            args.drill.fault_key.clone().or_else(|| std::env::var("KVTRANSFER_FAULT_KEY").ok());
        let key =
            key.context("give --fault-key: the KVTRANSFER_FAULT_KEY that the engines have")?;
        return drill(args, config, &key, None).await.map(Some);
    }
    ensure!(
        args.drill.url.is_none(),
        "--url needs that router's workers too: give --prefill and --decode"
    );
    match args.drill.workers.kv_connector.capabilities().name {
        name if name == "kvtransfer" || !given.has("kv_connector") => return Ok(None),
        "nixl" => {}
        name => bail!("{name} is not simulated: name real workers, or give --kv-connector nixl"),
    }
    let key = format!("{:032x}", rand::random::<u128>());
    // The engines' lease is shorter than the gateway's `kv_lease` below, so reads can come late.
    let engines = Simulated::start(&key, args.patience * 2)?;
    let urls = |wanted| {
        let workers = engines.workers.iter().filter(move |(site, _)| *site == wanted);
        workers.map(|(_, url)| url.to_string())
    };
    let time = |count| [format!("{}ms", (args.patience * count).as_millis())];
    let flags =
        given.with("prefill", urls(FaultSite::Prefill)).with("decode", urls(FaultSite::Decode));
    let flags = flags.with("health_check_interval_secs", time(1)).with("kv_lease", time(8));
    let config = own_gateway(&flags)?.context("no simulated worker")?;
    drill(args, config, &key, Some(&engines)).await.map(Some)
}

async fn drill(
    args: &super::Args,
    config: Config,
    key: &str,
    simulated: Option<&Simulated>,
) -> anyhow::Result<Report> {
    let own = &args.drill;
    let folder = tempfile::Builder::new().prefix("kvgate-chaos-").tempdir()?;
    let log_path = folder.path().join("gateway.log");
    log::start_on(Arc::new(File::create_new(&log_path)?), LevelFilter::INFO, LogFormat::Json);

    // With another router, this gateway only finds the workers.
    let stop = CancellationToken::new();
    let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let gateway_url = listener.origin();
    let (gateway, serving) =
        Gateway::start(config.clone(), Mode::Proxy, listener, stop.clone()).await?;
    tokio::spawn(serving);
    let _stopping = stop.drop_guard();
    let listed = || serde_json::from_value(gateway.workers()).map(|Workers { workers }| workers);
    let found = Vec::from_iter(listed()?.into_iter().filter(|worker| !worker.is_regular()));
    if let Some(Worker { url, problem: Some(problem), .. }) = found.iter().find(|it| !it.is_healthy)
    {
        bail!("{url} is down: {problem}");
    }
    let prefills = found.iter().filter(|worker| worker.is_prefill()).count();
    ensure!((1..found.len()).contains(&prefills), "a drill needs prefill and decode workers");
    let endpoint = |url: Origin| {
        let client = Client::with_tls(url, config.timeouts.connect, config.worker_tls.clone());
        Endpoint::of(client, config.keys.engine.clone(), own.timeout)
    };
    let worker = |worker: &Worker| {
        let site = if worker.is_prefill() { FaultSite::Prefill } else { FaultSite::Decode };
        anyhow::Ok(drill::Worker { site, endpoint: endpoint(worker.url.parse()?) })
    };

    let (NamedPlan { plan, is_built_in }, seed) = args.plan_or("stock")?;
    let router = own.url.as_ref().map_or("a gateway of its own".into(), Origin::to_string);
    let kind = if simulated.is_some() { "simulated stock engines" } else { "workers" };
    let cluster = format!(
        "{prefills} prefill and {} decode {kind}, through {router}",
        found.len() - prefills
    );
    if simulated.is_none() && !own.yes {
        confirm(&found).await?;
    }
    let outlook = || {
        let workers = listed().ok().filter(|_| own.url.is_none()).unwrap_or_default();
        let mut outlook = outlook_of(&workers);
        let held =
            simulated.map(|engines| ("leases of prefill".into(), engines.fabric.held() as u64));
        outlook.holdings.extend(held);
        outlook
    };
    let (requests, users) = if simulated.is_some() { (200, 16) } else { (16, 4) };
    let on_phase = args.begin_table(&cluster, seed, plan.phases());
    let drill = Drill {
        requests: args.requests.map_or(requests, |all| all.div_ceil(plan.phases())) as u64,
        users: args.users.unwrap_or(users).into(),
        plan,
        may_skip: is_built_in,
        seed,
        key,
        router: endpoint(own.url.clone().unwrap_or(gateway_url)),
        model: own.model.clone().or_else(|| found.first()?.models.first().cloned()),
        workers: found.iter().map(worker).collect::<Result<_, _>>()?,
        prefill_serves_alone: simulated.is_none()
            && !config.dialect.capabilities().runs_legs_together,
        outlook: &outlook,
        log: Some(File::open(log_path)?),
        lease: config.kv_lease,
    };
    let mut report = drill.run(on_phase).await?;
    report.logs = (!report.failures().is_empty()).then(|| folder.keep().display().to_string());
    Ok(report)
}

fn outlook_of(workers: &[Worker]) -> Outlook {
    let is_avoided = |it: &Worker| !it.is_healthy || it.breaker_open || !it.pairs.is_empty();
    let sum = |count: fn(&Worker) -> u64| workers.iter().map(count).sum();
    let holdings = [("load counts", sum(|it| it.load)), ("hand-offs", sum(|it| it.leases))];
    Outlook {
        avoids_workers: workers.iter().any(is_avoided),
        holdings: holdings.map(|(what, count)| (format!("{what} of the gateway"), count)).into(),
    }
}

async fn confirm(workers: &[Worker]) -> anyhow::Result<()> {
    ensure!(
        stdin().is_terminal(),
        "a drill makes these workers fail their clients' requests: give --yes to begin"
    );
    output::note("This makes transfers fail at these workers, for all of their clients:");
    for worker in workers {
        output::note(output::printable(&format!("  {} {}", worker.worker_type, worker.url)));
    }
    output::note("Type yes to begin.");
    let answer = tokio::task::spawn_blocking(|| stdin().lines().next().transpose()).await??;
    let is_yes = |answer: String| matches!(&*answer.trim().to_lowercase(), "yes" | "y");
    ensure!(answer.is_some_and(is_yes), "nothing was injected");
    Ok(())
}

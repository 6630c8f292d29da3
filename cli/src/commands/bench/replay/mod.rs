//! `kvgate bench replay`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use kvgate_audit::render::table;
use kvgate_benches::replay::{Cluster, Model, Report, Simulator, Trace, live, plot};
use kvgate_protocol::http::Origin;
use kvgate_scheduler::PolicyKind;
use serde_json::json;

use crate::{flags, output, service};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON lines in Mooncake's format: timestamp, input_length, output_length and hash_ids
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,

    /// Play only the first so many requests
    #[arg(long, value_name = "N", value_parser = flags::count)]
    requests: Option<usize>,

    /// Requests arrive this many times as fast as in the trace
    #[arg(long, default_value = "1", value_name = "FACTOR", value_parser = factor)]
    load: f64,

    /// Prefill's policy, or several to compare
    #[arg(long, default_value = "cache_aware", value_delimiter = ',', value_parser = flags::policies(), conflicts_with = "url")]
    policy: Vec<PolicyKind>,

    /// How many, or several counts to compare
    #[arg(long, default_value = "8", value_name = "N", value_delimiter = ',', value_parser = workers())]
    prefill_workers: Vec<u16>,

    /// How many: one count, or one for each of prefill's
    #[arg(long, default_value = "8", value_name = "N", value_delimiter = ',', value_parser = workers())]
    decode_workers: Vec<u16>,

    /// Gateways that share nothing, of which each request takes one by chance
    #[arg(long, default_value = "1", value_name = "N", value_parser = clap::value_parser!(u8).range(1..), conflicts_with = "url")]
    replicas: u8,

    /// The most memory that each spends on remembering prompts
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = flags::size, conflicts_with = "url")]
    prefix_index_size: usize,

    /// The most requests that each gives one decode worker at once
    #[arg(long, default_value = "4096", value_name = "N", value_parser = flags::count, conflicts_with = "url")]
    decode_slots: usize,

    /// The most requests that wait in each one's queue [default: no limit]
    #[arg(long, value_name = "N", value_parser = flags::count_or_zero, conflicts_with = "url")]
    queue_size: Option<usize>,

    /// How long a request may wait there [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = flags::time, conflicts_with = "url")]
    queue_timeout_secs: Option<Duration>,

    /// The same seed gives the same figures
    #[arg(long, default_value_t = 1, value_name = "N", conflicts_with = "url")]
    seed: u64,

    /// Also draw the runs, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    /// Print one JSON object: the run, or several as "runs"
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: ModelFlags,

    #[command(flatten)]
    live: LiveFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The modelled workers")]
struct ModelFlags {
    /// The uncached tokens that a prefill worker computes in a second
    #[arg(long, default_value = "10000", value_name = "N", value_parser = flags::count)]
    prefill_rate: usize,

    /// The tokens in a prefill worker's cache [default: no limit]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<u64>,

    /// The tokens whose KV goes to decode in a second
    #[arg(long, default_value = "100000", value_name = "N", value_parser = flags::count)]
    transfer_rate: usize,

    /// One step of decode, with no KV
    #[arg(long, default_value = "10ms", value_name = "TIME", value_parser = flags::time)]
    step_time: Duration,

    /// What each million prompt tokens in the batch add to a step
    #[arg(long, default_value = "50ms", value_name = "TIME", value_parser = flags::time_or_zero)]
    step_time_per_million: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Live")]
struct LiveFlags {
    /// Play in real time against this gateway, without /v1
    #[arg(long)]
    url: Option<Origin>,

    /// The model [default: the first that the gateway lists]
    #[arg(long, requires = "url")]
    model: Option<String>,

    /// A bearer token for the gateway
    #[arg(long, requires = "url", value_name = "KEY")]
    api_key: Option<String>,

    /// How long one request may take
    #[arg(long, requires = "url", default_value = "600s", value_name = "TIME", value_parser = flags::time)]
    timeout: Duration,

    /// Run the modelled workers for it, on loopback from this port on: prefill's, and then decode's
    #[arg(long, requires = "url", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    workers_from_port: Option<u16>,

    /// Run them and the trace this many times faster. Times are reported as if it were 1
    #[arg(long, requires = "workers_from_port", default_value = "1", value_name = "FACTOR", value_parser = factor)]
    speed: f64,
}

fn workers() -> impl clap::builder::TypedValueParser<Value = u16> {
    clap::value_parser!(u16).range(1..=8192)
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (0.01..=1e4).contains(factor))
        .ok_or("expected a number from 0.01 to 10000")
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let mut trace = Trace::read(&args.trace).with_context(|| args.trace.display().to_string())?;
    trace.truncate(args.requests.unwrap_or(usize::MAX));
    let (runs, failed) = match &args.live.url {
        Some(url) => args.play_live(&trace, url).await?,
        None => (args.simulate(&trace)?, BTreeMap::new()),
    };
    match &runs[..] {
        [run] if args.json => output::line(json!(run)),
        _ if args.json => output::line(json!({"version": 1, "runs": runs})),
        _ => print(&runs),
    }
    if let Some(path) = &args.plot {
        std::fs::write(path, plot(&runs)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let failures: Vec<_> =
        failed.iter().map(|(cause, count)| format!("{count} failed: {cause}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

impl Args {
    fn shapes(&self) -> anyhow::Result<Vec<[usize; 2]>> {
        let prefill = &self.prefill_workers;
        let decode = &self.decode_workers;
        let count = prefill.len().max(decode.len());
        ensure!(
            [prefill, decode].iter().all(|counts| [1, count].contains(&counts.len())),
            "--prefill-workers and --decode-workers go in pairs: give as many of each, or one"
        );
        Ok((0..count)
            .map(|at| [prefill, decode].map(|counts| counts[at % counts.len()].into()))
            .collect())
    }

    fn scheduler(&self, policy: PolicyKind) -> kvgate_scheduler::Config {
        let mut config = kvgate_scheduler::Config::default();
        config.routing.prefill = policy;
        config.routing.index_bytes = self.prefix_index_size;
        config.limits.decode_slots = self.decode_slots;
        config.limits.queue = self.queue_size.unwrap_or(usize::MAX);
        config.limits.queue_timeout = self.queue_timeout_secs.unwrap_or(Duration::MAX);
        config
    }

    fn model(&self) -> Model {
        Model {
            prefill_tokens_per_s: self.workers.prefill_rate as f64,
            cache_tokens: self.workers.cache_tokens,
            transfer_tokens_per_s: self.workers.transfer_rate as f64,
            step: self.workers.step_time,
            step_per_million_tokens: self.workers.step_time_per_million,
        }
    }

    fn simulate(&self, trace: &Trace) -> anyhow::Result<Vec<Report>> {
        let shapes = self.shapes()?;
        let bar =
            output::progress((shapes.len() * self.policy.len()) as u64, "{pos} of {len} runs");
        let simulator = Simulator::new(trace)?;
        let mut runs = Vec::new();
        for [prefill_workers, decode_workers] in shapes {
            for &policy in &self.policy {
                runs.push(simulator.run(&Cluster {
                    scheduler: self.scheduler(policy),
                    prefill_workers,
                    decode_workers,
                    replicas: self.replicas.into(),
                    model: self.model(),
                    load: self.load,
                    seed: self.seed,
                }));
                bar.inc(1);
            }
        }
        Ok(runs)
    }

    async fn play_live(
        &self,
        trace: &Trace,
        url: &Origin,
    ) -> anyhow::Result<(Vec<Report>, BTreeMap<String, u64>)> {
        let [counts] = self.shapes()?[..] else {
            bail!("a live replay takes one count of each worker")
        };
        let model = self.model();
        let speed = self.live.speed;
        let config = live::Config {
            url: url.clone(),
            model: self.live.model.clone(),
            api_key: flags::key("--api-key", self.live.api_key.as_deref())?,
            load: self.load,
            timeout: self.live.timeout,
            workers: self.live.workers_from_port.map(|first_port| live::Modelled {
                first_port,
                counts,
                model,
                speed,
            }),
        };
        service::raise_descriptor_limit();
        let bar = output::progress(trace.requests() as u64, "{pos} of {len} requests");
        let (report, failed) = live::run(trace, &config, || bar.inc(1)).await?;
        Ok((vec![report], failed))
    }
}

fn print(runs: &[Report]) {
    let Some(first) = runs.first() else { return };
    output::line(format_args!(
        "{} requests. One unlimited cache would hit {:.1}% of their blocks. Times are in ms.\n",
        first.requests + first.refused,
        100.0 * first.ideal_hit_rate
    ));
    let figure = |value: Option<f64>, places: usize| {
        value.map_or("-".into(), |value| format!("{value:.places$}"))
    };
    let rows = runs.iter().map(|run| {
        let shape = run.prefill_workers.zip(run.decode_workers);
        vec![
            run.policy.unwrap_or("live").to_owned(),
            shape.map_or("-".into(), |(prefill, decode)| format!("{prefill}:{decode}")),
            figure(run.prefix_hit_rate.map(|rate| 100.0 * rate), 1),
            figure(run.imbalance, 2),
            figure(run.ttft_p50_ms, 0),
            figure(run.ttft_p99_ms, 0),
            figure(run.tpot_p50_ms, 1),
            figure(run.tpot_p99_ms, 1),
            run.refused.to_string(),
        ]
    });
    let names = [
        "policy",
        "P:D",
        "hit %",
        "imbalance",
        "TTFT p50",
        "TTFT p99",
        "TPOT p50",
        "TPOT p99",
        "refused",
    ];
    table(&names, &rows.collect::<Vec<_>>()).iter().for_each(output::line);
}

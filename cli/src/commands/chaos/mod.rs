//! `kvgate chaos`.

mod drill;

use std::{path::PathBuf, time::Duration};

use anyhow::{bail, ensure};
use kvgate_benches::chaos::{self, COLUMNS, Config, PLANS, Phase, Plan, Report};
use kvtransfer::{FaultPlan, PlanError};

use crate::{
    commands::serve::Layers,
    flags::{self, Transport, Verification},
    output, report_file,
    service::Signals,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A TOML file, or one of: everything, transport, processes, workers, fabric, leak, stock,
    /// corruption [default: everything, or for stock engines, stock]
    #[arg(long, value_name = "PLAN", value_parser = parse_plan)]
    faults: Option<NamedPlan>,

    /// The random seed, to repeat a campaign [default: the plan's seed if it is not 0, and else a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,

    /// The least number of requests under faults [default: 5000, or for real workers, 16 in each phase]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    requests: Option<usize>,

    /// How many requests are open at once [default: 16, or for real workers, 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    users: Option<u16>,

    /// What carries KV blocks and offers
    #[arg(long, default_value = "auto")]
    transport: Transport,

    /// The device for verbs, or two separated by a comma: prefill's, then decode's
    #[arg(long, value_name = "DEVICE", value_delimiter = ',')]
    rdma_device: Vec<String>,

    /// How each transfer is verified
    #[arg(long, default_value = "checksum")]
    verify: Verification,

    /// How many readers each lease has
    #[arg(long, default_value = "1", value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    readers: u8,

    /// Resume broken streams, and fail if one ends while a healthy decode is left
    #[arg(long)]
    resume: bool,

    /// How long a message or a read may take; the cluster's other limits are multiples of it
    #[arg(long, default_value = "300ms", value_name = "TIME", value_parser = flags::time)]
    patience: Duration,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Also write the report as an HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    drill: drill::Args,
}

#[derive(Clone)]
struct NamedPlan {
    plan: Plan,
    is_built_in: bool,
}

fn parse_plan(name: &str) -> Result<NamedPlan, PlanError> {
    let built_in = PLANS.iter().find(|(known, _)| *known == name);
    let plan = match built_in {
        Some((_, text)) => text.parse()?,
        None => FaultPlan::read_file(name.as_ref())?.parse()?,
    };
    Ok(NamedPlan { plan, is_built_in: built_in.is_some() })
}

impl Args {
    /// The plan of `--faults`, or else the built-in plan `name`, and the seed to run it with.
    fn plan_or(&self, name: &str) -> Result<(NamedPlan, u32), PlanError> {
        let named = self.faults.clone().map_or_else(|| parse_plan(name), Ok)?;
        let plan_seed = Some(named.plan.seed()).filter(|&seed| seed != 0);
        Ok((named, self.seed.or(plan_seed).unwrap_or_else(rand::random)))
    }

    /// Prints the table's heading. Returns the function that prints a phase's row.
    fn begin_table(&self, cluster: &str, seed: u32, phases: usize) -> impl Fn(&Phase) + use<> {
        let is_quiet = self.json;
        if !is_quiet {
            output::line(format_args!("{cluster}, seed {seed}"));
            print_row(&COLUMNS.map(String::from));
        }
        let bar = output::progress(phases as u64, "{pos} of {len} phases");
        move |phase| {
            bar.inc(1);
            if !is_quiet {
                bar.suspend(|| print_phase(phase));
            }
        }
    }
}

/// `given` holds those flags of the command line that `serve` has too.
pub(crate) async fn run(args: Args, given: Layers) -> anyhow::Result<()> {
    let range = Duration::from_millis(10)..=Duration::from_secs(60);
    ensure!(range.contains(&args.patience), "--patience is from 10ms to 60s");
    report_file::check_writable("--html", args.html.as_deref())?;
    let campaign = async {
        match drill::run(&args, given.without(&["faults", "rdma_device"])).await? {
            Some(report) => Ok(report),
            None => on_built_in_engines(&args).await,
        }
    };
    // Dropping the campaign's future ends its processes, and restores any link that it took down.
    let mut signals = Signals::catch()?;
    let report = tokio::select! {
        report = campaign => report?,
        () = signals.next() => bail!("interrupted"),
    };
    if args.json {
        output::line(serde_json::to_string(&report)?);
    } else {
        print_ending(&report);
    }
    if let Some(path) = &args.html {
        report_file::write(path, &report.html())?;
    }
    let failures = report.failures();
    let logs = report.logs.unwrap_or_default();
    ensure!(failures.is_empty(), "{}. The logs are in {logs}", failures.join("; "));
    Ok(())
}

async fn on_built_in_engines(args: &Args) -> anyhow::Result<Report> {
    let (NamedPlan { plan, .. }, seed) = args.plan_or("everything")?;
    let transport = args.transport.resolve();
    let cluster =
        format!("2 prefill and 2 decode engines, their shims and a gateway, on {transport}");
    let on_phase = args.begin_table(&cluster, seed, plan.phases());
    let config = Config {
        seed,
        plan,
        requests: args.requests.unwrap_or(5000) as u64,
        users: args.users.unwrap_or(16).into(),
        transport,
        rdma_devices: args.rdma_device.clone(),
        checksums: args.verify == Verification::Checksum,
        readers: args.readers,
        resumes: args.resume,
        patience: args.patience,
    };
    Ok(chaos::run(&config, on_phase).await?)
}

fn print_ending(report: &Report) {
    print_row(&report.total.row("total", None));
    if report.total.unjudged > 0 {
        let count = report.total.unjudged;
        output::line(format_args!(
            "{count} answers were not judged: the model misses those prompts without faults too"
        ));
    }
    if !report.skipped.is_empty() {
        output::line(format_args!("These taps cannot inject {}", report.skipped.join(", ")));
    }
    for (name, versions) in &report.versions {
        let versions = Vec::from_iter(versions.iter().cloned()).join(", ");
        output::line(output::printable(&format!("{name} {versions}")));
    }
    output::line(format_args!("To repeat this plan, add --seed {}", report.seed));
}

fn print_phase(phase: &Phase) {
    print_row(&phase.row());
    if let Some(millis) = phase.longest_wait_ms {
        output::line(format_args!(
            "  requests at the lost worker were answered or failed within {millis} ms"
        ));
    }
    if phase.tally.resumed > 0 {
        output::line(format_args!("  {} streams went on at another worker", phase.tally.resumed));
    }
    for (what, count) in &phase.leaks {
        output::line(format_args!("  leaked: {count} {what}"));
    }
}

/// Rows are printed as they come, so each column is as wide as its name.
fn print_row(cells: &[String]) {
    let mut cells = cells.iter().zip(COLUMNS);
    let mut line = cells.next().map(|(name, _)| format!("{name:<29}")).unwrap_or_default();
    line.extend(cells.map(|(cell, name)| format!(" {cell:>0$}", name.len().max(5))));
    output::line(line);
}

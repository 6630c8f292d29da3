//! `kvgate bench replay`.

mod args;
mod tables;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail, ensure};
use kvgate_benches::replay::{Cluster, Report, Shape, Simulator, Trace, live, plot};
use kvgate_scheduler::{PolicyKind, Targets};
use serde_json::json;

pub(crate) use self::args::Args;
use crate::{output, report_file, service};

const RUNS_MAX: usize = 10_000;

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.targets().are_set() || !(args.capacity || args.smallest || args.route_by_slo),
        "--capacity, --smallest and --route-by-slo need --ttft-slo or --tpot-slo"
    );
    report_file::check_writable("--plot", args.plot.as_deref())?;
    let trace =
        Trace::read(&args.trace, args.reading).with_context(|| args.trace.display().to_string())?;
    let (runs, failed) = match args.live.url.is_empty() {
        true => (args.simulate(&trace)?, BTreeMap::new()),
        false => args.play_live(&trace).await?,
    };
    match &runs[..] {
        [run] if args.json && !args.smallest => output::line(json!(run)),
        _ if args.json => output::line(json!({"version": 1, "runs": runs})),
        _ => tables::print(&runs, args.smallest),
    }
    if let Some(path) = &args.plot {
        report_file::write(path, &plot(&runs)?)?;
    }
    let failures: Vec<_> =
        failed.iter().map(|(cause, count)| format!("{count} failed: {cause}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

impl Args {
    fn targets(&self) -> Targets {
        Targets { ttft: self.ttft_slo, tpot: self.tpot_slo }
    }

    fn shapes(&self) -> anyhow::Result<Vec<Shape>> {
        // If only regular workers are given, the cluster has no prefill or decode workers.
        let is_split = self.regular_workers.is_empty()
            || !self.prefill_workers.is_empty()
            || !self.decode_workers.is_empty();
        let usual = if is_split { 8 } else { 0 };
        let counts = |given: &[u16], usual| match given {
            [] => vec![usual],
            _ => given.iter().map(|&count| count.into()).collect(),
        };
        let lists = [
            counts(&self.prefill_workers, usual),
            counts(&self.decode_workers, usual),
            counts(&self.regular_workers, 0),
        ];
        let longest = lists.iter().map(Vec::len).max().unwrap_or(1);
        ensure!(
            self.grid || lists.iter().all(|counts| [1, longest].contains(&counts.len())),
            "the counts of workers go in pairs: give as many of each, or one, or add --grid"
        );
        let count = if self.grid { lists.iter().map(Vec::len).product() } else { longest };
        ensure!(
            count * self.policy.len() * self.load.len() <= RUNS_MAX,
            "that is over {RUNS_MAX} runs"
        );
        let strides =
            if self.grid { [lists[1].len() * lists[2].len(), lists[2].len(), 1] } else { [1; 3] };
        let shapes = (0..count).map(|index| {
            let [prefill, decode, regular] =
                [0, 1, 2].map(|role| lists[role][index / strides[role] % lists[role].len()]);
            Shape { prefill, decode, regular }
        });
        let shapes = Vec::from_iter(
            shapes.filter(|shape| shape.total() > 0 && (shape.prefill == 0) == (shape.decode == 0)),
        );
        ensure!(
            shapes.len() == count || (self.grid && !shapes.is_empty()),
            "a cluster needs both prefill and decode workers, or else only regular ones"
        );
        Ok(shapes)
    }

    fn cluster(&self, shape: Shape, policy: PolicyKind, load: f64) -> Cluster {
        let mut scheduler = kvgate_scheduler::Config::default();
        scheduler.routing.prefill = policy;
        scheduler.routing.regular = policy;
        scheduler.routing.decode = self.decode_policy;
        scheduler.routing.index_bytes = self.prefix_index_size;
        scheduler.routing.targets =
            if self.route_by_slo { self.targets() } else { Targets::default() };
        scheduler.limits.decode_slots = self.decode_slots;
        scheduler.limits.queue = self.queue_size.unwrap_or(usize::MAX);
        scheduler.limits.queue_timeout = self.queue_timeout_secs.unwrap_or(Duration::MAX);
        Cluster {
            scheduler,
            shape,
            replicas: self.replicas.into(),
            engine_load_interval: Some(self.engine_load_interval)
                .filter(|interval| !interval.is_zero()),
            model: self.workers,
            targets: self.targets(),
            load,
            is_closed_loop: self.closed_loop,
            seed: self.seed,
        }
    }

    fn simulate(&self, trace: &Trace) -> anyhow::Result<Vec<Report>> {
        let mut clusters = Vec::new();
        for shape in self.shapes()? {
            for &load in &self.load {
                clusters
                    .extend(self.policy.iter().map(|&policy| self.cluster(shape, policy, load)));
            }
        }
        let bar = output::progress(clusters.len() as u64, "{pos} of {len} runs");
        let simulator = Simulator::new(trace)?;
        let mut runs = Vec::new();
        for cluster in clusters {
            let shapes = if self.smallest {
                simulator.smallest_shapes(&cluster)
            } else {
                vec![cluster.shape]
            };
            for cluster in shapes.into_iter().map(|shape| Cluster { shape, ..cluster.clone() }) {
                runs.push(if self.capacity {
                    simulator.run_at_capacity(&cluster)
                } else {
                    simulator.run(&cluster)
                });
            }
            bar.inc(1);
        }
        ensure!(
            !runs.is_empty(),
            "no cluster of up to 256 workers of a role meets these targets: a tenth of the requests miss them even on idle workers, or the load is too high"
        );
        Ok(runs)
    }

    async fn play_live(
        &self,
        trace: &Trace,
    ) -> anyhow::Result<(Vec<Report>, BTreeMap<String, u64>)> {
        let ([shape], &[load]) = (&self.shapes()?[..], &self.load[..]) else {
            bail!("a live replay takes one load, and one count of each worker")
        };
        let cluster = self.cluster(*shape, self.policy[0], load);
        service::raise_descriptor_limit();
        let bar = output::progress(trace.requests() as u64, "{pos} of {len} requests");
        let (report, failed) = live::run(trace, &cluster, &self.live, || bar.inc(1)).await?;
        Ok((vec![report], failed))
    }
}

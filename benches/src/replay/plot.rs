//! Runs as a picture: each figure by the cluster's shape, with a line for each policy.

use super::report::Report;
use crate::plot::Sweep;

/// A title, and a run's figure.
type Panel = (&'static str, fn(&Report) -> Option<f64>);

const PANELS: [Panel; 6] = [
    ("prefix hit rate, %", |run| Some(run.prefix_hit_rate? * 100.0)),
    ("first token, p50, ms", |run| run.ttft_p50_ms),
    ("first token, p99, ms", |run| run.ttft_p99_ms),
    ("each later token, p99, ms", |run| run.tpot_p99_ms),
    ("goodput, %", |run| Some(run.goodput? * 100.0)),
    ("capacity, % of the trace's load", |run| Some(run.capacity_load? * 100.0)),
];

/// The runs, as SVG.
pub fn plot(runs: &[Report]) -> std::io::Result<String> {
    let sweep = Sweep {
        runs,
        axis: "prefill:decode workers",
        place: &|run| place(run, runs),
        series: |run| run.policy.unwrap_or("live").into(),
    };
    let has_figures = |(_, figure): &Panel| runs.iter().any(|run| figure(run).is_some());
    let panels = Vec::from_iter(PANELS.into_iter().filter(has_figures));
    sweep.page((1100, 760), |page| {
        let areas = page.split_evenly((panels.len().div_ceil(2).max(1), 2));
        areas.iter().zip(&panels).try_for_each(|(area, &(title, of))| sweep.panel(area, title, of))
    })
}

/// A run's place on the horizontal axis: its shape, and its load if the runs were given several.
fn place(run: &Report, runs: &[Report]) -> String {
    let shape = run.shape().unwrap_or_else(|| "live".into());
    let has_several_loads =
        run.capacity_load.is_none() && runs.iter().any(|other| other.load != run.load);
    if has_several_loads { format!("{shape} at {}", run.load) } else { shape }
}

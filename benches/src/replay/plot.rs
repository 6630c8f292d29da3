//! Runs as a picture: each figure by the cluster's shape, with a line for each policy.

use std::error::Error;

use plotters::{coord::Shift, prelude::*};

use super::report::Report;
use crate::plot::{COLOURS, FONT};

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
    let mut svg = String::new();
    draw(&mut svg, runs).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(svg)
}

fn distinct<T: PartialEq>(runs: &[Report], of: impl Fn(&Report) -> T) -> Vec<T> {
    runs.iter().map(of).fold(Vec::new(), |mut seen, value| {
        seen.extend((!seen.contains(&value)).then_some(value));
        seen
    })
}

/// A run's place on the horizontal axis: its shape, and its load if the runs were given several.
fn place(run: &Report, runs: &[Report]) -> String {
    let shape = run.shape().unwrap_or_else(|| "live".into());
    let has_several_loads =
        run.capacity_load.is_none() && runs.iter().any(|other| other.load != run.load);
    if has_several_loads { format!("{shape} at {}", run.load) } else { shape }
}

fn draw(svg: &mut String, runs: &[Report]) -> Result<(), Box<dyn Error>> {
    let page = SVGBackend::with_string(svg, (1100, 760)).into_drawing_area();
    page.fill(&WHITE)?;
    let (legend, charts) = page.split_vertically(40);
    for ((policy, colour), x) in
        distinct(runs, |run| run.policy).iter().zip(COLOURS).zip((30..).step_by(150))
    {
        legend.draw(&Circle::new((x, 22), 6, colour.filled()))?;
        legend.draw(&Text::new(policy.unwrap_or("live"), (x + 12, 16), (FONT, 17)))?;
    }
    let panels =
        PANELS.into_iter().filter(|(_, figure)| runs.iter().any(|run| figure(run).is_some()));
    let panels = Vec::from_iter(panels);
    for (area, figure) in
        charts.split_evenly((panels.len().div_ceil(2).max(1), 2)).iter().zip(panels)
    {
        panel(area, runs, figure)?;
    }
    Ok(page.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    runs: &[Report],
    (title, figure): Panel,
) -> Result<(), Box<dyn Error>> {
    let shape = |run: &Report| place(run, runs);
    let shapes = distinct(runs, shape);
    let top = runs.iter().filter_map(figure).fold(1.0, f64::max) * 1.1;
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 19))
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(70)
        .build_cartesian_2d(-0.5..shapes.len() as f64 - 0.5, 0.0..top)?;
    let name = |at: &f64| {
        let shape = shapes.get(at.round() as usize).filter(|_| (at - at.round()).abs() < 1e-6);
        shape.cloned().unwrap_or_default()
    };
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().max_light_lines(0).label_style((FONT, 15)).y_labels(6);
    mesh.y_label_formatter(&|value| format!("{value:.0}")).x_label_formatter(&name);
    mesh.x_labels(shapes.len() + 1).x_desc("prefill:decode workers").draw()?;
    for (policy, colour) in distinct(runs, |run| run.policy).into_iter().zip(COLOURS) {
        let points = shapes.iter().zip(0..).filter_map(|(name, at)| {
            let run = runs.iter().find(|run| run.policy == policy && shape(run) == *name)?;
            Some((f64::from(at), figure(run)?))
        });
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(4))?;
    }
    Ok(())
}

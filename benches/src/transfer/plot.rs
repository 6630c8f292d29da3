//! A sweep as a picture: speed and latency by block size, with a line for each concurrency.

use std::{collections::BTreeSet, error::Error};

use bytesize::ByteSize;
use plotters::{coord::Shift, prelude::*};

use super::reader::Report;
use crate::plot::{COLOURS, FONT};

/// The runs of one sweep, as SVG.
pub fn plot(runs: &[Report]) -> std::io::Result<String> {
    let mut svg = String::new();
    draw(&mut svg, runs).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(svg)
}

fn draw(svg: &mut String, runs: &[Report]) -> Result<(), Box<dyn Error>> {
    let Report { transport, lane, verify, .. } = runs.first().ok_or("there are no runs")?;
    let page = SVGBackend::with_string(svg, (1000, 440)).into_drawing_area();
    page.fill(&WHITE)?;
    let title = format!("Transfers over {transport}, lane {lane}, verified by {verify}");
    let (left, right) = page.titled(&title, (FONT, 22))?.split_horizontally(500);
    panel(&left, runs, "GB/s, median round", |run| run.gb_per_s)?;
    panel(&right, runs, "ms for a transfer, p99", |run| run.latency_ms.p99)?;
    Ok(page.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    runs: &[Report],
    label: &str,
    figure: fn(&Report) -> f64,
) -> Result<(), Box<dyn Error>> {
    let distinct =
        |of: fn(&Report) -> usize| Vec::from_iter(BTreeSet::from_iter(runs.iter().map(of)));
    let sizes = distinct(|run| run.block_size);
    let top = runs.iter().map(figure).fold(f64::MIN_POSITIVE, f64::max) * 1.3;
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(60)
        .build_cartesian_2d(-0.5..sizes.len() as f64 - 0.5, 0.0..top)?;
    // The sizes stand evenly apart, at the whole numbers.
    let name = |at: &f64| {
        let size = sizes.get(at.round() as usize).filter(|_| (at - at.round()).abs() < 1e-6);
        size.map(|&size| ByteSize(size as u64).to_string()).unwrap_or_default()
    };
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().max_light_lines(0).label_style((FONT, 15));
    mesh.x_labels(sizes.len() + 1)
        .x_label_formatter(&name)
        .x_desc("block size")
        .y_desc(label)
        .draw()?;
    for (concurrency, colour) in
        distinct(|run| run.concurrency).into_iter().zip(COLOURS.iter().cycle())
    {
        let points = sizes.iter().enumerate().filter_map(|(at, &size)| {
            let run =
                runs.iter().find(|run| (run.block_size, run.concurrency) == (size, concurrency));
            Some((at as f64, figure(run?)))
        });
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(4))?
            .label(format!("{concurrency} at once"))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8));
    Ok(legend.label_font((FONT, 15)).draw()?)
}

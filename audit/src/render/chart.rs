//! Memory over time, stacked by kind, as SVG. The page's style sheet colours its text and lines.

use std::error::Error;

use plotters::prelude::*;

use super::{Page, rate};
use crate::{TimelineEntry, Verdict};

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
pub const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(153, 153, 153),
    RGBColor(240, 228, 66),
];
/// For each kind of memory in its order, an index into [`COLOURS`].
const KIND_COLOURS: [usize; 8] = [6, 3, 1, 0, 7, 2, 4, 5];
const LOAD_COLOUR: RGBAColor = RGBAColor(136, 136, 136, 0.2);
const SIZE_UNITS: [(f64, &str); 3] =
    [(1024.0, "KiB"), (1_048_576.0, "MiB"), (1_073_741_824.0, "GiB")];
const TIME_UNITS: [(f64, &str); 3] = [(1.0, "s"), (60.0, "min"), (3600.0, "h")];

pub(super) fn figure(page: &Page) -> String {
    let [_, .., last] = &page.timeline[..] else { return String::new() };
    let mut svg = String::new();
    let Ok(legend) = draw(&mut svg, page, last) else { return String::new() };
    format!(
        "<figure role=\"img\" aria-label=\"PSS over time\">{svg}<figcaption>{legend}</figcaption></figure>\n"
    )
}

/// The largest unit of which an axis that ends at `end` has several.
fn unit(units: [(f64, &'static str); 3], end: f64) -> (f64, &'static str) {
    units.into_iter().rfind(|(size, _)| end >= 3.0 * size).unwrap_or(units[0])
}

fn legend_entry(name: &str, RGBAColor(red, green, blue, alpha): RGBAColor) -> String {
    format!(
        "<span><i style=\"background: rgba({red}, {green}, {blue}, {alpha})\"></i>{name}</span> "
    )
}

/// Returns the legend, as HTML.
fn draw(svg: &mut String, page: &Page, last: &TimelineEntry) -> Result<String, Box<dyn Error>> {
    let peak = page.timeline.iter().map(|entry| entry.kinds.total()).max().unwrap_or(0);
    let (end, top) = (last.seconds.max(1e-3), 1.08 * peak.max(1) as f64);
    let ((time_unit, time_name), (size_unit, size_name)) =
        (unit(TIME_UNITS, end), unit(SIZE_UNITS, top));
    let point = |seconds: f64, bytes: f64| (seconds / time_unit, bytes / size_unit);
    let area = SVGBackend::with_string(svg, (960, 340)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin_top(10)
        .margin_right(30)
        .x_label_area_size(28)
        .y_label_area_size(80)
        .build_cartesian_2d(0.0..end / time_unit, 0.0..top / size_unit)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().max_light_lines(0).axis_style(TRANSPARENT).y_labels(8);
    // As an `f32`, a tick prints without its rounding error.
    mesh.x_label_formatter(&|time| format!("{} {time_name}", *time as f32))
        .y_label_formatter(&|size| format!("{} {size_name}", *size as f32))
        .label_style(("sans-serif", 15))
        .draw()?;
    chart.draw_series(page.loaded.iter().map(|time| {
        Rectangle::new([point(time.start, 0.0), point(time.end, top)], LOAD_COLOUR.filled())
    }))?;
    let mut legend = String::new();
    // Each layer is filled from the time axis up to its top, and the lower ones are drawn over it.
    for (layer, (name, _)) in last.kinds.named().into_iter().enumerate().rev() {
        if page.timeline.iter().any(|entry| entry.kinds.named()[layer].1 > 0) {
            let tops = page.timeline.iter().map(|entry| {
                let bytes: u64 = entry.kinds.named()[..=layer].iter().map(|kind| kind.1).sum();
                point(entry.seconds, bytes as f64)
            });
            let base = [point(end, 0.0), point(page.timeline[0].seconds, 0.0)];
            let colour = COLOURS[KIND_COLOURS[layer]];
            chart.draw_series([Polygon::new(Vec::from_iter(tops.chain(base)), colour)])?;
            legend += &legend_entry(name, colour.into());
        }
    }
    if !page.loaded.is_empty() {
        legend += &legend_entry("load", LOAD_COLOUR);
    }
    let trend = page.trend;
    if trend.verdict != Verdict::Inconclusive {
        // The line covers the part of the window from which the rate was computed.
        let span = trend.window_seconds * (1.0 - trend.verdict.thirds_before_slope() as f64 / 3.0);
        let bytes = last.kinds.total() as f64;
        let start = point(end - span, bytes - trend.growth_bytes_per_min * span / 60.0);
        chart.draw_series([PathElement::new([start, point(end, bytes)], BLACK)])?;
        legend += &format!("<span>- - trend: {}</span>", rate(trend.growth_bytes_per_min));
    }
    area.present()?;
    Ok(legend)
}

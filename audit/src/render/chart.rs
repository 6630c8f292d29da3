//! Memory over time, stacked by kind, as SVG.

use std::ops::Range;

use super::{Page, rate, size};
use crate::{TimelineEntry, Verdict};

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 340.0;
/// The edges of the plot area, inside the axis labels.
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 28.0;
const TIME_STEPS: [f64; 13] =
    [1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 21_600.0, 86_400.0];

struct Scale {
    seconds: f64,
    bytes: f64,
}

impl Scale {
    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * (seconds / self.seconds).clamp(0.0, 1.0)
    }

    fn y(&self, bytes: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * bytes / self.bytes
    }
}

pub(super) fn figure(page: &Page) -> String {
    let [_, .., last] = &page.timeline[..] else { return String::new() };
    let peak = page.timeline.iter().map(|entry| entry.kinds.total()).max().unwrap_or(0);
    let scale = Scale { seconds: last.seconds.max(1e-3), bytes: 1.08 * peak.max(1) as f64 };
    let mut drawing = axes(&scale);
    drawing.extend(page.loaded.iter().map(|time| load_band(time, &scale)));
    let mut legend = String::new();
    for (layer, (name, _)) in last.kinds.named().into_iter().enumerate().rev() {
        if page.timeline.iter().any(|entry| entry.kinds.named()[layer].1 > 0) {
            drawing += &area(&page.timeline, layer, name, &scale);
            legend += &legend_entry(name);
        }
    }
    if !page.loaded.is_empty() {
        legend += &legend_entry("load");
    }
    if page.trend.verdict != Verdict::Inconclusive {
        drawing += &trend_line(page, last, &scale);
        legend += &format!("<span>- - trend: {}</span>", rate(page.trend.growth_bytes_per_min));
    }
    format!(
        "<figure><svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"PSS over time\">\n\
         {drawing}</svg>\n<figcaption>{legend}</figcaption></figure>\n"
    )
}

fn legend_entry(name: &str) -> String {
    format!("<span class=\"{name}\"><i></i>{name}</span> ")
}

fn axes(scale: &Scale) -> String {
    let mut svg = String::new();
    let byte_step = ((scale.bytes / 6.0) as u64).next_power_of_two();
    for bytes in (0..=scale.bytes as u64).step_by(byte_step as usize) {
        let y = scale.y(bytes as f64);
        let x = LEFT - 8.0;
        let label = size(bytes);
        svg += &format!(
            "<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>\
             <text x=\"{x}\" y=\"{y:.1}\" dy=\"4\" text-anchor=\"end\">{label}</text>\n"
        );
    }
    let fitting = TIME_STEPS.into_iter().find(|step| scale.seconds / step <= 12.0);
    let step = fitting.unwrap_or(scale.seconds / 10.0);
    let (unit, name) = match step {
        ..60.0 => (1.0, "s"),
        ..3600.0 => (60.0, "min"),
        _ => (3600.0, "h"),
    };
    for seconds in
        (0..).map(|tick| f64::from(tick) * step).take_while(|&tick| tick <= scale.seconds)
    {
        let x = scale.x(seconds);
        let y = HEIGHT - 8.0;
        let count = seconds / unit;
        svg += &format!(
            "<text x=\"{x:.1}\" y=\"{y}\" text-anchor=\"middle\">{count:.0} {name}</text>\n"
        );
    }
    svg
}

fn load_band(time: &Range<f64>, scale: &Scale) -> String {
    let x = scale.x(time.start);
    let width = scale.x(time.end) - scale.x(time.start);
    let height = BOTTOM - TOP;
    format!(
        "<rect class=\"load\" x=\"{x:.1}\" y=\"{TOP}\" width=\"{width:.1}\" height=\"{height}\"/>\n"
    )
}

/// Fills the area from the time axis up to the top of this layer. The lower layers are drawn over
/// it.
fn area(timeline: &[TimelineEntry], layer: usize, name: &str, scale: &Scale) -> String {
    let point = |entry: &TimelineEntry| {
        let top: u64 = entry.kinds.named()[..=layer].iter().map(|(_, bytes)| bytes).sum();
        format!("{:.1},{:.1} ", scale.x(entry.seconds), scale.y(top as f64))
    };
    let start = scale.x(timeline[0].seconds);
    let points = timeline.iter().map(point).collect::<String>();
    format!("<polygon class=\"{name}\" points=\"{start:.1},{BOTTOM} {points}{RIGHT},{BOTTOM}\"/>\n")
}

/// Draws the growth rate as a line, over the part of the window from which it was computed.
fn trend_line(page: &Page, last: &TimelineEntry, scale: &Scale) -> String {
    let seconds =
        page.trend.window_seconds * (1.0 - page.trend.verdict.thirds_before_slope() as f64 / 3.0);
    let end = last.kinds.total() as f64;
    let start = end - page.trend.growth_bytes_per_min * seconds / 60.0;
    let x = scale.x(last.seconds - seconds);
    let y1 = scale.y(start);
    let y2 = scale.y(end);
    format!("<line class=\"trend\" x1=\"{x:.1}\" y1=\"{y1:.1}\" x2=\"{RIGHT}\" y2=\"{y2:.1}\"/>\n")
}

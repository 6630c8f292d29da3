//! What the plots of sweeps share: a page, and a panel with a line for each series.

use std::{error::Error, io};

use kvgate_audit::render::COLOURS;
use plotters::{coord::Shift, prelude::*};

pub(crate) const FONT: &str = "sans-serif";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), Box<dyn Error>>;

fn distinct<R, T: PartialEq>(runs: &[R], of: impl Fn(&R) -> T) -> Vec<T> {
    runs.iter().map(of).fold(Vec::new(), |mut seen, value| {
        seen.extend((!seen.contains(&value)).then_some(value));
        seen
    })
}

/// Runs that differ in their place on the horizontal axis, and in their series.
pub(crate) struct Sweep<'a, R> {
    pub(crate) runs: &'a [R],
    pub(crate) axis: &'a str,
    pub(crate) place: &'a dyn Fn(&R) -> String,
    pub(crate) series: fn(&R) -> String,
}

impl<R> Sweep<'_, R> {
    /// A page of SVG, with the legend at its top. `draw` fills the rest.
    pub(crate) fn page(
        &self,
        size: (u32, u32),
        draw: impl Fn(&Area<'_>) -> Drawn,
    ) -> io::Result<String> {
        let mut svg = String::new();
        let mut fill = || -> Drawn {
            let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            page.fill(&WHITE)?;
            let (legend, rest) = page.split_vertically(40);
            for ((name, colour), x) in self.coloured_series().zip((30..).step_by(150)) {
                legend.draw(&Circle::new((x, 22), 6, colour.filled()))?;
                legend.draw(&Text::new(name, (x + 12, 16), (FONT, 17)))?;
            }
            draw(&rest)?;
            Ok(page.present()?)
        };
        fill().map_err(|error| io::Error::other(error.to_string()))?;
        Ok(svg)
    }

    fn coloured_series(&self) -> impl Iterator<Item = (String, RGBColor)> {
        distinct(self.runs, self.series).into_iter().zip(COLOURS.into_iter().cycle())
    }

    pub(crate) fn panel(
        &self,
        area: &Area<'_>,
        title: &str,
        figure: fn(&R) -> Option<f64>,
    ) -> Drawn {
        let places = distinct(self.runs, self.place);
        let peak = self.runs.iter().filter_map(figure).fold(0.0, f64::max);
        let top = if peak > 0.0 { 1.1 * peak } else { 1.0 };
        let mut chart = ChartBuilder::on(area)
            .caption(title, (FONT, 19))
            .margin(14)
            .x_label_area_size(44)
            .y_label_area_size(70)
            .build_cartesian_2d(-0.5..places.len() as f64 - 0.5, 0.0..top)?;
        // The places stand evenly apart, at the whole numbers.
        let name = |at: &f64| {
            let place = places.get(at.round() as usize).filter(|_| (at - at.round()).abs() < 1e-6);
            place.cloned().unwrap_or_default()
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(0).label_style((FONT, 15)).y_labels(6);
        mesh.y_label_formatter(&|value| (*value as f32).to_string()).x_label_formatter(&name);
        mesh.x_labels(places.len() + 1).x_desc(self.axis).draw()?;
        for (series, colour) in self.coloured_series() {
            let points = places.iter().zip(0..).filter_map(|(place, at)| {
                let is_here =
                    |run: &&R| (self.series)(run) == series && (self.place)(run) == *place;
                Some((f64::from(at), figure(self.runs.iter().find(is_here)?)?))
            });
            chart.draw_series(
                LineSeries::new(points, colour.filled().stroke_width(2)).point_size(4),
            )?;
        }
        Ok(())
    }
}

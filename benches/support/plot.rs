//! Draws the plots in the docs.

use plotters::{
    coord::{
        Shift,
        ranged1d::{AsRangedCoord, ValueFormatter},
    },
    prelude::*,
};
use std::path::Path;
use tower::BoxError;

/// Told apart with any kind of colour vision. The last is ours.
const COLOURS: [RGBColor; 5] = [
    RGBColor(153, 153, 153),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
    RGBColor(0, 90, 181),
];

pub(crate) type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Three panels over one legend, whose last name is ours.
pub(crate) fn figure(
    path: &Path,
    names: &[&str],
    draw: impl Fn(usize, &Panel<'_>) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    let page = SVGBackend::new(path, (1200, 400)).into_drawing_area();
    page.fill(&WHITE)?;
    let (panels, legend) = page.split_vertically(370);
    for ((x, name), colour) in (350..).step_by(110).zip(names).zip(colours(names.len())) {
        legend.draw(&PathElement::new([(x, 12), (x + 24, 12)], colour.stroke_width(3)))?;
        legend.draw(&Text::new(*name, (x + 32, 6), ("sans-serif", 16)))?;
    }
    for (number, panel) in panels.split_evenly((1, 3)).iter().enumerate() {
        draw(number, panel)?;
    }
    Ok(page.present()?)
}

pub(crate) fn lines<Y>(
    panel: &Panel<'_>,
    (title, label): (&str, &str),
    seconds: f64,
    range: Y,
    series: impl ExactSizeIterator<Item = Vec<(f64, f64)>>,
) -> Result<(), BoxError>
where
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut chart = ChartBuilder::on(panel)
        .caption(format!("{title} (emulator)"), ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..seconds, range)?;
    let plain = |value: &f64| format!("{}", (value * 1000.0).round() / 1000.0);
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).x_labels(6).y_labels(7);
    mesh.x_label_formatter(&plain).y_label_formatter(&plain).label_style(("sans-serif", 14));
    mesh.x_desc("seconds").y_desc(label).draw()?;
    for (colour, points) in colours(series.len()).iter().zip(series) {
        let width = if Some(colour) == COLOURS.last() { 3 } else { 1 };
        chart.draw_series(LineSeries::new(points, colour.stroke_width(width)))?;
    }
    Ok(())
}

fn colours(count: usize) -> &'static [RGBColor] {
    &COLOURS[COLOURS.len() - count..]
}

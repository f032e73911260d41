//! The plots in the docs.

use crate::{
    cell::Cell,
    run::{Policy, Report, run},
};
use plotters::{
    coord::{
        Shift,
        ranged1d::{AsRangedCoord, ValueFormatter},
    },
    prelude::*,
};
use std::path::Path;
use tower::BoxError;

/// Told apart with any kind of colour vision.
const COLOURS: [(Policy, RGBColor); 5] = [
    (Policy::Sdk, RGBColor(153, 153, 153)),
    (Policy::Pool, RGBColor(230, 159, 0)),
    (Policy::Recipe, RGBColor(204, 121, 167)),
    (Policy::Ppds, RGBColor(0, 158, 115)),
    (Policy::Ours, RGBColor(0, 90, 181)),
];

type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(crate) fn write(folder: &Path) -> Result<(), BoxError> {
    let cells = ["sandbox/burst", "harsh/reports", "production/bulk"];
    figure(&folder.join("throughput.svg"), cells, |panel, cell, reports| {
        let ours = reports.last().unwrap();
        let until = 2.5 * ours.successes.last().unwrap();
        let done_by = |report: &Report| {
            let times = (0..=200).map(|step| until * f64::from(step) / 200.0);
            times
                .map(|time| (time, report.successes.partition_point(|&at| at <= time) as f64))
                .collect()
        };
        lines(
            panel,
            cell,
            "calls done",
            until,
            0.0..cell.calls as f64 * 1.02,
            reports.iter().map(done_by),
        )
    })?;

    let cells = ["sandbox/mixed", "production/mixed", "harsh/mixed"];
    figure(&folder.join("live-latency.svg"), cells, |panel, cell, reports| {
        let slowest = |reads: &[(f64, f64)]| {
            (reads[0].0, reads.iter().map(|read| read.1.min(1000.0)).fold(0.0, f64::max))
        };
        let series = reports.iter().map(|report| report.live.chunks(20).map(slowest).collect());
        lines(
            panel,
            cell,
            "slowest live read in 10 s, in seconds",
            900.0,
            (0.03..1000.0).log_scale(),
            series,
        )
    })
}

fn figure(
    path: &Path,
    names: [&str; 3],
    draw: impl Fn(&Panel<'_>, &Cell, &[Report]) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    let page = SVGBackend::new(path, (1200, 400)).into_drawing_area();
    page.fill(&WHITE)?;
    let (panels, legend) = page.split_vertically(370);
    for (x, (policy, colour)) in (350..).step_by(110).zip(COLOURS) {
        legend.draw(&PathElement::new([(x, 12), (x + 24, 12)], colour.stroke_width(3)))?;
        legend.draw(&Text::new(policy.name(), (x + 32, 6), ("sans-serif", 16)))?;
    }
    for (panel, name) in panels.split_evenly((1, 3)).iter().zip(names) {
        let cell = Cell::table().into_iter().find(|cell| cell.name() == name).unwrap();
        draw(panel, &cell, &COLOURS.map(|(policy, _)| run(&cell, policy)))?;
    }
    Ok(page.present()?)
}

fn lines<Y>(
    panel: &Panel<'_>,
    cell: &Cell,
    label: &str,
    seconds: f64,
    range: Y,
    series: impl Iterator<Item = Vec<(f64, f64)>>,
) -> Result<(), BoxError>
where
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut chart = ChartBuilder::on(panel)
        .caption(format!("{} (emulator)", cell.name()), ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..seconds, range)?;
    let plain = |value: &f64| format!("{}", (value * 1000.0).round() / 1000.0);
    (chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .x_labels(6)
        .y_labels(7))
    .x_label_formatter(&plain)
    .y_label_formatter(&plain)
    .x_desc("seconds")
    .y_desc(label)
    .label_style(("sans-serif", 14))
    .draw()?;
    for (points, (policy, colour)) in series.zip(COLOURS) {
        let style = colour.stroke_width(if policy == Policy::Ours { 3 } else { 1 });
        chart.draw_series(LineSeries::new(points, style))?;
    }
    Ok(())
}

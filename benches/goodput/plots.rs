//! The plots in the docs.

use crate::{
    cell::Cell,
    run::{Policy, Report, run},
    support::plot::{figure, lines},
};
use plotters::prelude::IntoLogRange;
use std::path::Path;
use tower::BoxError;

const POLICIES: [Policy; 5] =
    [Policy::Sdk, Policy::Pool, Policy::Recipe, Policy::Ppds, Policy::Ours];

pub(crate) fn write(folder: &Path) -> Result<(), BoxError> {
    let names = POLICIES.map(Policy::name);
    figure(&folder.join("throughput.svg"), &names, |number, panel| {
        let (cell, reports) =
            run_all(["sandbox/burst", "harsh/reports", "production/bulk"][number]);
        let [.., ours] = &reports;
        let until = 2.5 * ours.successes.last().unwrap();
        let done_by = |report: &Report| {
            let times = (0..=200).map(|step| until * f64::from(step) / 200.0);
            times
                .map(|time| (time, report.successes.partition_point(|&at| at <= time) as f64))
                .collect()
        };
        let range = 0.0..cell.calls as f64 * 1.02;
        lines(panel, (&cell.name(), "calls done"), until, range, reports.iter().map(done_by))
    })?;

    figure(&folder.join("live-latency.svg"), &names, |number, panel| {
        let (cell, reports) = run_all(["sandbox/mixed", "production/mixed", "harsh/mixed"][number]);
        let slowest = |reads: &[(f64, f64)]| {
            (reads[0].0, reads.iter().map(|read| read.1.min(1000.0)).fold(0.0, f64::max))
        };
        let series = reports.iter().map(|report| report.live.chunks(20).map(slowest).collect());
        let label = "slowest live read in 10 s, in seconds";
        lines(panel, (&cell.name(), label), 900.0, (0.03..1000.0).log_scale(), series)
    })
}

fn run_all(name: &str) -> (Cell, [Report; 5]) {
    let cell = Cell::table().into_iter().find(|cell| cell.name() == name).unwrap();
    let reports = POLICIES.map(|policy| run(&cell, policy));
    (cell, reports)
}

//! The plot in the docs.

use crate::{
    mix::Mix,
    run::{LENGTH, Report, Stack, run},
    support::plot::{figure, lines},
};
use dataverse_tower::Priority;
use plotters::prelude::IntoLogRange;
use std::path::Path;
use tower::BoxError;

const STEP_S: usize = 30;

pub(crate) fn write(folder: &Path) -> Result<(), BoxError> {
    let (mix, seconds) = (Mix::typical(), LENGTH.as_secs_f64());
    let stacks = [Stack::Fixed(8), Stack::Fixed(32), Stack::Ours];
    let reports = stacks.map(|stack| run(&mix, stack, &mix.light));
    let steps = || (0..LENGTH.as_secs() as usize).step_by(STEP_S);
    figure(&folder.join("mixed-traffic.svg"), &["fixed 8", "fixed 32", "ours"], |number, panel| {
        let (title, priority) = match number {
            0 => {
                let millions = |done: &[usize]| done.iter().sum::<usize>() as f64 / 1e6;
                let done_by = |report: &Report| {
                    steps().map(|at| (at as f64, millions(&report.done[..at]))).collect()
                };
                let most = reports.iter().map(|report| millions(&report.done)).fold(0.0, f64::max);
                let labels = ("the import", "millions of rows");
                return lines(panel, labels, seconds, 0.0..most, reports.iter().map(done_by));
            }
            1 => ("interactive calls", Priority::Interactive),
            _ => ("normal calls", Priority::Normal),
        };
        let worst = |report: &Report| {
            let mut worst: Vec<_> = steps().map(|at| (at as f64, 0.01_f64)).collect();
            for call in report.light.iter().filter(|call| call.priority == priority) {
                if let Some((_, late)) = worst.get_mut(call.started_s as usize / STEP_S) {
                    *late = call.late_s.clamp(*late, 300.0);
                }
            }
            worst
        };
        let labels = (title, "longest delay in 30 s, in seconds");
        lines(panel, labels, seconds, (0.01..300.0).log_scale(), reports.iter().map(worst))
    })
}

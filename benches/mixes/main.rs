//! Heavy background work beside light traffic: the recommended stack and three fixed limits, against
//! the emulator in virtual time.
//!
//! `cargo bench --bench mixes -- [--first SEED] [--count N] [--json]`

mod mix;
mod plots;
mod run;
#[path = "../support/mod.rs"]
mod support;

use clap::Parser;
use dataverse_tower::Priority::{Interactive, Normal};
use mix::Mix;
use run::{Report, Stack, run};
use std::path::PathBuf;
use tower::BoxError;

const STACKS: [(&str, Stack); 4] = [
    ("ours", Stack::Ours),
    ("fixed 4", Stack::Fixed(4)),
    ("fixed 8", Stack::Fixed(8)),
    ("fixed 32", Stack::Fixed(32)),
];

#[derive(Parser)]
struct Options {
    /// The seed of the first mix.
    #[arg(long, value_name = "SEED", default_value_t = 0)]
    first: u64,
    /// The number of mixes.
    #[arg(long, value_name = "N", default_value_t = 30)]
    count: u64,
    /// Print one JSON object per mix and stack.
    #[arg(long)]
    json: bool,
    /// Leave out the fixed limits.
    #[arg(long)]
    ours: bool,
    /// Run only ours, as two workers that share a budget.
    #[arg(long)]
    shared: bool,
    /// Write the plot of the docs to this folder, and nothing else.
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(serde::Serialize)]
struct Score {
    /// The heavy load's speed, as a share of what ours gives it alone.
    share: f64,
    interactive_late_s: Option<f64>,
    normal_late_s: Option<f64>,
    failed: usize,
    refused: u64,
    holds: bool,
}

fn main() -> Result<(), BoxError> {
    let options = Options::parse();
    if let Some(folder) = &options.plots {
        return plots::write(folder);
    }
    let stacks = match (options.shared, options.ours) {
        (true, _) => &[("shared", Stack::Shared)][..],
        (false, true) => &STACKS[..1],
        (false, false) => &STACKS,
    };
    let mixes: Vec<_> = (options.first..options.first + options.count).map(Mix::random).collect();
    let score = |mix: &Mix| {
        let alone = run(mix, Stack::Ours, &[]).total_done();
        let scores =
            stacks.iter().map(|&(_, stack)| Score::of(&run(mix, stack, &mix.light), alone));
        scores.collect::<Vec<_>>()
    };
    let mut totals = vec![(0, f64::INFINITY); stacks.len()];
    support::in_parallel(&mixes, score, |mix, scores| {
        if !options.json {
            println!("{}: {mix}", mix.seed);
        }
        for (((name, _), score), (held, worst)) in stacks.iter().zip(scores).zip(&mut totals) {
            (*held, *worst) = (*held + usize::from(score.holds), score.share.min(*worst));
            if options.json {
                let mut line = serde_json::json!(score);
                (line["seed"], line["stack"]) = (mix.seed.into(), (*name).into());
                println!("{line}");
            } else {
                println!("  {name:<9}{}", score.to_row());
            }
        }
    });
    for ((name, _), (held, worst)) in stacks.iter().zip(totals).filter(|_| !options.json) {
        let (count, worst) = (mixes.len(), 100.0 * worst);
        println!(
            "{name}: {held} of {count} hold; the worst share is {worst:.0}% (emulator figures)"
        );
    }
    Ok(())
}

impl Score {
    fn of(report: &Report, alone: usize) -> Self {
        let (share, failed) = (report.total_done() as f64 / alone as f64, report.failed());
        let [interactive_late_s, normal_late_s] = [Interactive, Normal].map(|p| report.late_s(p));
        let is_on_time = interactive_late_s <= Some(1.0) && normal_late_s <= Some(5.0);
        let holds = failed == 0 && is_on_time && share >= 0.75;
        Self { share, interactive_late_s, normal_late_s, failed, refused: report.refused, holds }
    }

    fn to_row(&self) -> String {
        let Self { failed, refused, .. } = self;
        let [interactive, normal] = [self.interactive_late_s, self.normal_late_s]
            .map(|late| late.map_or("-".to_owned(), |late| format!("{late:.2}")));
        format!(
            "{} heavy {:3.0}%, late by {interactive:>6} s interactive and {normal:>6} s normal, \
             {failed} failed, {refused} refused",
            if self.holds { "holds" } else { "FAILS" },
            100.0 * self.share,
        )
    }
}

//! Useful work through the server's limits: the recommended stack beside five baselines, against
//! the emulator in virtual time.
//!
//! `cargo bench --bench goodput -- [--json] [--only PROFILE/WORKLOAD] [--policy NAME] [--set KEY=VALUE]...`

mod baselines;
mod ceiling;
mod cell;
mod plots;
mod reads;
mod resync;
mod run;
#[path = "../support/mod.rs"]
mod support;

use cell::Cell;
use clap::Parser;
use run::{Policy, Report};
use std::path::PathBuf;
use tower::BoxError;

#[derive(Parser)]
struct Options {
    /// Print one JSON object per cell and policy.
    #[arg(long)]
    json: bool,
    /// Run only this cell, such as sandbox/bulk; or one profile, or one workload.
    #[arg(long, value_name = "PROFILE/WORKLOAD")]
    only: Option<String>,
    /// Run only this policy.
    #[arg(long, value_enum)]
    policy: Vec<Policy>,
    /// Override a setting of every cell.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run this many random cells in place of the table.
    #[arg(long, value_name = "COUNT")]
    random: Option<u64>,
    /// The seed of the first random cell.
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Write the plots of the docs to this folder, and nothing else.
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<(), BoxError> {
    let options = Options::parse();
    if let Some(folder) = &options.plots {
        return plots::write(folder);
    }
    let mut cells = match options.random {
        Some(count) => (options.first..options.first + count).map(Cell::random).collect(),
        None => Cell::table(),
    };
    if let Some(only) = &options.only {
        cells.retain(|cell| [&cell.name(), &cell.profile_name, cell.workload].contains(&&**only));
    }
    for cell in &mut cells {
        options.set.iter().try_for_each(|setting| cell.set(setting))?;
    }
    if cells.is_empty() {
        return Err("no cell has that name; try one such as sandbox/bulk".into());
    }
    let policies = if options.policy.is_empty() { &Policy::ALL[..] } else { &options.policy };

    if !options.json {
        let names: String =
            policies.iter().map(|policy| format!(" {:>7}", policy.name())).collect();
        println!("{:<20}{names} ceiling  (calls a second, emulator figures)", "cell");
    }
    support::in_parallel(
        &cells,
        |cell| {
            policies
                .iter()
                .filter(|policy| policy.runs_in(cell))
                .map(|&policy| run::run(cell, policy))
                .collect::<Vec<_>>()
        },
        |cell, reports| match options.json {
            true => reports.iter().for_each(|report| println!("{}", to_json(cell, report))),
            false => println!("{}", to_row(cell, policies, &reports)),
        },
    );
    Ok(())
}

fn to_json(cell: &Cell, report: &Report) -> serde_json::Value {
    let mut line = serde_json::json!({
        "profile": cell.profile_name,
        "workload": cell.workload,
        "policy": report.policy.name(),
        "calls_per_s": report.calls_per_s,
        "ceiling": ceiling::calls_per_s(cell),
        "ceiling_with_batch": ceiling::with_batches(cell),
        "failed": report.failed,
        "refused": report.refused,
        "refused_concurrency": report.refused_concurrency,
    });
    if let Some(p99) = report.live_p99_s() {
        // JSON has no infinity.
        line["live_p99_s"] = p99.min(f64::MAX).into();
    }
    line
}

fn to_row(cell: &Cell, policies: &[Policy], reports: &[Report]) -> String {
    let figure = |value: f64| {
        format!("{value:>8.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
    };
    let ceiling = ceiling::calls_per_s(cell);
    let rate = |policy: &Policy| match reports.iter().find(|report| report.policy == *policy) {
        Some(report) => figure(report.calls_per_s),
        None => format!("{:>8}", "-"),
    };
    let rates: String = policies.iter().map(rate).collect();
    let mut row = format!("{:<20}{rates}{}", cell.name(), figure(ceiling));

    for ours in
        reports.iter().filter(|report| matches!(report.policy, Policy::Ours | Policy::OursBatch))
    {
        let ceiling =
            if ours.policy == Policy::Ours { ceiling } else { ceiling::with_batches(cell) };
        row += &format!(
            "\n  {}: {:.0}% of its ceiling",
            ours.policy.name(),
            100.0 * ours.calls_per_s / ceiling
        );
        let peers = reports.iter().filter(|report| report.policy.is_peer());
        if let Some(best) = peers.map(|report| report.calls_per_s).reduce(f64::max) {
            row += &format!(", {:.2}x best peer", ours.calls_per_s / best);
        }
        let Report { failed, refused, refused_concurrency, .. } = ours;
        row += &format!(
            ", {failed} failed, {refused} refused ({refused_concurrency} for concurrency)"
        );
        if cell.needs_table() {
            row += &format!(", {} requests", ours.requests);
        }
    }
    let live: String = reports.iter().filter_map(Report::live_p99_s).map(figure).collect();
    if !live.is_empty() {
        row += &format!("\n{:<20}{live}", "  live p99, s");
    }
    if !cell.settings.is_empty() && cell.profile_name.starts_with("random") {
        row += &format!("\n  {}", cell.settings.join(" "));
    }
    row
}

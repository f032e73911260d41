//! The recommended stack over real loopback sockets with TLS.
//!
//! `cargo bench --bench pool -- [--json]`

mod scenarios;
mod site;

use clap::Parser;
use scenarios::Run;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::time::{Instant, sleep};

const RUNS: usize = 5;

#[derive(Parser)]
struct Options {
    /// Print one JSON object per case.
    #[arg(long)]
    json: bool,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy)]
enum Case {
    ColdStart,
    OneAtATime,
    HotReuse,
    HotReuseBare,
    Saturated { identities: usize, waiters: usize },
    Overload,
}

impl Case {
    fn name(self) -> String {
        match self {
            Self::ColdStart => "cold start".into(),
            Self::OneAtATime => "cold start, one at a time".into(),
            Self::HotReuse => "hot reuse".into(),
            Self::HotReuseBare => "hot reuse, no layers".into(),
            Self::Saturated { identities, waiters } => {
                format!("saturated, {identities} ids, {waiters} waiting")
            }
            Self::Overload => "open-loop overload".into(),
        }
    }

    async fn run(self) -> Run {
        match self {
            Self::ColdStart => scenarios::cold_start().await,
            Self::OneAtATime => scenarios::one_at_a_time().await,
            Self::HotReuse => scenarios::hot_reuse(true).await,
            Self::HotReuseBare => scenarios::hot_reuse(false).await,
            Self::Saturated { identities, waiters } => {
                scenarios::saturated(identities, waiters).await
            }
            Self::Overload => scenarios::overload().await,
        }
    }
}

const CASES: [Case; 9] = [
    Case::ColdStart,
    Case::OneAtATime,
    Case::HotReuse,
    Case::HotReuseBare,
    Case::Saturated { identities: 2, waiters: 100 },
    Case::Saturated { identities: 100, waiters: 100 },
    Case::Saturated { identities: 2, waiters: 10_000 },
    Case::Saturated { identities: 100, waiters: 10_000 },
    Case::Overload,
];

/// The client has this thread to itself; the emulator has another.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let mut runs = CASES.map(|_| Vec::new());
    for _ in 0..RUNS {
        for (case, runs) in CASES.iter().zip(&mut runs) {
            runs.push(case.run().await);
        }
    }
    if !options.json {
        println!(
            "{:<34} wall ms  us/call   p50 ms   p99 ms  calls  errors  timer late, max ms",
            "case"
        );
    }
    for (case, runs) in CASES.iter().zip(runs) {
        let median = |of: &dyn Fn(&Run) -> f64| {
            let mut values: Vec<_> = runs.iter().map(of).collect();
            *values.select_nth_unstable_by(RUNS / 2, f64::total_cmp).1
        };
        let ms = |duration: Duration| duration.as_secs_f64() * 1e3;
        let (name, calls) = (case.name(), runs[0].latencies.len());
        let (wall, late) = (median(&|run| ms(run.wall)), median(&|run| ms(run.timer_late)));
        let [p50, p99] =
            [50, 99].map(|percent| median(&|run| ms(run.latencies[calls * percent / 100])));
        let (each, errors) = (wall * 1e3 / calls as f64, median(&|run| run.errors as f64));
        if options.json {
            let line = serde_json::json!({
                "case": name, "wall_ms": wall, "us_per_call": each, "p50_ms": p50, "p99_ms": p99,
                "calls": calls, "errors": errors, "timer_late_ms": late,
            });
            println!("{line}");
        } else {
            println!(
                "{name:<34} {wall:>7.0} {each:>8.1} {p50:>8.2} {p99:>8.2} {calls:>6} {errors:>7} {late:>19.1}"
            );
        }
    }
}

/// Times `work`, beside a task that notes how late its 1 ms timer has ever been.
async fn watched(work: impl Future<Output = Vec<(Duration, bool)>>) -> Run {
    const TICK: Duration = Duration::from_millis(1);
    let latest = Arc::new(Mutex::new(Duration::ZERO));
    let noted = latest.clone();
    let timer = tokio::spawn(async move {
        loop {
            let asleep = Instant::now();
            sleep(TICK).await;
            let mut latest = noted.lock().unwrap();
            *latest = asleep.elapsed().saturating_sub(TICK).max(*latest);
        }
    });
    let started = Instant::now();
    let calls = work.await;
    let wall = started.elapsed();
    timer.abort();

    let mut latencies: Vec<_> = calls.iter().map(|&(latency, _)| latency).collect();
    latencies.sort();
    let errors = calls.iter().filter(|(_, succeeded)| !succeeded).count();
    Run { wall, latencies, errors, timer_late: *latest.lock().unwrap() }
}

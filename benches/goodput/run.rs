//! Runs one policy in one cell.

use crate::{
    baselines::{Baseline, Rules},
    cell::Cell,
    reads, resync,
    support::{self, ROW, bearer, read_costing, write},
};
use dataverse_emulator::{AppUser, Cost, Emulator};
use dataverse_tower::{
    BatchLayer, Dataverse, Priority,
    bulk::{Mode, Row, Status},
    shared::{MemoryStore, SharedBudget},
};
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderValue, Request};
use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};
use tokio::time::{Instant, sleep, sleep_until};
use tower::ServiceExt;

const OUTSTANDING: usize = 4096;
const LIVE_READS: u32 = 1800;
const LIVE_SPACING: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Policy {
    Sdk,
    Pool,
    Recipe,
    Ppds,
    Rnwood,
    Tuned,
    Ours,
    OursBatch,
}

impl Policy {
    pub(crate) const ALL: [Self; 8] = [
        Self::Sdk,
        Self::Pool,
        Self::Recipe,
        Self::Ppds,
        Self::Rnwood,
        Self::Tuned,
        Self::Ours,
        Self::OursBatch,
    ];

    pub(crate) fn name(self) -> &'static str {
        ["sdk", "pool", "recipe", "ppds", "rnwood", "tuned", "ours", "ours-batch"][self as usize]
    }

    /// Only some of the peers have a way to read a table, and `rnwood` is only for a feed.
    pub(crate) fn runs_in(self, cell: &Cell) -> bool {
        match self {
            Self::Sdk | Self::Ppds | Self::Ours => true,
            Self::Rnwood => cell.resyncs(),
            _ => !cell.needs_table(),
        }
    }

    /// `tuned` is chosen after the fact, so no user has it.
    pub(crate) fn is_peer(self) -> bool {
        !matches!(self, Self::Tuned | Self::Ours | Self::OursBatch)
    }
}

pub(crate) struct Report {
    pub(crate) policy: Policy,
    pub(crate) calls_per_s: f64,
    pub(crate) failed: usize,
    pub(crate) requests: u64,
    pub(crate) refused: u64,
    pub(crate) refused_concurrency: u64,
    /// The second at which each call of the workload succeeded.
    pub(crate) successes: Vec<f64>,
    /// The second at which each live read was due, and its latency; infinite if it failed.
    pub(crate) live: Vec<(f64, f64)>,
}

impl Report {
    pub(crate) fn live_p99_s(&self) -> Option<f64> {
        let mut latencies: Vec<_> = self.live.iter().map(|&(_, latency)| latency).collect();
        latencies.sort_by(f64::total_cmp);
        latencies.get(latencies.len() * 99 / 100).copied()
    }
}

pub(crate) fn run(cell: &Cell, policy: Policy) -> Report {
    let hint = cell.profile.hint;
    let variants = match policy {
        Policy::Sdk => vec![Some(Rules::Sdk { in_flight: hint })],
        Policy::Rnwood => vec![Some(Rules::Sdk { in_flight: 1 })],
        Policy::Pool => vec![Some(Rules::Pool)],
        Policy::Recipe => vec![Some(Rules::Recipe)],
        Policy::Ppds => vec![Some(Rules::Ppds { per_identity: hint })],
        Policy::Tuned => {
            [4, 8, 16, 32, 48].map(|per_identity| Some(Rules::Ppds { per_identity })).into()
        }
        Policy::Ours | Policy::OursBatch => vec![None],
    };
    let mut reports = Vec::new();
    for rules in variants {
        let is_ready_made = rules.is_some() && policy != Policy::Rnwood;
        let calls =
            if is_ready_made { cell.as_ready_made_calls() } else { vec![(cell.clone(), 1.0)] };
        for (cell, rows) in calls {
            let report = support::in_virtual_time(cell.seed, simulate(&cell, policy, rules));
            reports.push(Report { calls_per_s: report.calls_per_s * rows, ..report });
        }
    }
    reports.into_iter().max_by(|a, b| a.calls_per_s.total_cmp(&b.calls_per_s)).unwrap()
}

enum Client {
    Ours(Dataverse),
    Baseline(Baseline),
}

impl Client {
    fn ours(
        emulator: &Emulator,
        users: &[AppUser],
        policy: Policy,
        store: Option<&MemoryStore>,
    ) -> Self {
        let mut builder = support::ours(emulator, users);
        if let Some(store) = store {
            builder = builder.shared_budget(SharedBudget::new(store.clone()));
        }
        if policy == Policy::OursBatch {
            builder = builder.batch(BatchLayer::new());
        }
        Self::Ours(builder.build().unwrap())
    }

    async fn call(&self, mut request: Request<String>, priority: Option<Priority>) -> bool {
        match self {
            Self::Baseline(baseline) => {
                baseline.call(request, priority == Some(Priority::Interactive)).await
            }
            Self::Ours(dataverse) => {
                priority.map(|priority| request.extensions_mut().insert(priority));
                dataverse.send(request).await.is_ok_and(|response| response.status().is_success())
            }
        }
    }
}

async fn simulate(cell: &Cell, policy: Policy, rules: Option<Rules>) -> Report {
    let (emulator, users) = support::environment(&cell.profile, cell.identities, cell.seed).await;
    emulator.set_token_lifetime(Duration::MAX);
    let tokens: Vec<_> = users.iter().map(bearer).collect();
    emulator.set_token_lifetime(Duration::from_secs(3599));

    if cell.needs_table() {
        reads::fill(cell, &emulator);
    } else if cell.resyncs() {
        resync::fill(cell, &emulator);
    }
    let (served, costs) = (AtomicUsize::new(0), cell.clone());
    emulator.set_cost(move |call| match support::side_cost(call) {
        Some(cost) => cost,
        None if costs.needs_table() || costs.resyncs() => Cost::of(call),
        None if costs.counts_rows() => {
            let rows = support::rows_of(call).unwrap_or(1);
            let cost = costs.cost_after(served.fetch_add(rows, Ordering::Relaxed) as f64);
            let service = Cost::of(call).service.mul_f64(cost.service.as_secs_f64() / 2.9);
            Cost { service, ..cost }
        }
        None => costs.cost_after(served.fetch_add(1, Ordering::Relaxed) as f64),
    });
    let outsider = (cell.outside > 0.0)
        .then(|| tokio::spawn(spend_outside(cell.clone(), emulator.clone(), tokens[0].clone())));
    let store = (cell.workers > 1).then(|| MemoryStore::new().latency(cell.store_latency));
    let client = |_| match rules {
        Some(rules) => Client::Baseline(Baseline::new(rules, &emulator, tokens.clone())),
        None => Client::ours(&emulator, &users, policy, store.as_ref()),
    };
    let clients: Vec<_> = (0..cell.workers).map(client).collect();

    let started = Instant::now();
    // The baselines are handed their tokens and the hint; ours fetches both, on the clock.
    let warm_up = clients.iter().filter(|_| !cell.cold).map(async |client| {
        if let Client::Ours(dataverse) = client {
            dataverse.warm_up().await.unwrap();
        }
    });
    join_all(warm_up).await;
    let work = clients.iter().enumerate().map(|(number, client)| {
        let calls = cell.calls / cell.workers + usize::from(number < cell.calls % cell.workers);
        work(cell, policy, client, number, calls, started)
    });
    let live = (0..if cell.has_live_reads() { LIVE_READS } else { 0 }).map(async |number| {
        let due = LIVE_SPACING * number;
        sleep_until(started + due).await;
        let read = clients[0].call(read_costing(Cost::LOOKUP.service), Some(Priority::Interactive));
        let latency =
            if read.await { (started.elapsed() - due).as_secs_f64() } else { f64::INFINITY };
        (due.as_secs_f64(), latency)
    });
    let (ends, live) = tokio::join!(join_all(work), join_all(live));
    let mut ends = ends.concat();
    ends.sort_by(|a, b| a.1.total_cmp(&b.1));
    outsider.inspect(|outsider| outsider.abort());

    let successes: Vec<_> =
        ends.iter().filter(|(succeeded, _)| *succeeded).map(|&(_, at)| at).collect();
    let usage = emulator.usage();
    Report {
        policy,
        calls_per_s: successes.len() as f64 / ends.last().unwrap().1,
        failed: cell.calls - successes.len()
            + live.iter().filter(|(_, latency)| latency.is_infinite()).count(),
        requests: usage.received,
        refused: usage.refused,
        refused_concurrency: usage.refused_concurrency,
        successes,
        live,
    }
}

/// One client's share of the workload. Returns whether each call or row succeeded, and when.
async fn work(
    cell: &Cell,
    policy: Policy,
    client: &Client,
    worker: usize,
    calls: usize,
    started: Instant,
) -> Vec<(bool, f64)> {
    let end = |succeeded| (succeeded, started.elapsed().as_secs_f64());
    if cell.needs_table() {
        let rows = match client {
            Client::Ours(dataverse) => reads::ours(cell, &dataverse.client()).await,
            Client::Baseline(baseline) => reads::peer(cell, baseline, policy == Policy::Ppds).await,
        };
        assert!(rows <= calls, "{rows} rows were read from a table of {calls}");
        return (0..calls).map(|row| end(row < rows)).collect();
    }
    if let Client::Baseline(baseline) = client
        && cell.resyncs()
    {
        resync::rnwood(cell, baseline).await;
        return vec![end(true); calls];
    }
    if let Client::Ours(dataverse) = client
        && cell.counts_rows()
    {
        let row =
            |n| Row::new(&serde_json::json!({ "name": format!("Customer {n}") })).source_key(n);
        let client = dataverse.client();
        let (writer, rows) = if cell.resyncs() {
            let writer = client.bulk("accounts", Mode::Upsert).job_id(resync::JOB).skip_unchanged();
            (writer, stream::iter(resync::feed(cell)).left_stream())
        } else {
            let writer = client.bulk("accounts", Mode::Create).job_id(&worker.to_string());
            (writer, stream::iter(0..calls).map(row).right_stream())
        };
        let job = writer.write(rows).await.unwrap();
        return job
            .map(|outcome| end(matches!(outcome.status, Status::Written { .. })))
            .collect()
            .await;
    }
    let calls = stream::iter(0..calls).map(async |_| {
        let request = match cell.writes {
            true => write(Request::post("/api/data/v9.2/accounts")),
            false => Request::get(ROW).body(String::new()).unwrap(),
        };
        end(client.call(request, cell.has_live_reads().then_some(Priority::Background)).await)
    });
    calls.buffer_unordered(OUTSTANDING).collect().await
}

/// Another client of the first identity, which spends its share of both budgets at an even pace.
/// The emulator counts its refusals with the rest.
async fn spend_outside(cell: Cell, emulator: Emulator, token: HeaderValue) {
    let profile = &cell.profile;
    let calls = cell.outside * (profile.requests * profile.servers) as f64;
    let mut request = read_costing(profile.execution_time.div_f64(profile.requests as f64));
    request.headers_mut().insert("authorization", token);
    let (pauses, mut paused) = tokio::sync::mpsc::unbounded_channel();
    let mut next = Instant::now();
    loop {
        next += profile.window.div_f64(calls);
        sleep_until(next).await;
        if let Some(wait) = std::iter::from_fn(|| paused.try_recv().ok()).max() {
            sleep(wait).await;
            while paused.try_recv().is_ok() {}
            next = Instant::now();
        }
        let (response, pauses) = (emulator.clone().oneshot(request.clone()), pauses.clone());
        tokio::spawn(async move {
            dataverse_tower::classify::retry_after(response.await.unwrap().headers())
                .map(|wait| pauses.send(wait))
        });
    }
}

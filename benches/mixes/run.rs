//! Runs one mix through one stack.

use crate::{
    mix::{Heavy, Light, Mix},
    support::{self, ROW},
};
use dataverse_emulator::{Call, Cost};
use dataverse_tower::{
    Dataverse, Priority,
    bulk::{Mode, Row, Status},
    shared::{MemoryStore, SharedBudget},
};
use futures_util::{StreamExt, future::join_all, stream};
use http::{Method, Request};
use std::{cell::RefCell, time::Duration};
use tokio::time::{Instant, sleep_until, timeout_at};

pub(crate) const LENGTH: Duration = Duration::from_secs(30 * 60);

/// Every light load makes its first call before this, and the heavy one starts then.
const HEAD_START: Duration = Duration::from_secs(10);

/// The import writes these rows over and over, which bounds the emulator's memory.
const ROWS: u128 = 200_000;

#[derive(Clone, Copy)]
pub(crate) enum Stack {
    Ours,
    /// The heavy load and the light ones are two workers that share a budget.
    Shared,
    Fixed(usize),
}

pub(crate) struct Report {
    /// The heavy load's calls or rows that succeeded, in each second.
    pub(crate) done: Vec<usize>,
    pub(crate) light: Vec<LightCall>,
    pub(crate) refused: u64,
}

pub(crate) struct LightCall {
    pub(crate) priority: Priority,
    pub(crate) started_s: f64,
    /// What it took beyond its cost and the round trip; infinite if it failed.
    pub(crate) late_s: f64,
}

impl Report {
    pub(crate) fn total_done(&self) -> usize {
        self.done.iter().sum()
    }

    pub(crate) fn failed(&self) -> usize {
        self.light.iter().filter(|call| call.late_s.is_infinite()).count()
    }

    /// How late 99% of the calls of this priority were at most.
    pub(crate) fn late_s(&self, priority: Priority) -> Option<f64> {
        let calls = self.light.iter().filter(|call| call.priority == priority);
        let mut late: Vec<_> = calls.map(|call| call.late_s).collect();
        late.sort_by(f64::total_cmp);
        late.get(late.len() * 99 / 100).copied()
    }
}

/// `light` is the mix's light loads, or none of them.
pub(crate) fn run(mix: &Mix, stack: Stack, light: &[Light]) -> Report {
    support::in_virtual_time(mix.seed, async {
        let (emulator, users) = support::environment(&mix.profile, mix.identities, mix.seed).await;
        let heavy = mix.heavy;
        emulator
            .set_cost(move |call| support::side_cost(call).unwrap_or_else(|| cost(heavy, call)));
        let (builder, store) = (|| support::ours(&emulator, &users), MemoryStore::new());
        let worker = || builder().shared_budget(SharedBudget::new(store.clone())).build().unwrap();
        let twice = |client: Dataverse| (client.clone(), client);
        let (for_heavy, for_light) = match stack {
            Stack::Ours => twice(builder().build().unwrap()),
            Stack::Shared => (worker(), worker()),
            Stack::Fixed(limit) => twice(builder().concurrency(limit).build().unwrap()),
        };

        let (started, done) =
            (Instant::now(), RefCell::new(vec![0; LENGTH.as_secs() as usize + 1]));
        let heavy = timeout_at(started + LENGTH, async {
            sleep_until(started + HEAD_START).await;
            let count = || done.borrow_mut()[started.elapsed().as_secs() as usize] += 1;
            run_heavy(heavy, &for_heavy, count).await;
        });
        let light = light.iter().zip(0..).map(|(light, number)| {
            let rng = fastrand::Rng::with_seed(mix.seed * 16 + number);
            run_light(light, &for_light, mix.profile.rtt, started, rng)
        });
        let (_, light) = tokio::join!(heavy, join_all(light));
        let light = light.into_iter().flatten().collect();
        Report { done: done.take(), light, refused: emulator.usage().refused }
    })
}

fn cost(heavy: Heavy, call: &Call) -> Cost {
    match (heavy, support::rows_of(call)) {
        (Heavy::Import { row_ms }, Some(rows)) => Cost::millis(1300 + row_ms * rows as u64),
        (Heavy::Import { row_ms }, None) if call.method != Method::GET => {
            Cost { service: Cost::WRITE.service * row_ms as u32 / 16, ..Cost::WRITE }
        }
        (Heavy::SlowQueries(_), _) => Cost::REPORT,
        _ => Cost::of(call),
    }
}

async fn run_heavy(heavy: Heavy, dataverse: &Dataverse, count: impl Fn()) {
    let (callers, request) = match heavy {
        Heavy::Writers(callers) => (callers, support::write(Request::patch(ROW))),
        Heavy::SlowQueries(callers) => (callers, Request::get(ROW).body(String::new()).unwrap()),
        Heavy::Import { .. } => {
            let id = |number| uuid::Uuid::from_u128(2 + number % ROWS);
            let row = |number| Row::new(&serde_json::json!({ "name": "x" })).key(id(number));
            let writer = dataverse.client().bulk("accounts", Mode::Upsert);
            let mut job = writer.write(stream::iter(0..).map(row)).await.unwrap();
            while let Some(outcome) = job.next().await {
                assert!(matches!(outcome.status, Status::Written { .. }), "{:?}", outcome.status);
                count();
            }
            return;
        }
    };
    let caller = async |_| {
        loop {
            if succeeds(dataverse, request.clone(), Priority::Background).await {
                count();
            }
        }
    };
    join_all((0..callers).map(caller)).await;
}

async fn run_light(
    light: &Light,
    dataverse: &Dataverse,
    round_trip: Duration,
    started: Instant,
    mut rng: fastrand::Rng,
) -> Vec<LightCall> {
    let (mut due, mut callers) = (HEAD_START.mul_f64(rng.f64() / 2.0), Vec::new());
    while due < LENGTH {
        for _ in 0..rng.usize(light.at_once.clone()) {
            let costs = (0..light.in_a_row).map(|_| rng.u64(light.cost_ms.clone()));
            callers.push((due, costs.map(Duration::from_millis).collect::<Vec<_>>()));
        }
        let (shortest, longest) = (light.gap_s.start(), light.gap_s.end());
        due += Duration::from_secs_f64(shortest + rng.f64() * (longest - shortest));
    }
    let caller = async |(due, costs): (Duration, Vec<Duration>)| {
        sleep_until(started + due).await;
        let mut calls = Vec::new();
        for cost in costs {
            let (sent, priority) = (Instant::now(), light.priority);
            let has_succeeded = succeeds(dataverse, support::read_costing(cost), priority).await;
            let late = sent.elapsed().saturating_sub(cost + round_trip);
            let late_s = if has_succeeded { late.as_secs_f64() } else { f64::INFINITY };
            calls.push(LightCall { priority, started_s: (sent - started).as_secs_f64(), late_s });
        }
        calls
    };
    join_all(callers.into_iter().map(caller)).await.into_iter().flatten().collect()
}

async fn succeeds(dataverse: &Dataverse, mut request: Request<String>, priority: Priority) -> bool {
    request.extensions_mut().insert(priority);
    dataverse.send(request).await.is_ok_and(|response| response.status().is_success())
}

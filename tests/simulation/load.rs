//! What the callers do, and what they are told.

use crate::world::World;
use dataverse_tower::{Body, Deadline, Error, Idempotent, Priority, ReadBody, Receipt, WaitLimit};
use fastrand::Rng;
use futures_util::future::join_all;
use http::{Request, StatusCode};
use serde_json::json;
use std::{future::poll_fn, ops::Range, pin::pin, task::Poll, time::Duration};
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Read,
    Write,
    IdempotentWrite,
}

#[derive(Debug)]
pub(crate) struct Told {
    pub(crate) kind: Kind,
    /// The name of the account that it creates.
    pub(crate) name: String,
    /// `None` if the caller cancelled.
    pub(crate) answer: Option<Result<StatusCode, Error>>,
}

pub(crate) async fn calls(world: &World, mut rng: Rng) -> Vec<Told> {
    let calls = (0..rng.usize(10..120)).map(|number| {
        let kinds = [Kind::Read, Kind::Write, Kind::Write, Kind::IdempotentWrite];
        let (kind, name) = (rng.choice(kinds).unwrap(), format!("call {number}"));
        let polls = rng.usize(1..6);
        let caller = match rng.u8(..6) {
            0 => Caller::LeavesAfter(polls),
            1 => Caller::ParksAfter(
                polls,
                Duration::from_millis(rng.choice([5, 700, 400_000]).unwrap()),
            ),
            _ => Caller::Stays,
        };
        let request = request(kind, &name, &mut rng);
        let worker = rng.choice(&world.workers).unwrap().clone();
        // In bursts, so that there are queues to batch.
        let start = Duration::from_millis(rng.u64(..8) * 1200 + rng.u64(..30));
        tokio::spawn(async move {
            sleep(start).await;
            let call = async {
                let (head, body) = worker.send(request).await?.into_parts();
                let _ = body.bytes().await;
                Ok(head.status)
            };
            Told { kind, name, answer: caller.run(call).await }
        })
    });
    join_all(calls).await.into_iter().map(Result::unwrap).collect()
}

fn request(kind: Kind, name: &str, rng: &mut Rng) -> Request<Body> {
    let priorities = [Priority::Interactive, Priority::Normal, Priority::Background];
    let mut request = Request::post("/api/data/v9.2/accounts")
        .header("content-type", "application/json")
        .extension(rng.choice(priorities).unwrap());
    match rng.u8(..10) {
        0 | 1 => request = request.extension(ReadBody),
        2 => request = request.extension(Deadline::after(Duration::from_millis(rng.u64(..12_000)))),
        _ => {}
    }
    if rng.u8(..10) == 0 {
        request = request.extension(WaitLimit::Total(Duration::from_millis(rng.u64(..3000))));
    }
    let row = json!({ "name": name }).to_string();
    let request = match kind {
        Kind::Read => request.method("GET").body(Body::empty()),
        Kind::Write => request.body(row.into()),
        Kind::IdempotentWrite => request.extension(Idempotent).body(row.into()),
    };
    request.unwrap()
}

/// When each of a steady trickle of reads waited for admission, counted from `epoch`.
pub(crate) async fn waits_of_bystanders(world: &World, epoch: Instant) -> Vec<Range<Duration>> {
    let reads = (0..40).map(async |number: u32| {
        sleep(Duration::from_millis(500) * number).await;
        let worker = &world.workers[number as usize % world.workers.len()];
        let read = Request::get("/api/data/v9.2/tasks").body(Body::empty()).unwrap();
        let started = epoch.elapsed();
        let response = worker.send(read).await.unwrap();
        started..started + response.extensions().get().map(Receipt::waited).unwrap()
    });
    join_all(reads).await
}

/// What a caller does at the await that its call has reached after so many polls.
#[derive(Clone, Copy)]
enum Caller {
    Stays,
    LeavesAfter(usize),
    ParksAfter(usize, Duration),
}

impl Caller {
    /// `None` if it leaves first.
    async fn run<F: Future>(self, call: F) -> Option<F::Output> {
        let (Self::LeavesAfter(mut polls) | Self::ParksAfter(mut polls, _)) = self else {
            return Some(call.await);
        };
        let mut call = pin!(call);
        let early = poll_fn(|cx| {
            polls -= 1;
            match call.as_mut().poll(cx) {
                Poll::Pending if polls == 0 => Poll::Ready(None),
                poll => poll.map(Some),
            }
        });
        match (early.await, self) {
            (None, Self::ParksAfter(_, time)) => {
                sleep(time).await;
                Some(call.await)
            }
            (output, _) => output,
        }
    }
}

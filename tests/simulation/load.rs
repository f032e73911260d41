//! What the callers do, and what they are told.

use crate::world::World;
use dataverse_tower::{Body, Error, Idempotent, Priority, WaitLimit};
use fastrand::Rng;
use futures_util::future::join_all;
use http::{Request, StatusCode};
use serde_json::json;
use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};
use tokio::time::sleep;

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
        let patience = (rng.u8(..6) == 0).then(|| rng.usize(1..6));
        let request = request(kind, &name, patience.is_some(), &mut rng);
        let worker = rng.choice(&world.workers).unwrap().clone();
        // In bursts, so that there are queues to batch.
        let start = Duration::from_millis(rng.u64(..8) * 1200 + rng.u64(..30));
        tokio::spawn(async move {
            sleep(start).await;
            let answer = drop_after(patience.unwrap_or(usize::MAX), worker.send(request)).await;
            Told { kind, name, answer: answer.map(|answer| Ok(answer?.status())) }
        })
    });
    join_all(calls).await.into_iter().map(Result::unwrap).collect()
}

fn request(kind: Kind, name: &str, cancels: bool, rng: &mut Rng) -> Request<Body> {
    let priorities = [Priority::Interactive, Priority::Normal, Priority::Background];
    let mut request = Request::post("/api/data/v9.2/accounts")
        .header("content-type", "application/json")
        .extension(rng.choice(priorities).unwrap());
    if cancels {
        request = request.header("x-cancels", "1");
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

/// Cancels `future` at the await that it has reached after so many polls.
async fn drop_after<F: Future>(mut polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| {
        polls -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if polls == 0 => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}

//! Sends one operation, and sends it again where only the typed client can know that this is safe.

use super::{
    Client, Error, ErrorKind, Options,
    diagnose::diagnose,
    prepared::{Outcome, Prepared},
    resolve::{Guess, resolve},
};
use crate::{Backoff, Body, Deadline, Receipt, WaitLimit};
use bytes::Bytes;
use http::{Extensions, Response};
use std::{slice, sync::atomic::Ordering::Relaxed, time::Duration};
use tokio::time::{Instant, sleep};

/// For a read whose body breaks. The layers replay a read only until its head has come.
const READ_ATTEMPTS: u32 = 3;

/// For an upsert whose row comes or goes between the query for it and the write.
const MAX_GUESSES: u32 = 4;

/// The waits after these span about a minute, which is what a failover can take.
pub(super) const MAX_ROLLBACKS: u32 = 6;

pub(super) async fn run(client: &Client, operation: Prepared, options: &Options) -> Outcome {
    if operation.upsert.is_none() && operation.rows.iter().all(|row| row.stand_in.is_none()) {
        return send(client, &operation, options).await;
    }
    let mut wrong_guess: Option<(Guess, Error)> = None;
    for _ in 0..MAX_GUESSES {
        let mut resolved = operation.clone();
        let guess = Box::pin(resolve(client, slice::from_mut(&mut resolved), options)).await;
        let guess = guess.map_err(Error::before_sending)?[0];
        let guess = match wrong_guess.filter(|(wrong, _)| Some(*wrong) == guess) {
            // The query was right, and it is some other unique column that clashes.
            Some((_, error)) if error.code() == Some(super::codes::DUPLICATE_KEY) => {
                return Err(error);
            }
            // The query's answer was stale, as an elastic table's can be.
            Some((wrong, _)) if resolved.rows.iter().all(|row| row.stand_in.is_none()) => {
                let other = if wrong == Guess::Create { Guess::Update } else { Guess::Create };
                resolved.restrict_to(other);
                Some(other)
            }
            _ => guess,
        };
        wrong_guess = match (send(client, &resolved, options).await, guess) {
            (Err(error), Some(Guess::Create)) if error.is_duplicate_key() => {
                Some((Guess::Create, error))
            }
            (Err(error), Some(Guess::Update)) if error.is_own_row_missing() => {
                Some((Guess::Update, error))
            }
            (outcome, _) => return outcome,
        };
    }
    Err(wrong_guess.map_or_else(|| Error::new(ErrorKind::NotRun, "not run"), |(_, error)| error))
}

async fn send(client: &Client, operation: &Prepared, options: &Options) -> Outcome {
    let (mut broken_reads, mut rollbacks, mut slept) = (0, 0, Duration::ZERO);
    loop {
        let mut error = match attempt(client, operation, options).await {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        // Boxed, so that the future of every call is not as large as that of a query.
        Box::pin(diagnose(client, vec![(operation, &mut error)], options)).await;
        if error.kind() == ErrorKind::Unreadable && !operation.is_write() {
            broken_reads += 1;
            if broken_reads == READ_ATTEMPTS {
                return Err(error);
            }
        } else if error.is_rolled_back() && rollbacks < MAX_ROLLBACKS {
            let wait =
                Backoff::THROTTLE.delay(rollbacks).max(error.retry_after().unwrap_or_default());
            if wait > longest_wait(&options.extensions, slept) {
                return Err(error);
            }
            (rollbacks, slept) = (rollbacks + 1, slept + wait);
            sleep(wait).await;
        } else {
            return Err(error);
        }
    }
}

async fn attempt(client: &Client, operation: &Prepared, options: &Options) -> Outcome {
    let result = client.send(operation.request.clone().map(Body::from)).await;
    if let Some(reads) = options.reads.as_ref().filter(|_| !operation.is_write()) {
        let receipt = match &result {
            Ok(response) => response.extensions().get(),
            Err(error) => error.of_stack().and_then(crate::Error::receipt),
        };
        reads.fetch_add(receipt.map_or(1, Receipt::attempts).into(), Relaxed);
    }
    let (head, body) = result?.into_parts();
    match body.bytes().await {
        Ok(body) => operation.conclude(client, Response::from_parts(head, body)),
        Err(error) => {
            let response = operation.conclude(client, Response::from_parts(head, Bytes::new()))?;
            Err(Error::unreadable("the answer was cut off", &response, Some(error.into())))
        }
    }
}

/// How much longer a call that has `slept` so far may back off.
pub(super) fn longest_wait(extensions: &Extensions, slept: Duration) -> Duration {
    let (WaitLimit::Total(limit) | WaitLimit::WithoutProgress(limit)) = WaitLimit::of(extensions);
    let deadline = extensions.get().map(Deadline::instant);
    let left = deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
    left.min(limit.saturating_sub(slept))
}

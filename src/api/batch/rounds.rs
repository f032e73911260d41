//! Sends a batch, matches its parts with its operations, and sends again what did not run.

use super::{Batch, Entry, content_id};
use crate::{
    Backoff, Idempotent, Receipt,
    api::{
        Client, Error, ErrorKind,
        diagnose::diagnose,
        exchange::{MAX_ROLLBACKS, longest_wait},
        prepared::{Outcome, Prepared},
    },
    batch::multipart::{self, Part, Writer},
    classify::{self, Expected, Reply},
    odata::add_standard_headers,
};
use bytes::Bytes;
use http::{Response, StatusCode, header};
use std::{collections::BTreeSet, time::Duration};
use tokio::time::{Instant, sleep};

/// The most rounds in a row in which nothing but throttles come back.
const MAX_IDLE_ROUNDS: u32 = 64;

struct Round {
    parts: Vec<Part>,
    took: Duration,
    /// The pool has paused the identity, and will hold the next round back if it must.
    is_paused: bool,
}

/// An entry that has failed.
struct Failure {
    /// The operation that the error is of, if the reply says.
    operation: Option<usize>,
    error: Error,
}

pub(super) async fn run(batch: &Batch) -> Result<(Vec<Outcome>, Duration), Error> {
    let not_reached = Error::new(ErrorKind::NotRun, "not run: the batch stopped before it");
    let mut results = vec![Err(not_reached); batch.operations.len()];
    let (mut entries, mut first_took) = (batch.entries.clone(), None);
    let (mut idle_rounds, mut slept) = (0, Duration::ZERO);
    while !entries.is_empty() {
        let round = match send(batch, &entries).await {
            Ok(round) => round,
            Err(error) if first_took.is_none() => return Err(error),
            Err(error) => {
                for entry in entries {
                    results[entry.operations].fill(Err(error.clone()));
                }
                break;
            }
        };
        first_took.get_or_insert(round.took);

        let was_reached: Vec<_> = round.parts.iter().map(|p| !matches!(p, Part::NotRun)).collect();
        let failures = record_all(batch, &entries, round.parts, &mut results).await;
        let (sent, mut again, mut wait) = (entries.len(), Vec::new(), Duration::ZERO);
        for ((entry, was_reached), failure) in entries.into_iter().zip(was_reached).zip(failures) {
            let Some(failure) = failure else {
                if !was_reached && (batch.continues || !again.is_empty()) {
                    again.push(entry);
                }
                continue;
            };
            let error = &failure.error;
            let is_undone =
                error.kind() == ErrorKind::Refused && undoes(batch, &entry, &failure).await;
            fail(&entry, &failure, is_undone, &mut results[entry.operations.clone()]);
            let is_throttled = error.status() == Some(StatusCode::TOO_MANY_REQUESTS);
            let is_read = !batch.operations[entry.operations.start].is_write();
            let is_interrupted = if is_read {
                error.sql_failure().is_some()
            } else {
                is_undone && error.is_rolled_back()
            };
            if is_undone && is_throttled
                || is_interrupted && batch.repeats_rollbacks && idle_rounds < MAX_ROLLBACKS
            {
                if !(is_throttled && round.is_paused) {
                    wait = wait.max(
                        error.retry_after().unwrap_or_else(|| Backoff::THROTTLE.delay(idle_rounds)),
                    );
                }
                again.push(entry);
            }
        }

        drop_overtaken(batch, &mut again, &results);
        idle_rounds = if again.len() < sent { 0 } else { idle_rounds + 1 };
        if idle_rounds >= MAX_IDLE_ROUNDS || wait > longest_wait(&batch.options.extensions, slept) {
            break;
        }
        slept += wait;
        if !wait.is_zero() {
            sleep(wait).await;
        }
        entries = again;
    }
    Ok((results, first_took.unwrap_or_default()))
}

/// Keeps out of `again` each entry that would undo a later operation, which may have written its row.
fn drop_overtaken(batch: &Batch, again: &mut Vec<Entry>, results: &[Outcome]) {
    let row_written_by = |index: usize| {
        let operation = &batch.operations[index];
        let key = &operation.rows.own.as_ref().filter(|_| operation.is_write())?.key;
        let mut columns: Vec<_> = key.columns().iter().map(|(column, _)| column).collect();
        columns.sort();
        Some((index, operation.entity_set(), columns, key.fingerprint()))
    };
    let may_have_run = |index: &usize| match &results[*index] {
        Ok(_) => true,
        Err(error) => error.kind() == ErrorKind::Unknown,
    };
    let first = again.first().map_or(results.len(), |entry| entry.operations.end);
    let written: Vec<_> =
        (first..results.len()).filter(may_have_run).filter_map(row_written_by).collect();
    again.retain(|entry| {
        !entry.operations.clone().filter_map(row_written_by).any(|(own, table, columns, row)| {
            // Keys of different kinds may name the same row.
            written.iter().any(|later| {
                later.0 > own && later.1 == table && (later.2 != columns || later.3 == row)
            })
        })
    });
}

async fn send(batch: &Batch, entries: &[Entry]) -> Result<Round, Error> {
    let mut writer = Writer::new();
    for entry in entries {
        let operations =
            entry.operations.clone().map(|i| (content_id(i), &batch.operations[i].request));
        match entry.is_change_set {
            true => writer.change_set(operations),
            false => operations.for_each(|(_, request)| writer.request(request)),
        }
    }
    let mut request = writer.finish(batch.client.uri("$batch", Client::LONGEST_URL)?);
    for (name, value) in
        batch.options.headers.iter().filter(|(name, _)| *name != header::CONTENT_TYPE)
    {
        request.headers_mut().insert(name, value.clone());
    }
    add_standard_headers(request.headers_mut());
    request.extensions_mut().extend(batch.options.extensions.clone());
    let is_write = batch.operations.iter().any(Prepared::is_write);
    if !is_write {
        request.extensions_mut().insert(Idempotent);
    }

    let (started, uri) = (Instant::now(), request.uri().clone());
    let response = batch.client.send(request).await?;
    if !multipart::is_multipart(response.headers()) {
        let (head, body) = response.into_parts();
        let response = Response::from_parts(head, body.bytes().await.unwrap_or_default());
        let reply = Reply::new(uri.path(), &response, response.body());
        return Err(Error::of_reply(
            &response,
            classify::effect(&reply, Expected::Parts),
            is_write,
        ));
    }
    let receipt = response.extensions().get::<Receipt>();
    let waited = receipt.map(Receipt::waited).unwrap_or_default();
    let is_paused = receipt.is_some_and(Receipt::has_paused);
    let repeat = receipt.filter(|receipt| receipt.is_repeat()).cloned();
    let mut parts = multipart::read(response, entries.len()).await;
    // An operation that is refused now may have run in the attempt before.
    if let Some(receipt) = repeat {
        for part in &mut parts {
            if let Part::Response(response) = part {
                response.extensions_mut().insert(receipt.clone());
            }
        }
    }
    Ok(Round { parts, took: started.elapsed().saturating_sub(waited), is_paused })
}

/// Writes the results of the entries that have succeeded, and returns the failure of each other.
async fn record_all(
    batch: &Batch,
    entries: &[Entry],
    parts: Vec<Part>,
    results: &mut [Outcome],
) -> Vec<Option<Failure>> {
    let mut failures: Vec<_> = (entries.iter().zip(parts))
        .map(|(entry, part)| record(batch, entry, part, &mut results[entry.operations.clone()]))
        .collect();
    let errors = (failures.iter_mut().flatten())
        .filter_map(|failure| Some((&batch.operations[failure.operation?], &mut failure.error)));
    diagnose(&batch.client, errors.collect(), &batch.options).await;
    failures
}

fn record(batch: &Batch, entry: &Entry, part: Part, results: &mut [Outcome]) -> Option<Failure> {
    if let Part::NotRun = part {
        return None;
    }
    let mut responses = part.into_responses();
    let (is_whole, first) = (responses.len() == results.len(), entry.operations.start);
    let operation = |place: usize, response: &Response<Bytes>| {
        let id = response.headers().get("content-id").and_then(|id| id.to_str().ok()?.parse().ok());
        let named = entry.operations.clone().find(|&index| Some(content_id(index)) == id);
        named.or(is_whole.then_some(first + place))
    };
    if let Some(place) = responses.iter().position(|response| response.status().as_u16() >= 400) {
        let (operation, response) =
            (operation(place, &responses[place]), responses.swap_remove(place));
        let error = batch.operations[operation.unwrap_or(first)].conclude(&batch.client, response);
        return Some(Failure { operation, error: error.err()? });
    }
    if !is_whole || results.len() > 1 {
        let message = "outcome unknown: the reply to the batch has no part for it";
        results.fill(Err(Error::new(ErrorKind::Unknown, message)));
    }
    for (place, response) in responses.into_iter().enumerate() {
        if let Some(index) = operation(place, &response) {
            results[index - first] = batch.operations[index].conclude(&batch.client, response);
        }
    }
    None
}

fn fail(entry: &Entry, failure: &Failure, is_undone: bool, results: &mut [Outcome]) {
    let of_others = || match (is_undone, failure.operation) {
        (true, None) => failure.error.clone(),
        (true, Some(_)) => {
            Error::new(ErrorKind::NotRun, "not run, or rolled back: its change set failed")
        }
        (false, _) => Error::new(
            ErrorKind::Unknown,
            "outcome unknown: its change set failed, and may not have been rolled back",
        ),
    };
    for (index, result) in entry.operations.clone().zip(results) {
        let is_own = Some(index) == failure.operation;
        *result = Err(if is_own { failure.error.clone() } else { of_others() });
    }
}

/// Whether the failure undoes the other operations of its entry.
async fn undoes(batch: &Batch, entry: &Entry, failure: &Failure) -> bool {
    let others = entry.operations.clone().filter(|&index| Some(index) != failure.operation);
    let tables: BTreeSet<_> = others.map(|index| batch.operations[index].entity_set()).collect();
    for name in tables {
        let is_transactional = match batch.client.table(name, &batch.options).await {
            Ok(table) => table.is_transactional(),
            // It is an action, and no table.
            Err(error) => error.kind() == ErrorKind::Invalid,
        };
        if !is_transactional {
            return false;
        }
    }
    true
}

//! Sends a batch, matches its parts with its operations, and sends again what was throttled.

use super::{Batch, Entry, content_id};
use crate::{
    Idempotent, Receipt, WaitLimit,
    api::{Client, Error, ErrorKind, Table, call::succeeded},
    batch::multipart::{self, Part, Writer},
    odata::{ROOT, add_standard_headers},
};
use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use std::{collections::HashMap, time::Duration};
use tokio::time::{Instant, sleep};

/// The most rounds in a row in which nothing but throttles come back.
const MOST_IDLE_ROUNDS: u32 = 64;

type Outcome = Result<Response<Bytes>, Error>;

struct Round {
    parts: Vec<Part>,
    took: Duration,
    /// The pool has paused the identity, and will hold the next round back if it must.
    is_paused: bool,
}

pub(super) async fn run(batch: &Batch) -> Result<(Vec<Outcome>, Duration), Error> {
    let not_reached = Error::new(ErrorKind::NotRun, "not run: the batch stopped before it");
    let mut results = vec![Err(not_reached); batch.operations.len()];
    let (mut entries, mut first_took) = (batch.entries.clone(), None);
    let (mut idle_rounds, mut slept, mut tables) = (0, Duration::ZERO, Tables::default());
    while !entries.is_empty() {
        let round = match send(batch, &entries).await {
            Ok(round) => round,
            Err(error) if first_took.is_none() => return Err(error),
            Err(error) => {
                entries
                    .iter()
                    .for_each(|entry| results[entry.operations.clone()].fill(Err(error.clone())));
                break;
            }
        };
        first_took.get_or_insert(round.took);

        let (sent, mut again, mut waits) = (entries.len(), Vec::new(), Vec::new());
        for (entry, part) in entries.into_iter().zip(round.parts) {
            let results = &mut results[entry.operations.clone()];
            let is_due = match part {
                Part::NotRun => batch.continues || !again.is_empty(),
                part => match record(&entry, part, results) {
                    None => false,
                    Some((failed, error)) => {
                        let others =
                            entry.operations.clone().filter(|&index| Some(index) != failed);
                        let is_undone = error.kind() == ErrorKind::Refused
                            && tables.roll_back(batch, others).await;
                        fail(&entry, failed, &error, is_undone, results);
                        let is_due =
                            is_undone && error.status() == Some(StatusCode::TOO_MANY_REQUESTS);
                        waits.extend(is_due.then(|| error.retry_after()));
                        is_due
                    }
                },
            };
            again.extend(is_due.then_some(entry));
        }

        idle_rounds = if again.len() < sent { 0 } else { idle_rounds + 1 };
        let back_off =
            Duration::from_secs(1 << idle_rounds.min(6)).mul_f64(0.5 + fastrand::f64() / 2.0);
        let wait = waits.into_iter().map(|wait| wait.unwrap_or(back_off)).max();
        let wait = wait.filter(|_| !round.is_paused && !again.is_empty()).unwrap_or_default();
        slept += wait;
        let (WaitLimit::Total(limit) | WaitLimit::WithoutProgress(limit)) =
            WaitLimit::of(&batch.options.extensions);
        if idle_rounds >= MOST_IDLE_ROUNDS || slept > limit {
            break;
        }
        if !wait.is_zero() {
            sleep(wait).await;
        }
        entries = again;
    }
    Ok((results, first_took.unwrap_or_default()))
}

async fn send(batch: &Batch, entries: &[Entry]) -> Result<Round, Error> {
    let mut writer = Writer::new();
    for entry in entries {
        let operations = entry.operations.clone().map(|i| (content_id(i), &batch.operations[i]));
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
    if batch.operations.iter().all(|operation| operation.method() == Method::GET) {
        request.extensions_mut().insert(Idempotent);
    }

    let started = Instant::now();
    let response = batch.client.send(request).await?;
    if !multipart::is_multipart(response.headers()) {
        let (head, body) = response.into_parts();
        let response = Response::from_parts(head, body.bytes().await.unwrap_or_default());
        return Err(Error::of_reply(&response, !multipart::ran_nothing(response.status())));
    }
    let receipt = response.extensions().get::<Receipt>();
    let waited = receipt.map(Receipt::waited).unwrap_or_default();
    let is_paused = receipt.is_some_and(Receipt::has_paused);
    let parts = multipart::read(response, entries.len()).await;
    Ok(Round { parts, took: started.elapsed().saturating_sub(waited), is_paused })
}

/// Writes the results of an entry, unless it has failed. Then returns the error, and the operation
/// that it is of if the reply says.
fn record(entry: &Entry, part: Part, results: &mut [Outcome]) -> Option<(Option<usize>, Error)> {
    let responses = part.into_responses();
    let (is_whole, first) = (responses.len() == results.len(), entry.operations.start);
    let operation = |place: usize, response: &Response<Bytes>| {
        let id = response.headers().get("content-id").and_then(|id| id.to_str().ok()?.parse().ok());
        let named = entry.operations.clone().find(|&index| Some(content_id(index)) == id);
        named.or(is_whole.then_some(first + place))
    };
    if let Some(place) = responses.iter().position(|response| response.status().as_u16() >= 400) {
        return Some((operation(place, &responses[place]), Error::of_response(&responses[place])));
    }
    if !is_whole || results.len() > 1 {
        let message = "outcome unknown: the reply to the batch has no part for it";
        results.fill(Err(Error::new(ErrorKind::Unknown, message)));
    }
    for (place, response) in responses.into_iter().enumerate() {
        if let Some(index) = operation(place, &response) {
            results[index - first] = succeeded(response);
        }
    }
    None
}

fn fail(
    entry: &Entry,
    failed: Option<usize>,
    error: &Error,
    is_undone: bool,
    results: &mut [Outcome],
) {
    let of_others = || match (is_undone, failed) {
        (true, None) => error.clone(),
        (true, Some(_)) => {
            Error::new(ErrorKind::NotRun, "not run, or rolled back: its change set failed")
        }
        (false, _) => Error::new(
            ErrorKind::Unknown,
            "outcome unknown: its change set failed, and may not have been rolled back",
        ),
    };
    for (index, result) in entry.operations.clone().zip(results) {
        *result = Err(if Some(index) == failed { error.clone() } else { of_others() });
    }
}

/// Whether each table that has been looked up has transactions.
#[derive(Default)]
struct Tables(HashMap<String, bool>);

impl Tables {
    /// Whether the failure of their change set undoes these operations.
    async fn roll_back(&mut self, batch: &Batch, operations: impl Iterator<Item = usize>) -> bool {
        for index in operations {
            let resource = batch.operations[index].uri().path().trim_start_matches(ROOT);
            let name = resource.split(['(', '/']).next().unwrap_or_default();
            if !self.0.contains_key(name) {
                let is_transactional = match Table::find(&batch.client, name, &batch.options).await
                {
                    Ok(table) => table.is_transactional(),
                    // It is an action, and no table.
                    Err(error) => error.kind() == ErrorKind::Invalid,
                };
                self.0.insert(name.to_owned(), is_transactional);
            }
            if !self.0[name] {
                return false;
            }
        }
        true
    }
}

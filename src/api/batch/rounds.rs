//! Sends a batch, matches its parts with its operations, and sends again what was throttled.

use super::{Batch, Entry, content_id};
use crate::{
    Idempotent, Receipt, WaitLimit,
    api::{
        Client, Error, ErrorKind, Table,
        call::{collect, succeeded},
    },
    batch::multipart::{self, Part, Writer},
    odata::{ROOT, add_standard_headers},
};
use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use std::{collections::BTreeSet, time::Duration};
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
    let (mut idle_rounds, mut slept) = (0, Duration::ZERO);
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
                    Some((failed, error))
                        if error.status() == Some(StatusCode::TOO_MANY_REQUESTS) =>
                    {
                        waits.push(error.retry_after());
                        is_rolled_back(batch, entry.operations.start..failed).await
                    }
                    _ => false,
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
        collect(response).await?;
        return Err(Error::new(ErrorKind::Unknown, "outcome unknown: the reply is not a batch"));
    }
    let receipt = response.extensions().get::<Receipt>();
    let waited = receipt.map(Receipt::waited).unwrap_or_default();
    let is_paused = receipt.is_some_and(Receipt::has_paused);
    let parts = multipart::read(response, entries.len()).await;
    Ok(Round { parts, took: started.elapsed().saturating_sub(waited), is_paused })
}

/// Writes the results of one entry. Returns the operation that failed, if one did.
fn record(entry: &Entry, part: Part, results: &mut [Outcome]) -> Option<(usize, Error)> {
    let mut responses = part.into_responses();
    let is_whole = responses.len() == results.len();
    let position = |place: usize, response: &Response<Bytes>| {
        let id = response.headers().get("content-id").and_then(|id| id.to_str().ok()?.parse().ok());
        match entry.operations.clone().position(|index| Some(content_id(index)) == id) {
            None if is_whole => Some(place),
            found => found,
        }
    };
    if let Some(place) = responses.iter().position(|response| response.status().as_u16() >= 400) {
        let response = responses.swap_remove(place);
        let (failed, error) = (position(place, &response), Error::of_response(&response));
        results.fill(Err(match (failed, error.kind()) {
            (Some(_), ErrorKind::Refused) if results.len() > 1 => {
                Error::new(ErrorKind::NotRun, "not run, or rolled back: its change set failed")
            }
            _ => error.clone(),
        }));
        let failed = failed.unwrap_or(results.len() - 1);
        results[failed] = Err(error.clone());
        return Some((entry.operations.start + failed, error));
    }
    if !is_whole || results.len() > 1 {
        let message = "outcome unknown: the reply to the batch has no part for it";
        results.fill(Err(Error::new(ErrorKind::Unknown, message)));
    }
    for (place, response) in responses.into_iter().enumerate() {
        position(place, &response)
            .into_iter()
            .zip([response])
            .for_each(|(at, r)| results[at] = succeeded(r));
    }
    None
}

/// Whether the failure of a change set has undone these operations, which came before it.
async fn is_rolled_back(batch: &Batch, operations: std::ops::Range<usize>) -> bool {
    let paths = batch.operations[operations].iter().map(|operation| operation.uri().path());
    let tables: BTreeSet<_> =
        paths.filter_map(|path| path.strip_prefix(ROOT)?.split(['(', '/']).next()).collect();
    for table in tables {
        if !Table::find(&batch.client, table, &batch.options)
            .await
            .is_ok_and(|t| t.is_transactional())
        {
            return false;
        }
    }
    true
}

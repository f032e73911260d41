//! Sends one batch, and gives each caller its own part of the result.

use super::{
    costs::Estimate,
    multipart::{self, Part, Writer},
    seat::{Outcome, Route},
    shape,
};
use crate::{
    Body, Error, ErrorKind, Pool, Receipt,
    admission::{Departure, Passenger},
    classify::{self, Classify, Effect, Expected, Reply, Verdict},
    observe::Observation,
    receipt::Setback,
};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri};
use smol_str::SmolStr;
use std::{
    cell::LazyCell,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::time::Instant;
use tracing::Instrument;

pub(super) async fn carry(route: Arc<Route>, departure: Departure) {
    let Departure { slot, mut passengers, priority, pool, classifier } = departure;
    passengers.retain(|passenger| !passenger.seat.is_abandoned());
    let Some(mut request) = pack(&passengers) else { return };
    request.extensions_mut().insert(slot);
    request.extensions_mut().insert(priority);

    let estimates: Vec<Estimate> = {
        let costs = route.costs.lock();
        passengers.iter().map(|passenger| costs.estimate(passenger.seat.kind)).collect()
    };
    for passenger in &mut passengers {
        passenger.seat.on_admit.iter().for_each(|hook| hook.call());
        passenger.may_have_run = true;
    }

    let (sent, uri) = (Instant::now(), request.uri().clone());
    let span = tracing::debug_span!("dataverse.batch", parts = passengers.len());
    let mut outcome = route.transport.send(request).instrument(span).await;
    let (receipt, now) = (Receipt::of(&mut outcome).clone(), Instant::now());
    let (identity, took) = (receipt.identity, now - sent);
    let arrival = Arrival { pool, classifier, identity, took, may_replay: OnceLock::new() };

    let did_all = match (outcome, receipt.verdict) {
        (Ok(response), _) if multipart::is_multipart(response.headers()) => {
            let parts = multipart::read(response, passengers.len()).await;
            arrival.hand_out(parts, passengers, &route)
        }
        (Ok(response), Some(verdict)) if !verdict.may_have_run() => {
            return arrival.copy_to_all(response, verdict, &passengers).await;
        }
        (Ok(response), _) => {
            let status = response.status();
            if status.as_u16() < 500 {
                tracing::warn!(%status, parts = passengers.len(), "a batch was not accepted");
                route.costs.lock().refused(&estimates, now);
            }
            let message =
                match classify::effect(&Reply::new(uri.path(), &response, &[]), Expected::Parts) {
                    Effect::Refused => {
                        return passengers
                            .into_iter()
                            .for_each(|passenger| passenger.go_back(true));
                    }
                    Effect::Foreign => classify::describe_foreign(status, response.headers()),
                    _ => format!("the batch that carried it was answered with {status}"),
                };
            let error = Error::unknown(ErrorKind::Transport, message)
                .with_retry_after(classify::retry_after(response.headers()));
            arrival.fail_all(error, Verdict::Failed, &passengers);
            false
        }
        (Err(error), Some(verdict)) => {
            arrival.fail_all(error, verdict, &passengers);
            false
        }
        // A batch never waits in line. Any other refusal, each request must meet by itself.
        (Err(error), None) if error.delivery() == crate::Delivery::NotSent => {
            let alone = error.kind() != ErrorKind::Busy;
            return passengers.into_iter().for_each(|passenger| passenger.go_back(alone));
        }
        (Err(error), None) => return arrival.fail_all(error, Verdict::Failed, &passengers),
    };
    route.costs.lock().took(&estimates, took, did_all, now);
}

fn pack(passengers: &[Passenger]) -> Option<Request<Body>> {
    let [first, _, ..] = passengers else { return None };
    let first = &first.seat.request;
    let mut uri = first.uri().clone().into_parts();
    let (root, _) = shape::split_root(first.uri().path())?;
    uri.path_and_query = format!("{root}$batch").parse().ok();

    let mut writer = Writer::new();
    passengers.iter().for_each(|passenger| writer.request(&passenger.seat.request));
    let mut request = writer.finish(Uri::from_parts(uri).ok()?);
    let headers = request.headers_mut();
    for (name, value) in first.headers() {
        if shape::is_shared(name) || name == "x-ms-client-request-id" {
            headers.append(name, value.clone());
        }
    }
    headers.insert("prefer", HeaderValue::from_static("odata.continue-on-error"));
    request.extensions_mut().extend(first.extensions().clone());
    Some(request)
}

/// What the parts of a batch have in common, once it has ended.
struct Arrival {
    pool: Pool,
    classifier: Arc<dyn Classify>,
    identity: Option<SmolStr>,
    took: Duration,
    /// Whether the retry budget has paid for replaying the lost parts, which count as one.
    may_replay: OnceLock<bool>,
}

impl Arrival {
    /// Returns whether every part succeeded.
    fn hand_out(&self, parts: Vec<Part>, passengers: Vec<Passenger>, route: &Route) -> bool {
        let (mut did_all, mut lost) = (true, Vec::new());
        for (part, passenger) in parts.into_iter().zip(passengers) {
            did_all &= matches!(&part, Part::Response(response) if response.status().is_success());
            match part {
                Part::Response(response) => {
                    let seat = &passenger.seat;
                    route.costs.lock().returned(seat.kind, response.body().len());
                    let verdict =
                        classify::part(&response, seat.request.uri().path(), &*self.classifier);
                    self.answer(&passenger, Ok(response.map(Body::from)), verdict, false);
                }
                Part::NotRun => passenger.go_back(false),
                Part::ChangeSet(_) | Part::Unknown => lost.push(passenger),
            }
        }
        if !lost.is_empty() {
            let message = "the reply to the batch that carried it has no part for it";
            self.fail_all(Error::unknown(ErrorKind::Body, message), Verdict::Failed, &lost);
        }
        did_all
    }

    async fn copy_to_all(&self, response: Response<Body>, verdict: Verdict, all: &[Passenger]) {
        let (head, body) = response.into_parts();
        let response: Response<Bytes> =
            Response::from_parts(head, body.bytes().await.unwrap_or_default());
        for passenger in all {
            self.answer(passenger, Ok(response.clone().map(Body::from)), verdict, false);
        }
    }

    fn fail_all(&self, error: Error, verdict: Verdict, all: &[Passenger]) {
        let (error, snapshot) = (Arc::new(error), LazyCell::new(|| Arc::new(self.pool.snapshot())));
        for passenger in all {
            let copy = Error::copy_of(&error).with_pool(Arc::clone(&snapshot), None);
            self.answer(passenger, Err(copy), verdict, verdict == Verdict::Failed);
        }
    }

    fn answer(&self, passenger: &Passenger, mut outcome: Outcome, verdict: Verdict, is_lost: bool) {
        if let Some(observer) = &passenger.seat.observer {
            observer.0.attempted(Observation {
                identity: self.identity.as_deref(),
                waited: Some(passenger.waited),
                attempt: Some((verdict, self.took)),
            });
        }
        let setback = (verdict != Verdict::Answered).then(|| Setback {
            pool: self.pool.clone(),
            call: passenger.call,
            wait_limit: passenger.wait_limit,
            unproven: false,
            refusal: None,
            lost_with_batch: is_lost
                && *self.may_replay.get_or_init(|| self.pool.0.retry_budget.withdraw()),
        });
        *Receipt::of(&mut outcome) = Receipt {
            identity: self.identity.clone(),
            attempts: 1,
            waited: passenger.waited,
            ids: None,
            verdict: Some(verdict),
            setback: setback.map(Box::new),
            is_repeat: false,
        };
        passenger.seat.answer(|| outcome);
    }
}

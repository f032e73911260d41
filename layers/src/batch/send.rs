//! Sends one batch, and gives each caller its own part of the result.

use super::{
    costs::Estimate,
    request::{BatchRequest, Outcome, Route},
    shape,
};
use crate::{
    Body, Error, ErrorKind, Pool, Receipt,
    admission::BatchMember,
    classify::{self, Classify, Effect, Expected, Reply, StackClassifier, Verdict},
    gate::{PendingBatch, RetryContext},
    multipart::{self, Part, Writer},
    observe::Observation,
};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri};
use smol_str::SmolStr;
use std::{
    any::Any,
    cell::LazyCell,
    mem,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
    time::Duration,
};
use tokio::time::Instant;
use tower::Service;
use tracing::Instrument;

/// A request in a batch. Dropping it sends it back to its place, or else fails it as unknown.
struct Member {
    copy: Arc<BatchRequest>,
    entry: BatchMember,
    pool: Pool,
    may_have_run: bool,
    goes_alone: bool,
}

impl Member {
    /// The request did not run. It waits again, from the place that it had.
    fn go_back(mut self, alone: bool) {
        (self.may_have_run, self.goes_alone) = (false, alone);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.may_have_run {
            self.pool.with(|state| state.leave_batch(self.entry.entry, self.goes_alone));
        } else if !self.copy.is_abandoned() {
            self.copy.answer(Err(Error::transport("the task that sent its batch was stopped")));
        }
    }
}

pub(super) fn spawn(mut batch: PendingBatch) {
    let members = mem::take(&mut batch.members).into_iter().filter_map(|entry| {
        let copy = (entry.request.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()?;
        let pool = batch.pool.clone();
        Some(Member { copy, entry, pool, may_have_run: false, goes_alone: true })
    });
    let members = members.collect();
    tokio::spawn(send(batch, members));
}

async fn send(batch: PendingBatch, mut members: Vec<Member>) {
    let PendingBatch { slot, priority, pool, classifier, .. } = batch;
    members.retain(|member| !member.copy.is_abandoned());
    let Some(mut request) = pack(&members) else { return };
    request.extensions_mut().insert(slot);
    request.extensions_mut().insert(priority);
    if let Some(classifier) = &classifier {
        request.extensions_mut().insert(StackClassifier(classifier.clone()));
    }
    let route = members[0].copy.route.clone();
    let mut service = route.service.lock().clone();
    // Waiting for readiness could be waiting for a permit that a member holds.
    if !matches!(service.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(()))) {
        return;
    }

    let estimates: Vec<Estimate> = {
        let costs = route.costs.lock();
        members.iter().map(|member| costs.estimate(member.copy.kind)).collect()
    };
    for member in &mut members {
        if let Some(hook) = &member.copy.on_admit {
            hook.call();
        }
        member.may_have_run = true;
    }

    let (sent, uri) = (Instant::now(), request.uri().clone());
    let span = tracing::debug_span!("dataverse.batch", parts = members.len());
    let mut outcome = service.call(request).instrument(span).await;
    let (receipt, now) = (Receipt::of(&mut outcome).clone(), Instant::now());
    let (identity, took) = (receipt.identity, now - sent);
    let ended = Ended { pool, classifier, identity, took, may_replay: OnceLock::new() };

    let did_all = match (outcome, receipt.verdict) {
        (Ok(response), _) if multipart::is_multipart(response.headers()) => {
            let parts = multipart::read(response, members.len()).await;
            ended.hand_out(parts, members, &route)
        }
        (Ok(response), Some(verdict)) if !verdict.may_have_run() => {
            return ended.copy_to_all(response, verdict, &members).await;
        }
        (Ok(response), _) => {
            let status = response.status();
            if status.as_u16() < 500 {
                tracing::warn!(%status, parts = members.len(), "a batch was not accepted");
                route.costs.lock().refused(&estimates, now);
            }
            let message =
                match classify::effect(&Reply::new(uri.path(), &response, &[]), Expected::Parts) {
                    Effect::Refused => {
                        return members.into_iter().for_each(|member| member.go_back(true));
                    }
                    Effect::Foreign => classify::describe_foreign(status, response.headers()),
                    _ => format!("the batch that carried it was answered with {status}"),
                };
            let error = Error::unknown(ErrorKind::Transport, message)
                .with_retry_after(classify::retry_after(response.headers()));
            ended.fail_all(error, Verdict::Failed, &members);
            false
        }
        (Err(error), Some(verdict)) => {
            ended.fail_all(error, verdict, &members);
            false
        }
        // A batch never waits in the queue. Any other refusal, each request must meet by itself.
        (Err(error), None) if error.delivery() == crate::Delivery::NotSent => {
            let alone = error.kind() != ErrorKind::Busy;
            return members.into_iter().for_each(|member| member.go_back(alone));
        }
        (Err(error), None) => return ended.fail_all(error, Verdict::Failed, &members),
    };
    route.costs.lock().took(&estimates, took, did_all, now);
}

fn pack(members: &[Member]) -> Option<Request<Body>> {
    let [first, _, ..] = members else { return None };
    let first = &first.copy.request;
    let mut uri = first.uri().clone().into_parts();
    let (root, _) = shape::split_root(first.uri().path())?;
    uri.path_and_query = format!("{root}$batch").parse().ok();

    let mut writer = Writer::new();
    members.iter().for_each(|member| writer.request(&member.copy.request));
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
struct Ended {
    pool: Pool,
    classifier: Option<Arc<dyn Classify>>,
    identity: Option<SmolStr>,
    took: Duration,
    /// Whether the retry budget has paid for replaying the lost parts, which count as one.
    may_replay: OnceLock<bool>,
}

impl Ended {
    /// Returns whether every part succeeded.
    fn hand_out(&self, parts: Vec<Part>, members: Vec<Member>, route: &Route) -> bool {
        let (mut did_all, mut lost) = (true, Vec::new());
        for (part, member) in parts.into_iter().zip(members) {
            did_all &= matches!(&part, Part::Response(response) if response.status().is_success());
            match part {
                Part::Response(response) => {
                    let copy = &member.copy;
                    route.costs.lock().returned(copy.kind, response.body().len());
                    let verdict = classify::part(
                        &response,
                        copy.request.uri().path(),
                        classify::or_default(self.classifier.as_ref()),
                    );
                    self.answer(&member, Ok(response.map(Body::from)), verdict, false);
                }
                Part::NotRun => member.go_back(false),
                Part::ChangeSet(_) | Part::Unknown => lost.push(member),
            }
        }
        if !lost.is_empty() {
            let message = "the reply to the batch that carried it has no part for it";
            self.fail_all(Error::unknown(ErrorKind::Body, message), Verdict::Failed, &lost);
        }
        did_all
    }

    async fn copy_to_all(&self, response: Response<Body>, verdict: Verdict, all: &[Member]) {
        let (head, body) = response.into_parts();
        let response: Response<Bytes> =
            Response::from_parts(head, body.bytes().await.unwrap_or_default());
        for member in all {
            self.answer(member, Ok(response.clone().map(Body::from)), verdict, false);
        }
    }

    fn fail_all(&self, error: Error, verdict: Verdict, all: &[Member]) {
        let (error, snapshot) = (Arc::new(error), LazyCell::new(|| Arc::new(self.pool.snapshot())));
        for member in all {
            let copy = Error::copy_of(&error).with_pool(Arc::clone(&snapshot), None);
            self.answer(member, Err(copy), verdict, verdict == Verdict::Failed);
        }
    }

    fn answer(&self, member: &Member, mut outcome: Outcome, verdict: Verdict, is_lost: bool) {
        if let Some(observer) = &member.copy.observer {
            observer.0.attempted(Observation {
                identity: self.identity.as_deref(),
                waited: Some(member.entry.waited),
                attempt: Some((verdict, self.took)),
            });
        }
        if let Some(watch) = member.entry.send_watch.as_ref().filter(|_| !verdict.may_have_run()) {
            watch.note_not_run();
        }
        let mut receipt = Receipt {
            identity: self.identity.clone(),
            attempts: 1,
            waited: member.entry.waited,
            verdict: Some(verdict),
            ..Receipt::new()
        };
        if verdict != Verdict::Answered {
            let may_replay =
                || *self.may_replay.get_or_init(|| self.pool.retry_budget().withdraw());
            receipt.retry_context = Some(Arc::new(RetryContext {
                pool: self.pool.clone(),
                call: member.entry.call,
                wait_limit: member.entry.limits.wait_limit,
                deadline: member.entry.limits.deadline,
                is_unproven: false,
                is_lost_with_batch: is_lost && may_replay(),
            }));
        }
        *Receipt::of(&mut outcome) = receipt;
        member.copy.answer(outcome);
    }
}

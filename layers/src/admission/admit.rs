//! The future that takes one request through admission, sending and classification.

use super::{Claim, QueueHandle, Ticket, call::Phase, claim::Alarm, state::Ending};
use crate::{
    Body, Delivery, Error, ErrorKind, HoldSlot, Receipt,
    classify::{Classified, Classifying, Signals, Verdict},
    clock::after,
    environment::BoxFuture,
    observe::{Observation, Observer},
    receipt::Setback,
};
use bytes::Bytes;
use http::{Request, Response, uri::PathAndQuery};
use pin_project_lite::pin_project;
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};
use tokio::time::Instant;
use tower::{BoxError, Service};
use tracing::Span;

pin_project! {
    pub(crate) struct Admit<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        step: Step<S, B, S::Future>,
        trip: Trip,
    }
}

pin_project! {
    #[project = StepProj]
    #[project_replace = StepOwned]
    enum Step<S, B, F> {
        // `service` has been polled ready.
        Queued { service: S, request: Request<B> },
        Sent { #[pin] response: F, span: Span },
        Peeking { classified: BoxFuture<Classified> },
        Done,
    }
}

/// What is needed of the request after it has been handed on.
struct Trip {
    claim: Claim,
    alarm: Alarm,
    target: Option<PathAndQuery>,
    observer: Option<Observer>,
    hold_slot: bool,
}

impl<S, B> Admit<S, B>
where
    S: Service<Request<B>>,
{
    #[inline]
    pub(crate) fn new(queue: Arc<QueueHandle>, service: S, request: Request<B>) -> Self {
        let observer = request.extensions().get::<Observer>().cloned();
        if let Some(observer) = &observer {
            observer.0.entering(&queue.pool);
        }
        let trip = Trip {
            claim: Claim::new(queue),
            alarm: Alarm::default(),
            target: request.uri().path_and_query().cloned(),
            observer,
            hold_slot: request.extensions().get::<HoldSlot>().is_some(),
        };
        Self { step: Step::Queued { service, request }, trip }
    }
}

impl<S, B, ResBody> Future for Admit<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
    S::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Output = Result<Response<Body>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let trip = this.trip;
        let classified = loop {
            match this.step.as_mut().project() {
                StepProj::Queued { request, .. } => {
                    let admitted = match request.extensions().get::<Ticket>() {
                        None => ready!(trip.claim.poll_admitted(request, &mut trip.alarm, cx)),
                        Some(_) => Err(Error::misconfigured(ADMITTED_TWICE)),
                    };
                    let span = match admitted {
                        Ok(span) => span,
                        Err(error) => break Classified { result: Err(error), verdict: None },
                    };
                    trip.alarm = Alarm::default();
                    if let StepOwned::Queued { mut service, request } =
                        this.step.as_mut().project_replace(Step::Done)
                    {
                        let response = span.in_scope(|| service.call(request));
                        this.step.set(Step::Sent { response, span });
                    }
                }
                StepProj::Sent { response, span } => {
                    let result = match span.in_scope(|| response.poll(cx)) {
                        Poll::Ready(Ok(response)) => Ok(response.map(Body::new)),
                        Poll::Ready(Err(error)) => Err(Error::from_inner(error)),
                        Poll::Pending => Err(ready!(trip.poll_timeout(cx))),
                    };
                    let classifier = &trip.claim.queue.settings.classifier;
                    let path = trip.target.as_ref().map_or("", PathAndQuery::path);
                    match Classifying::start(result, path, classifier) {
                        Classifying::Done(classified) => break classified,
                        Classifying::Peeking(classified) => {
                            this.step.set(Step::Peeking { classified })
                        }
                    }
                }
                StepProj::Peeking { classified } => break ready!(classified.as_mut().poll(cx)),
                StepProj::Done => panic!("polled after completion"),
            }
        };
        this.step.set(Step::Done);
        Poll::Ready(trip.finish(classified))
    }
}

impl Trip {
    /// The time that a gate below keeps the request waiting does not count.
    fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let timeout = self.claim.queue.settings.attempt_timeout;
        let mut start = None;
        loop {
            ready!(self.alarm.poll(cx, || after(start.unwrap_or_else(Instant::now), timeout)));
            start = self.claim.sent_at();
            if start.is_some_and(|sent| sent.elapsed() >= timeout) {
                let message = format!("no response within {timeout:?}");
                return Poll::Ready(Error::unknown(ErrorKind::TimedOut, message));
            }
        }
    }

    #[inline]
    fn ending(&self, Classified { result, verdict }: &Classified) -> Ending {
        let failed = matches!(verdict, Some(Verdict::Failed | Verdict::Unreachable));
        match result {
            Ok(response) => Ending {
                verdict: *verdict,
                signals: self.claim.queue.settings.classifier.signals(response.headers()),
                failure: failed
                    .then(|| format!("the server answered {}", response.status()).into()),
                keep: (self.hold_slot && *verdict == Some(Verdict::Answered))
                    .then_some(Phase::Draining),
            },
            Err(error) => Ending {
                verdict: *verdict,
                signals: Signals::default(),
                failure: failed.then(|| error.message().into()),
                keep: (error.kind() == ErrorKind::TimedOut).then_some(Phase::Abandoned),
            },
        }
    }

    #[inline]
    fn finish(&mut self, classified: Classified) -> Result<Response<Body>, Error> {
        let ending = self.ending(&classified);
        let Classified { mut result, verdict } = classified;
        let Some((account, kept)) = self.claim.finish(ending) else { return result };
        let attempt = account.attempt.filter(|_| verdict.is_some());
        let verdict = verdict.filter(|_| attempt.is_some());
        let pool = &self.claim.queue.pool;

        if let Some(observer) = &self.observer {
            observer.0.attempted(Observation {
                identity: attempt.as_ref().map(|(identity, _)| identity),
                waited: Some(account.waited),
                attempt: verdict.zip(attempt.as_ref().map(|&(_, took)| took)),
            });
        }
        let setback = match verdict {
            None => None,
            Some(Verdict::Answered) => {
                pool.0.retry_budget.deposit();
                None
            }
            Some(_) => Some(Box::new(Setback {
                pool: pool.clone(),
                call: account.call,
                wait_limit: account.wait_limit,
                outage: account.outage,
                unproven: account.unproven,
            })),
        };
        let receipt = Receipt {
            attempts: attempt.is_some().into(),
            identity: attempt.map(|(identity, _)| identity),
            waited: account.waited,
            ids: None,
            verdict,
            setback,
        };
        match result {
            Ok(ref mut response) => {
                kept.into_iter().for_each(|slot| response.body_mut().hold(slot));
                response.extensions_mut().insert(receipt);
                result
            }
            Err(mut error) => {
                // An error from below a request that held no slot came before any sending.
                if verdict.is_none() {
                    error = error.with_delivery(Delivery::NotSent);
                }
                if error.pool().is_none() {
                    error = error.with_pool(Arc::new(pool.snapshot()), None);
                }
                *error.receipt_mut() = receipt;
                Err(error)
            }
        }
    }
}

const ADMITTED_TWICE: &str = "the request was admitted before it reached IdentityBalancerLayer; \
    put one balancer outside the breaker, limit, budget and auth layers";

//! The future that takes one request through admission, sending and classification.

use super::{
    Claim, QueueHandle, Settings, Ticket,
    boarding::Reserved,
    call::Phase,
    claim::{Alarm, Watch},
    lifecycle::Ending,
};
use crate::{
    Body, Delivery, Error, ErrorKind, HoldSlot, OnAdmit, Receipt,
    batch::multipart::{ReadParts, is_multipart},
    classify::{self, Classified, Signals, Verdict},
    handle::Handle,
    observe::{Observation, Observer},
    receipt::Setback,
    transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response, uri::PathAndQuery};
use http_body::Body as _;
use pin_project_lite::pin_project;
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::sync::oneshot;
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
    enum Step<S, B, F> {
        // `service` has been polled ready.
        Queued { service: S, request: Option<Box<Request<B>>>, alarm: Alarm },
        Sent { #[pin] response: F, span: Span, watch: Watch },
        Classifying { classified: BoxFuture<Classified> },
        HeldBack { result: BoxFuture<Result<Response<Body>, Error>> },
        Done,
    }
}

/// What is needed of the request after it has been handed on.
struct Trip {
    claim: Claim,
    target: Option<PathAndQuery>,
    observer: Option<Observer>,
    has_hook: bool,
    hold_slot: bool,
    read_parts: bool,
    hold_reply_for: Option<oneshot::Receiver<()>>,
}

impl<S, B> Admit<S, B>
where
    S: Service<Request<B>>,
{
    #[inline]
    pub(crate) fn new(queue: Handle<QueueHandle>, service: S, request: Request<B>) -> Self {
        // Boxed in place, so that the layers above move a small future.
        let request = Box::write(Box::new_uninit(), request);
        let observer = request.extensions().get::<Observer>().cloned();
        if let Some(observer) = &observer {
            observer.0.entering(&queue.pool);
        }
        let reserved = request.extensions().get().and_then(|slot: &Reserved| slot.take(&queue));
        let trip = Trip {
            claim: reserved.unwrap_or_else(|| Claim::new(queue)),
            target: request.uri().path_and_query().cloned(),
            observer,
            has_hook: request.extensions().get::<OnAdmit>().is_some(),
            hold_slot: request.extensions().get::<HoldSlot>().is_some(),
            read_parts: request.extensions().get::<ReadParts>().is_some(),
            hold_reply_for: None,
        };
        Self {
            step: Step::Queued { service, request: Some(request), alarm: Alarm::default() },
            trip,
        }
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
        loop {
            let (mut result, verdict) = match this.step.as_mut().project() {
                StepProj::Queued { service, request: slot, alarm } => {
                    let request = slot.as_mut().expect("polled after a panic");
                    let admitted = match request.extensions().get::<Ticket>() {
                        None => ready!(trip.claim.poll_admitted(request, alarm, cx)),
                        Some(_) => Err(Error::misconfigured(ADMITTED_TWICE)),
                    };
                    let (span, watch) = match admitted {
                        Ok(admitted) => admitted,
                        Err(error) => {
                            this.step.set(Step::Done);
                            return Poll::Ready(Err(trip.fail(error, None)));
                        }
                    };
                    if trip.has_hook {
                        request.extensions().get().map(OnAdmit::call);
                    }
                    if let Some(request) = slot.take() {
                        let entered = span.enter();
                        let response = service.call(*request);
                        drop(entered);
                        this.step.set(Step::Sent { response, span, watch });
                    }
                    continue;
                }
                StepProj::Sent { response, span, watch } => {
                    let entered = span.enter();
                    let result = match response.poll(cx) {
                        Poll::Ready(Ok(response)) => Ok(response.map(Body::new)),
                        Poll::Ready(Err(error)) => Err(Error::from_inner(error)),
                        Poll::Pending => {
                            ready!(trip.claim.poll_timeout(watch, cx));
                            Err(trip.timed_out())
                        }
                    };
                    drop(entered);
                    let Settings { classifier, attempt_timeout, .. } = &trip.claim.queue.settings;
                    let result = match result {
                        Ok(response) if trip.read_parts && is_multipart(response.headers()) => {
                            let classified =
                                classify::by_parts(response, *attempt_timeout, classifier.clone());
                            this.step.set(Step::Classifying { classified });
                            continue;
                        }
                        other => other,
                    };
                    let path = trip.target.as_ref().map_or("", PathAndQuery::path);
                    let verdict = classify::at_a_glance(&result, path, &**classifier);
                    if verdict.is_none() {
                        // The head of a 429 is enough to pause on, should the caller leave during its body.
                        trip.claim.provisional = (result.as_ref().ok())
                            .map(|response| classify::by_head(response, path, &**classifier))
                            .filter(|verdict| matches!(verdict, Verdict::Throttled(_)))
                            .map(Box::new);
                        let classified = classify::in_full(result, path, classifier);
                        this.step.set(Step::Classifying { classified });
                        continue;
                    }
                    (result, verdict)
                }
                StepProj::Classifying { classified } => ready!(classified.as_mut().poll(cx)),
                StepProj::HeldBack { result } => return result.as_mut().poll(cx),
                StepProj::Done => panic!("polled after completion"),
            };
            this.step.set(Step::Done);
            match &mut result {
                Ok(response) => trip.deliver(response, verdict),
                Err(_) => result = result.map_err(|error| trip.fail(error, verdict)),
            }
            match trip.hold_reply_for.take() {
                None => return Poll::Ready(result),
                Some(signal) => this.step.set(hold_back(result, signal)),
            }
        }
    }
}

#[cold]
fn hold_back<S, B, F>(
    result: Result<Response<Body>, Error>,
    signal: oneshot::Receiver<()>,
) -> Step<S, B, F> {
    const LONGEST: Duration = Duration::from_millis(250);
    Step::HeldBack {
        result: Box::pin(async move { (tokio::time::timeout(LONGEST, signal).await, result).1 }),
    }
}

impl Trip {
    fn timed_out(&self) -> Error {
        let timeout = self.claim.queue.settings.attempt_timeout;
        Error::unknown(ErrorKind::TimedOut, format!("no response within {timeout:?}"))
    }

    fn deliver(&mut self, response: &mut Response<Body>, verdict: Option<Verdict>) {
        let keep =
            self.hold_slot && verdict == Some(Verdict::Answered) && !response.is_end_stream();
        let receipt = self.finish(Ending {
            verdict,
            signals: self.claim.queue.settings.classifier.signals(response.headers()),
            failure: (verdict == Some(Verdict::Failed))
                .then(|| format!("the server answered {}", response.status()).into()),
            keep: keep.then_some(Phase::Draining),
        });
        if let Some(slot) = self.claim.take() {
            response.body_mut().hold(slot);
        }
        // A RequestIdLayer that is below has left its ids there.
        let ids = response.extensions_mut().get_mut().and_then(|own: &mut Receipt| own.ids.take());
        response.extensions_mut().insert(Receipt { ids, ..receipt });
    }

    #[cold]
    fn fail(&mut self, mut error: Error, verdict: Option<Verdict>) -> Error {
        let receipt = self.finish(Ending {
            verdict,
            signals: Signals::default(),
            failure: verdict.map(|_| error.message().into()),
            keep: (error.kind() == ErrorKind::TimedOut).then_some(Phase::Abandoned),
        });
        // An error from below a request that held no slot came before any sending.
        if receipt.verdict.is_none() {
            error = error.with_delivery(Delivery::NotSent);
        }
        if error.pool().is_none() {
            error = error.with_pool(Arc::new(self.claim.queue.pool.snapshot()), None);
        }
        *error.receipt_mut() = Receipt { ids: error.receipt_mut().ids.take(), ..receipt };
        error
    }

    #[inline]
    fn finish(&mut self, ending: Ending) -> Receipt {
        let verdict = ending.verdict;
        let Some(account) = self.claim.finish(ending) else { return Receipt::new() };
        self.hold_reply_for = account.hold_reply_for;
        let (identity, took) = account.attempt.filter(|_| verdict.is_some()).unzip();
        let verdict = verdict.filter(|_| identity.is_some());
        let pool = &self.claim.queue.pool;

        if let Some(observer) = &self.observer {
            observer.0.attempted(Observation {
                identity: identity.as_deref(),
                waited: Some(account.waited),
                attempt: verdict.zip(took),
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
                unproven: account.unproven,
                lost_with_batch: false,
                refusal: None,
            })),
        };
        let attempts = identity.is_some().into();
        Receipt { identity, attempts, waited: account.waited, verdict, setback, ..Receipt::new() }
    }
}

const ADMITTED_TWICE: &str = "the request was admitted before it reached IdentityBalancerLayer; \
    put one balancer outside the breaker, limit, budget and auth layers";

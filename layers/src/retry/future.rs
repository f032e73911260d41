use super::{
    buffer::Reservation,
    layer::Settings,
    policy::{History, Outcome},
    service::Shared,
    wait::RetryDecision,
};
use crate::{
    Body, Deadline, Delivery, Error, Receipt, Ticket, WaitLimit,
    classify::{self, Classified, StackClassifier, Verdict},
    clock::Alarm,
    gate::BatchSender,
    handle::Handle,
    observe::{Observation, Observer},
    send_watch::InnerErrors,
    transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};
use tokio::time::Instant;
use tower::{BoxError, Service};

const BELOW_ADMISSION: &str = "ThrottleRetryLayer would replay on a slot that is taken already; \
    put it outside the balancer, breaker, limit, budget and auth layers";

const BELOW_BATCH: &str = "ThrottleRetryLayer would not see the replies to batched requests; put \
    it outside the batch layer";

pin_project! {
    /// The response future of [`ThrottleRetry`](super::ThrottleRetry).
    pub struct ResponseFuture<S>
    where
        S: Service<Request<Body>>,
    {
        #[pin]
        step: Step<S, S::Future>,
        shared: Handle<Shared<S>>,
        call: Call,
    }
}

pin_project! {
    #[project = StepProj]
    enum Step<S, F> {
        Misplaced { fix: &'static str },
        // `service` has been polled ready.
        Buffering { body: BoxFuture<Result<(Body, Reservation), Error>>, service: S },
        Sent { #[pin] response: F },
        Classifying { classified: BoxFuture<Classified> },
        Waiting { decision: BoxFuture<RetryDecision>, since: Instant, receipt: Box<Receipt> },
        Readying { service: S },
        Done,
    }
}

struct Call {
    head: Parts,
    body: Body,
    /// False once a body that could not be buffered has been sent.
    replayable: bool,
    reservation: Reservation,
    /// Made when an attempt is not answered, so that one which is pays for none of it.
    history: Option<Box<History>>,
    /// When the latest attempt was sent, if there is an observer to tell.
    observed: Option<(Observer, Instant)>,
    errors: InnerErrors,
    deadline: Option<(Instant, Alarm)>,
}

impl<S: Service<Request<Body>, Error: 'static> + Clone> ResponseFuture<S> {
    #[inline]
    pub(super) fn new(
        ready: &mut S,
        mut head: Parts,
        body: Body,
        shared: Handle<Shared<S>>,
    ) -> Self {
        if let Some(classifier) = &shared.settings.classifier {
            head.extensions.insert(StackClassifier(classifier.clone()));
        }
        let mut call = Call {
            deadline: head.extensions.get().map(|own: &Deadline| (own.instant(), Alarm::default())),
            errors: InnerErrors::default(),
            head,
            body,
            replayable: true,
            reservation: Reservation::default(),
            history: None,
            observed: None,
        };
        let buffers = &shared.settings.buffers;
        let step = if call.head.extensions.get::<Ticket>().is_some() {
            Step::Misplaced { fix: BELOW_ADMISSION }
        } else if call.head.extensions.get::<BatchSender>().is_some() {
            Step::Misplaced { fix: BELOW_BATCH }
        } else if !call.body.is_streaming() || buffers.is_settled(&mut call.body) {
            Step::Sent { response: ready.call(call.next_attempt::<S::Error>()) }
        } else {
            let limit = WaitLimit::of(&call.head.extensions);
            let body = Box::pin(buffers.clone().fill(mem::take(&mut call.body), limit));
            let unready = ready.clone();
            Step::Buffering { body, service: mem::replace(ready, unready) }
        };
        Self { step, shared, call }
    }
}

impl<S, ResBody> Future for ResponseFuture<S>
where
    S: Service<Request<Body>, Response = Response<ResBody>> + Clone,
    S::Error: Into<BoxError> + 'static,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        if let Poll::Ready(outcome) = self.as_mut().poll_steps(cx) {
            return Poll::Ready(outcome);
        }
        // A queue below keeps the deadline too, and has just had its turn to say more.
        let mut this = self.project();
        let Some((deadline, alarm)) = &mut this.call.deadline else { return Poll::Pending };
        ready!(alarm.poll(*deadline, cx));
        let is_sent = matches!(*this.step, Step::Sent { .. } | Step::Classifying { .. });
        this.step.set(Step::Done);
        Poll::Ready(this.call.conclude_at_deadline(is_sent))
    }
}

impl<S, ResBody> ResponseFuture<S>
where
    S: Service<Request<Body>, Response = Response<ResBody>> + Clone,
    S::Error: Into<BoxError> + 'static,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    fn poll_steps(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let mut this = self.project();
        let (shared, call) = (&**this.shared, this.call);
        let outcome = loop {
            let outcome = match this.step.as_mut().project() {
                StepProj::Misplaced { fix } => break Err(Error::misconfigured(fix)),
                StepProj::Buffering { body, service } => match ready!(body.as_mut().poll(cx)) {
                    Ok(buffered) => {
                        (call.body, call.reservation) = buffered;
                        let response = service.call(call.next_attempt::<S::Error>());
                        this.step.set(Step::Sent { response });
                        continue;
                    }
                    Err(error) => break Err(error),
                },
                StepProj::Sent { response } => {
                    let outcome = ready!(response.poll(cx))
                        .map(|response| response.map(Body::new))
                        .map_err(|error| call.errors.convert(error));
                    match verdict_below(&outcome) {
                        Some(Some(Verdict::Answered)) if call.history.is_none() => break outcome,
                        Some(_) => outcome,
                        None => {
                            let uri = call.head.uri.clone();
                            let classifier = shared.settings.classifier.clone();
                            let classified = Box::pin(async move {
                                let classifier = classify::or_default(classifier.as_ref());
                                classify::in_full(outcome, uri.path(), classifier).await
                            });
                            this.step.set(Step::Classifying { classified });
                            continue;
                        }
                    }
                }
                StepProj::Classifying { classified } => {
                    call.write_receipt(ready!(classified.as_mut().poll(cx)), &shared.settings)
                }
                StepProj::Waiting { decision, since, receipt } => {
                    let decision = ready!(decision.as_mut().poll(cx));
                    let history = call.history.get_or_insert_with(History::boxed);
                    if !history.resume(decision, since.elapsed(), receipt, &mut call.head) {
                        break call.conclude();
                    }
                    this.step.set(Step::Readying { service: shared.prototype.lock().clone() });
                    continue;
                }
                StepProj::Readying { service } => match ready!(service.poll_ready(cx)) {
                    Ok(()) => {
                        let response = service.call(call.next_attempt::<S::Error>());
                        this.step.set(Step::Sent { response });
                        continue;
                    }
                    Err(error) => Err(Error::from_unready(error)),
                },
                StepProj::Done => panic!("polled after completion"),
            };
            match call.follow_up(outcome, &shared.settings) {
                Some(waiting) => this.step.set(waiting),
                None => break call.conclude(),
            }
        };
        this.step.set(Step::Done);
        call.reservation = Reservation::default();
        Poll::Ready(outcome)
    }
}

/// What a queue made of the attempt, if there is one below. It has no verdict on a request
/// that it refused.
#[inline]
fn verdict_below(outcome: &Outcome) -> Option<Option<Verdict>> {
    match outcome {
        Ok(response) => response.extensions().get::<Receipt>()?.verdict.map(Some),
        Err(error) => error.pool().and(error.receipt()).map(|receipt| receipt.verdict),
    }
}

impl Call {
    #[inline]
    fn next_attempt<E: 'static>(&mut self) -> Request<Body> {
        let body = self.body.try_clone().unwrap_or_else(|| {
            self.replayable = false;
            mem::take(&mut self.body)
        });
        let mut head = self.head.clone();
        // The original has room for the token; a clone would have to grow.
        mem::swap(&mut head.headers, &mut self.head.headers);
        self.observed = head.extensions.get().map(|o: &Observer| (o.clone(), Instant::now()));
        self.errors = InnerErrors::watch::<E>(&mut head.extensions);
        Request::from_parts(head, body)
    }

    /// Writes the receipt that a balancer or a gate would, in a stack that has none.
    fn write_receipt(&self, (mut result, verdict): Classified, settings: &Settings) -> Outcome {
        let receipt = Receipt::of(&mut result);
        (receipt.verdict, receipt.attempts) = (verdict, verdict.is_some().into());
        if verdict == Some(Verdict::Answered) {
            settings.budget.deposit();
        }
        if let Some((observer, sent)) = &self.observed {
            let attempt = verdict.map(|verdict| (verdict, sent.elapsed()));
            observer.0.attempted(Observation { identity: None, waited: None, attempt });
        }
        result
    }

    /// The wait before the next attempt, if there may be one.
    #[cold]
    fn follow_up<S, F>(&mut self, outcome: Outcome, settings: &Settings) -> Option<Step<S, F>> {
        let history = self.history.get_or_insert_with(History::boxed);
        let receipt = history.record(outcome, &self.head);
        if !self.replayable {
            return None;
        }
        let plan = history.plan(&receipt, &self.head, settings)?;
        let decision = Box::pin(history.wait(plan, &receipt, &self.head));
        Some(Step::Waiting { decision, since: Instant::now(), receipt: Box::new(receipt) })
    }

    fn conclude_at_deadline(&mut self, is_sent: bool) -> Outcome {
        let delivery = if is_sent { Delivery::Unknown } else { Delivery::NotSent };
        let mut error = Error::past_deadline(delivery);
        let receipt = error.receipt_mut();
        (receipt.verdict, receipt.attempts) = (is_sent.then_some(Verdict::Failed), is_sent.into());
        self.history.get_or_insert_with(History::boxed).record(Err(error), &self.head);
        self.conclude()
    }

    fn conclude(&mut self) -> Outcome {
        let outcome = self.history.as_mut().and_then(|history| history.conclude());
        outcome.expect("an attempt is recorded before the call is concluded")
    }
}

impl<S: Service<Request<Body>>> fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

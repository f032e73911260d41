use super::{
    buffer::Reservation,
    layer::Settings,
    policy::{History, Outcome, Sequel},
    service::Shared,
};
use crate::{
    Body, Error, Receipt, Ticket, WaitLimit,
    batch::Seat,
    classify::{self, Classified, Verdict},
    handle::Handle,
    observe::{Observation, Observer},
    transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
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
        Waiting { sequel: BoxFuture<Sequel>, since: Instant, receipt: Box<Receipt> },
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
    /// Made on the first setback, so that a request that is answered at once pays for none of it.
    history: Option<Box<History>>,
    /// When the latest attempt was sent, if there is an observer to tell.
    observed: Option<(Observer, Instant)>,
}

impl<S: Service<Request<Body>> + Clone> ResponseFuture<S> {
    #[inline]
    pub(super) fn new(ready: &mut S, head: Parts, body: Body, shared: Handle<Shared<S>>) -> Self {
        let mut call = Call {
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
        } else if call.head.extensions.get::<Arc<Seat>>().is_some() {
            Step::Misplaced { fix: BELOW_BATCH }
        } else if !call.body.is_streaming() || buffers.is_settled(&mut call.body) {
            Step::Sent { response: ready.call(call.next_attempt()) }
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
    S::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let mut this = self.project();
        let (shared, call) = (&**this.shared, this.call);
        let outcome = loop {
            let outcome = match this.step.as_mut().project() {
                StepProj::Misplaced { fix } => break Err(Error::misconfigured(fix)),
                StepProj::Buffering { body, service } => match ready!(body.as_mut().poll(cx)) {
                    Ok(buffered) => {
                        (call.body, call.reservation) = buffered;
                        let response = service.call(call.next_attempt());
                        this.step.set(Step::Sent { response });
                        continue;
                    }
                    Err(error) => break Err(error),
                },
                StepProj::Sent { response } => {
                    let outcome = ready!(response.poll(cx))
                        .map(|response| response.map(Body::new))
                        .map_err(Error::from_inner);
                    match verdict_below(&outcome) {
                        Some(Some(Verdict::Answered)) if call.history.is_none() => break outcome,
                        Some(_) => outcome,
                        None => {
                            let path = call.head.uri.path();
                            let classified =
                                classify::in_full(outcome, path, &shared.settings.classifier);
                            this.step.set(Step::Classifying { classified });
                            continue;
                        }
                    }
                }
                StepProj::Classifying { classified } => {
                    call.write_receipt(ready!(classified.as_mut().poll(cx)), &shared.settings)
                }
                StepProj::Waiting { sequel, since, receipt } => {
                    let sequel = ready!(sequel.as_mut().poll(cx));
                    let history = call.history.get_or_insert_with(History::boxed);
                    if !history.resume(sequel, since.elapsed(), receipt, &mut call.head) {
                        break call.conclude();
                    }
                    this.step.set(Step::Readying { service: shared.prototype.lock().clone() });
                    continue;
                }
                StepProj::Readying { service } => match ready!(service.poll_ready(cx)) {
                    Ok(()) => {
                        let response = service.call(call.next_attempt());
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

/// What an admitter made of the attempt, if there is one below. It has no verdict on a request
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
    fn next_attempt(&mut self) -> Request<Body> {
        let body = self.body.try_clone().unwrap_or_else(|| {
            self.replayable = false;
            mem::take(&mut self.body)
        });
        let mut head = self.head.clone();
        // The original has room for the token; a clone would have to grow.
        mem::swap(&mut head.headers, &mut self.head.headers);
        self.observed = head.extensions.get().map(|o: &Observer| (o.clone(), Instant::now()));
        Request::from_parts(head, body)
    }

    /// Does the admitter's bookkeeping, in a stack that has none.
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
        let sequel = Box::pin(history.wait(plan, &receipt, &self.head));
        Some(Step::Waiting { sequel, since: Instant::now(), receipt: Box::new(receipt) })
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

use super::{
    buffer::Reservation,
    layer::Settings,
    policy::{History, Outcome, Sequel},
};
use crate::{
    Body, Error, Receipt, Ticket, WaitLimit,
    classify::{Classified, Classifying, Verdict},
    environment::BoxFuture,
    observe::{Observation, Observer},
};
use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};
use tokio::time::Instant;
use tower::{BoxError, Service};

pin_project! {
    /// The response future of [`ThrottleRetry`](super::ThrottleRetry).
    pub struct ResponseFuture<S>
    where
        S: Service<Request<Body>>,
    {
        #[pin]
        step: Step<S::Future>,
        service: S,
        call: Call,
    }
}

pin_project! {
    #[project = StepProj]
    enum Step<F> {
        // The service has been polled ready.
        Start,
        Buffering { body: BoxFuture<Result<(Body, Reservation), Error>> },
        Sent { #[pin] response: F },
        Peeking { classified: BoxFuture<Classified> },
        Waiting { sequel: BoxFuture<Sequel>, since: Instant, receipt: Box<Receipt> },
        Readying,
        Done,
    }
}

struct Call {
    request: Request<Body>,
    settings: Arc<Settings>,
    /// False once a body that could not be buffered has been sent.
    replayable: bool,
    reservation: Reservation,
    /// Made on the first setback, so that a request that is answered at once pays for none of it.
    history: Option<Box<History>>,
    /// When the latest attempt was sent, if there is an observer to tell.
    observed: Option<(Observer, Instant)>,
}

impl<S: Service<Request<Body>>> ResponseFuture<S> {
    pub(super) fn new(service: S, request: Request<Body>, settings: Arc<Settings>) -> Self {
        let call = Call {
            request,
            settings,
            replayable: true,
            reservation: Reservation::default(),
            history: None,
            observed: None,
        };
        Self { step: Step::Start, service, call }
    }
}

impl<S, ResBody> Future for ResponseFuture<S>
where
    S: Service<Request<Body>, Response = Response<ResBody>>,
    S::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Output = Result<Response<Body>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let (service, call) = (this.service, this.call);
        let outcome = loop {
            let (outcome, verdict) = match this.step.as_mut().project() {
                StepProj::Start => {
                    if call.request.extensions().get::<Ticket>().is_some() {
                        break Err(Error::misconfigured(BELOW_ADMISSION));
                    }
                    match call.start_buffering(cx) {
                        Some(body) => this.step.set(Step::Buffering { body }),
                        None => this
                            .step
                            .set(Step::Sent { response: service.call(call.next_attempt()) }),
                    }
                    continue;
                }
                StepProj::Buffering { body } => match ready!(body.as_mut().poll(cx)) {
                    Ok(buffered) => {
                        (*call.request.body_mut(), call.reservation) = buffered;
                        this.step.set(Step::Sent { response: service.call(call.next_attempt()) });
                        continue;
                    }
                    Err(error) => break Err(error),
                },
                StepProj::Sent { response } => {
                    let outcome = ready!(response.poll(cx))
                        .map(|response| response.map(Body::new))
                        .map_err(Error::from_inner);
                    let receipt = match &outcome {
                        Ok(response) => response.extensions().get::<Receipt>(),
                        Err(error) => error.receipt(),
                    };
                    match receipt.map(|receipt| receipt.verdict) {
                        Some(verdict) if verdict.is_some() || outcome.is_err() => {
                            (outcome, verdict)
                        }
                        _ => match Classifying::start(
                            outcome,
                            call.request.uri(),
                            &call.settings.classifier,
                        ) {
                            Classifying::Done(classified) => call.write_receipt(classified),
                            Classifying::Peeking(classified) => {
                                this.step.set(Step::Peeking { classified });
                                continue;
                            }
                        },
                    }
                }
                StepProj::Peeking { classified } => {
                    call.write_receipt(ready!(classified.as_mut().poll(cx)))
                }
                StepProj::Waiting { sequel, since, receipt } => {
                    let sequel = ready!(sequel.as_mut().poll(cx));
                    let history = call.history.get_or_insert_with(History::boxed);
                    if !history.resume(sequel, since.elapsed(), receipt, &mut call.request) {
                        break call.conclude();
                    }
                    this.step.set(Step::Readying);
                    continue;
                }
                StepProj::Readying => match ready!(service.poll_ready(cx)) {
                    Ok(()) => {
                        this.step.set(Step::Sent { response: service.call(call.next_attempt()) });
                        continue;
                    }
                    Err(error) => (Err(Error::from_unready(error)), None),
                },
                StepProj::Done => panic!("polled after completion"),
            };
            if verdict == Some(Verdict::Answered) && call.history.is_none() {
                break outcome;
            }
            match call.follow_up(outcome) {
                Some(waiting) => this.step.set(waiting),
                None => break call.conclude(),
            }
        };
        this.step.set(Step::Done);
        call.reservation = Reservation::default();
        Poll::Ready(outcome)
    }
}

impl Call {
    fn start_buffering(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Option<BoxFuture<Result<(Body, Reservation), Error>>> {
        let buffers = &self.settings.buffers;
        if buffers.is_settled(self.request.body_mut(), cx) {
            return None;
        }
        let limit = WaitLimit::of(self.request.extensions());
        Some(Box::pin(buffers.clone().fill(mem::take(self.request.body_mut()), limit)))
    }

    fn next_attempt(&mut self) -> Request<Body> {
        let original = &mut self.request;
        let body = original.body().try_clone().unwrap_or_else(|| {
            self.replayable = false;
            mem::take(original.body_mut())
        });
        let mut attempt = Request::new(body);
        *attempt.method_mut() = original.method().clone();
        *attempt.uri_mut() = original.uri().clone();
        *attempt.version_mut() = original.version();
        *attempt.headers_mut() = original.headers().clone();
        *attempt.extensions_mut() = original.extensions().clone();
        self.observed = original.extensions().get().map(|o: &Observer| (o.clone(), Instant::now()));
        attempt
    }

    /// Does the admitter's bookkeeping, in a stack that has none.
    fn write_receipt(
        &self,
        Classified { mut result, verdict }: Classified,
    ) -> (Outcome, Option<Verdict>) {
        let receipt = Receipt::of(&mut result);
        (receipt.verdict, receipt.attempts) = (verdict, verdict.is_some().into());
        if verdict == Some(Verdict::Answered) {
            self.settings.budget.deposit();
        }
        if let Some((observer, sent)) = &self.observed {
            let attempt = verdict.map(|verdict| (verdict, sent.elapsed()));
            observer.0.attempted(Observation { identity: None, waited: None, attempt });
        }
        (result, verdict)
    }

    /// The wait before the next attempt, if there may be one.
    #[cold]
    fn follow_up<F>(&mut self, outcome: Outcome) -> Option<Step<F>> {
        let history = self.history.get_or_insert_with(History::boxed);
        let receipt = history.record(outcome, &self.request);
        if !self.replayable {
            return None;
        }
        let plan = history.plan(&receipt, &self.request, &self.settings)?;
        let sequel = Box::pin(history.wait(plan, &receipt, &self.request));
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

const BELOW_ADMISSION: &str = "ThrottleRetryLayer would replay on a slot that is taken already; \
    put it outside the balancer, breaker, limit, budget and auth layers";

use super::{
    Recorder,
    call::{CallOutcome, CallRecorder},
};
use crate::{Error, Operation, Receipt, Ticket, observe::Observer, send_watch::InnerErrors};
use http::{Method, Request, Response};
use opentelemetry::StringValue;
use pin_project_lite::pin_project;
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};
use tokio::time::Instant;
use tower::{BoxError, Service};
use tracing::{Span, field::Empty};

const BELOW_ADMISSION: &str = "MetricsLayer would see no waits, attempts or throttles; put it \
    outside the other layers";

/// Records each call and its attempts. See the [module docs](super).
#[derive(Clone, Debug)]
pub struct Metrics<S> {
    pub(super) inner: S,
    pub(super) recorder: Arc<Recorder>,
}

impl<S, B, ResBody> Service<Request<B>> for Metrics<S>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
    S::Error: Into<BoxError> + 'static,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let operation = operation(&request);
        let span = tracing::info_span!(
            "dataverse.call",
            otel.kind = "client",
            operation = operation.as_str(),
            outcome = Empty,
            status = Empty,
            identity = Empty,
            attempts = Empty,
            request_id = Empty,
        );
        let recorder = CallRecorder::new(self.recorder.clone(), operation);
        request.extensions_mut().insert(Observer(recorder.clone()));
        let call = Call { recorder: Some(recorder), started: Instant::now(), span };
        let errors = InnerErrors::watch::<S::Error>(request.extensions_mut());
        let is_in_place = request.extensions().get::<Ticket>().is_none();
        let response = is_in_place.then(|| call.span.in_scope(|| self.inner.call(request)));
        ResponseFuture { response, call, errors }
    }
}

fn operation<B>(request: &Request<B>) -> StringValue {
    if let Some(Operation(name)) = request.extensions().get() {
        return name.clone().into();
    }
    StringValue::from(match *request.method() {
        Method::GET => "GET",
        Method::HEAD => "HEAD",
        Method::POST => "POST",
        Method::PUT => "PUT",
        Method::PATCH => "PATCH",
        Method::DELETE => "DELETE",
        _ => "_OTHER",
    })
}

pin_project! {
    /// The response future of [`Metrics`].
    pub struct ResponseFuture<F> {
        #[pin]
        response: Option<F>,
        call: Call,
        errors: InnerErrors,
    }
}

/// Counts as cancelled if it is dropped before it ends.
struct Call {
    recorder: Option<Arc<CallRecorder>>,
    started: Instant,
    span: Span,
}

impl Call {
    fn end(&mut self, outcome: CallOutcome) {
        if let Some(recorder) = self.recorder.take() {
            self.span.record("outcome", outcome.outcome());
            recorder.ended(outcome, self.started.elapsed());
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.end(CallOutcome::Cancelled);
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let span = &this.call.span;
        let mut result = match this.response.as_pin_mut() {
            Some(response) => {
                ready!(span.in_scope(|| response.poll(cx))).map_err(|e| this.errors.convert(e))
            }
            None => Err(Error::misconfigured(BELOW_ADMISSION)),
        };
        if !span.is_disabled() {
            span.record("status", result.as_ref().ok().map(|response| response.status().as_u16()));
            let receipt = Receipt::of(&mut result);
            span.record("identity", receipt.identity())
                .record("attempts", receipt.attempts())
                .record("request_id", receipt.request_id());
        }
        this.call.end(match &result {
            Ok(response) => CallOutcome::Response(response.status()),
            Err(error) => CallOutcome::Error(error.delivery(), error.kind()),
        });
        Poll::Ready(result)
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

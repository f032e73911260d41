use super::{
    request::{BatchRequest, Outcome, Route},
    send,
};
use crate::{
    Body, Error, Receipt, Ticket, admission::Batchable, gate::BatchSender, send_watch::InnerErrors,
};
use bytes::Bytes;
use http::{Request, Response};
use http_body::Body as _;
use pin_project_lite::pin_project;
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};
use tokio::{sync::oneshot, time::Instant};
use tower::{BoxError, Service};

const BELOW_ADMISSION: &str = "BatchLayer got a request that had been admitted already; put it \
    outside the balancer, breaker, limit, budget and auth layers";

/// Packs waiting requests into `$batch` calls. See the [module docs](super).
#[derive(Clone, Debug)]
pub struct Batch<S> {
    inner: S,
    route: Arc<Route>,
}

impl<S> Batch<S> {
    pub(super) fn new(inner: S, route: Route) -> Self {
        Self { inner, route: Arc::new(route) }
    }
}

impl<S, B, ResBody> Service<Request<B>> for Batch<S>
where
    S: Service<Request<Body>, Response = Response<ResBody>>,
    S::Error: Into<BoxError> + 'static,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        if request.extensions().get::<Ticket>().is_some() {
            return ResponseFuture { alone: None, in_batch: None, errors: InnerErrors::default() };
        }
        let mut request = request.map(Body::new);
        request.body_mut().buffer_if_ready();
        let in_batch = BatchRequest::new(&request, &self.route).map(|(copy, outcome)| {
            request.extensions_mut().insert::<Arc<dyn Batchable>>(copy.clone());
            request.extensions_mut().insert(BatchSender(send::spawn));
            InBatch { copy, outcome, since: None }
        });
        let errors = InnerErrors::watch::<S::Error>(request.extensions_mut());
        ResponseFuture { alone: Some(self.inner.call(request)), in_batch, errors }
    }
}

pin_project! {
    /// The response future of [`Batch`].
    pub struct ResponseFuture<F> {
        // Holds the request's place in the queue, and stays pending while it is in a batch.
        #[pin]
        alone: Option<F>,
        in_batch: Option<InBatch>,
        errors: InnerErrors,
    }
}

/// What the request needs if it goes in a batch.
struct InBatch {
    copy: Arc<BatchRequest>,
    outcome: oneshot::Receiver<Outcome>,
    since: Option<Instant>,
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let mut this = self.project();
        if let Some(in_batch) = this.in_batch {
            in_batch.since.get_or_insert_with(Instant::now);
            if let Poll::Ready(Ok(outcome)) = Pin::new(&mut in_batch.outcome).poll(cx) {
                this.alone.set(None);
                return Poll::Ready(outcome);
            }
        }
        let Some(alone) = this.alone.as_pin_mut() else {
            return Poll::Ready(Err(Error::misconfigured(BELOW_ADMISSION)));
        };
        let response = ready!(alone.poll(cx)).map_err(|e| this.errors.convert(e))?.map(Body::new);
        if let Some(in_batch) = this.in_batch.take() {
            in_batch.learn_from(&response);
        }
        Poll::Ready(Ok(response))
    }
}

impl InBatch {
    fn learn_from(&self, response: &Response<Body>) {
        let receipt = response.extensions().get::<Receipt>();
        let Some((receipt, since)) = receipt.zip(self.since) else { return };
        if response.status().is_success() {
            let now = Instant::now();
            let took = (now - since).saturating_sub(receipt.waited);
            let bytes = usize::try_from(response.size_hint().lower()).unwrap_or(usize::MAX);
            self.copy.route.costs.lock().succeeded(self.copy.kind, took, bytes, now);
        }
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

use super::seat::{Outcome, Route, Seat};
use crate::{Body, Error, Receipt, Ticket};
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
    S::Error: Into<BoxError>,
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
            return ResponseFuture { alone: None, ride: None };
        }
        let mut request = request.map(Body::new);
        request.body_mut().buffer_if_ready();
        let ride = Seat::new(&request, &self.route).map(|(seat, outcome)| {
            request.extensions_mut().insert(seat.clone());
            Ride { seat, outcome, since: None }
        });
        ResponseFuture { alone: Some(self.inner.call(request)), ride }
    }
}

pin_project! {
    /// The response future of [`Batch`].
    pub struct ResponseFuture<F> {
        // Holds the request's place in line, and stays pending while it is in a batch.
        #[pin]
        alone: Option<F>,
        ride: Option<Ride>,
    }
}

struct Ride {
    seat: Arc<Seat>,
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
        if let Some(ride) = this.ride {
            ride.since.get_or_insert_with(Instant::now);
            if let Poll::Ready(Ok(outcome)) = Pin::new(&mut ride.outcome).poll(cx) {
                this.alone.set(None);
                return Poll::Ready(outcome);
            }
        }
        let Some(alone) = this.alone.as_pin_mut() else {
            return Poll::Ready(Err(Error::misconfigured(BELOW_ADMISSION)));
        };
        let response = ready!(alone.poll(cx)).map_err(Error::from_inner)?.map(Body::new);
        this.ride.take().inspect(|ride| ride.learn_from(&response));
        Poll::Ready(Ok(response))
    }
}

impl Ride {
    fn learn_from(&self, response: &Response<Body>) {
        let receipt = response.extensions().get::<Receipt>();
        let Some((receipt, since)) = receipt.zip(self.since) else { return };
        if response.status().is_success() {
            let now = Instant::now();
            let took = (now - since).saturating_sub(receipt.waited);
            let bytes = usize::try_from(response.size_hint().lower()).unwrap_or(usize::MAX);
            self.seat.route.costs.lock().succeeded(self.seat.kind, took, bytes, now);
        }
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

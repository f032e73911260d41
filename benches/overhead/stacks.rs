//! The two sides. Each retries, times out, balances over four identities, and has a breaker, a
//! concurrency limit and a bearer token for each.

use bytes::Bytes;
use dataverse_tower::{auth::Token, balance::LeastLoaded, *};
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use http_body_util::{Empty, Full};
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use std::{
    convert::Infallible,
    future::{Ready, ready},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use tower::{
    BoxError, Service, ServiceBuilder,
    balance::p2c::Balance,
    discover::ServiceList,
    load::{CompleteOnResponse, PendingRequests},
    retry::Policy,
};

const IDENTITIES: [&str; 4] = ["a", "b", "c", "d"];

type Call = Request<Full<Bytes>>;

/// A stack that tasks can share.
pub(crate) trait Stack<B, E>:
    Service<Call, Response = Response<B>, Error = E, Future: Send> + Clone + Send + 'static
{
}

impl<S, B, E> Stack<B, E> for S where
    S: Service<Call, Response = Response<B>, Error = E, Future: Send> + Clone + Send + 'static
{
}

/// About as long as Entra's.
fn token() -> String {
    "t".repeat(1500)
}

pub(crate) fn ours(limit: usize, server: Server) -> impl Stack<Body, Error> {
    let origin = "https://dataverse.test".parse().unwrap();
    let pool = Pool::for_environment(Environment::new(origin, Transport::new(server)));
    for name in IDENTITIES {
        pool.add_with_credential(name, || ready(Token::new(&token(), Duration::from_secs(3600))))
            .unwrap();
    }
    ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new())
        .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
        .layer(CircuitBreakerLayer::new(&pool))
        .layer(ConcurrencyLimitLayer::new(&pool, limit))
        .layer(BearerAuthLayer::new(&pool))
        .layer(StripAffinityLayer::new())
        .service(server)
}

/// Adds request ids, and metrics that OpenTelemetry's SDK really aggregates.
pub(crate) fn with_telemetry(
    stack: impl Stack<Body, Error>,
) -> (impl Stack<Body, Error>, SdkMeterProvider) {
    let provider = SdkMeterProvider::builder()
        .with_periodic_exporter(InMemoryMetricExporter::default())
        .build();
    let metrics = MetricsLayer::new(&provider.meter("overhead"));
    (ServiceBuilder::new().layer(metrics).layer(RequestIdLayer::new()).service(stack), provider)
}

pub(crate) fn peer(limit: usize, server: Server) -> impl Stack<Empty<Bytes>, BoxError> {
    let identities = IDENTITIES.map(|_| {
        let token = HeaderValue::try_from(format!("Bearer {}", token())).unwrap();
        let breaker = tower_resilience_circuitbreaker::CircuitBreakerLayer::builder();
        let identity = ServiceBuilder::new()
            .concurrency_limit(limit)
            .timeout(Duration::from_secs(240))
            .layer(breaker.consecutive_failures(3).build().unwrap())
            .map_request(move |mut request: Call| {
                request.headers_mut().insert(AUTHORIZATION, token.clone());
                request
            })
            .service(server);
        PendingRequests::new(identity, CompleteOnResponse::default())
    });
    ServiceBuilder::new()
        .timeout(Duration::from_secs(1200))
        .retry(RetryThrottled)
        .buffer(1024)
        .service(Balance::new(ServiceList::new(identities)))
}

#[derive(Clone)]
struct RetryThrottled;

impl<B> Policy<Call, Response<B>, BoxError> for RetryThrottled {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Call,
        result: &mut Result<Response<B>, BoxError>,
    ) -> Option<Ready<()>> {
        result.as_ref().is_ok_and(|response| response.status() == 429).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Call) -> Option<Call> {
        Some(request.clone())
    }
}

/// A server that does nothing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Server {
    Immediate,
    /// Lets other tasks run once, so that calls overlap and the limit fills.
    Yielding,
}

impl<B> Service<Request<B>> for Server {
    type Response = Response<Empty<Bytes>>;
    type Error = Infallible;
    type Future = Self;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self {
        std::hint::black_box(&request);
        *self
    }
}

impl Future for Server {
    type Output = Result<Response<Empty<Bytes>>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if std::mem::replace(&mut *self, Self::Immediate) == Self::Yielding {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(Response::new(Empty::new())))
    }
}

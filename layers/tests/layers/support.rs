use bytes::Bytes;
use dataverse_emulator::{AppUser, Call, Cost, Emulator, Profile};
use dataverse_tower_layers::{
    auth::{Token, TokenSource},
    balance::{IdentityBalancerBuilder, LeastLoaded},
    pool::IdentitySnapshot,
    *,
};
use futures_util::{TryFutureExt, future::join_all, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};
use tokio::task::JoinHandle;
use tower::ServiceBuilder;

pub(crate) type Outcome = Result<Response<Body>, Error>;

pub(crate) const ACCOUNTS: &str = "/api/data/v9.2/accounts";

/// An emulator, and a pool with one identity for each of its users.
pub(crate) struct Rig {
    pub(crate) emulator: Emulator,
    pub(crate) pool: Pool,
    pub(crate) users: Vec<AppUser>,
    pub(crate) fetches: Arc<AtomicUsize>,
}

impl Rig {
    pub(crate) fn new(names: &[&str]) -> Self {
        Self::with_profile(Profile { slots: 1000, ..Profile::sandbox() }, names)
    }

    pub(crate) fn with_profile(profile: Profile, names: &[&str]) -> Self {
        fastrand::seed(7);
        let emulator = Emulator::new(profile);
        emulator.switch_on(dataverse_emulator::Switch::StrictBatches);
        let origin = emulator.url().parse().unwrap();
        let pool =
            Pool::for_environment(Environment::new(origin, Transport::new(emulator.clone())));
        let mut rig = Self { emulator, pool, users: Vec::new(), fetches: Arc::default() };
        names.iter().for_each(|name| rig.add(name));
        rig
    }

    pub(crate) fn add(&mut self, name: &str) {
        let user = self.emulator.add_user(name);
        self.pool.add_with_credential(name, self.credential(&user)).unwrap();
        self.users.push(user);
    }

    pub(crate) fn credential(&self, user: &AppUser) -> impl TokenSource {
        let (user, fetches) = (user.clone(), self.fetches.clone());
        move || {
            fetches.fetch_add(1, Ordering::Relaxed);
            std::future::ready(Token::new(&user.token(), secs(3599)))
        }
    }

    pub(crate) fn fetches(&self) -> usize {
        self.fetches.load(Ordering::Relaxed)
    }

    /// The full stack.
    pub(crate) fn stack(&self, limit: usize) -> Transport {
        self.stack_with(balancer(), &ConcurrencyLimitLayer::new(&self.pool, limit))
    }

    pub(crate) fn stack_with(
        &self,
        balancer: IdentityBalancerBuilder,
        limit: &ConcurrencyLimitLayer,
    ) -> Transport {
        let below = self.without_retry(balancer, limit);
        Transport::new(ServiceBuilder::new().layer(ThrottleRetryLayer::new()).service(below))
    }

    pub(crate) fn without_retry(
        &self,
        balancer: IdentityBalancerBuilder,
        limit: &ConcurrencyLimitLayer,
    ) -> Transport {
        Transport::new(
            ServiceBuilder::new()
                .layer(balancer.build(&self.pool))
                .layer(CircuitBreakerLayer::new(&self.pool))
                .layer(limit.clone())
                .layer(BearerAuthLayer::new(&self.pool))
                .layer(StripAffinityLayer::new())
                .service(self.wire()),
        )
    }

    /// The emulator, except that the body of the reply to a request tagged `stall` never comes.
    fn wire(&self) -> Transport {
        let emulator = Transport::new(self.emulator.clone());
        Transport::new(tower::service_fn(move |request: Request<Body>| {
            let stalls = request.headers().get("x-tag").is_some_and(|tag| tag == "stall");
            let never =
                || Body::new(StreamBody::new(stream::pending::<io::Result<Frame<Bytes>>>()));
            emulator
                .send(request)
                .map_ok(move |r| r.map(|body| if stalls { never() } else { body }))
        }))
    }

    pub(crate) fn limit(&self, limit: usize) -> ConcurrencyLimitLayer {
        ConcurrencyLimitLayer::new(&self.pool, limit)
    }

    /// Makes every request take about this long.
    pub(crate) fn slow_down(&self, seconds: u64) {
        self.emulator.set_cost(move |_| Cost { charged: 0.0, ..Cost::millis(seconds * 1000) });
    }

    pub(crate) fn identity(&self, name: &str) -> IdentitySnapshot {
        self.pool.snapshot().identity(name).unwrap().clone()
    }

    pub(crate) fn calls(&self) -> Vec<Call> {
        self.emulator.calls()
    }

    /// Who sent each call, such as "aab".
    pub(crate) fn senders(&self) -> String {
        self.calls().iter().map(|call| call.user.as_deref().unwrap_or("?")).collect()
    }

    /// The time between each call and the next.
    pub(crate) fn gaps(&self) -> Vec<Duration> {
        self.calls().windows(2).map(|pair| pair[1].arrived - pair[0].arrived).collect()
    }
}

pub(crate) fn balancer() -> IdentityBalancerBuilder {
    IdentityBalancerLayer::builder(LeastLoaded)
}

pub(crate) fn read() -> Request<Body> {
    Request::get(ACCOUNTS).body(Body::empty()).unwrap()
}

/// A read whose answer stays small, however many rows there are.
pub(crate) fn who_am_i() -> Request<Body> {
    Request::get("/api/data/v9.2/WhoAmI").body(Body::empty()).unwrap()
}

pub(crate) fn create() -> Request<Body> {
    let request = Request::post(ACCOUNTS).header("content-type", "application/json");
    request.body(Body::from(r#"{"name":"Contoso"}"#)).unwrap()
}

/// A read that the record and faults can tell from others.
pub(crate) fn tagged(tag: &str) -> Request<Body> {
    Request::get(ACCOUNTS).header("x-tag", tag).body(Body::empty()).unwrap()
}

pub(crate) fn tag(call: &Call) -> &str {
    call.header("x-tag").unwrap_or_default()
}

pub(crate) trait With {
    fn with(self, extension: impl Clone + Send + Sync + 'static) -> Self;
}

impl With for Request<Body> {
    fn with(mut self, extension: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions_mut().insert(extension);
        self
    }
}

/// A body of unknown length that comes in pieces.
pub(crate) fn streamed(bytes: &[u8], piece: usize) -> Body {
    let frames = bytes
        .chunks(piece)
        .map(|piece| Ok::<_, io::Error>(Frame::data(Bytes::copy_from_slice(piece))));
    Body::new(StreamBody::new(stream::iter(frames.collect::<Vec<_>>())))
}

pub(crate) async fn status(client: &Transport, request: Request<Body>) -> u16 {
    client.send(request).await.unwrap().status().as_u16()
}

pub(crate) fn spawn_all(
    client: &Transport,
    count: usize,
    request: impl Fn() -> Request<Body>,
) -> Vec<JoinHandle<Outcome>> {
    (0..count).map(|_| tokio::spawn(client.send(request()))).collect()
}

pub(crate) async fn assert_all_succeed(calls: Vec<JoinHandle<Outcome>>) {
    for outcome in join_all(calls).await {
        assert!(outcome.unwrap().unwrap().status().is_success());
    }
}

#[track_caller]
pub(crate) fn assert_not_sent(outcome: Outcome, kind: ErrorKind) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.delivery()), (kind, Delivery::NotSent), "{error}");
    error
}

#[track_caller]
pub(crate) fn assert_between(duration: Duration, least: f64, most: f64) {
    assert!(
        (least..=most).contains(&duration.as_secs_f64()),
        "{duration:?} is not {least}..={most} s"
    );
}

pub(crate) fn receipt(response: &Response<Body>) -> &Receipt {
    response.extensions().get().unwrap()
}

pub(crate) fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Lets this much virtual time pass.
pub(crate) async fn pass(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

/// What is logged on this thread while it lives.
pub(crate) struct Log {
    text: LogWriter,
    _guard: tracing::subscriber::DefaultGuard,
}

#[derive(Clone, Default)]
struct LogWriter(Arc<Mutex<Vec<u8>>>);

impl Log {
    pub(crate) fn capture() -> Self {
        // With one subscriber only, tracing would let other threads cache callsites as disabled.
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::fmt().with_writer(io::sink).finish(),
        );
        let text = LogWriter::default();
        let writer = text.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE)
            .with_writer(move || writer.clone());
        Self { text, _guard: tracing::subscriber::set_default(subscriber.finish()) }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.text.0.lock().unwrap().clone()).unwrap()
    }
}

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! A request's way through the emulator, and the time that it takes.

use crate::{
    Call, Emulator, Fault,
    api::{Caller, Refusal},
    batch::Batch,
    emulator::World,
    fault::Effect,
    wire,
};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use tokio::time::{Instant, sleep_until};
use tower::{BoxError, Service};

const LARGEST_BODY: usize = 128 * 1024 * 1024;

/// The future of a call to an [`Emulator`].
pub type ResponseFuture = Pin<Box<dyn Future<Output = io::Result<Response<Full<Bytes>>>> + Send>>;

impl<B> Service<Request<B>> for Emulator
where
    B: http_body::Body + Send + 'static,
    B::Data: Send,
    B::Error: Into<BoxError>,
{
    type Response = Response<Full<Bytes>>;
    type Error = io::Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        let emulator = self.clone();
        let (head, body) = request.into_parts();
        // Boxed outside the async block, which cannot prove itself `Send` over a `BoxError`.
        let body: Pin<Box<dyn Future<Output = _> + Send>> =
            Box::pin(Limited::new(body, LARGEST_BODY).collect());
        Box::pin(async move {
            let body = match body.await {
                Ok(body) => body.to_bytes(),
                Err(error) if error.is::<LengthLimitError>() => {
                    return Ok(wire::empty(StatusCode::PAYLOAD_TOO_LARGE).map(Full::new));
                }
                Err(error) => return Err(io::Error::other(error)),
            };
            let call = Call::new(head.method, head.uri, head.headers, body);
            // In a task of its own, since hanging up does not stop the server.
            match tokio::spawn(emulator.exchange(call, Instant::now())).await? {
                Some(result) => result.map(|response| response.map(Full::new)),
                None => std::future::pending().await,
            }
        })
    }
}

/// A request that has arrived.
pub(crate) struct Visit {
    pub(crate) call: Call,
    /// `Some` for a `$batch`.
    pub(crate) batch: Option<Result<Batch, Refusal>>,
    pub(crate) number: usize,
    pub(crate) origin: String,
    pub(crate) app: Option<usize>,
    pub(crate) for_token: bool,
    /// The model's own clock. Timers round up to a millisecond, which must not add up.
    pub(crate) now: Instant,
}

impl Emulator {
    /// `None` if the request is never to be answered.
    async fn exchange(self, call: Call, sent: Instant) -> Option<io::Result<Response<Bytes>>> {
        let one_way = self.world().profile.rtt / 2;
        reach(sent + one_way).await;
        let arrived = self.world().arrive(call, sent + one_way);
        let (mut visit, fault) = match arrived {
            Ok(arrived) => arrived,
            Err(error) => return Some(Err(error)),
        };
        let Fault { effect, after_commit, delay, .. } =
            fault.unwrap_or_else(|| Fault::slow(Duration::ZERO));
        visit.now = visit.now.checked_add(delay)?;
        reach(visit.now).await;

        let mut response = match effect {
            Effect::None => Some(self.serve(&mut visit).await),
            _ if after_commit => Some(self.serve(&mut visit).await),
            _ => None,
        };
        self.world().note_time_taken(&visit, visit.now - (sent + one_way));
        let cut_off = matches!(effect, Effect::CutOff);
        match effect {
            Effect::None | Effect::CutOff => {}
            Effect::Respond(scripted) => response = Some(*scripted),
            Effect::Reset | Effect::Refuse => response = None,
            Effect::Hang => return None,
        }
        if let Some(response) = &mut response {
            self.world().depart(&visit, response);
            wire::compress(response, &visit.call);
            if cut_off {
                let half = response.body().len() / 2;
                response.body_mut().truncate(half);
            }
        }
        reach(visit.now + one_way).await;
        Some(response.ok_or_else(|| io::ErrorKind::ConnectionReset.into()))
    }

    async fn serve(&self, visit: &mut Visit) -> Response<Bytes> {
        let admitted = self.world().admit(visit);
        let (app, mut booking) = match admitted {
            Ok(admitted) => admitted,
            Err(response) => {
                reach(visit.now).await;
                return *response;
            }
        };
        let ready = match visit.batch.take() {
            Some(Ok(batch)) => Some(batch.run(self, visit, app, &mut booking).await),
            Some(Err(refusal)) => Some(refusal.into_response()),
            None => None,
        };
        let (done, charge) = booking.end();
        visit.now = done;
        reach(done).await;
        let world = &mut *self.world();
        let mut response = ready.unwrap_or_else(|| {
            let World { database, directory, .. } = world;
            let caller = Caller { directory, app, origin: &visit.origin, references: None };
            database.respond(&visit.call, &caller)
        });
        world.complete(visit, app, charge, &mut response);
        response
    }
}

pub(crate) async fn reach(at: Instant) {
    if at > Instant::now() {
        sleep_until(at).await;
    }
}

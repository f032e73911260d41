//! A request's way through the emulator, and the time that it takes.

use crate::{
    Call, Emulator, Fault, api::Caller, emulator::World, entra, fault::Effect, record::Record, wire,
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
            let call = Call {
                user: None,
                method: head.method,
                uri: head.uri,
                headers: head.headers,
                body,
                arrived: Duration::ZERO,
                server: 0,
                executed: false,
                refused: None,
                status: None,
            };
            // In a task of its own, since hanging up does not stop the server.
            match tokio::spawn(emulator.exchange(call, Instant::now())).await? {
                Some(result) => result.map(|response| response.map(Full::new)),
                None => std::future::pending().await,
            }
        })
    }
}

/// A request that has arrived.
struct Visit {
    call: Call,
    number: usize,
    origin: String,
    app: Option<usize>,
    for_token: bool,
    /// The model's own clock. Timers round up to a millisecond, which must not add up.
    now: Instant,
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
        match effect {
            Effect::None => {}
            Effect::Respond(scripted) => response = Some(*scripted),
            Effect::Reset | Effect::Refuse => response = None,
            Effect::Hang => return None,
        }
        if let Some(response) = &mut response {
            self.world().depart(&visit, response);
            wire::compress(response, &visit.call);
        }
        reach(visit.now + one_way).await;
        Some(response.ok_or_else(|| io::ErrorKind::ConnectionReset.into()))
    }

    async fn serve(&self, visit: &mut Visit) -> Response<Bytes> {
        let admitted = self.world().admit(visit);
        let (app, done, charge) = match admitted {
            Ok(admitted) => admitted,
            Err(response) => return *response,
        };
        visit.now = done;
        reach(done).await;
        self.world().execute(visit, app, charge)
    }
}

async fn reach(at: Instant) {
    if at > Instant::now() {
        sleep_until(at).await;
    }
}

impl World {
    fn arrive(&mut self, mut call: Call, now: Instant) -> io::Result<(Visit, Option<Fault>)> {
        let for_token = entra::serves(call.uri.path());
        let origin = self.origin_of(&call);
        if !for_token && !self.origins.contains(&origin) {
            let message = format!("the emulator is not at {origin}");
            return Err(io::Error::new(io::ErrorKind::ConnectionRefused, message));
        }
        let app = match for_token {
            true => entra::applicant(&self.directory, &call),
            false => self.directory.authenticate(&call, &origin, now),
        };
        let servers = self.profile.servers.max(1);
        call.user = app.map(|app| self.directory.apps[app].name.clone());
        call.arrived = now - self.started;
        call.server = (wire::pinned_server(&call.headers).filter(|&server| server < servers))
            .unwrap_or_else(|| self.rng.usize(..servers));

        let fault = self.script.strike(&call, for_token, now);
        if fault.as_ref().is_some_and(|fault| matches!(fault.effect, Effect::Refuse)) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        if let Some(app) = app.filter(|_| !for_token) {
            self.usage.received += 1;
            self.directory.apps[app].usage.received += 1;
        }
        let number = self.record(for_token).push(&call);
        Ok((Visit { call, number, origin, app, for_token, now }, fault))
    }

    fn origin_of(&self, call: &Call) -> String {
        match call.uri.scheme().zip(call.uri.authority()) {
            Some((scheme, authority)) => {
                let origin = format!("{scheme}://{authority}").to_ascii_lowercase();
                origin.trim_end_matches(":443").to_owned()
            }
            None => self.origins[0].clone(),
        }
    }

    /// Returns the app, when the request will be done and its charge; or its immediate answer.
    fn admit(&mut self, visit: &Visit) -> Result<(usize, Instant, Duration), Box<Response<Bytes>>> {
        let Visit { call, now, .. } = visit;
        if visit.for_token {
            return Err(entra::respond(&mut self.directory, &self.origins, call, *now).into());
        }
        let Some(index) = visit.app else { return Err(self.challenge(&visit.origin).into()) };
        let app = &mut self.directory.apps[index];
        if let Some(rejection) = app.rejection() {
            return Err(rejection.into());
        }
        let meter = app.meters.entry(call.server).or_default();
        let refusal = meter.admit(&self.profile, *now, &mut self.rng).err();
        let limit = refusal.map(|(limit, _)| limit);
        app.usage.arrive(limit);
        self.usage.arrive(limit);
        if let Some((limit, retry_after)) = refusal {
            self.calls.update(visit.number, |call| call.refused = Some(limit));
            return Err(wire::throttle(limit, retry_after, &self.profile).into());
        }
        let (done, charge) =
            self.backend.schedule((self.cost)(call), &self.profile, *now, &mut self.rng);
        Ok((index, done, charge))
    }

    fn challenge(&self, origin: &str) -> Response<Bytes> {
        let authority = self.authority.as_deref().unwrap_or(origin);
        let tenant = &self.directory.tenant;
        let mut response = wire::empty(StatusCode::UNAUTHORIZED);
        wire::append(
            response.headers_mut(),
            "www-authenticate",
            format!(
                "Bearer authorization_uri={authority}/{tenant}/oauth2/authorize, resource_id={origin}/"
            ),
        );
        response
    }

    fn execute(&mut self, visit: &Visit, app: usize, charge: Duration) -> Response<Bytes> {
        let app = &mut self.directory.apps[app];
        let caller = Caller { user_id: app.user_id, origin: &visit.origin };
        let mut response = self.database.respond(&visit.call, &caller);
        let meter = app.meters.entry(visit.call.server).or_default();
        if let Some(left) = meter.complete(charge, &self.profile, visit.now) {
            wire::budget_headers(response.headers_mut(), left);
        }
        app.usage.complete(charge);
        self.usage.complete(charge);
        self.calls.update(visit.number, |call| call.executed = true);
        response
    }

    fn depart(&mut self, visit: &Visit, response: &mut Response<Bytes>) {
        if !visit.for_token {
            let organization = self.database.organization;
            wire::dress(response, &visit.call, self.profile.hint, organization, &mut self.rng);
        }
        let status = response.status();
        self.record(visit.for_token).update(visit.number, |call| call.status = Some(status));
    }

    fn record(&mut self, for_token: bool) -> &mut Record {
        if for_token { &mut self.token_requests } else { &mut self.calls }
    }
}

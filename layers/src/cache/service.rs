use super::{
    CacheLayer,
    key::{Key, Tables, Urgency, max_age},
    state::{Moment, Need, Reply, Shared, Step},
};
use crate::{
    Body, CallerDriven, Error, ErrorKind, Lease, OnAdmit, Receipt, WaitLimit,
    send_watch::InnerErrors,
};
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use pin_project_lite::pin_project;
use std::{
    fmt, mem,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{sync::oneshot, time::Instant};
use tower::{BoxError, Service, ServiceExt};
use tracing::Instrument;

type Outcome = Result<Response<Body>, Error>;

/// Shares and keeps the replies to reads. See the [module docs](super).
#[derive(Clone, Debug)]
pub struct Cache<S> {
    inner: S,
    layer: CacheLayer,
}

impl<S> Cache<S> {
    pub(super) fn new(inner: S, layer: CacheLayer) -> Self {
        Self { inner, layer }
    }
}

impl<S, B, ResBody> Service<Request<B>> for Cache<S>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError> + 'static,
    B: Send + 'static,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let (shared, errors) =
            (&self.layer.shared, InnerErrors::watch::<S::Error>(request.extensions_mut()));
        // A lease settles on an identity only when a request of its own is admitted.
        if request.method() == Method::GET && request.extensions().get::<Lease>().is_none() {
            let max_age = max_age(&request);
            if max_age.is_some() || self.layer.shares_waiting {
                let (key, tables, urgency) =
                    (Key::of(&request), Tables::of(&request), Urgency::of(&request));
                let made = shared.state.lock().moment(Instant::now());
                let need = Arc::new(Need { key, tables, urgency, max_age, made });
                // Readiness can be a permit of an inner layer, which a read that shares must not keep.
                let fresh = self.inner.clone();
                let inner = mem::replace(&mut self.inner, fresh).clone();
                let read =
                    Box::pin(Read { shared: shared.clone(), need, errors }.run(inner, request));
                return ResponseFuture { kind: Kind::Shared { read } };
            }
        }
        let write = (!request.method().is_safe())
            .then(|| Write::begin(shared.clone(), Tables::of(&request)));
        ResponseFuture { kind: Kind::Direct { response: self.inner.call(request), errors, write } }
    }
}

/// Outdates replies when a write begins and again when it ends, since it lands in between.
struct Write {
    shared: Arc<Shared>,
    tables: Tables,
}

impl Write {
    fn begin(shared: Arc<Shared>, tables: Tables) -> Self {
        shared.state.lock().note_write(&tables);
        Self { shared, tables }
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.shared.state.lock().note_write(&self.tables);
    }
}

struct Read {
    shared: Arc<Shared>,
    need: Arc<Need>,
    errors: InnerErrors,
}

/// The followers of a leader that has left go on by themselves.
impl Drop for Read {
    fn drop(&mut self) {
        self.shared.state.lock().land(&self.need);
    }
}

impl Read {
    async fn run<S, B, ResBody>(self, inner: S, mut request: Request<B>) -> Outcome
    where
        S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>
            + Send
            + 'static,
        B: Send + 'static,
        ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut may_follow = true;
        loop {
            let step = self.shared.state.lock().next_step(&self.need, may_follow);
            let mut outcome = match step {
                Step::Answer(reply) => return Ok(copy(&reply)),
                Step::Lead(admitted, kept) => {
                    let needs_caller = request.extensions().get::<CallerDriven>().is_some();
                    let lead = async move { self.lead(inner, request, admitted, kept).await };
                    return if needs_caller { lead.await } else { detach(lead).await };
                }
                Step::Follow(outcome) => outcome,
            };
            let outcome =
                outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
            match outcome {
                Some(Err(error)) if let Some(left) = self.time_left_after(&error) => {
                    request.extensions_mut().insert(WaitLimit::Total(left));
                    may_follow = false;
                }
                Some(Err(error)) => return Err(Error::copy_of(&error)),
                Some(Ok(reply)) if self.shared.state.lock().satisfies(&self.need, reply.sent) => {
                    return Ok(copy(&reply));
                }
                // Without a balancer to say when it was sent, its reply is too old.
                Some(Ok(_)) => may_follow = false,
                None => {}
            }
        }
    }

    /// A leader that began to wait earlier has reached the same limit earlier.
    fn time_left_after(&self, leaders: &Error) -> Option<Duration> {
        let limit = leaders.receipt().filter(|_| leaders.kind() == ErrorKind::Busy)?.waited();
        limit.checked_sub(self.need.made.at.elapsed()).filter(|left| !left.is_zero())
    }

    async fn lead<S, B, ResBody>(
        &self,
        inner: S,
        mut request: Request<B>,
        admitted: Arc<OnceLock<Moment>>,
        kept: Option<Arc<Reply>>,
    ) -> Outcome
    where
        S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
        ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let Self { shared, need, errors } = self;
        let kept = kept.filter(|kept| ask_if_changed(&mut request, kept));
        let (hook, when, own) =
            (shared.clone(), admitted.clone(), request.extensions_mut().remove::<OnAdmit>());
        request.extensions_mut().insert(OnAdmit::new(move || {
            let mut state = hook.state.lock();
            _ = when.set(state.moment(Instant::now()));
            drop(state);
            own.iter().for_each(OnAdmit::call);
        }));
        let begun = shared.state.lock().moment(Instant::now());
        let sent = inner.oneshot(request);
        let mut response = match sent
            .await
            .map(|response| response.map(Body::new))
            .map_err(|error| errors.convert(error))
        {
            Ok(response) => response,
            Err(error) => return Err(self.share_error(error)),
        };
        if need.max_age.is_none() && !shared.state.lock().has_followers(need) {
            return Ok(response);
        }

        if let Some(kept) = kept.filter(|_| response.status() == StatusCode::NOT_MODIFIED) {
            *response.status_mut() = kept.response.status();
            response.headers_mut().clone_from(kept.response.headers());
            *response.body_mut() = kept.response.body().clone().into();
        }
        let body = response.body_mut().buffer(shared.largest_reply()).await;
        if response.body().is_whole() && body.len() <= shared.largest_reply() {
            let (head, _) = response.into_parts();
            response = Response::from_parts(head.clone(), body.clone().into());
            let sent = admitted.get().copied().unwrap_or(begun);
            let reply = Arc::new(Reply { response: Response::from_parts(head, body), sent });
            if need.max_age.is_some() && response.status() == StatusCode::OK {
                shared.keep(&need.key, reply.clone());
            }
            self.tell_followers(Ok(reply));
        }
        Ok(response)
    }

    fn share_error(&self, error: Error) -> Error {
        if !self.shared.state.lock().has_followers(&self.need) {
            return error;
        }
        let error = Arc::new(error);
        self.tell_followers(Err(error.clone()));
        Error::copy_of(&error)
    }

    fn tell_followers(&self, outcome: Result<Arc<Reply>, Arc<Error>>) {
        let channel = self.shared.state.lock().land(&self.need);
        if let Some(channel) = channel {
            channel.send_replace(Some(outcome));
        }
    }
}

/// Runs a shared request in a task, so that its followers do not depend on its caller polling. It is
/// dropped when that caller leaves.
async fn detach(lead: impl Future<Output = Outcome> + Send + 'static) -> Outcome {
    let (mut sender, receiver) = oneshot::channel();
    let run = async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            outcome = lead => drop(sender.send(outcome)),
        }
    };
    tokio::spawn(run.in_current_span());
    receiver.await.unwrap_or_else(|_| Err(Error::shut_down()))
}

/// Makes the request conditional on `kept`, unless it has a condition of its own.
fn ask_if_changed<B>(request: &mut Request<B>, kept: &Reply) -> bool {
    let is_unconditional =
        request.headers().get(header::IF_NONE_MATCH).is_none_or(|own| own == "null");
    let etag = kept.response.headers().get(header::ETAG).filter(|_| is_unconditional);
    etag.map(|etag| request.headers_mut().insert(header::IF_NONE_MATCH, etag.clone())).is_some()
}

/// A reply for a caller who made no attempt.
fn copy(reply: &Reply) -> Response<Body> {
    let mut response = reply.response.clone().map(Body::from);
    response
        .headers_mut()
        .insert(header::AGE, HeaderValue::from(reply.sent.at.elapsed().as_secs()));
    let identity =
        response.extensions().get::<Receipt>().and_then(|receipt| receipt.identity.clone());
    response.extensions_mut().insert(Receipt { identity, ..Receipt::new() });
    response
}

pin_project! {
    /// The future of a call to [`Cache`].
    pub struct ResponseFuture<F> {
        #[pin]
        kind: Kind<F>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<F> {
        Direct { #[pin] response: F, errors: InnerErrors, write: Option<Write> },
        Shared { read: Pin<Box<dyn Future<Output = Outcome> + Send>> },
    }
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
        match self.project().kind.project() {
            KindProjection::Shared { read } => read.as_mut().poll(cx),
            KindProjection::Direct { response, errors, write } => {
                let result = ready!(response.poll(cx));
                drop(write.take());
                Poll::Ready(
                    result
                        .map(|response| response.map(Body::new))
                        .map_err(|error| errors.convert(error)),
                )
            }
        }
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

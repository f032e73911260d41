use crate::{Error, ErrorKind, Origin, Ticket};
use http::{Request, Uri, header};
use pin_project_lite::pin_project;
use std::{
    pin::Pin,
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// Moves the token from an admitted request's ticket to its headers.
#[derive(Clone, Debug)]
pub(super) struct Attach<S>(pub(super) S);

impl<S, B> Service<Request<B>> for Attach<S>
where
    S: Service<Request<B>>,
    S::Error: Into<BoxError>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = AttachFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx).map_err(Into::into)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let state = match authorize(&mut request) {
            Ok(()) => State::Sent { response: self.0.call(request) },
            Err(error) => State::Refused { error: Some(error) },
        };
        AttachFuture { state }
    }
}

#[inline]
fn authorize<B>(request: &mut Request<B>) -> Result<(), Error> {
    let ticket = request.extensions().get::<Ticket>().ok_or_else(no_credential)?;
    let origin = ticket.pool().environment().ok_or_else(no_credential)?.origin();
    if !origin.contains(request.uri()) {
        *request.uri_mut() = address(request.uri(), origin)?;
    }
    let ticket = request.extensions_mut().get_mut::<Ticket>();
    let token = ticket.and_then(Ticket::take_token).ok_or_else(no_credential)?;
    request.headers_mut().insert(header::AUTHORIZATION, token);
    Ok(())
}

fn address(uri: &Uri, origin: &Origin) -> Result<Uri, Error> {
    if uri.authority().is_none() && uri.path().starts_with('/') {
        return Ok(origin.resolve(uri));
    }
    let message = format!("the URI must start with `/` or `{origin}/`, or it gets no token");
    Err(Error::not_sent(ErrorKind::ForeignOrigin, message))
}

#[cold]
fn no_credential() -> Error {
    Error::misconfigured(
        "the identity has no credential, or BearerAuthLayer is stacked twice; add identities with \
         Pool::add_with_credential, and use the layer once",
    )
}

pin_project! {
    /// The part of [`BearerAuth`](super::BearerAuth)'s response future that follows admission.
    #[derive(Debug)]
    pub struct AttachFuture<F> {
        #[pin]
        state: State<F>,
    }
}

pin_project! {
    #[project = StateProj]
    #[derive(Debug)]
    enum State<F> {
        Sent { #[pin] response: F },
        Refused { error: Option<Error> },
    }
}

impl<F, T, E> Future for AttachFuture<F>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    type Output = Result<T, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProj::Sent { response } => response.poll(cx).map_err(Into::into),
            StateProj::Refused { error } => {
                Poll::Ready(Err(error.take().expect("polled after completion").into()))
            }
        }
    }
}

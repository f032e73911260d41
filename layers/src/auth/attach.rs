use crate::{Error, ErrorKind, Ticket};
use http::{Request, request::Parts};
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
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let state = match authorize(&mut head) {
            Ok(()) => State::Sent { response: self.0.call(Request::from_parts(head, body)) },
            Err(error) => State::Refused { error: Some(error) },
        };
        AttachFuture { state }
    }
}

fn authorize(head: &mut Parts) -> Result<(), Error> {
    let no_credential = || {
        Error::misconfigured(
            "the identity has no credential; add it with Pool::add_with_credential, or leave \
             BearerAuthLayer out",
        )
    };
    let ticket = head.extensions.get_mut::<Ticket>().ok_or_else(no_credential)?;
    let origin = ticket.pool().environment().ok_or_else(no_credential)?.origin();
    if head.uri.authority().is_none() && head.uri.path().starts_with('/') {
        head.uri = origin.resolve(&head.uri);
    } else if !origin.contains(&head.uri) {
        let message = format!("the URI must start with `/` or `{origin}/`, or it gets no token");
        return Err(Error::not_sent(ErrorKind::ForeignOrigin, message));
    }
    ticket.authorize(&mut head.headers).then_some(()).ok_or_else(no_credential)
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

//! Gives a request its token, if it is bound for the environment's origin.

use crate::{Error, ErrorKind, Origin, Pool, Ticket, gate::Prepare};
use http::{Request, Uri, header};

#[derive(Clone, Debug)]
pub(super) struct AttachToken;

impl Prepare for AttachToken {
    #[inline]
    fn prepare<B>(pool: &Pool, request: &mut Request<B>) -> Result<(), Error> {
        let origin = pool.environment().ok_or_else(no_credential)?.origin();
        if !origin.contains(request.uri()) {
            *request.uri_mut() = address(request.uri(), origin)?;
        }
        let token = request.extensions_mut().get_mut().and_then(Ticket::take_token);
        request.headers_mut().insert(header::AUTHORIZATION, token.ok_or_else(no_credential)?);
        Ok(())
    }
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

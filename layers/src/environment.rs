use crate::{Body, Origin, Transport};
use http::{Request, Uri};

/// A Dataverse environment: the one origin that its tokens may go to, and a way to reach it and
/// Entra that does not pass through any stack.
///
/// Token fetches, tenant discovery and the `WhoAmI` that confirms a rejection use that transport.
#[derive(Clone, Debug)]
pub struct Environment {
    origin: Origin,
    authority: Option<Origin>,
    transport: Transport,
}

impl Environment {
    /// The environment at `origin`.
    pub fn new(origin: Origin, transport: Transport) -> Self {
        Self { origin, authority: None, transport }
    }

    /// Has credentials sign in at `authority`, whatever the environment itself names.
    #[must_use]
    pub fn with_authority(self, authority: Origin) -> Self {
        Self { authority: Some(authority), ..self }
    }

    /// The authority that was set, if any.
    pub fn authority(&self) -> Option<&Origin> {
        self.authority.as_ref()
    }

    /// The scheme, host and port.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The transport for calls made on the pool's own behalf.
    pub fn transport(&self) -> &Transport {
        &self.transport
    }

    /// A `WhoAmI` request without credentials.
    #[doc(hidden)]
    pub fn who_am_i(&self) -> Request<Body> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = (self.origin).resolve(&Uri::from_static("/api/data/v9.2/WhoAmI"));
        request
    }
}

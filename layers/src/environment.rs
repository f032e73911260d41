use crate::{Body, ConfigError, Error};
use bytes::Bytes;
use http::{
    Request, Response, Uri,
    uri::{Authority, Scheme},
};
use std::{
    fmt,
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};
use tower::{BoxError, Service, ServiceExt};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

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
    pub fn who_am_i(&self) -> Request<Body> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = (self.origin).resolve(&Uri::from_static("/api/data/v9.2/WhoAmI"));
        request
    }
}

/// The scheme, host and port of a URL that is safe to send secrets to: HTTPS, or HTTP on loopback.
///
/// ```
/// # use dataverse_tower_layers::Origin;
/// let origin: Origin = "https://Contoso.crm.dynamics.com:443/api/data/v9.2/".parse()?;
/// assert_eq!(origin.to_string(), "https://contoso.crm.dynamics.com");
/// assert!("http://contoso.crm.dynamics.com".parse::<Origin>().is_err());
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Origin {
    scheme: Scheme,
    /// In lower case, and without a default port.
    authority: Authority,
}

impl Origin {
    /// The host name or address.
    pub fn host(&self) -> &str {
        self.authority.host()
    }

    /// Whether `uri` is absolute and of this origin.
    #[inline]
    pub fn contains(&self, uri: &Uri) -> bool {
        let Some(authority) = uri.authority() else {
            return false;
        };
        uri.scheme() == Some(&self.scheme)
            && (authority.as_str() == self.authority.as_str()
                || normalize(&self.scheme, authority).as_ref() == Some(&self.authority))
    }

    /// The path and query of `uri` at this origin.
    pub(crate) fn resolve(&self, uri: &Uri) -> Uri {
        let mut parts = uri.clone().into_parts();
        parts.scheme = Some(self.scheme.clone());
        parts.authority = Some(self.authority.clone());
        Uri::from_parts(parts).unwrap_or_default()
    }
}

/// `None` for an authority with a user name or a malformed port.
fn normalize(scheme: &Scheme, authority: &Authority) -> Option<Authority> {
    let default_port = if *scheme == Scheme::HTTP { 80 } else { 443 };
    let host = authority.host();
    let port = match authority.as_str().strip_prefix(host)? {
        "" => default_port,
        port => port.strip_prefix(':')?.parse::<u16>().ok()?,
    };
    let host = host.to_ascii_lowercase();
    match port == default_port {
        true => host.parse().ok(),
        false => format!("{host}:{port}").parse().ok(),
    }
}

impl std::str::FromStr for Origin {
    type Err = ConfigError;

    fn from_str(url: &str) -> Result<Self, ConfigError> {
        // The text is not echoed: a malformed connection string can put a secret in it.
        let malformed =
            || ConfigError::new("the URL must look like https://contoso.crm.dynamics.com");
        let uri: Uri = url.trim().parse().map_err(|_| malformed())?;
        let (scheme, authority) = uri.scheme().zip(uri.authority()).ok_or_else(malformed)?;
        let authority = normalize(scheme, authority).ok_or_else(malformed)?;
        let host = authority.host().trim_matches(['[', ']']);
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if *scheme != Scheme::HTTPS && !(*scheme == Scheme::HTTP && loopback) {
            return Err(ConfigError::new(
                "the URL must start with https://; plain HTTP is for loopback addresses only",
            ));
        }
        Ok(Self { scheme: scheme.clone(), authority })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority)
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Any HTTP client as one cheaply cloned type.
///
/// One that goes below the layers must not follow redirects or retry.
#[derive(Clone)]
pub struct Transport(Arc<dyn Fn(Request<Body>) -> Exchange + Send + Sync>);

type Exchange = BoxFuture<Result<Response<Body>, Error>>;

impl Transport {
    /// Wraps `service`. Each call waits for a clone of it to be ready.
    pub fn new<S, B>(service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        Self(Arc::new(move |request| exchange(service.clone(), request)))
    }

    /// For a service that is not `Sync`.
    pub(crate) fn from_unsync<S, B>(service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let service = parking_lot::Mutex::new(service);
        Self(Arc::new(move |request| exchange(service.lock().clone(), request)))
    }

    /// Calls the service.
    pub fn send(&self, request: Request<Body>) -> <Self as Service<Request<Body>>>::Future {
        (self.0)(request)
    }
}

fn exchange<S, B>(service: S, request: Request<Body>) -> Exchange
where
    S: Service<Request<Body>, Response = Response<B>, Future: Send> + Send + 'static,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let response = service.oneshot(request);
    Box::pin(async { Ok(response.await.map_err(Error::from_inner)?.map(Body::new)) })
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Body>;
    type Error = Error;
    type Future = Exchange;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Exchange {
        (self.0)(request)
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}

use crate::{Body, Error, send_watch::InnerErrors};
use bytes::Bytes;
use http::{Request, Response};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};
use tower::{BoxError, Service, ServiceExt};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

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

    /// Calls the service.
    pub fn send(&self, request: Request<Body>) -> <Self as Service<Request<Body>>>::Future {
        (self.0)(request)
    }
}

fn exchange<S, B>(mut service: S, mut request: Request<Body>) -> Exchange
where
    S: Service<Request<Body>, Response = Response<B>, Future: Send> + Send + 'static,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let errors = InnerErrors::watch::<S::Error>(request.extensions_mut());
    Box::pin(async move {
        service.ready().await.map_err(Error::from_unready)?;
        let response = service.call(request).await;
        Ok(response.map_err(|error| errors.convert(error))?.map(Body::new))
    })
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

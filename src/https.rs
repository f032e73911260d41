use crate::{ConfigError, Transport};
use http::{Uri, uri::Scheme};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt, timeout::Timeout};

/// Covers the name lookup, any proxy tunnel, and TLS.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Azure drops connections that are quiet for four minutes, and tells neither end.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// Builds the recommended [`Transport`]: hyper and rustls, with no redirects, retries or cookies.
///
/// It trusts the system's root certificates, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`, and
/// tunnels through the proxy in `HTTPS_PROXY` or `ALL_PROXY` unless `NO_PROXY` says otherwise.
///
/// It speaks HTTP/1.1, since HTTP/2 would put every request on one connection.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Https {
    extra_roots: Vec<Vec<u8>>,
}

impl Https {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also trusts the certificates in `pem`.
    pub fn trust(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.extra_roots.push(pem.into());
        self
    }

    /// Reads the root certificates and the proxy variables.
    pub fn build(self) -> Result<Transport, ConfigError> {
        // The provider is named, because rustls panics if it has to choose between two.
        let tls = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError::new(format!("TLS cannot be set up: {error}")))?
            .with_root_certificates(self.roots()?)
            .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEP_ALIVE));
        let route = Route {
            to_proxy: with_tls(&tls, tcp.clone()),
            direct: tcp,
            proxies: Arc::new(proxies()?),
        };
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(Timeout::new(with_tls(&tls, route), CONNECT_TIMEOUT).map_future(Box::pin));
        Ok(Transport::new(client))
    }

    fn roots(&self) -> Result<RootCertStore, ConfigError> {
        let mut roots = RootCertStore::empty();
        let system = rustls_native_certs::load_native_certs();
        roots.add_parsable_certificates(system.certs);
        for pem in &self.extra_roots {
            let (added, _) =
                roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
            if added == 0 {
                return Err(ConfigError::new(
                    "the root certificates to trust hold no PEM certificate",
                ));
            }
        }
        if roots.is_empty() {
            let cause =
                system.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
            return Err(ConfigError::new(format!(
                "no root certificates were found{cause}; install the system's, or set SSL_CERT_FILE"
            )));
        }
        Ok(roots)
    }
}

/// `Matcher::from_env` alone would skip a mistyped proxy, and go direct.
fn proxies() -> Result<Matcher, ConfigError> {
    for name in ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"] {
        let strict = Matcher::builder().all(std::env::var(name).unwrap_or_default()).build_strict();
        strict.map_err(|_| ConfigError::new(format!("{name} is not the URL of a proxy")))?;
    }
    Ok(Matcher::from_env())
}

fn with_tls<C>(tls: &ClientConfig, connector: C) -> HttpsConnector<C> {
    let builder = HttpsConnectorBuilder::new().with_tls_config(tls.clone());
    builder.https_or_http().enable_http1().wrap_connector(connector)
}

/// Connects straight to the host, or through a proxy.
#[derive(Clone)]
struct Route {
    direct: HttpConnector,
    to_proxy: HttpsConnector<HttpConnector>,
    proxies: Arc<Matcher>,
}

impl Service<Uri> for Route {
    type Response = MaybeHttpsStream<TokioIo<TcpStream>>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, host: Uri) -> Self::Future {
        // Plain HTTP goes to loopback or a managed identity endpoint, and a proxy could read it.
        let is_https = host.scheme() == Some(&Scheme::HTTPS);
        let Some(proxy) = self.proxies.intercept(&host).filter(|_| is_https) else {
            return Box::pin(
                self.direct
                    .clone()
                    .map_response(MaybeHttpsStream::Http)
                    .map_err(BoxError::from)
                    .oneshot(host),
            );
        };
        if !matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
            return Box::pin(async {
                Err("only http:// and https:// proxies are supported".into())
            });
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.to_proxy.clone());
        if let Some(auth) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(auth.clone());
        }
        Box::pin(tunnel.map_err(BoxError::from).oneshot(host))
    }
}

//! Serves an emulator on a loopback socket.

use crate::Emulator;
use http::{Request, Uri};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};
use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;
use tower::Service;

/// An [`Emulator`] listening on a free loopback port. Dropping it closes every connection.
#[derive(Debug)]
pub struct Server {
    site: Arc<Site>,
    address: SocketAddr,
    certificate: Option<String>,
    accepting: AbortHandle,
}

#[derive(Debug)]
struct Site {
    emulator: Emulator,
    url: String,
    connections: AtomicUsize,
    handshake_micros: AtomicU64,
}

impl Emulator {
    /// Serves plain HTTP. Azure's credentials refuse such an authority; see
    /// [`serve_https`](Self::serve_https).
    pub async fn serve_http(&self) -> io::Result<Server> {
        self.listen(None).await
    }

    /// Serves HTTPS, under a new self-signed [certificate](Server::certificate_pem).
    pub async fn serve_https(&self) -> io::Result<Server> {
        let names = ["127.0.0.1".to_owned(), "localhost".to_owned()];
        let rcgen::CertifiedKey { cert, signing_key } =
            rcgen::generate_simple_self_signed(names).map_err(io::Error::other)?;
        let key = PrivateKeyDer::Pkcs8(signing_key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config.with_no_client_auth().with_single_cert(vec![cert.der().clone()], key)
            })
            .map_err(io::Error::other)?;
        self.listen(Some((TlsAcceptor::from(Arc::new(config)), cert.pem()))).await
    }

    async fn listen(&self, tls: Option<(TlsAcceptor, String)>) -> io::Result<Server> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let (tls, certificate) = tls.unzip();
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        self.world().origins.push(url.clone());
        let site = Arc::new(Site {
            emulator: self.clone(),
            url,
            connections: AtomicUsize::new(0),
            handshake_micros: AtomicU64::new(0),
        });
        let accepting = tokio::spawn(site.clone().accept(listener, tls)).abort_handle();
        Ok(Server { site, address, certificate, accepting })
    }
}

impl Server {
    /// The URL of the environment, and of its Entra authority.
    pub fn url(&self) -> &str {
        &self.site.url
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The certificate that clients must trust. Empty for plain HTTP.
    pub fn certificate_pem(&self) -> &str {
        self.certificate.as_deref().unwrap_or_default()
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.site.connections.load(Relaxed)
    }

    /// Makes each new connection wait this long first, as a distant server's would.
    pub fn set_handshake_delay(&self, delay: Duration) {
        self.site.handshake_micros.store(delay.as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Site {
    async fn accept(self: Arc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    self.connections.fetch_add(1, Relaxed);
                    connections.spawn(self.clone().greet(socket, tls.clone()));
                }
                // Out of file descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
            while connections.try_join_next().is_some() {}
        }
    }

    async fn greet(self: Arc<Self>, socket: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let delay = Duration::from_micros(self.handshake_micros.load(Relaxed));
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        match tls {
            Some(tls) => self.converse(tls.accept(socket).await?).await,
            None => self.converse(socket).await,
        }
    }

    async fn converse(&self, socket: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let service = service_fn(|mut request: Request<Incoming>| {
            let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
            if let Ok(absolute) = Uri::try_from(format!("{}{path}", self.url)) {
                *request.uri_mut() = absolute;
            }
            self.emulator.clone().call(request)
        });
        let connection = http1::Builder::new().serve_connection(TokioIo::new(socket), service);
        connection.await.map_err(io::Error::other)
    }
}

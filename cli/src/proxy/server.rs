//! Accepts connections, with or without TLS.

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::{GracefulShutdown, Watcher},
    service::TowerToHyperService,
};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use std::{net::SocketAddr, path::Path, pin::pin, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, lookup_host},
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tower::BoxError;

const HANDSHAKE: Duration = Duration::from_secs(10);

/// Off loopback, a connection that sends no request for this long is closed.
const IDLE: Duration = Duration::from_secs(120);

/// A caller that reads nothing for this long is cut off, since its reply holds a slot.
const STALL: Duration = Duration::from_secs(60);

/// For each connection. A head, with its URL of up to 32,768 characters, must fit.
const BUFFER: usize = 96 * 1024;
const BACKLOG: u32 = 4096;

pub(super) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl Server {
    /// `tls` is the certificate's file and the key's.
    pub(super) async fn bind(listen: &str, tls: Option<(&Path, &Path)>) -> Result<Self, BoxError> {
        let tls = tls.map(|(certificate, key)| acceptor(certificate, key)).transpose()?;
        let address =
            lookup_host(listen).await.ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        let address = address
            .ok_or_else(|| format!("--listen {listen}: give an address such as 127.0.0.1:8080"))?;
        if tls.is_none() && !address.ip().is_loopback() {
            return Err(format!("{address} is not a loopback address, so it needs TLS; give --tls-cert and --tls-key").into());
        }
        let listener =
            listen_on(address).map_err(|error| format!("cannot listen on {address}: {error}"))?;
        Ok(Self { address: listener.local_addr()?, listener, tls })
    }

    pub(super) fn url(&self) -> String {
        format!("{}://{}", if self.has_tls() { "https" } else { "http" }, self.address)
    }

    pub(super) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(super) fn is_on_loopback(&self) -> bool {
        self.address.ip().is_loopback()
    }

    /// Returns the connections that are still open.
    pub(super) async fn serve_until(
        self,
        routes: Router,
        stop: impl Future<Output = ()>,
    ) -> GracefulShutdown {
        let (connections, mut stop, mut http) =
            (GracefulShutdown::new(), pin!(stop), http1::Builder::new());
        http.max_buf_size(BUFFER);
        if !self.is_on_loopback() {
            http.timer(TokioTimer::new()).header_read_timeout(IDLE);
        }
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                () = &mut stop => return connections,
            };
            let stream = match accepted {
                Ok((stream, _)) => stream,
                // Such as too many open files, which passes.
                Err(error) => {
                    tracing::warn!(%error, "a connection could not be accepted");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let _ = stream.set_nodelay(true);
            let connection = Connection {
                http: http.clone(),
                routes: routes.clone(),
                watcher: connections.watcher(),
            };
            match self.tls.clone() {
                None => tokio::spawn(connection.serve(stream)),
                Some(tls) => tokio::spawn(async move {
                    if let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(stream)).await {
                        connection.serve(stream).await;
                    }
                }),
            };
        }
    }
}

struct Connection {
    http: http1::Builder,
    routes: Router,
    watcher: Watcher,
}

impl Connection {
    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(STALL));
        let connection = self.http.serve_connection(
            TokioIo::new(Box::pin(stream)),
            TowerToHyperService::new(self.routes),
        );
        if let Err(error) = self.watcher.watch(connection).await {
            tracing::debug!(%error, "a connection ended");
        }
    }
}

fn listen_on(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, BoxError> {
    let chain =
        CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.map_err(|error| format!("--tls-cert {}: {error}", certificate.display()))?;
    let private = PrivateKeyDer::from_pem_file(key)
        .map_err(|error| format!("--tls-key {}: {error}", key.display()))?;
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, private)
        .map_err(|error| format!("--tls-cert and --tls-key cannot be used together: {error}"))?;
    Ok(Arc::new(config).into())
}

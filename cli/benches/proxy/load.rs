//! Callers that each keep one connection busy.

use crate::support::KEY;
use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use std::time::Duration;
use tokio::{net::TcpStream, time::Instant};

pub(crate) struct Caller {
    host: String,
    token: String,
    connection: SendRequest<Full<Bytes>>,
}

impl Caller {
    pub(crate) async fn connect(url: &str, token: Option<&str>) -> Self {
        let host = url.trim_start_matches("http://").to_owned();
        let stream = TcpStream::connect(&host).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (connection, driver) = handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(driver);
        Self { host, token: format!("Bearer {}", token.unwrap_or(KEY)), connection }
    }

    /// Returns the length of the response's body. Without a body of its own, the request is a read.
    pub(crate) async fn send(&mut self, path: &str, body: Option<(&str, Bytes)>) -> usize {
        let request =
            Request::get(path).header("host", &self.host).header("authorization", &self.token);
        let request = match body {
            Some((content_type, body)) => {
                request.method("PATCH").header("content-type", content_type).body(body.into())
            }
            None => request.body(Full::default()),
        };
        self.connection.ready().await.unwrap();
        let mut response = self.connection.send_request(request.unwrap()).await.unwrap();
        assert!(response.status().is_success(), "{}", response.status());
        let mut length = 0;
        while let Some(frame) = response.frame().await {
            length += frame.unwrap().data_ref().map_or(0, Bytes::len);
        }
        length
    }
}

/// Returns the requests a second, and their median latency in milliseconds.
pub(crate) async fn read(
    url: &str,
    token: Option<&str>,
    path: &str,
    callers: usize,
    time: Duration,
) -> (f64, f64) {
    let callers = join_all((0..callers).map(|_| Caller::connect(url, token))).await;
    let started = Instant::now();
    let call = async |mut caller: Caller| {
        let mut latencies = Vec::new();
        while started.elapsed() < time {
            let sent = Instant::now();
            caller.send(path, None).await;
            latencies.push(sent.elapsed());
        }
        latencies
    };
    let mut latencies = join_all(callers.into_iter().map(call)).await.concat();
    let (count, seconds) = (latencies.len(), started.elapsed().as_secs_f64());
    (count as f64 / seconds, latencies.select_nth_unstable(count / 2).1.as_secs_f64() * 1000.0)
}

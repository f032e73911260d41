//! Classifies a result, reading as little of its body as that takes and then putting it back.

use super::{Classify, Reply, Verdict, describe_foreign};
use crate::{Body, Delivery, Error, ErrorKind};
use bytes::Bytes;
use flate2::read::{GzDecoder, ZlibDecoder};
use http::{HeaderMap, Response, header};
use std::{error::Error as _, io::Read, time::Duration};

const PREFIX: usize = 64 * 1024;

/// A pause is published only after the peek, so a body that stalls is judged by what has come.
const PEEK_TIMEOUT: Duration = Duration::from_secs(5);

/// A result and what it means. The verdict is `None` if a layer refused the request.
pub(crate) type Classified = (Result<Response<Body>, Error>, Option<Verdict>);

/// The verdict on a response that is a success or a redirect, unless that is a failure after all.
pub(crate) fn by_head<B>(
    response: &Response<B>,
    path: &str,
    classifier: &dyn Classify,
) -> Option<Verdict> {
    let verdict = || classifier.response(&Reply::new(path, response, &[]));
    (response.status().as_u16() < 400).then(verdict).filter(|verdict| *verdict != Verdict::Failed)
}

/// Classifies any result. Only a response with a status of failure makes it wait.
pub(crate) async fn in_full(
    result: Result<Response<Body>, Error>,
    path: &str,
    classifier: &dyn Classify,
) -> Classified {
    let mut response = match result {
        Ok(response) => response,
        Err(error) => return of_error(error, classifier),
    };
    let mut body = Bytes::new();
    if response.status().as_u16() >= 400 {
        body = decode(&peek(response.body_mut()).await, response.headers(), PREFIX);
    }
    let verdict = classifier.response(&Reply::new(path, &response, &body));
    // Passed on, its status would tell the caller that the request had succeeded.
    if verdict == Verdict::Failed && response.status().is_success() {
        let message = describe_foreign(response.status(), response.headers());
        return (Err(Error::unknown(ErrorKind::ForeignReply, message)), Some(verdict));
    }
    (Ok(response), Some(verdict))
}

fn of_error(error: Error, classifier: &dyn Classify) -> Classified {
    let was_not_sent = || error.source().is_some_and(|error| classifier.was_not_sent(error));
    match (error.kind(), error.delivery()) {
        (ErrorKind::Connect, Delivery::NotSent) => (Err(error), Some(Verdict::Unreachable)),
        (_, Delivery::NotSent) => (Err(error), None),
        _ if was_not_sent() => (Err(Error::connect(error)), Some(Verdict::Unreachable)),
        _ => (Err(error), Some(Verdict::Failed)),
    }
}

async fn peek(body: &mut Body) -> Bytes {
    let _ = tokio::time::timeout(PEEK_TIMEOUT, body.buffer(PREFIX)).await;
    let read = body.buffer(0).await;
    read.slice(..read.len().min(PREFIX))
}

/// Up to `limit` bytes of what `prefix` decompresses to.
pub(super) fn decode(prefix: &Bytes, headers: &HeaderMap, limit: usize) -> Bytes {
    let encoding = headers.get(header::CONTENT_ENCODING).map(|value| value.as_bytes());
    let decoder: Box<dyn Read> = match encoding {
        Some(name) if name.eq_ignore_ascii_case(b"gzip") => Box::new(GzDecoder::new(&**prefix)),
        Some(name) if name.eq_ignore_ascii_case(b"deflate") => {
            Box::new(ZlibDecoder::new(&**prefix))
        }
        _ => return prefix.clone(),
    };
    let mut text = Vec::new();
    // A prefix ends in the middle of the stream; what came before that is what is wanted.
    let _ = decoder.take(limit as u64).read_to_end(&mut text);
    text.into()
}

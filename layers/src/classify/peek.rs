//! Classifies a result, reading as little of its body as that takes and then putting it back.

use super::{Classify, Reply, Verdict, describe_foreign};
use crate::{Body, Error, ErrorKind, transport::BoxFuture};
use bytes::Bytes;
use flate2::read::{GzDecoder, ZlibDecoder};
use http::{HeaderMap, Response, header};
use std::{io::Read, sync::Arc, time::Duration};

const PREFIX: usize = 64 * 1024;

/// A pause is published only after the peek, so a body that stalls is judged by what has come.
const PATIENCE: Duration = Duration::from_secs(5);

/// A result and what it means. The verdict is `None` if a layer refused the request.
pub(crate) type Classified = (Result<Response<Body>, Error>, Option<Verdict>);

/// The verdict on a response that needs no look at its body, which is nearly every one.
#[inline]
pub(crate) fn at_a_glance(
    result: &Result<Response<Body>, Error>,
    path: &str,
    classifier: &dyn Classify,
) -> Option<Verdict> {
    let response = result.as_ref().ok().filter(|response| response.status().as_u16() < 400)?;
    Some(by_head(response, path, classifier)).filter(|verdict| *verdict != Verdict::Failed)
}

#[inline]
pub(crate) fn by_head(response: &Response<Body>, path: &str, classifier: &dyn Classify) -> Verdict {
    judge(response, &[], path, classifier)
}

/// Classifies any result.
#[cold]
pub(crate) fn in_full(
    result: Result<Response<Body>, Error>,
    path: &str,
    classifier: &Arc<dyn Classify>,
) -> BoxFuture<Classified> {
    let (path, classifier) = (path.to_owned(), classifier.clone());
    Box::pin(async move {
        if let Some(verdict) = at_a_glance(&result, &path, &*classifier) {
            return (result, Some(verdict));
        }
        match result {
            // Passed on, its status would tell the caller that the request had succeeded.
            Ok(response) if response.status().is_success() => {
                let message = describe_foreign(response.status(), response.headers());
                (Err(Error::unknown(ErrorKind::ForeignReply, message)), Some(Verdict::Failed))
            }
            Ok(mut response) => {
                let prefix = peek(response.body_mut()).await;
                let verdict = judge(
                    &response,
                    &decode(&prefix, response.headers(), PREFIX),
                    &path,
                    &*classifier,
                );
                (Ok(response), Some(verdict))
            }
            Err(error) => {
                let (error, verdict) = Verdict::of_error(error, &*classifier);
                (Err(error), verdict)
            }
        }
    })
}

#[inline]
fn judge(response: &Response<Body>, body: &[u8], path: &str, classifier: &dyn Classify) -> Verdict {
    classifier.response(&Reply::new(path, response, body))
}

async fn peek(body: &mut Body) -> Bytes {
    let _ = tokio::time::timeout(PATIENCE, body.buffer(PREFIX)).await;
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

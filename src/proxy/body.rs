//! Passes a message's body through a [`LinkRewriter`].

use super::links::{LinkRewriter, Origins};
use crate::{Body, Error};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, header};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

/// A body of up to this many bytes is read whole, so that it keeps a length and can go in a batch.
const SMALL: u64 = 64 * 1024;

/// Enough for the reply to a batch of 1,000 writes that return their rows.
const READ_AHEAD: usize = 8 * 1024 * 1024;

pub(super) async fn rewrite(
    headers: &mut HeaderMap,
    body: Body,
    origins: &Origins,
) -> Result<Body, Error> {
    let is_plain = !headers.contains_key(header::CONTENT_ENCODING)
        && !headers.contains_key(header::CONTENT_RANGE);
    let content_type =
        headers.get(header::CONTENT_TYPE).filter(|_| is_plain && !body.is_end_stream());
    let Some(mut links) = content_type.and_then(|name| LinkRewriter::of(name.as_bytes(), origins))
    else {
        return Ok(body);
    };
    headers.remove(header::CONTENT_LENGTH);
    if body.size_hint().upper().is_none_or(|bytes| bytes > SMALL) {
        return Ok(Body::new(Rewritten { body, links: Some(links) }));
    }
    let mut out = Vec::new();
    links.push(&body.bytes().await?, &mut out);
    links.finish(&mut out);
    Ok(out.into())
}

/// Reads the start of a reply, so that a failure there can still be answered with an error.
pub(super) async fn read_ahead(mut body: Body) -> Result<Body, Error> {
    if body.as_bytes().is_some() {
        return Ok(body);
    }
    let mut start = Vec::new();
    while start.len() < READ_AHEAD {
        let Some(frame) = body.frame().await else { return Ok(start.into()) };
        start.extend(frame?.data_ref().map_or(&[][..], |data| data));
    }
    let start = stream::iter([Ok(Frame::data(start.into()))]);
    Ok(Body::new(StreamBody::new(start.chain(BodyStream::new(body)))))
}

struct Rewritten {
    body: Body,
    /// `None` once the body has ended.
    links: Option<LinkRewriter>,
}

impl http_body::Body for Rewritten {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let (this, mut out) = (self.get_mut(), Vec::new());
        while let Some(links) = this.links.as_mut().filter(|_| out.is_empty()) {
            match ready!(Pin::new(&mut this.body).poll_frame(cx)).transpose()?.map(Frame::into_data)
            {
                Some(Ok(data)) => links.push(&data, &mut out),
                Some(Err(_)) => {}
                None => this.links.take().into_iter().for_each(|links| links.finish(&mut out)),
            }
        }
        Poll::Ready((!out.is_empty()).then(|| Ok(Frame::data(out.into()))))
    }
}

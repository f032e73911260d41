//! Passes a message's body through a [`LinkRewriter`].

use super::links::{LinkRewriter, Origins};
use crate::{Body, Error};
use bytes::Bytes;
use http::{HeaderMap, header};
use http_body::{Body as _, Frame};
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

/// A body of up to this many bytes is read whole, so that it keeps a length and can go in a batch.
const SMALL: u64 = 64 * 1024;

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

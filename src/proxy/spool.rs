//! Reads a whole body before any of it is passed on: so that a reply which breaks off can still be
//! answered with an error, and so that a body whose links have been rewritten has a length again.

use crate::{Body, Error};
use futures_util::TryStreamExt;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::{
    fs::File,
    io::{AsyncSeekExt, AsyncWriteExt},
};
use tokio_util::io::ReaderStream;
use tower::BoxError;

const PIECE: usize = 256 * 1024;

/// Returns the body and its length. Past `in_memory` bytes it waits in a file.
pub(super) async fn spool(mut body: Body, in_memory: usize) -> Result<(Body, u64), Error> {
    if let Some(length) = body.as_bytes().map(|bytes| bytes.len() as u64) {
        return Ok((body, length));
    }
    let whole = |bytes: Vec<u8>| {
        let length = bytes.len() as u64;
        Ok((bytes.into(), length))
    };
    let mut start = Vec::new();
    while start.len() < in_memory {
        let Some(frame) = body.frame().await else { return whole(start) };
        start.extend(frame?.data_ref().map_or(&[][..], |data| data));
    }
    match tempfile::tempfile() {
        Ok(file) => Ok(through_file(file.into(), start, body).await?),
        // As on a read-only file system. A write may have run, so its reply must not be lost.
        Err(_) => whole([&start[..], &body.bytes().await?].concat()),
    }
}

/// The file has no name, so only this process can read it, and it goes with the body.
async fn through_file(
    mut file: File,
    start: Vec<u8>,
    mut rest: Body,
) -> Result<(Body, u64), BoxError> {
    file.write_all(&start).await?;
    drop(start);
    while let Some(frame) = rest.frame().await {
        file.write_all(frame?.data_ref().map_or(&[][..], |data| data)).await?;
    }
    file.flush().await?;
    let length = file.stream_position().await?;
    file.rewind().await?;
    let frames = ReaderStream::with_capacity(file, PIECE).map_ok(Frame::data);
    Ok((Body::new(StreamBody::new(frames)), length))
}

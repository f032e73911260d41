//! Reads a whole reply before any of it is passed on, so that one that breaks off can still be
//! answered with an error.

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

/// Enough for the reply to a batch of 1,000 writes that return their rows.
const IN_MEMORY: usize = 8 * 1024 * 1024;

const PIECE: usize = 256 * 1024;

pub(super) async fn spool(mut body: Body) -> Result<Body, Error> {
    if body.as_bytes().is_some() {
        return Ok(body);
    }
    let mut start = Vec::new();
    while start.len() < IN_MEMORY {
        let Some(frame) = body.frame().await else { return Ok(start.into()) };
        start.extend(frame?.data_ref().map_or(&[][..], |data| data));
    }
    match tempfile::tempfile() {
        Ok(file) => Ok(through_file(file.into(), start, body).await?),
        // As on a read-only file system. The write has run, so its reply must not be lost.
        Err(_) => Ok([&start[..], &body.bytes().await?].concat().into()),
    }
}

/// The file has no name, so only this process can read it, and it goes with the body.
async fn through_file(mut file: File, start: Vec<u8>, mut rest: Body) -> Result<Body, BoxError> {
    file.write_all(&start).await?;
    drop(start);
    while let Some(frame) = rest.frame().await {
        file.write_all(frame?.data_ref().map_or(&[][..], |data| data)).await?;
    }
    file.flush().await?;
    file.rewind().await?;
    Ok(Body::new(StreamBody::new(ReaderStream::with_capacity(file, PIECE).map_ok(Frame::data))))
}

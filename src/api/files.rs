//! Uploads to file columns and downloads from them, in chunks.

use super::{
    Call, Client, Error, ErrorKind, Key,
    pages::{below_root, pin_to_receiver},
    url::{self, Target},
};
use crate::Idempotent;
use bytes::{Bytes, BytesMut};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{Method, Response, StatusCode};
use serde_json::Value;
use std::{
    fmt,
    pin::{Pin, pin},
    task::{Context, Poll},
};
use tower::BoxError;

/// What Dataverse asks for. A file of up to this size goes in one request.
const CHUNK_SIZE: usize = 4 * 1024 * 1024;

/// A file that is being read from a column: a stream of its bytes, which ends after an error.
#[must_use = "streams do nothing unless polled"]
pub struct Download {
    name: String,
    size: u64,
    chunks: BoxStream<'static, Result<Bytes, Error>>,
}

impl Client {
    /// Stores a file of `size` bytes in a file or image column, in place of any other.
    ///
    /// A large file goes in chunks, all as one identity, and appears only with its last. If
    /// `content` fails, or is not of that size, the column keeps what it had.
    pub async fn upload<E: Into<BoxError>>(
        &self,
        (table, key): (&str, impl Into<Key>),
        column: &str,
        file_name: &str,
        size: u64,
        content: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), Error> {
        let target =
            self.column_of(table, key.into(), column).await?.option("x-ms-file-name", file_name);
        let mut content =
            Chunks { content: pin!(content.fuse()), held: BytesMut::new(), left: size };
        let patch = |client: &Client, target, body| {
            let call = Call::new(client, "upload", Method::PATCH, target).with_body(Ok(body));
            call.header("content-type", "application/octet-stream")
        };
        if size <= CHUNK_SIZE as u64 {
            return patch(self, target, content.next(CHUNK_SIZE).await?).await.map(drop);
        }
        let start = patch(self, target, Bytes::new()).header("x-ms-transfer-mode", "chunked");
        let started = start.extension(Idempotent).await.map_err(Error::before_sending)?;
        let no_session = || Error::new(ErrorKind::NotRun, "the server did not start an upload");
        let session = below_root(header(&started, "location").ok_or_else(no_session)?);
        let chunk_size = header(&started, "x-ms-chunk-size").and_then(|size| size.parse().ok());
        let chunk_size =
            chunk_size.filter(|size| (1..=CHUNK_SIZE).contains(size)).unwrap_or(CHUNK_SIZE);
        let client = self.pinned_as(&started);
        while content.left > 0 {
            let first = size - content.left;
            let chunk = content.next(chunk_size).await?;
            let range = format!("bytes {first}-{}/{size}", size - content.left - 1);
            let call = patch(&client, session.clone(), chunk).header("content-range", &range);
            // Only the last chunk changes the row, and it ends the session.
            match content.left {
                0 => call.await?,
                _ => call.extension(Idempotent).await.map_err(Error::before_sending)?,
            };
        }
        Ok(())
    }

    /// Reads the file in a column, or an image at its full size. `None` if the column is empty.
    ///
    /// A large file comes in chunks, all as one identity. If it is replaced meanwhile, the stream
    /// ends with an error.
    pub async fn download(
        &self,
        (table, key): (&str, impl Into<Key>),
        column: &str,
    ) -> Result<Option<Download>, Error> {
        let client = self.scoped(super::Options::forbid_cache);
        let target = client.column_of(table, key.into(), column).await?;
        let version = client.file_version(target.clone()).await?;
        if version.is_null() {
            return Ok(None);
        }
        let first = client.file_chunk(target.clone(), 0).await?;
        let size = header(&first, "x-ms-file-size").and_then(|size| size.parse().ok());
        let size =
            size.ok_or_else(|| Error::unreadable("the file came without its size", &first, None))?;
        let name = header(&first, "x-ms-file-name").unwrap_or_default();
        // Only a name that is not ASCII comes encoded.
        let decoded = percent_encoding::percent_decode_str(name).decode_utf8().unwrap_or_default();
        let name = if decoded.is_ascii() { name } else { &decoded }.to_owned();

        let (client, first) = (client.pinned_as(&first), first.into_body());
        let rest = stream::try_unfold(first.len() as u64, move |offset| {
            let (client, target, version) = (client.clone(), target.clone(), version.clone());
            async move {
                if offset >= size {
                    return Ok(None);
                }
                let chunk = client.file_chunk(target.clone(), offset).await?;
                let end = offset + chunk.body().len() as u64;
                let fits = chunk.status() == StatusCode::PARTIAL_CONTENT
                    && (offset + 1..=size).contains(&end);
                if !fits || end == size && client.file_version(target).await? != version {
                    return Err(Error::unreadable(
                        "the file changed while it was read",
                        &chunk,
                        None,
                    ));
                }
                Ok(Some((chunk.into_body(), end)))
            }
        });
        Ok(Some(Download { name, size, chunks: stream::iter([Ok(first)]).chain(rest).boxed() }))
    }

    async fn column_of(&self, table: &str, key: Key, column: &str) -> Result<Target, Error> {
        let column = url::name("a column", column)?;
        Ok(Target::new(Ok(format!("{}/{column}", self.reference(table, key).await?))))
    }

    /// The column's own value: a file's id, or an image's thumbnail.
    async fn file_version(&self, column: Target) -> Result<Value, Error> {
        let path = column.finish()?;
        let (row, column) = path.rsplit_once('/').unwrap_or_default();
        let call = Call::new(self, "download", Method::GET, Target::new(Ok(row.to_owned())));
        Ok(call.select([column]).reading(super::call::json::<Value>).await?[column].clone())
    }

    async fn file_chunk(&self, column: Target, offset: u64) -> Result<Response<Bytes>, Error> {
        let target = column.then(Ok("/$value")).option("size", "full");
        // A range is of the plain bytes.
        let call = || {
            Call::new(self, "download", Method::GET, target.clone())
                .header("accept-encoding", "identity")
        };
        let range = format!("bytes={offset}-{}", offset + CHUNK_SIZE as u64 - 1);
        match call().header("range", &range).await {
            // An empty file has no range.
            Err(error)
                if offset == 0 && error.status() == Some(StatusCode::RANGE_NOT_SATISFIABLE) =>
            {
                call().await
            }
            result => result,
        }
    }

    /// This client, kept to the identity that got `response`.
    fn pinned_as(&self, response: &Response<Bytes>) -> Self {
        pin_to_receiver(response).map_or_else(|| self.clone(), |pin| self.extension(pin))
    }
}

fn header<'a>(response: &'a Response<Bytes>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Cuts the content of an upload into chunks, and holds it to its size.
struct Chunks<S> {
    content: S,
    held: BytesMut,
    left: u64,
}

impl<S: Stream<Item = Result<Bytes, E>> + Unpin, E: Into<BoxError>> Chunks<S> {
    async fn next(&mut self, most: usize) -> Result<Bytes, Error> {
        let size = self.left.min(most as u64) as usize;
        self.left -= size as u64;
        // One byte more than the last chunk, to see that the content ends there.
        while self.held.len() < size + usize::from(self.left == 0) {
            let failed =
                |error: E| Error::invalid(format!("the file could not be read: {}", error.into()));
            let Some(more) = self.content.try_next().await.map_err(failed)? else { break };
            self.held.extend_from_slice(&more);
        }
        if self.held.len() < size || self.left == 0 && self.held.len() > size {
            return Err(Error::invalid("the file is not of the size that was given"));
        }
        Ok(self.held.split_to(size).freeze())
    }
}

impl Download {
    /// The name that the file was stored under. It is the uploader's text, so do not use it as a path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Stream for Download {
    type Item = Result<Bytes, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Download").field("size", &self.size).finish_non_exhaustive()
    }
}

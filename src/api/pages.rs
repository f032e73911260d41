//! Follows the pages of a query.

use super::{
    Call, Checkpoint, Client, Error, ErrorKind, Options,
    call::json,
    checkpoint::{PagePosition, Position, RowMark},
    exchange::longest_wait,
    url::Target,
};
use crate::{Backoff, Pinned, Receipt};
use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use http::{Method, Response};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
    vec,
};
use uuid::Uuid;

pub(super) const LARGEST_PAGE: usize = 5000;

/// A query with a `top` gets one page and no link to more, and an elastic table's page holds 500.
pub(super) const LARGEST_TOP: usize = 500;

/// How often a long read asks again for a page. The waits between span about five minutes.
const MAX_REPEATS: u32 = 10;

#[derive(Deserialize)]
pub(super) struct Page<T> {
    pub(super) value: Vec<T>,
    #[serde(rename = "@odata.nextLink")]
    pub(super) next_link: Option<String>,
    #[serde(rename = "@odata.deltaLink")]
    pub(super) delta_link: Option<String>,
    #[serde(rename = "@Microsoft.Dynamics.CRM.morerecords", default)]
    pub(super) has_more: bool,
    #[serde(rename = "@Microsoft.Dynamics.CRM.fetchxmlpagingcookie")]
    pub(super) cookie: Option<String>,
}

/// The rows of a page that has been read before, as text.
pub(super) fn raw_rows(body: &[u8]) -> Vec<&RawValue> {
    serde_json::from_slice::<Page<_>>(body).map(|page| page.value).unwrap_or_default()
}

/// How a query's pages are fetched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Paging {
    /// As one identity, since another might see other rows.
    Pinned,
    /// As any identity, and again after a failure that may pass, since much would be lost.
    Persistent,
}

/// Reads one page.
pub(super) async fn fetch(
    client: &Client,
    target: Target,
    options: &Options,
    paging: Paging,
) -> Result<Response<Bytes>, Error> {
    let (mut repeats, mut slept) = (0, Duration::ZERO);
    loop {
        let call = Call::new(client, "query", Method::GET, target.clone()).under(options);
        let error = match call.await {
            // A body can be cut short without an error of the transport.
            Ok(response) if !response.body().trim_ascii_end().ends_with(b"}") => {
                Error::unreadable("the answer is not JSON, or was cut off", &response, None)
            }
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        let wait = Backoff::THROTTLE.delay(repeats).max(error.retry_after().unwrap_or_default());
        if paging == Paging::Pinned
            || repeats == MAX_REPEATS
            || !error.is_passing_for_read()
            || wait > longest_wait(&options.extensions, slept)
        {
            return Err(error);
        }
        (repeats, slept) = (repeats + 1, slept + wait);
        tokio::time::sleep(wait).await;
    }
}

/// The pages of a query in turn, each with its text. `next` says where the page after the given one
/// is, if there is one.
pub(super) fn pages<T: DeserializeOwned + Send + 'static>(
    client: Client,
    options: Options,
    paging: Paging,
    first: Target,
    next: impl FnMut(&Page<T>) -> Option<Target> + Send + 'static,
) -> BoxStream<'static, Result<(Page<T>, Bytes), Error>> {
    let state = (Some(first), options, next, None);
    let pages = stream::try_unfold(state, move |(target, mut options, mut next, last_mark)| {
        let client = client.clone();
        async move {
            let Some(target) = target else { return Ok(None) };
            let response = fetch(&client, target, &options, paging).await?;
            if let Some(pin) = pin_to_receiver(&response).filter(|_| paging == Paging::Pinned) {
                options.extensions.insert(pin);
            }
            let page: Page<T> = json(&response)?;
            let mark = page.next_link.clone().or_else(|| page.cookie.clone());
            let target = next(&page);
            if target.is_some() && mark.is_some() && mark == last_mark {
                return Err(repeated_page());
            }
            Ok(Some(((page, response.into_body()), (target, options, next, mark))))
        }
    });
    pages.boxed()
}

/// Keeps later calls to the identity that got `response`, if the stack names one.
pub(super) fn pin_to_receiver(response: &Response<Bytes>) -> Option<Pinned> {
    response.extensions().get().and_then(Receipt::identity).map(Pinned::to)
}

pub(super) fn repeated_page() -> Error {
    Error::new(
        ErrorKind::Unreadable,
        "the server gave the same page again, so the rest cannot be read",
    )
}

/// The link is used as it is, but at the client's own origin, whatever host it names.
pub(super) fn below_root(link: &str) -> Target {
    let rest = link.split_once("/api/data/").and_then(|(_, rest)| rest.split_once('/'));
    let foreign =
        || Error::new(ErrorKind::Unreadable, "the link to the next page is not the Web API's");
    Target::new(rest.map(|(_version, rest)| rest.to_owned()).ok_or_else(foreign))
}

pub(super) fn follow_link<T>(page: &Page<T>) -> Option<Target> {
    page.next_link.as_deref().map(below_root)
}

/// The rows of a query. A page is fetched when the one before it is used up, and the stream ends
/// after an error.
///
/// All pages are read as one identity, since another might see other rows.
#[must_use = "streams do nothing unless polled"]
pub struct Rows<T> {
    pages: BoxStream<'static, Result<(Page<T>, Bytes), Error>>,
    /// Of the query, if it is one that can be resumed.
    fingerprint: Option<Uuid>,
    /// At the start of the current page. `None` after the last.
    position: Option<PagePosition>,
    current: Option<Current<T>>,
    limit: usize,
}

/// A page of which some rows are left.
struct Current<T> {
    rows: vec::IntoIter<T>,
    body: Bytes,
    /// How many have been given or skipped.
    passed: usize,
    /// Of each row, if some are to be skipped.
    marks: Vec<RowMark>,
    next_link: Option<String>,
}

impl<T> Rows<T> {
    pub(super) fn new(
        pages: BoxStream<'static, Result<(Page<T>, Bytes), Error>>,
        limit: Option<usize>,
    ) -> Self {
        let (position, limit) = (Some(PagePosition::default()), limit.unwrap_or(usize::MAX));
        Self { pages, fingerprint: None, position, current: None, limit }
    }

    /// `pages` must start at `position`.
    pub(super) fn resumable(self, fingerprint: Uuid, position: Option<PagePosition>) -> Self {
        Self { fingerprint: Some(fingerprint), position, ..self }
    }

    /// Where it has got to, also after an error. From there, [`Query::resume`](super::Query::resume)
    /// gives the rows that this has not. `None` for FetchXML.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        Some(Checkpoint::new(self.fingerprint?, self.position()))
    }

    pub(super) fn position(&self) -> Position {
        let Some(mut position) = self.position.clone().filter(|at| at.count < self.limit) else {
            return Position::End;
        };
        if let Some(Current { body, passed, .. }) = &self.current {
            position
                .given
                .extend(raw_rows(body).iter().take(*passed).map(|row| RowMark::of(row.get())));
        }
        Position::Page(position)
    }

    /// The next row of the current page that has not been given before.
    fn take_row(&mut self) -> Option<T> {
        loop {
            let (current, position) = self.current.as_mut().zip(self.position.as_mut())?;
            let (row, mark) = (current.rows.next(), current.marks.get(current.passed));
            let known = mark.and_then(|mark| position.given.iter().position(|given| given == mark));
            let row = row.filter(|_| known.map(|at| position.given.swap_remove(at)).is_none());
            current.passed += 1;
            position.count += usize::from(row.is_some());
            if current.rows.len() == 0 {
                position.link = self.current.take().and_then(|page| page.next_link);
                // FetchXML has no links, and so ends only when its pages do.
                self.position.take_if(|at| at.link.is_none() && self.fingerprint.is_some());
            }
            if row.is_some() {
                return row;
            }
        }
    }
}

// No row is ever pinned.
impl<T> Unpin for Rows<T> {}

impl<T> Stream for Rows<T> {
    type Item = Result<T, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while this.position.as_ref().is_some_and(|at| at.count < this.limit) {
            if let Some(row) = this.take_row() {
                return Poll::Ready(Some(Ok(row)));
            }
            let Some(position) = &this.position else { break };
            let Some((page, body)) = ready!(this.pages.poll_next_unpin(cx)).transpose()? else {
                break;
            };
            let marks = match position.given.is_empty() {
                true => Vec::new(),
                false => raw_rows(&body).iter().map(|row| RowMark::of(row.get())).collect(),
            };
            let Page { value, next_link, .. } = page;
            this.current =
                Some(Current { rows: value.into_iter(), body, passed: 0, marks, next_link });
        }
        Poll::Ready(None)
    }
}

impl<T> fmt::Debug for Rows<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").finish_non_exhaustive()
    }
}

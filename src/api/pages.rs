//! Follows the pages of a query.

use super::{Call, Client, Error, Options, call::json, url::Target};
use crate::{Pinned, Receipt};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::Method;
use serde::{Deserialize, de::DeserializeOwned};
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

pub(super) const LARGEST_PAGE: usize = 5000;

/// A query with a `top` gets one page and no link to more, and an elastic table's page holds 500.
pub(super) const LARGEST_TOP: usize = 500;

/// The rows of a query. A page is fetched when the one before it is used up, and the stream ends
/// after an error.
///
/// All pages are read as one identity, since another might see other rows.
#[must_use = "streams do nothing unless polled"]
pub struct Rows<T>(BoxStream<'static, Result<T, Error>>);

#[derive(Deserialize)]
pub(super) struct Page<T> {
    value: Vec<T>,
    #[serde(rename = "@odata.nextLink")]
    pub(super) next_link: Option<String>,
    #[serde(rename = "@Microsoft.Dynamics.CRM.morerecords", default)]
    pub(super) has_more: bool,
    #[serde(rename = "@Microsoft.Dynamics.CRM.fetchxmlpagingcookie")]
    pub(super) cookie: Option<String>,
}

impl<T: DeserializeOwned + Send + 'static> Rows<T> {
    /// `next` says where the page after the given one is, if there is one.
    pub(super) fn new(
        client: Client,
        options: Options,
        first: Target,
        next: impl FnMut(&Page<T>) -> Option<Target> + Send + 'static,
    ) -> Self {
        let pages = stream::try_unfold(
            (Some(first), options, next),
            move |(target, mut options, mut next)| {
                let call = target
                    .map(|target| Call::new(&client, "query", Method::GET, target).under(&options));
                async move {
                    let Some(call) = call else { return Ok::<_, Error>(None) };
                    let response = call.await?;
                    let identity = response.extensions().get().and_then(Receipt::identity);
                    if let Some(identity) = identity {
                        options.extensions.insert(Pinned::to(identity));
                    }
                    let page: Page<T> = json(&response)?;
                    let target = next(&page);
                    Ok(Some((stream::iter(page.value).map(Ok), (target, options, next))))
                }
            },
        );
        Self(pages.try_flatten().boxed())
    }

    pub(super) fn at_most(self, rows: usize) -> Self {
        Self(self.0.take(rows).boxed())
    }
}

impl<T> Stream for Rows<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl<T> fmt::Debug for Rows<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").finish_non_exhaustive()
    }
}

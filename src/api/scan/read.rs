//! Reads one page of a range.

use super::range::IdRange;
use crate::{
    OnAdmit, Weight,
    api::{
        Error, ErrorKind, Query,
        members::{members, text_of},
        pages::{Page, Paging, fetch, repeated_page},
    },
};
use bytes::Bytes;
use http::Response;
use serde_json::value::RawValue;
use uuid::Uuid;

/// A range that seems to have this many pages left has its real end looked up. Ids come in
/// clusters, so the guess may be far too high, and its upper halves would then be empty.
const PAGES_TO_DOUBT: f64 = 32.0;

/// A page's [`Weight`] counts this many rows as one.
const ROWS_PER_WEIGHT: usize = 100;

pub(super) struct Source {
    pub(super) query: Query,
    pub(super) id_column: String,
}

pub(super) struct RangePage {
    pub(super) response: Response<Bytes>,
    pub(super) rows: usize,
    /// The range of those rows.
    pub(super) covered: IdRange,
    pub(super) rest: Option<IdRange>,
}

struct Outline {
    /// The page's first and last id.
    ends: Option<(Uuid, Uuid)>,
    rows: usize,
    has_more: bool,
}

impl Source {
    pub(super) async fn page(
        &self,
        range: &IdRange,
        size: usize,
        on_admit: OnAdmit,
    ) -> Result<RangePage, Error> {
        let query = self.within(range).order_by([&self.id_column]).page_size(size);
        let query =
            query.extension(on_admit).extension(Weight(size.div_ceil(ROWS_PER_WEIGHT) as u16));
        let response = get(query).await?;
        let Outline { ends, rows, has_more } = self.outline(&response)?;
        let Some((first, last)) = ends.filter(|_| has_more) else {
            if has_more {
                return Err(Error::unreadable(
                    "an empty page says that more rows follow",
                    &response,
                    None,
                ));
            }
            return Ok(RangePage { response, rows, covered: range.clone(), rest: None });
        };
        if range.is_above(last) {
            return Err(repeated_page());
        }
        let mut rest = Some(range.after(last));
        if let Some(guess) = &mut rest {
            guess.estimate(first, rows);
            if !guess.has_exact_end && guess.rows > PAGES_TO_DOUBT * size as f64 {
                rest = self.with_exact_end(guess).await?;
                rest.iter_mut().for_each(|rest| rest.estimate(first, rows));
            }
        }
        Ok(RangePage { response, rows, covered: range.through(last), rest })
    }

    /// The range up to its last row. `None` if it has no rows.
    pub(super) async fn with_exact_end(&self, range: &IdRange) -> Result<Option<IdRange>, Error> {
        let query = self.within(range).only(&self.id_column);
        let response = get(query.order_by([format!("{} desc", self.id_column)]).top(1)).await?;
        Ok(self.outline(&response)?.ends.map(|(last, _)| range.through(last)))
    }

    pub(super) fn id_of(&self, row: &RawValue) -> Option<Uuid> {
        text_of(&members(row.get())?, &self.id_column)?.parse().ok()
    }

    fn within(&self, range: &IdRange) -> Query {
        range
            .conditions(&self.id_column)
            .fold(self.query.clone(), |query, bound| query.filter(&bound))
    }

    fn outline(&self, response: &Response<Bytes>) -> Result<Outline, Error> {
        let page: Page<&RawValue> = serde_json::from_slice(response.body())
            .map_err(|_| Error::unreadable("the answer is not a page of rows", response, None))?;
        let id = |row| {
            self.id_of(row).ok_or_else(|| Error::new(ErrorKind::Unreadable, "a row has no id"))
        };
        let ends = page
            .value
            .first()
            .zip(page.value.last())
            .map(|(first, last)| Ok::<_, Error>((id(first)?, id(last)?)));
        Ok(Outline {
            ends: ends.transpose()?,
            rows: page.value.len(),
            has_more: page.next_link.is_some(),
        })
    }
}

async fn get(query: Query) -> Result<Response<Bytes>, Error> {
    let (client, target, options) = query.into_request();
    fetch(&client, target, &options, Paging::Persistent).await
}

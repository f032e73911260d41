//! Picks, sorts and pages rows, for OData and FetchXML alike.

use super::{cookie, filter::Filter};
use crate::api::{
    row::{Row, Values},
    schema::PRIMARY_ID,
    store::Store,
};
use std::cmp::Ordering;

pub(super) const LARGEST_PAGE: usize = 5000;
const LARGEST_ELASTIC_PAGE: usize = 500;

#[derive(Default)]
pub(super) struct Selection {
    pub(super) filter: Filter,
    /// Each column, and whether it descends.
    pub(super) order: Vec<(usize, bool)>,
    pub(super) earlier_pages: usize,
    /// What the last row of the page before was sorted by. Without it, pages are counted off.
    pub(super) after: Option<Values>,
}

pub(in crate::api) struct Page<'a> {
    pub(in crate::api) rows: Vec<&'a Row>,
    pub(in crate::api) size: usize,
    /// The rows on all pages, counted as far as the real service does.
    pub(in crate::api) total: usize,
    /// Leads to the next page, if there is one.
    pub(in crate::api) cookie: Option<String>,
}

impl Selection {
    pub(super) fn page<'a>(&self, store: &'a Store, size: Option<usize>) -> Page<'a> {
        let largest = if store.table.is_elastic() { LARGEST_ELASTIC_PAGE } else { LARGEST_PAGE };
        let size = size.unwrap_or(largest).min(largest);
        let identity = [PRIMARY_ID].into_iter().chain(store.table.partition);
        let order: Vec<_> =
            self.order.iter().copied().chain(identity.map(|column| (column, false))).collect();
        let compare = |a: &Values, b: &Values| {
            let mut by_column = order.iter().map(|&(column, descending)| {
                let order = a.get(column).compare(b.get(column));
                if descending { order.reverse() } else { order }
            });
            by_column.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let indexed = self.filter.as_list().and_then(|(at, cells)| store.indexed(at, cells));
        let mut rows = indexed.unwrap_or_else(|| {
            store.rows().filter(|row| self.filter.admits(&row.values)).collect()
        });
        rows.sort_by(|a, b| compare(&a.values, &b.values));
        // A list can name a row twice.
        rows.dedup_by(|a, b| std::ptr::eq(*a, *b));
        let total = rows.len().min(LARGEST_PAGE);
        let start = match &self.after {
            Some(last) => rows.partition_point(|row| compare(&row.values, last).is_le()),
            None => self.earlier_pages.saturating_mul(size).min(rows.len()),
        };
        rows.drain(..start);
        let has_more = rows.len() > size;
        rows.truncate(size);
        let cookie = rows.first().zip(rows.last()).filter(|_| has_more).map(|(first, last)| {
            let (page, columns) =
                (self.earlier_pages.saturating_add(1), order.iter().map(|by| by.0));
            cookie::write(&store.table, page, columns, &first.values, &last.values)
        });
        Page { rows, size, total, cookie }
    }
}

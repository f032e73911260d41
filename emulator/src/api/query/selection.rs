//! Picks, joins, sorts and pages rows, for OData and FetchXML alike.

use super::{
    cookie,
    filter::{Filter, Operator, Subject, Test},
};
use crate::api::{
    Database, Table,
    navigation::Link,
    schema::{Field, Kind, PRIMARY_ID},
    store::{Ranks, RowRef, Rows, Store},
    value::{Cell, IdOrder},
};
use std::cmp::Ordering;
use uuid::Uuid;

pub(super) const LARGEST_PAGE: usize = 5000;
const LARGEST_ELASTIC_PAGE: usize = 500;
const ALL_IDS: Ranks = 0..=u128::MAX;

#[derive(Default)]
pub(super) struct Selection {
    pub(super) filter: Filter,
    pub(super) joins: Vec<Join>,
    /// It ends with the columns that identify a row.
    pub(super) order: Vec<Order>,
    pub(super) earlier_pages: usize,
    /// What the last row of the page before was sorted by. Without it, pages are counted off.
    pub(super) after: Option<Vec<Cell>>,
}

/// A column of the query's own table, or of the join in a given place.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Source {
    pub(super) join: Option<usize>,
    pub(super) column: usize,
}

pub(super) struct Join {
    pub(super) set: usize,
    /// The column of `set` that must equal `to`.
    pub(super) from: usize,
    pub(super) to: Source,
    pub(super) filter: Filter,
    pub(super) kind: JoinKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum JoinKind {
    Inner,
    Outer,
    /// An inner join with only the first row that matches.
    First,
}

#[derive(Clone, Copy)]
pub(super) struct Order {
    pub(super) by: Source,
    pub(super) is_descending: bool,
    /// By the name of a lookup's target, or the label of a choice.
    pub(super) is_by_label: bool,
}

/// Where a query looks.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) database: &'a Database,
    /// It is a copy, where reads lag.
    pub(super) store: &'a Store,
    /// Only the children of this row.
    pub(super) parent: Option<(Link, Uuid)>,
}

/// A row, and the row that each join found for it.
#[derive(Clone)]
pub(super) struct Hit<'a> {
    pub(super) row: RowRef<'a>,
    pub(super) joined: Vec<Option<RowRef<'a>>>,
}

pub(super) struct Page<'a> {
    pub(super) hits: Vec<Hit<'a>>,
    pub(super) size: usize,
    /// Leads to the next page, if there is one.
    pub(super) cookie: Option<String>,
}

impl<'a> Hit<'a> {
    pub(super) fn row_of(&self, source: Source) -> Option<RowRef<'a>> {
        source.join.map_or(Some(self.row), |join| self.joined.get(join).copied().flatten())
    }

    pub(super) fn get(&self, source: Source) -> &'a Cell {
        self.row_of(source).map_or(&Cell::Null, |row| row.get(source.column))
    }
}

impl Order {
    pub(super) fn by(column: usize) -> Self {
        Self { by: Source { join: None, column }, is_descending: false, is_by_label: false }
    }

    /// Compares what two rows are sorted by.
    pub(super) fn compare(terms: &[Self], a: &[Cell], b: &[Cell], ids: IdOrder) -> Ordering {
        let mut by_term = terms.iter().zip(a.iter().zip(b)).map(|(term, (a, b))| {
            if term.is_descending { b.compare(a, ids) } else { a.compare(b, ids) }
        });
        by_term.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
}

pub(super) fn largest_page(table: &Table) -> usize {
    if table.is_elastic() { LARGEST_ELASTIC_PAGE } else { LARGEST_PAGE }
}

impl Selection {
    /// Makes the order total, so that a cookie can tell where a page ended.
    pub(super) fn finish_order(&mut self, table: &Table) {
        for column in [PRIMARY_ID].into_iter().chain(table.partition) {
            let source = Order::by(column).by;
            if self.order.iter().all(|term| term.by != source) {
                // The same way as the term before, so that an order by id is the table's own.
                let is_descending = column != PRIMARY_ID
                    && self.order.last().is_some_and(|term| term.is_descending);
                self.order.push(Order { is_descending, ..Order::by(column) });
            }
        }
    }

    /// The rows on all pages, up to one more than Dataverse counts.
    pub(super) fn count(&self, scope: Scope<'_>) -> usize {
        self.hits(scope).take(LARGEST_PAGE + 1).count()
    }

    /// Every hit, in order of id.
    pub(super) fn hits<'a>(&'a self, scope: Scope<'a>) -> impl Iterator<Item = Hit<'a>> {
        self.hits_among(scope, self.candidates(scope, ALL_IDS))
    }

    pub(super) fn page<'a>(&'a self, scope: Scope<'a>, size: Option<usize>) -> Page<'a> {
        let table = &*scope.store.table;
        let size = size.unwrap_or(LARGEST_PAGE).min(largest_page(table));
        let skipped =
            if self.after.is_some() { 0 } else { self.earlier_pages.saturating_mul(size) };
        let mut hits: Vec<_> =
            self.sorted(scope, skipped.saturating_add(size + 1)).skip(skipped).collect();
        let has_more = hits.len() > size;
        hits.truncate(size);
        let cookie = hits.first().zip(hits.last()).filter(|_| has_more).map(|(first, last)| {
            let [first, last] = [first, last].map(|hit| self.sort_key(scope.database, hit));
            cookie::write(self, table, &first, &last)
        });
        Page { hits, size, cookie }
    }

    /// The first hits after the page before, in order.
    pub(super) fn sorted<'a>(
        &'a self,
        scope: Scope<'a>,
        wanted: usize,
    ) -> Box<dyn Iterator<Item = Hit<'a>> + 'a> {
        let ids = scope.store.id_order();
        let compare = move |a: &[Cell], b: &[Cell]| Order::compare(&self.order, a, b, ids);
        let is_new =
            move |key: &[Cell]| self.after.as_ref().is_none_or(|last| compare(key, last).is_gt());
        let key = move |hit: &Hit<'_>| self.sort_key(scope.database, hit);

        // The table is in order of id, so such a page reads only its own rows.
        if let Some(first) = self.order.first().filter(|term| term.by == Order::by(PRIMARY_ID).by) {
            let last =
                self.after.as_ref().and_then(|key| key.first()?.guid()).map(|id| ids.rank(id));
            let rows: Rows<'a> = match first.is_descending {
                true => Box::new(self.candidates(scope, 0..=last.unwrap_or(u128::MAX)).rev()),
                false => self.candidates(scope, last.unwrap_or(0)..=u128::MAX),
            };
            let hits = self.hits_among(scope, rows);
            return Box::new(hits.skip_while(move |hit| !is_new(&key(hit))).take(wanted));
        }
        // Any other order reads every row, but holds only those that may still be on the page.
        let (mut best, mut cutoff) = (Vec::new(), None::<Vec<Cell>>);
        let trim = |best: &mut Vec<(Vec<Cell>, Hit<'a>)>| {
            best.sort_by(|a, b| compare(&a.0, &b.0));
            best.truncate(wanted);
        };
        for hit in self.hits(scope) {
            let key = key(&hit);
            if is_new(&key) && cutoff.as_ref().is_none_or(|last| compare(&key, last).is_lt()) {
                best.push((key, hit));
            }
            if best.len() / 2 >= wanted {
                trim(&mut best);
                cutoff = best.last().map(|(key, _)| key.clone());
            }
        }
        trim(&mut best);
        Box::new(best.into_iter().map(|(_, hit)| hit))
    }

    fn sort_key(&self, database: &Database, hit: &Hit<'_>) -> Vec<Cell> {
        let cell = |term: &Order| match hit.row_of(term.by) {
            Some(row) if term.is_by_label => {
                let field = &row.table().fields[term.by.column];
                let label = database.formatted(hit.get(term.by), field, row);
                label.map_or(Cell::Null, |label| Cell::Text(label.into()))
            }
            _ => hit.get(term.by).clone(),
        };
        self.order.iter().map(cell).collect()
    }

    /// The rows that may pass the filter, by the narrowest index that it allows.
    fn candidates<'a>(&self, scope: Scope<'a>, mut ranks: Ranks) -> Rows<'a> {
        let (store, mut listed) = (scope.store, None::<(usize, &[Cell])>);
        for (column, test) in self.filter.necessary() {
            match test {
                Test::Compare(operator, Cell::Guid(id)) if column == PRIMARY_ID => {
                    let (rank, (start, end)) = (store.id_order().rank(*id), ranks.into_inner());
                    ranks = match operator {
                        Operator::Gt | Operator::Ge => start.max(rank)..=end,
                        Operator::Lt | Operator::Le => start..=end.min(rank),
                        Operator::Eq => start.max(rank)..=end.min(rank),
                        Operator::Ne => start..=end,
                    };
                }
                Test::In(cells) if is_selective(&store.table.fields[column]) => {
                    listed = Some((column, cells))
                }
                Test::Compare(Operator::Eq, cell) if is_selective(&store.table.fields[column]) => {
                    listed.get_or_insert((column, std::slice::from_ref(cell)));
                }
                _ => {}
            }
        }
        match (scope.parent, listed) {
            (Some((link, parent)), _) => Box::new(scope.database.children(link, parent, &ranks)),
            (None, Some((column, cells))) => store.matching(column, cells, &ranks),
            (None, None) => store.in_range(&ranks),
        }
    }

    fn hits_among<'a>(&'a self, scope: Scope<'a>, rows: Rows<'a>) -> impl Iterator<Item = Hit<'a>> {
        let database = scope.database;
        let mut hits: Box<dyn Iterator<Item = Hit<'a>>> =
            Box::new(rows.map(|row| Hit { row, joined: Vec::new() }));
        for join in &self.joins {
            hits = Box::new(hits.flat_map(move |hit| join.extend(database, hit)));
        }
        hits.filter(move |Hit { row, joined }| {
            self.filter.admits(Subject { database, row: Some(*row), joined })
        })
    }
}

impl Join {
    fn extend<'a>(
        &self,
        database: &'a Database,
        hit: Hit<'a>,
    ) -> impl Iterator<Item = Hit<'a>> + use<'a> {
        let value = std::slice::from_ref(hit.get(self.to));
        let rows = database.stores[self.set].matching(self.from, value, &ALL_IDS).map(Some);
        let rows =
            rows.filter(|&row| self.filter.admits(Subject { database, row, joined: &hit.joined }));
        let mut rows: Vec<_> =
            rows.take(if self.kind == JoinKind::First { 1 } else { usize::MAX }).collect();
        if rows.is_empty() && self.kind == JoinKind::Outer {
            rows.push(None);
        }
        rows.into_iter()
            .map(move |row| Hit { row: hit.row, joined: [&hit.joined[..], &[row]].concat() })
    }
}

/// Whether few rows are likely to share a value, so that an index on the column pays.
fn is_selective(field: &Field) -> bool {
    !field.kind.has_options() && field.kind != Kind::DateTime
}

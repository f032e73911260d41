//! Finds rows without reading the whole table: by ranges of ids, alternate keys and other values.

use super::{Place, Row, RowId, RowRef, Store, Values};
use crate::{
    Switch,
    api::{Refusal, Table, schema::PRIMARY_ID, value::Cell},
};
use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap},
    ops::{Bound, RangeInclusive},
};

/// A range of ids, by their [ranks](crate::api::value::IdOrder::rank).
pub(crate) type Ranks = RangeInclusive<u128>;

/// Rows in order of id.
pub(crate) type Rows<'a> = Box<dyn DoubleEndedIterator<Item = RowRef<'a>> + 'a>;

/// The canonical text of a column's value, and the row that holds it.
type Entry = (Box<str>, Place);

pub(super) struct Indexes {
    /// The columns of each active alternate key.
    keys: Vec<Vec<usize>>,
    by_fingerprint: HashMap<Box<str>, Place>,
    /// One for each column. It is built when a query first needs it, since most are never used.
    by_value: Vec<OnceCell<BTreeSet<Entry>>>,
}

impl Indexes {
    pub(super) fn new(table: &Table) -> Self {
        let active = table.keys.iter().filter(|key| !key.is_inactive);
        Self {
            keys: active.filter_map(|key| table.key_columns(key)).collect(),
            by_fingerprint: HashMap::new(),
            by_value: vec![OnceCell::new(); table.fields.len()],
        }
    }
}

impl Store {
    pub(crate) fn in_range(&self, ranks: &Ranks) -> Rows<'_> {
        let Some(bounds) = bounds(ranks, |place| place) else {
            return Box::new(std::iter::empty());
        };
        Box::new(self.rows.range(bounds).map(|(_, row)| RowRef { store: self, row }))
    }

    /// The rows among `ranks` whose `column` holds one of `cells`.
    pub(crate) fn matching(&self, column: usize, cells: &[Cell], ranks: &Ranks) -> Rows<'_> {
        if let [only] = cells {
            return self.holding(column, only, ranks);
        }
        let rows = cells.iter().flat_map(|cell| self.holding(column, cell, ranks));
        let mut rows: Vec<_> = rows.map(|row| (self.place(&row.id()), row)).collect();
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows.dedup_by(|a, b| a.0 == b.0);
        Box::new(rows.into_iter().map(|(_, row)| row))
    }

    fn holding(&self, column: usize, cell: &Cell, ranks: &Ranks) -> Rows<'_> {
        let rank = |id| self.id_order().rank(id);
        if column == PRIMARY_ID {
            let Some(id) = cell.guid().map(rank) else { return Box::new(std::iter::empty()) };
            return self.in_range(&(id.max(*ranks.start())..=id.min(*ranks.end())));
        }
        let key: Values = [(column, cell.clone())].into_iter().collect();
        if self.key_of(&key).is_some() && !self.switches.has(Switch::ExactKeys) {
            let row = self.find_by_key(&key).filter(|row| ranks.contains(&rank(row.guid())));
            return Box::new(row.into_iter());
        }
        let index = self.indexes.by_value[column].get_or_init(|| {
            let rows = self.rows.iter();
            rows.filter_map(|(place, row)| entry(&self.table, column, place, row)).collect()
        });
        let value: Box<str> = cell.canonical().into();
        let bounds = bounds(ranks, |place| (value.clone(), place)).filter(|_| !cell.is_null());
        let entries = bounds.into_iter().flat_map(|bounds| index.range(bounds));
        Box::new(entries.filter_map(|(_, place)| self.at(place)))
    }

    /// The alternate key that is made of exactly these columns.
    pub(crate) fn key_of(&self, values: &Values) -> Option<&Vec<usize>> {
        self.indexes.keys.iter().find(|key| {
            key.len() == values.iter().len() && key.iter().all(|&column| values.has(column))
        })
    }

    pub(super) fn find_by_key(&self, key: &Values) -> Option<RowRef<'_>> {
        self.at(self.indexes.by_fingerprint.get(&self.fingerprint(self.key_of(key)?, key)?)?)
    }

    /// Equal for equal values of an alternate key. `None` if one of them is null.
    pub(crate) fn fingerprint(&self, key: &[usize], values: &Values) -> Option<Box<str>> {
        let part = |&column: &usize| {
            let value = match values.or_default(column, &self.table) {
                Cell::Null => return None,
                Cell::Text(text) if self.switches.has(Switch::ExactKeys) => text.to_string(),
                cell => cell.canonical(),
            };
            Some(format!("{column}:{}:{value}", value.len()))
        };
        key.iter().map(part).collect()
    }

    /// Fails if a row other than `id` has one of the alternate keys in `values`.
    pub(crate) fn check_unique(&self, id: &RowId, values: &Values) -> Result<(), Refusal> {
        for key in &self.indexes.keys {
            let print = self.fingerprint(key, values);
            let holder = print.and_then(|print| self.indexes.by_fingerprint.get(&print));
            if holder.is_some_and(|holder| *holder != self.place(id)) {
                return Err(Refusal::duplicate_key(&self.table, key));
            }
        }
        Ok(())
    }

    pub(super) fn reindex(&mut self, place: &Place, old: Option<&Row>, new: Option<&Row>) {
        let prints = |row: Option<&Row>| -> Vec<_> {
            self.indexes.keys.iter().filter_map(|key| self.fingerprint(key, &row?.values)).collect()
        };
        let (removed, added) = (prints(old), prints(new));
        for print in removed {
            self.indexes.by_fingerprint.remove(&print);
        }
        self.indexes.by_fingerprint.extend(added.into_iter().map(|print| (print, place.clone())));

        for (column, index) in self.indexes.by_value.iter_mut().enumerate() {
            let Some(index) = index.get_mut() else { continue };
            if let Some(entry) = old.and_then(|row| entry(&self.table, column, place, row)) {
                index.remove(&entry);
            }
            index.extend(new.and_then(|row| entry(&self.table, column, place, row)));
        }
    }
}

fn entry(table: &Table, column: usize, place: &Place, row: &Row) -> Option<Entry> {
    let cell = row.values.or_default(column, table);
    (!cell.is_null()).then(|| (cell.canonical().into(), place.clone()))
}

/// The bounds of all places among `ranks`, as keys of an index. `None` if there are no such places.
fn bounds<K>(ranks: &Ranks, key: impl Fn(Place) -> K) -> Option<(Bound<K>, Bound<K>)> {
    let last_partition = char::MAX.to_string().into();
    let (first, last) = ((*ranks.start(), None), (*ranks.end(), Some(last_partition)));
    (!ranks.is_empty()).then(|| (Bound::Included(key(first)), Bound::Included(key(last))))
}

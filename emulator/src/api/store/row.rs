//! One row.

use super::{RowId, Store};
use crate::api::{Table, schema::PRIMARY_ID, value::Cell};
use uuid::Uuid;

/// Cells by the place of their column in the table. Sparse, since most columns are never given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Values(Vec<(usize, Cell)>);

impl Values {
    /// `None` if the column is not given, which is not the same as null.
    pub(crate) fn given(&self, column: usize) -> Option<&Cell> {
        self.0.iter().find(|(at, _)| *at == column).map(|(_, cell)| cell)
    }

    pub(crate) fn get(&self, column: usize) -> &Cell {
        self.given(column).unwrap_or(&Cell::Null)
    }

    pub(crate) fn or_default<'a>(&'a self, column: usize, table: &'a Table) -> &'a Cell {
        self.given(column).unwrap_or(&table.fields[column].default)
    }

    pub(crate) fn has(&self, column: usize) -> bool {
        self.given(column).is_some()
    }

    pub(crate) fn set(&mut self, column: usize, cell: Cell) {
        match self.0.iter_mut().find(|(at, _)| *at == column) {
            Some((_, old)) => *old = cell,
            None => self.0.push((column, cell)),
        }
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(usize, &Cell) -> bool) {
        self.0.retain(|(column, cell)| keep(*column, cell));
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &(usize, Cell)> {
        self.0.iter()
    }

    pub(crate) fn overlaid(mut self, changes: Self) -> Self {
        for (column, cell) in changes {
            self.set(column, cell);
        }
        self
    }
}

impl FromIterator<(usize, Cell)> for Values {
    fn from_iter<I: IntoIterator<Item = (usize, Cell)>>(cells: I) -> Self {
        Self(cells.into_iter().collect())
    }
}

impl IntoIterator for Values {
    type Item = (usize, Cell);
    type IntoIter = std::vec::IntoIter<(usize, Cell)>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// It holds no cell for a column that has its default.
#[derive(Clone)]
pub(super) struct Row {
    pub(super) values: Values,
    pub(super) version: u64,
}

impl Row {
    pub(super) fn new(mut values: Values, version: u64, table: &Table) -> Self {
        values.retain(|column, cell| !(cell.is_null() && table.fields[column].default.is_null()));
        values.0.shrink_to_fit();
        Self { values, version }
    }
}

/// A stored row, with its table.
#[derive(Clone, Copy)]
pub(crate) struct RowRef<'a> {
    pub(crate) store: &'a Store,
    pub(super) row: &'a Row,
}

impl<'a> RowRef<'a> {
    pub(crate) fn table(self) -> &'a Table {
        &self.store.table
    }

    pub(crate) fn get(self, column: usize) -> &'a Cell {
        self.row.values.or_default(column, self.table())
    }

    /// Null if the table has no such column.
    pub(crate) fn get_named(self, property: &str) -> &'a Cell {
        self.table().place(property).map_or(&Cell::Null, |column| self.get(column))
    }

    /// The value of the primary name column.
    pub(crate) fn name(self) -> Option<&'a str> {
        self.get(self.table().primary_name?).text()
    }

    pub(crate) fn values(self) -> &'a Values {
        &self.row.values
    }

    pub(crate) fn guid(self) -> Uuid {
        self.get(PRIMARY_ID).guid().unwrap_or_default()
    }

    pub(crate) fn id(self) -> RowId {
        RowId::new(self.guid(), self.values(), self.table())
    }

    pub(crate) fn version(self) -> u64 {
        self.row.version
    }

    pub(crate) fn etag(self) -> String {
        format!("W/\"{}\"", self.row.version)
    }
}

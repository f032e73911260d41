//! One row, and its JSON.

use super::{Table, cell::Cell, schema::PRIMARY_ID};
use serde_json::Value;
use std::fmt::Write;

/// Cells by the place of their column in the table. Sparse, since most columns are null.
#[derive(Clone, Debug, Default)]
pub(super) struct Values(Vec<(usize, Cell)>);

impl Values {
    pub(super) fn get(&self, column: usize) -> &Cell {
        self.0.iter().find(|(at, _)| *at == column).map_or(&Cell::Null, |(_, cell)| cell)
    }

    /// Whether the column is given, even as null.
    pub(super) fn has(&self, column: usize) -> bool {
        self.0.iter().any(|(at, _)| *at == column)
    }

    pub(super) fn set(&mut self, column: usize, cell: Cell) {
        self.retain(|at| at != column);
        self.0.push((column, cell));
    }

    pub(super) fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        self.0.retain(|(column, _)| keep(*column));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(usize, Cell)> {
        self.0.iter()
    }

    pub(super) fn overlaid(mut self, changes: Self) -> Self {
        changes.0.into_iter().for_each(|(column, cell)| self.set(column, cell));
        self
    }
}

impl FromIterator<(usize, Cell)> for Values {
    fn from_iter<I: IntoIterator<Item = (usize, Cell)>>(cells: I) -> Self {
        Self(cells.into_iter().collect())
    }
}

#[derive(Clone)]
pub(super) struct Row {
    pub(super) values: Values,
    version: u64,
}

/// Which columns of a row to show. The primary id always is.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape<'a> {
    /// `None` is all.
    pub(super) select: Option<&'a [usize]>,
    pub(super) omit_nulls: bool,
}

impl Row {
    pub(super) fn new(mut values: Values, version: u64) -> Self {
        values.0.retain(|(_, cell)| !cell.is_null());
        values.0.shrink_to_fit();
        Self { values, version }
    }

    pub(super) fn etag(&self) -> String {
        format!("W/\"{}\"", self.version)
    }

    /// Written as text, since a [`Value`] cannot hold every decimal.
    pub(super) fn render(
        &self,
        table: &Table,
        shape: Shape<'_>,
        annotations: &[(&str, Value)],
    ) -> String {
        let etag = (!table.is_metadata).then(|| ("@odata.etag", self.etag().into()));
        let annotations =
            annotations.iter().chain(&etag).map(|(name, value)| (*name, value.to_string()));
        let columns = table.fields.iter().enumerate().filter_map(|(column, field)| {
            let cell = self.values.get(column);
            let selected = shape.select.is_none_or(|select| select.contains(&column));
            let shown = column == PRIMARY_ID || selected && !(shape.omit_nulls && cell.is_null());
            shown.then(|| (field.name.as_str(), cell.to_json()))
        });
        object(annotations.chain(columns))
    }
}

/// A JSON object of members whose values are JSON already.
pub(super) fn object<'a>(members: impl Iterator<Item = (&'a str, String)>) -> String {
    let mut json = String::from("{");
    for (number, (name, value)) in members.enumerate() {
        _ = write!(json, "{}{}:{value}", if number == 0 { "" } else { "," }, Value::from(name));
    }
    json + "}"
}

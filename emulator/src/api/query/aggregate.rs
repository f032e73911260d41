//! FetchXML's aggregates.

use super::{
    fetch::Fetch,
    selection::{Hit, Order, Scope},
};
use crate::api::{
    Refusal,
    value::{Cell, Decimal, IdOrder},
};
use std::collections::{BTreeMap, HashSet};

const MOST_ROWS: usize = 50_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Function {
    CountRows,
    CountValues,
    CountDistinct,
    Sum,
    Average,
    Min,
    Max,
}

impl Function {
    pub(super) fn named(name: &str, is_distinct: bool) -> Result<Self, Refusal> {
        Ok(match name {
            "count" => Self::CountRows,
            "countcolumn" if is_distinct => Self::CountDistinct,
            "countcolumn" => Self::CountValues,
            "sum" => Self::Sum,
            "avg" => Self::Average,
            "min" => Self::Min,
            "max" => Self::Max,
            _ => return Err(Refusal::invalid_argument(format_args!("'{name}' is no aggregate."))),
        })
    }

    pub(super) fn is_count(self) -> bool {
        matches!(self, Self::CountRows | Self::CountValues | Self::CountDistinct)
    }

    fn apply(self, cells: &[&Cell], ids: IdOrder) -> Cell {
        let values = || cells.iter().copied().filter(|cell| !cell.is_null());
        let count = |count: usize| Cell::Integer(count as i64);
        // The average of whole numbers is a whole number, as in SQL.
        let quotient = |divisor: usize| {
            let total = values().filter_map(Cell::scaled).sum::<i128>();
            match values().next() {
                Some(Cell::Integer(_)) => {
                    Cell::Integer((total / divisor as i128 / Decimal::ONE) as i64)
                }
                Some(Cell::Decimal(_)) => {
                    Cell::Decimal(Decimal::from_scaled(total / divisor as i128))
                }
                _ => Cell::Null,
            }
        };
        match self {
            Self::CountRows => count(cells.len()),
            Self::CountValues => count(values().count()),
            Self::CountDistinct => {
                count(values().map(Cell::canonical).collect::<HashSet<_>>().len())
            }
            Self::Sum => quotient(1),
            Self::Average => quotient(values().count()),
            Self::Min => values().min_by(|a, b| a.compare(b, ids)).cloned().unwrap_or_default(),
            Self::Max => values().max_by(|a, b| a.compare(b, ids)).cloned().unwrap_or_default(),
        }
    }
}

/// One row of the result: a value for each output, and one of the rows behind it.
pub(super) struct Group<'a> {
    pub(super) cells: Vec<Cell>,
    pub(super) sample: Option<Hit<'a>>,
}

impl Fetch {
    pub(super) fn groups<'a>(&'a self, scope: Scope<'a>) -> Result<Vec<Group<'a>>, Refusal> {
        let ids = scope.store.id_order();
        let mut members = BTreeMap::<_, Vec<_>>::new();
        // With nothing to group by there is one group, even of no rows.
        if self.outputs.iter().all(|output| output.function.is_some()) {
            members.insert(Vec::new(), Vec::new());
        }
        for (number, hit) in self.selection.hits(scope).enumerate() {
            if number == MOST_ROWS {
                return Err(Refusal::too_many_to_aggregate());
            }
            members.entry(self.group_key(&hit)).or_default().push(hit);
        }
        let summarize = |hits: Vec<Hit<'a>>| {
            let cells = self.outputs.iter().map(|output| {
                let cells: Vec<_> = hits.iter().map(|hit| hit.get(output.source)).collect();
                // The cells of a column that is grouped by are all equal.
                output.function.unwrap_or(Function::Min).apply(&cells, ids)
            });
            Group { cells: cells.collect(), sample: hits.into_iter().next() }
        };
        let mut groups: Vec<_> = members.into_values().map(summarize).collect();
        let key = |group: &Group<'_>| -> Vec<_> {
            self.output_order.iter().map(|term| group.cells[term.by.column].clone()).collect()
        };
        groups.sort_by(|a, b| Order::compare(&self.output_order, &key(a), &key(b), ids));
        Ok(groups)
    }

    /// Equal for hits whose outputs, other than aggregates, are equal.
    pub(super) fn group_key(&self, hit: &Hit<'_>) -> Vec<Option<String>> {
        let plain = self.outputs.iter().filter(|output| output.function.is_none());
        let cells = plain.map(|output| hit.get(output.source));
        cells.map(|cell| (!cell.is_null()).then(|| cell.canonical())).collect()
    }
}

//! Conditions on rows, with SQL's treatment of null.

use super::like::Pattern;
use crate::api::{Refusal, cell::Cell, row::Values};
use std::cmp::Ordering;

/// Bounds the recursion of parsers, and so that of what they build.
pub(super) const DEEPEST: usize = 100;
const MOST_CONDITIONS: usize = 500;

pub(super) enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    Column(usize, Test),
}

pub(super) enum Test {
    Null,
    Compare(fn(Ordering) -> bool, Cell),
    In(Vec<Cell>),
    /// Equal to the letter, as names in metadata must be.
    Exactly(Cell),
    Like(Pattern),
}

impl Default for Filter {
    fn default() -> Self {
        Self::All(Vec::new())
    }
}

impl Filter {
    /// `None` if `operator` is not one of the six that OData and FetchXML share.
    pub(super) fn ordering(operator: &str) -> Option<fn(Ordering) -> bool> {
        Some(match operator {
            "eq" => Ordering::is_eq,
            "ne" => Ordering::is_ne,
            "gt" => Ordering::is_gt,
            "ge" => Ordering::is_ge,
            "lt" => Ordering::is_lt,
            "le" => Ordering::is_le,
            _ => return None,
        })
    }

    pub(super) fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub(super) fn within_limit(self) -> Result<Self, Refusal> {
        match self.conditions() <= MOST_CONDITIONS {
            true => Ok(self),
            false => Err(Refusal::too_many_conditions()),
        }
    }

    pub(super) fn conditions(&self) -> usize {
        match self {
            Self::All(filters) | Self::Any(filters) => filters.iter().map(Self::conditions).sum(),
            Self::Not(filter) => filter.conditions(),
            Self::Column(..) => 1,
        }
    }

    /// The column and the values of the filter, if it is nothing but one `In`.
    pub(super) fn as_list(&self) -> Option<(usize, &[Cell])> {
        match self {
            Self::All(only) | Self::Any(only) if only.len() == 1 => only[0].as_list(),
            Self::Column(column, Test::In(cells)) => Some((*column, cells)),
            _ => None,
        }
    }

    pub(super) fn admits(&self, row: &Values) -> bool {
        self.truth(row) == Truth::True
    }

    fn truth(&self, row: &Values) -> Truth {
        match self {
            Self::All(all) => all.iter().map(|one| one.truth(row)).min().unwrap_or(Truth::True),
            Self::Any(any) => any.iter().map(|one| one.truth(row)).max().unwrap_or(Truth::False),
            Self::Not(filter) => match filter.truth(row) {
                Truth::False => Truth::True,
                Truth::Unknown => Truth::Unknown,
                Truth::True => Truth::False,
            },
            Self::Column(column, test) => test.truth(row.get(*column)),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Truth {
    False,
    Unknown,
    True,
}

impl Test {
    fn truth(&self, cell: &Cell) -> Truth {
        let holds = match (self, cell) {
            (Self::Null, _) => cell.is_null(),
            (_, Cell::Null) | (Self::Compare(_, Cell::Null), _) => return Truth::Unknown,
            (Self::Compare(holds, value), _) => holds(cell.compare(value)),
            (Self::In(values), _) => values.iter().any(|value| cell.compare(value).is_eq()),
            (Self::Exactly(value), _) => cell.is(value),
            (Self::Like(pattern), _) => cell.text().is_some_and(|text| pattern.matches(text)),
        };
        if holds { Truth::True } else { Truth::False }
    }
}

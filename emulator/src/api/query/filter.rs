//! Conditions on rows, with SQL's treatment of null.

use super::like::Pattern;
use crate::api::{
    Database, Refusal,
    navigation::Link,
    store::RowRef,
    value::{Cell, IdOrder},
};
use std::cmp::Ordering;

/// Bounds the recursion of parsers, and so that of what they build.
pub(super) const DEEPEST: usize = 100;
const MOST_CONDITIONS: usize = 500;

pub(super) enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    Column(usize, Test),
    /// Compares two columns of one row.
    Columns(usize, Operator, usize),
    /// On the row that a lookup points to. Where there is none, all of its columns are null.
    Parent(Link, Box<Filter>),
    /// At least one child meets the filter.
    AnyChild(Link, Box<Filter>),
    /// No child fails to meet it.
    AllChildren(Link, Box<Filter>),
    /// On the row of the `link-entity` in this place.
    Joined(usize, Box<Filter>),
}

pub(super) enum Test {
    Null,
    Compare(Operator, Cell),
    /// The values are sorted.
    In(Vec<Cell>),
    Like(Pattern),
    /// A multi-select holds at least one of these.
    HasChoice(Vec<i64>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operator {
    Eq,
    Ne,
    Gt,
    Ge,
    Lt,
    Le,
}

impl Operator {
    /// OData and FetchXML share these names.
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "eq" => Self::Eq,
            "ne" => Self::Ne,
            "gt" => Self::Gt,
            "ge" => Self::Ge,
            "lt" => Self::Lt,
            "le" => Self::Le,
            _ => return None,
        })
    }

    pub(crate) fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Eq => ordering.is_eq(),
            Self::Ne => ordering.is_ne(),
            Self::Gt => ordering.is_gt(),
            Self::Ge => ordering.is_ge(),
            Self::Lt => ordering.is_lt(),
            Self::Le => ordering.is_le(),
        }
    }
}

/// What a filter looks at.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a, 'j> {
    pub(super) database: &'a Database,
    pub(super) row: Option<RowRef<'a>>,
    pub(super) joined: &'j [Option<RowRef<'a>>],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Truth {
    False,
    Unknown,
    True,
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::All(Vec::new())
    }
}

impl Filter {
    pub(super) fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub(super) fn within_limit(self) -> Result<Self, Refusal> {
        match self.sum(&|_| 1) <= MOST_CONDITIONS {
            true => Ok(self),
            false => Err(Refusal::too_many_conditions()),
        }
    }

    /// How many values its `In` conditions list.
    pub(super) fn listed(&self) -> usize {
        self.sum(&|condition| match condition {
            Self::Column(_, Test::In(values)) => values.len(),
            _ => 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sum(&|_| 1) == 0
    }

    /// Adds up a measure of each condition.
    fn sum(&self, measure: &impl Fn(&Self) -> usize) -> usize {
        match self {
            Self::All(filters) | Self::Any(filters) => {
                filters.iter().map(|one| one.sum(measure)).sum()
            }
            Self::Not(inner)
            | Self::Parent(_, inner)
            | Self::AnyChild(_, inner)
            | Self::AllChildren(_, inner)
            | Self::Joined(_, inner) => inner.sum(measure),
            Self::Column(..) | Self::Columns(..) => measure(self),
        }
    }

    /// The tests on the row's own columns that every row must pass, which an index may answer.
    pub(super) fn necessary(&self) -> Vec<(usize, &Test)> {
        match self {
            Self::All(filters) => filters.iter().flat_map(Self::necessary).collect(),
            Self::Any(only) if only.len() == 1 => only[0].necessary(),
            Self::Column(column, test) => vec![(*column, test)],
            _ => Vec::new(),
        }
    }

    pub(super) fn admits(&self, subject: Subject<'_, '_>) -> bool {
        self.truth(subject) == Truth::True
    }

    fn truth<'a>(&self, subject: Subject<'a, '_>) -> Truth {
        let Subject { database, row, joined } = subject;
        let ids = IdOrder::of(database.switches);
        let cell = |column| row.map_or(&Cell::Null, |row| row.get(column));
        let on = |row: Option<RowRef<'a>>| Subject { row, ..subject };
        let children = |link| {
            let parent = row.into_iter();
            parent.flat_map(move |row| database.children(link, row.guid(), &(0..=u128::MAX)))
        };
        match self {
            Self::All(all) => all.iter().map(|one| one.truth(subject)).min().unwrap_or(Truth::True),
            Self::Any(any) => {
                any.iter().map(|one| one.truth(subject)).max().unwrap_or(Truth::False)
            }
            Self::Not(filter) => match filter.truth(subject) {
                Truth::Unknown => Truth::Unknown,
                truth => (truth == Truth::False).into(),
            },
            Self::Column(column, test) => test.truth(cell(*column), ids),
            Self::Columns(left, operator, right) => {
                compare(cell(*left), *operator, cell(*right), ids)
            }
            Self::Parent(link, filter) => {
                filter.truth(on(row.and_then(|row| database.parent(*link, row))))
            }
            Self::AnyChild(link, filter) => {
                children(*link).any(|child| filter.admits(on(Some(child)))).into()
            }
            Self::AllChildren(link, filter) => {
                children(*link).all(|child| filter.admits(on(Some(child)))).into()
            }
            Self::Joined(place, filter) => filter.truth(on(joined.get(*place).copied().flatten())),
        }
    }
}

impl Test {
    fn truth(&self, cell: &Cell, ids: IdOrder) -> Truth {
        match self {
            Self::Null => cell.is_null().into(),
            _ if cell.is_null() => Truth::Unknown,
            Self::Compare(operator, value) => compare(cell, *operator, value, ids),
            Self::In(values) => {
                values.binary_search_by(|value| value.compare(cell, ids)).is_ok().into()
            }
            Self::Like(pattern) => cell.text().is_some_and(|text| pattern.matches(text)).into(),
            Self::HasChoice(wanted) => {
                cell.choices().iter().any(|choice| wanted.contains(choice)).into()
            }
        }
    }
}

fn compare(left: &Cell, operator: Operator, right: &Cell, ids: IdOrder) -> Truth {
    if left.is_null() || right.is_null() {
        return Truth::Unknown;
    }
    operator.holds(left.compare(right, ids)).into()
}

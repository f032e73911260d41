//! The conditions that OData's query functions and FetchXML's operators have in common.

use super::{
    dates,
    filter::{Filter, Operator, Test},
    like::Pattern,
};
use crate::{
    Switch,
    api::{
        Database, Refusal,
        request::Request,
        schema::{Field, Kind},
        value::{Cell, IdOrder},
    },
};
use std::ops::Bound;

/// Makes conditions on one column.
pub(super) struct Conditions<'a> {
    pub(super) database: &'a Database,
    pub(super) request: &'a Request<'a>,
    pub(super) set: usize,
    pub(super) column: usize,
}

impl Conditions<'_> {
    pub(super) fn field(&self) -> &Field {
        &self.database.table(self.set).fields[self.column]
    }

    pub(super) fn test(&self, test: Test) -> Filter {
        Filter::Column(self.column, test)
    }

    pub(super) fn compare(&self, operator: Operator, value: Cell) -> Result<Filter, Refusal> {
        let is_range = !matches!(operator, Operator::Eq | Operator::Ne) && value.guid().is_some();
        if is_range && self.database.switches.has(Switch::NoIdRanges) {
            return Err(Refusal::invalid_query("Ids can only be compared for equality."));
        }
        Ok(self.test(Test::Compare(operator, value)))
    }

    pub(super) fn compare_column(
        &self,
        operator: Operator,
        other: usize,
    ) -> Result<Filter, Refusal> {
        let (own, theirs) = (self.field().kind, self.database.table(self.set).fields[other].kind);
        if own != theirs && !(own.is_text() && theirs.is_text()) {
            return Err(Refusal::invalid_query("Columns that are compared must be of one type."));
        }
        Ok(Filter::Columns(self.column, operator, other))
    }

    pub(super) fn like(&self, pattern: &str) -> Result<Filter, Refusal> {
        match self.field().kind.is_text() {
            true => Ok(self.test(Test::Like(Pattern::new(pattern)))),
            false => Err(Refusal::invalid_argument("A pattern applies only to text.")),
        }
    }

    pub(super) fn cell(&self, text: &str) -> Result<Cell, Refusal> {
        let kind = self.field().kind;
        let text = match (kind, text) {
            (Kind::Boolean, "0") => "false",
            (Kind::Boolean, "1") => "true",
            _ => text,
        };
        Cell::parse(text, self.field()).ok_or_else(|| {
            Refusal::invalid_argument(format_args!("'{text}' is not of type {kind:?}."))
        })
    }

    /// `name` is as OData spells it, such as `LastXDays`, or as FetchXML does, `last-x-days`.
    pub(super) fn named(&self, name: &str, values: &[String]) -> Result<Filter, Refusal> {
        let user = || Cell::Guid(self.request.context.author.user);
        let unit = || Cell::Guid(self.database.seeds.business_unit);
        let value = |at: usize| {
            let missing = || Refusal::invalid_argument(format_args!("'{name}' lacks a value."));
            values.get(at).ok_or_else(missing)
        };
        let cells = || value(0).and_then(|_| values.iter().map(|text| self.cell(text)).collect());
        match &*name.replace('-', "").to_lowercase() {
            "in" if self.database.switches.has(Switch::NoIn) => {
                Err(Refusal::invalid_query("The operator In is not supported."))
            }
            "in" => {
                let mut cells: Vec<Cell> = cells()?;
                cells.sort_by(|a, b| a.compare(b, IdOrder::of(self.database.switches)));
                Ok(self.test(Test::In(cells)))
            }
            "between" => Ok(Filter::All(vec![
                self.compare(Operator::Ge, self.cell(value(0)?)?)?,
                self.compare(Operator::Le, self.cell(value(1)?)?)?,
            ])),
            "containvalues" => {
                let choices = cells()?.iter().flat_map(Cell::choices).collect();
                Ok(self.test(Test::HasChoice(choices)))
            }
            "notin" => self.named("In", values).map(Filter::negated),
            "notbetween" => self.named("Between", values).map(Filter::negated),
            "doesnotcontainvalues" | "notcontainvalues" => {
                self.named("ContainValues", values).map(Filter::negated)
            }
            "equaluserid" | "equserid" => self.compare(Operator::Eq, user()),
            "notequaluserid" | "neuserid" => self.compare(Operator::Ne, user()),
            "equalbusinessid" | "eqbusinessid" => self.compare(Operator::Eq, unit()),
            "notequalbusinessid" | "nebusinessid" => self.compare(Operator::Ne, unit()),
            plain => match dates::period(plain, values.first(), self.request.context.now) {
                Some(period) => self.during(period?),
                None => Err(Refusal::not_emulated(format_args!("the condition '{name}'"))),
            },
        }
    }

    fn during(&self, (start, end): dates::Period) -> Result<Filter, Refusal> {
        if self.field().kind != Kind::DateTime {
            return Err(Refusal::invalid_argument("That condition applies only to dates."));
        }
        let limit = |bound, including, excluding| match bound {
            Bound::Included(time) => Some(self.test(Test::Compare(including, Cell::Time(time)))),
            Bound::Excluded(time) => Some(self.test(Test::Compare(excluding, Cell::Time(time)))),
            Bound::Unbounded => None,
        };
        let limits =
            [limit(start, Operator::Ge, Operator::Gt), limit(end, Operator::Le, Operator::Lt)];
        Ok(Filter::All(limits.into_iter().flatten().collect()))
    }
}

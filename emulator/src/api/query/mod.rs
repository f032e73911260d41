//! Queries: OData's options, and the filters and pages that they come to.

mod cookie;
mod expression;
mod fetch;
mod filter;
mod like;
mod page;
mod xml;

use super::{Refusal, Table, row::Shape, store::Store, url::Parameters};
use page::{Page, Selection};

#[derive(Default)]
pub(super) struct Query {
    pub(super) select: Option<Vec<usize>>,
    pub(super) count: bool,
    top: Option<usize>,
    selection: Selection,
}

impl Query {
    pub(super) fn parse(parameters: &Parameters<'_>, table: &Table) -> Result<Self, Refusal> {
        let column = |name: &str| table.find(name.trim()).map(|(column, _)| column);
        let mut query = Self::default();
        for (name, value) in &parameters.0 {
            let value = parameters.resolve(value);
            match &**name {
                "$select" => {
                    query.select = Some(value.split(',').map(column).collect::<Result<_, _>>()?)
                }
                "$top" => query.top = Some(value.parse().map_err(|_| Refusal::syntax())?),
                "$count" => query.count = value.parse().map_err(|_| Refusal::syntax())?,
                "$filter" => query.selection.filter = expression::parse(value, table, parameters)?,
                "$orderby" => {
                    for term in value.split(',').map(str::trim) {
                        query.selection.order.push(match term.split_once(' ') {
                            None => (column(term)?, false),
                            Some((name, way @ ("asc" | "desc"))) => (column(name)?, way == "desc"),
                            Some(_) => return Err(Refusal::syntax()),
                        });
                    }
                }
                "$skiptoken" => {
                    let (page, last) = cookie::unwrap(value, table).ok_or_else(Refusal::syntax)?;
                    query.selection.earlier_pages = page;
                    query.selection.after = Some(last);
                }
                "$skip" => return Err(Refusal::bad_request("Skip Clause is not supported in CRM")),
                "$expand" | "$apply" | "$deltatoken" | "savedQuery" | "userQuery" => {
                    return Err(Refusal::not_emulated(name));
                }
                _ if name.starts_with('$') => {
                    return Err(Refusal::bad_request(format_args!(
                        "The query parameter {name} is not supported"
                    )));
                }
                _ => {}
            }
        }
        Ok(query)
    }

    pub(super) fn shape(&self) -> Shape<'_> {
        Shape { select: self.select.as_deref(), omit_nulls: false }
    }

    pub(super) fn page<'a>(&self, store: &'a Store, preferred_size: Option<usize>) -> Page<'a> {
        // A preferred page size overrides `$top`.
        match (preferred_size, self.top) {
            (None, Some(top)) => Page { cookie: None, ..self.selection.page(store, Some(top)) },
            (size, _) => self.selection.page(store, size.map(|size| size.max(1))),
        }
    }

    /// The query string of the next page: this one's as it came, with a new `$skiptoken`.
    pub(super) fn next(query: &str, cookie: &str) -> String {
        let is_kept = |option: &&str| {
            !option.is_empty() && Parameters::parse(option).get("$skiptoken").is_none()
        };
        let token = format!("$skiptoken={}", cookie::skip_token(cookie));
        query.split('&').filter(is_kept).chain([token.as_str()]).collect::<Vec<_>>().join("&")
    }
}

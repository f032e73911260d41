//! OData query options, and paging.

use super::{
    Refusal, Table,
    key::{literal, split_unquoted},
    store::Store,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use std::cmp::Ordering;
use uuid::Uuid;

const LARGEST_PAGE: usize = 5000;

#[derive(Default)]
pub(super) struct Query {
    /// As it came, less any `$skiptoken`.
    text: String,
    select: Option<Vec<String>>,
    /// All must hold.
    filter: Vec<Comparison>,
    /// Each column, and whether it descends.
    order: Vec<(String, bool)>,
    top: Option<usize>,
    count: bool,
    /// The number of this page, and the last id on the one before.
    resume: Option<(usize, Uuid)>,
}

struct Comparison {
    column: String,
    holds: fn(Ordering) -> bool,
    value: Value,
}

pub(super) struct Page {
    pub(super) ids: Vec<Uuid>,
    pub(super) size: usize,
    pub(super) count: Option<usize>,
    pub(super) next_query: Option<String>,
}

impl Query {
    pub(super) fn parse(text: &str, table: &Table) -> Result<Self, Refusal> {
        let column = |name: &str| table.type_of(name.trim()).map(|_| name.trim().to_owned());
        let mut query = Self::default();
        for option in text.split('&') {
            let Some((name, value)) = form_urlencoded::parse(option.as_bytes()).next() else {
                continue;
            };
            match &*name {
                "$select" => {
                    query.select = Some(value.split(',').map(column).collect::<Result<_, _>>()?)
                }
                "$top" => query.top = Some(value.parse().map_err(|_| Refusal::syntax())?),
                "$count" => query.count = value.parse().map_err(|_| Refusal::syntax())?,
                "$filter" => {
                    let comparisons = split_unquoted(&value, " and ").into_iter();
                    query.filter = comparisons
                        .map(|text| Comparison::parse(text, table))
                        .collect::<Result<_, _>>()?;
                }
                "$orderby" => {
                    for term in value.split(',').map(str::trim) {
                        query.order.push(match term.split_once(' ') {
                            None => (column(term)?, false),
                            Some((name, way @ ("asc" | "desc"))) => (column(name)?, way == "desc"),
                            Some(_) => return Err(Refusal::syntax()),
                        });
                    }
                }
                "$skiptoken" => {
                    query.resume = Some(read_cookie(&value).ok_or_else(Refusal::syntax)?);
                    continue;
                }
                "$skip" => return Err(Refusal::bad_request("Skip Clause is not supported in CRM")),
                "$expand" | "$apply" | "$deltatoken" | "fetchXml" => {
                    return Err(Refusal::not_emulated(&name));
                }
                _ if name.starts_with('$') => {
                    return Err(Refusal::bad_request(format_args!(
                        "The query parameter {name} is not supported"
                    )));
                }
                _ => {}
            }
            query.text += option;
            query.text.push('&');
        }
        Ok(query)
    }

    pub(super) fn select(&self) -> Option<&[String]> {
        self.select.as_deref()
    }

    pub(super) fn page(&self, store: &Store, preferred_size: Option<usize>) -> Page {
        let order = |&a: &Uuid, &b: &Uuid| {
            let by_column = self.order.iter().map(|(column, descending)| {
                let order = compare(store.value(a, column), store.value(b, column));
                if *descending { order.reverse() } else { order }
            });
            by_column.chain([a.cmp(&b)]).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let matches =
            |&id: &Uuid| self.filter.iter().all(|test| test.matches(store.value(id, &test.column)));
        let mut ids: Vec<Uuid> = store.ids().filter(matches).collect();
        let count = self.count.then_some(ids.len().min(LARGEST_PAGE));
        ids.retain(|id| self.resume.is_none_or(|(_, last)| order(id, &last).is_gt()));
        ids.sort_by(order);

        // A preferred page size overrides `$top`.
        let top = self.top.filter(|_| preferred_size.is_none());
        let size = preferred_size
            .map_or(top.unwrap_or(LARGEST_PAGE), |size| size.max(1))
            .min(LARGEST_PAGE);
        let has_more = top.is_none() && ids.len() > size;
        ids.truncate(size);
        let number = self.resume.map_or(1, |(number, _)| number);
        let next_query =
            (ids.first().zip(ids.last()).filter(|_| has_more)).map(|(&first, &last)| {
                format!(
                    "{}$skiptoken={}",
                    self.text,
                    write_cookie(&store.table, number, first, last)
                )
            });
        Page { ids, size, count, next_query }
    }
}

impl Comparison {
    fn parse(text: &str, table: &Table) -> Result<Self, Refusal> {
        let words: Vec<_> =
            split_unquoted(text, " ").into_iter().filter(|word| !word.is_empty()).collect();
        let (&[column, operator, value], false) = (&words[..], text.trim().starts_with('(')) else {
            let richer =
                text.contains('(') || words.iter().any(|&word| word == "or" || word == "not");
            return Err(if richer { Refusal::not_emulated(text) } else { Refusal::syntax() });
        };
        let holds = match operator {
            "eq" => Ordering::is_eq,
            "ne" => Ordering::is_ne,
            "gt" => Ordering::is_gt,
            "ge" => Ordering::is_ge,
            "lt" => Ordering::is_lt,
            "le" => Ordering::is_le,
            _ => return Err(Refusal::syntax()),
        };
        Ok(Self {
            column: column.to_owned(),
            holds,
            value: literal(value, table.type_of(column)?)?,
        })
    }

    /// As in SQL, a null matches no comparison with a value.
    fn matches(&self, value: &Value) -> bool {
        (self.value.is_null() || !value.is_null()) && (self.holds)(compare(value, &self.value))
    }
}

/// Nulls come first, and case is ignored.
fn compare(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::String(a), Value::String(b)) => a.to_lowercase().cmp(&b.to_lowercase()),
        (Value::Number(a), Value::Number(b)) => {
            a.as_f64().partial_cmp(&b.as_f64()).unwrap_or(Ordering::Equal)
        }
        (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
        _ => b.is_null().cmp(&a.is_null()),
    }
}

/// XML inside XML, encoded twice, so that a client that decodes or encodes it again is caught.
fn write_cookie(table: &Table, page: usize, first: Uuid, last: Uuid) -> String {
    let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let id = &table.primary_id;
    let inner =
        format!(r#"<cookie page="{page}"><{id} last="{{{last}}}" first="{{{first}}}" /></cookie>"#);
    let next = page.saturating_add(1);
    encode(&format!(
        r#"<cookie pagenumber="{next}" pagingcookie="{}" istracking="False" />"#,
        encode(&inner)
    ))
}

fn read_cookie(token: &str) -> Option<(usize, Uuid)> {
    fn attribute<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
        Some(xml.split_once(&format!(" {name}=\""))?.1.split_once('"')?.0)
    }
    let inner = percent_encoding::percent_decode_str(attribute(token, "pagingcookie")?)
        .decode_utf8()
        .ok()?;
    Some((attribute(token, "pagenumber")?.parse().ok()?, attribute(&inner, "last")?.parse().ok()?))
}

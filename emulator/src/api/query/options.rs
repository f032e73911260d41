//! Reads OData's query options.

use super::{
    bind::Binder,
    cookie,
    selection::{Order, Selection},
};
use crate::api::{
    Database, Refusal, Table,
    navigation::{Link, Navigation},
    request::Request,
    schema::{Kind, PRIMARY_ID},
    url::{Parameters, Segment, escape_value, split_list},
};

const MOST_EXPANSIONS: usize = 15;

#[derive(Default)]
pub(crate) struct Query {
    /// The columns to show, with those that always come along.
    pub(super) columns: Vec<usize>,
    /// The names in `$select`, if it was given.
    pub(super) selected: Option<Vec<String>>,
    pub(super) expansions: Vec<Expansion>,
    pub(super) count: bool,
    pub(super) top: Option<usize>,
    pub(super) selection: Selection,
}

pub(super) struct Expansion {
    pub(super) name: String,
    pub(super) kind: ExpansionKind,
}

pub(super) enum ExpansionKind {
    /// Only the URL of the parent.
    Reference(Link),
    Parent(Link, Query),
    /// It comes with its options as a query string, for the link to the same rows.
    Children(Link, Query, String),
}

struct Reader<'a> {
    database: &'a Database,
    request: &'a Request<'a>,
    expansions: usize,
    /// Whether any `$expand` is inside another.
    is_nested: bool,
    /// Whether any expansion has `$top` or `$orderby`.
    is_limited: bool,
}

impl Query {
    pub(crate) fn parse(
        database: &Database,
        request: &Request<'_>,
        set: usize,
    ) -> Result<Self, Refusal> {
        let mut reader =
            Reader { database, request, expansions: 0, is_nested: false, is_limited: false };
        let query = reader.query(&request.parameters, set)?;
        if reader.is_nested && reader.is_limited {
            return Err(only_select_and_filter());
        }
        Ok(query)
    }

    pub(super) fn has_nested_expansion(&self) -> bool {
        self.expansions
            .iter()
            .filter_map(Expansion::query)
            .any(|query| !query.expansions.is_empty())
    }

    /// What follows the entity set in `@odata.context`.
    pub(super) fn projection(&self) -> String {
        let expanded = self.expansions.iter().map(|expansion| {
            let inner = expansion.query().map(Self::projection).filter(|inner| !inner.is_empty());
            format!("{}{}", expansion.name, inner.as_deref().unwrap_or("()"))
        });
        let names: Vec<_> = self.selected.iter().flatten().cloned().chain(expanded).collect();
        if names.is_empty() { String::new() } else { format!("({})", names.join(",")) }
    }
}

impl Expansion {
    fn query(&self) -> Option<&Query> {
        match &self.kind {
            ExpansionKind::Reference(_) => None,
            ExpansionKind::Parent(_, query) | ExpansionKind::Children(_, query, _) => Some(query),
        }
    }
}

impl Reader<'_> {
    fn query(&mut self, options: &Parameters<'_>, set: usize) -> Result<Query, Refusal> {
        let (table, aliases) = (self.database.table(set), &self.request.parameters);
        let (mut query, mut selected) = (Query::default(), None);
        for (name, value) in &options.0 {
            // An expression that only starts with an alias is not one itself.
            let value = aliases
                .get(value.trim())
                .filter(|_| value.starts_with('@'))
                .unwrap_or(value.trim());
            let items = || split_list(value, ',');
            match name.trim() {
                "$select" if value == "*" => {}
                "$select" => {
                    // A navigation property may be named, and shows nothing unless it is expanded.
                    let is_column =
                        |name: &&str| self.database.find_navigation(set, name).is_none();
                    let columns =
                        items().filter(|name| table.place(name).is_some() || is_column(name));
                    selected =
                        Some(columns.map(|name| table.find(name)).collect::<Result<_, _>>()?);
                    query.selected = Some(items().map(str::to_owned).collect());
                }
                "$expand" => {
                    let expansions = items().map(|item| self.expansion(item, set));
                    query.expansions = expansions.collect::<Result<_, _>>()?;
                }
                "$top" => query.top = Some(value.parse().map_err(|_| Refusal::syntax())?),
                "$count" => query.count = value.parse().map_err(|_| Refusal::syntax())?,
                "$filter" => {
                    query.selection.filter =
                        Binder::filter(self.database, self.request, set, value)?
                }
                "$orderby" => {
                    let terms = items().map(|term| order(term, table, aliases));
                    query.selection.order = terms.collect::<Result<_, _>>()?;
                }
                "$skip" => return Err(Refusal::bad_request("Skip Clause is not supported in CRM")),
                "$skiptoken" | "$deltatoken" | "$id" => {}
                name @ ("$apply" | "sql") => {
                    return Err(Refusal::not_emulated(format_args!("'{name}'")));
                }
                name if name.starts_with('$') => {
                    return Err(Refusal::bad_request(format_args!(
                        "The query parameter {name} is not supported"
                    )));
                }
                _ => {}
            }
        }
        query.columns = shown_columns(self.database, set, selected);
        query.selection.finish_order(table);
        Ok(query)
    }

    fn expansion(&mut self, text: &str, set: usize) -> Result<Expansion, Refusal> {
        self.expansions += 1;
        if self.expansions > MOST_EXPANSIONS {
            return Err(Refusal::invalid_query(format_args!(
                "A query may have {MOST_EXPANSIONS} expansions."
            )));
        }
        let Segment { name, arguments } = Segment::parse(text)?;
        let reference = name.strip_suffix("/$ref");
        let name = reference.unwrap_or(name).trim();
        let unknown = || Refusal::no_column(self.database.table(set), name);
        let options = Parameters::nested(arguments.unwrap_or_default())?;
        if options.get("$count").is_some() {
            return Err(Refusal::not_emulated("'$count' inside '$expand'"));
        }
        let is_limited = options.get("$top").or(options.get("$orderby")).is_some();
        self.is_limited |= is_limited;
        self.is_nested |= options.get("$expand").is_some();
        let kind = match self.database.navigation(set, name, unknown)? {
            Navigation::ToParent(link) if reference.is_some() => ExpansionKind::Reference(link),
            Navigation::ToParent(_) if is_limited => return Err(only_select_and_filter()),
            Navigation::ToParent(link) => {
                ExpansionKind::Parent(link, self.query(&options, link.parent_set()?)?)
            }
            Navigation::ToChildren(_) if reference.is_some() => {
                return Err(Refusal::invalid_query(
                    "Expand with $ref is only supported on lookup type navigation property.",
                ));
            }
            Navigation::ToChildren(link) => {
                let aliases =
                    self.request.parameters.0.iter().filter(|(name, _)| name.starts_with('@'));
                let pairs = options.0.iter().chain(aliases);
                let pairs: Vec<_> =
                    pairs.map(|(name, value)| format!("{name}={}", escape_value(value))).collect();
                ExpansionKind::Children(link, self.query(&options, link.child)?, pairs.join("&"))
            }
        };
        Ok(Expansion { name: name.to_owned(), kind })
    }
}

impl Selection {
    /// Goes on after the page that gave the request's `$skiptoken`, if it has one.
    pub(super) fn resume(&mut self, request: &Request<'_>, table: &Table) -> Result<(), Refusal> {
        let Some(token) = request.parameters.get("$skiptoken") else { return Ok(()) };
        let place = cookie::unwrap(token).and_then(|xml| cookie::read(&xml, self, table));
        let (page, last) = place.ok_or_else(Refusal::syntax)?;
        (self.earlier_pages, self.after) = (page, Some(last));
        Ok(())
    }
}

/// `None` is all. The primary id always comes along, and so does the currency of any amount.
pub(super) fn shown_columns(
    database: &Database,
    set: usize,
    selected: Option<Vec<usize>>,
) -> Vec<usize> {
    let (fields, system) = (&database.table(set).fields, &database.stores[set].system);
    let Some(mut columns) = selected else {
        return (0..fields.len()).filter(|&column| fields[column].is_shown()).collect();
    };
    let has_amount = columns.iter().any(|&column| fields[column].kind == Kind::Money);
    columns.extend(system.currency.filter(|_| has_amount).into_iter().chain([PRIMARY_ID]));
    columns.sort_unstable();
    columns.dedup();
    columns
}

fn order(term: &str, table: &Table, aliases: &Parameters<'_>) -> Result<Order, Refusal> {
    let (name, is_descending) = match term.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | [name, "asc"] => (aliases.resolve(name), false),
        [name, "desc"] => (aliases.resolve(name), true),
        _ => return Err(Refusal::syntax()),
    };
    if table.lookup_named(name.split('/').next().unwrap_or_default()).is_some() {
        return Err(Refusal::not_emulated("an order by a navigation property"));
    }
    let column = table.find(name)?;
    Ok(Order {
        is_descending,
        is_by_label: table.fields[column].kind.is_lookup(),
        ..Order::by(column)
    })
}

fn only_select_and_filter() -> Refusal {
    Refusal::invalid_query(
        "Only $select and $filter clause can be provided while doing $expand on many-to-one \
         relationship or nested one-to-many relationship.",
    )
}

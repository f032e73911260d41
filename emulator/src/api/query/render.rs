//! Writes rows as JSON, with their annotations and expansions.

use super::{
    cookie,
    filter::Subject,
    options::{Expansion, ExpansionKind, Query, shown_columns},
    selection::{LARGEST_PAGE, Scope},
};
use crate::{
    api::{
        Database,
        json::Json,
        navigation::Link,
        preference,
        request::{Purpose, Request},
        schema::Field,
        store::RowRef,
        value::Cell,
    },
    wire,
};
use bytes::Bytes;
use http::{Response, StatusCode};
use serde_json::Value;

const FORMATTED: &str = "@OData.Community.Display.V1.FormattedValue";
const LOOKUP_TABLE: &str = "@Microsoft.Dynamics.CRM.lookuplogicalname";
const LOOKUP_NAVIGATION: &str = "@Microsoft.Dynamics.CRM.associatednavigationproperty";
const TOTAL_COUNT: &str = "@Microsoft.Dynamics.CRM.totalrecordcount";
const COUNT_EXCEEDED: &str = "@Microsoft.Dynamics.CRM.totalrecordcountlimitexceeded";
const METADATA_VERSION: &str = "@Microsoft.Dynamics.CRM.globalmetadataversion";

/// The size of a page, from which its cost follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueryWork {
    pub(crate) rows: usize,
    /// The columns that were asked for, and those that the table has.
    pub(crate) columns: (usize, usize),
    /// The values of its `In` conditions.
    pub(crate) listed: usize,
}

pub(super) struct Renderer<'a> {
    database: &'a Database,
    request: &'a Request<'a>,
    wants_formatted: bool,
    wants_lookup_table: bool,
    wants_lookup_navigation: bool,
    /// Dataverse pages expanded collections only in a query that nests its expansions.
    pub(super) pages_expansions: bool,
}

impl QueryWork {
    /// `selected` is `None` for all columns.
    pub(super) fn new(
        scope: Scope<'_>,
        rows: usize,
        selected: Option<usize>,
        listed: usize,
    ) -> Self {
        let all = scope.store.table.fields.iter().filter(|field| field.is_shown()).count();
        Self { rows, columns: (selected.unwrap_or(all), all), listed }
    }
}

impl<'a> Renderer<'a> {
    pub(super) fn new(database: &'a Database, request: &'a Request<'a>) -> Self {
        Self {
            database,
            request,
            wants_formatted: request.wants_annotation(FORMATTED),
            wants_lookup_table: request.wants_annotation(LOOKUP_TABLE),
            wants_lookup_navigation: request.wants_annotation(LOOKUP_NAVIGATION),
            pages_expansions: false,
        }
    }

    pub(super) fn for_query(
        database: &'a Database,
        request: &'a Request<'a>,
        query: &Query,
    ) -> Self {
        Self { pages_expansions: query.has_nested_expansion(), ..Self::new(database, request) }
    }

    /// A page. `total` is the number of rows on all pages, if they were counted. `members` writes
    /// the rows, under `value`, and any links.
    pub(super) fn page(
        &self,
        context: &str,
        work: QueryWork,
        total: Option<usize>,
        members: impl FnOnce(&mut Json),
    ) -> Response<Bytes> {
        if self.request.purpose == Purpose::Measure {
            let mut response = wire::empty(StatusCode::OK);
            response.extensions_mut().insert(work);
            return response;
        }
        self.response(StatusCode::OK, context, |json| {
            let count = total.map_or(-1, |total| total.min(LARGEST_PAGE) as i64);
            self.annotate(json, TOTAL_COUNT, count.into());
            self.annotate(json, COUNT_EXCEEDED, (total > Some(LARGEST_PAGE)).into());
            self.annotate(json, METADATA_VERSION, "1".into());
            members(json);
        })
    }

    pub(super) fn response(
        &self,
        status: StatusCode,
        context: &str,
        members: impl FnOnce(&mut Json),
    ) -> Response<Bytes> {
        let mut response = Json::response(status, |json| {
            json.key("@odata.context").value(self.request.context_url(context));
            members(json);
        });
        if let Some(list) = preference(self.request.call, "odata.include-annotations") {
            wire::add_preference(
                response.headers_mut(),
                format_args!("odata.include-annotations=\"{list}\""),
            );
        }
        response
    }

    /// Writes an annotation of the whole reply, if the request asks for it.
    pub(super) fn annotate(&self, json: &mut Json, name: &str, value: Value) {
        if self.request.wants_annotation(name) {
            json.key(name).value(value);
        }
    }

    /// The members of a row's object.
    pub(super) fn row(&self, json: &mut Json, row: RowRef<'_>, query: &Query) {
        json.key("@odata.etag").value(row.etag());
        for &column in &query.columns {
            let field = &row.table().fields[column];
            let cell = if field.is_valid_for_read { row.get(column) } else { &Cell::Null };
            self.property(json, &field.property, cell, field, row);
        }
        for Expansion { name, kind } in &query.expansions {
            match kind {
                ExpansionKind::Reference(link) => match self.database.parent(*link, row) {
                    Some(parent) => json.key(name).object(|json| self.reference(json, parent)),
                    None => json.key(name).value(()),
                },
                ExpansionKind::Parent(link, query) => {
                    self.parent(json.key(name), *link, row, query)
                }
                ExpansionKind::Children(link, query, options) => {
                    let cookie = self.children(json.key(name), *link, row, query);
                    if self.pages_expansions && cookie.is_none() {
                        continue;
                    }
                    let token =
                        cookie.map(|cookie| format!("$skiptoken={}", cookie::skip_token(&cookie)));
                    let options = [options.as_str()].into_iter().chain(token.as_deref());
                    let options: Vec<_> = options.filter(|text| !text.is_empty()).collect();
                    let url = self.request.url(&format!("{}/{name}", row.id().path(row.table())));
                    let link = format!("{url}?{}", options.join("&"));
                    json.annotation(name, "@odata.nextLink").value(link.trim_end_matches('?'));
                }
            }
        }
    }

    pub(super) fn reference(&self, json: &mut Json, row: RowRef<'_>) {
        json.key("@odata.id").value(self.request.url(&row.id().path(row.table())));
    }

    /// A value of `field` under `name`, after its annotations.
    pub(super) fn property(
        &self,
        json: &mut Json,
        name: &str,
        cell: &Cell,
        field: &Field,
        row: RowRef<'_>,
    ) {
        if self.wants_formatted
            && let Some(text) = self.database.formatted(cell, field, row)
        {
            json.annotation(name, FORMATTED).value(text);
        }
        if (self.wants_lookup_table || self.wants_lookup_navigation)
            && let Some(set) = self.database.target_of(cell, field)
        {
            let (table, target) = (row.table(), self.database.table(set));
            let mut lookups = table
                .lookups
                .iter()
                .filter(|lookup| table.fields[lookup.column].property == field.property);
            let lookup =
                lookups.clone().find(|lookup| target.is_named(&lookup.target)).or(lookups.next());
            if let Some(lookup) = lookup.filter(|_| self.wants_lookup_navigation) {
                json.annotation(name, LOOKUP_NAVIGATION).value(&lookup.navigation);
            }
            if self.wants_lookup_table {
                json.annotation(name, LOOKUP_TABLE).value(&target.logical_name);
            }
        }
        json.key(name).cell(cell);
    }

    fn parent(&self, json: &mut Json, link: Link, child: RowRef<'_>, query: &Query) {
        let database = self.database;
        let is_admitted = |row: &RowRef<'_>| {
            query.selection.filter.admits(Subject { database, row: Some(*row), joined: &[] })
        };
        match database.parent(link, child).filter(is_admitted) {
            Some(parent) => json.object(|json| self.row(json, parent, query)),
            None => json.value(()),
        }
    }

    /// Returns the cookie for the next page of them, if they are paged.
    fn children(
        &self,
        json: &mut Json,
        link: Link,
        parent: RowRef<'_>,
        query: &Query,
    ) -> Option<String> {
        let (database, parent) = (self.database, Some((link, parent.guid())));
        let size =
            if self.pages_expansions { self.request.preferred_page_size() } else { query.top };
        let page = query
            .selection
            .page(Scope { database, store: &database.stores[link.child], parent }, size);
        json.array(|json| {
            for hit in &page.hits {
                json.object(|json| self.row(json, hit.row, query));
            }
        });
        page.cookie.filter(|_| self.pages_expansions)
    }
}

impl Database {
    /// The rows of an entity set, without their null columns.
    pub(crate) fn rows(&self, entity_set: &str) -> Vec<Value> {
        let Ok(set) = self.set(entity_set) else { return Vec::new() };
        let columns = shown_columns(self, set, None);
        let to_value = |row: RowRef<'_>| {
            let mut json = Json::default();
            json.object(|json| {
                json.key("@odata.etag").value(row.etag());
                for &column in columns.iter().filter(|&&column| !row.get(column).is_null()) {
                    json.key(&row.table().fields[column].property).cell(row.get(column));
                }
            });
            serde_json::from_slice(&json.into_bytes()).ok()
        };
        self.stores[set].rows().filter_map(to_value).collect()
    }
}

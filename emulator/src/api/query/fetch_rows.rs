//! Answers FetchXML queries, and the views that hold one.

use super::{
    aggregate::Group,
    cookie,
    fetch::{Fetch, Output},
    render::{QueryWork, Renderer},
    selection::{Hit, LARGEST_PAGE, Page, Scope, largest_page},
};
use crate::api::{
    Answer, Database, Refusal, Table, json::Json, preference, request::Request, store::Key,
};
use percent_encoding::percent_decode_str;
use std::collections::HashSet;
use uuid::Uuid;

const PAGING_COOKIE: &str = "@Microsoft.Dynamics.CRM.fetchxmlpagingcookie";
const MORE_RECORDS: &str = "@Microsoft.Dynamics.CRM.morerecords";
const ATTRIBUTE_NAME: &str = "@OData.Community.Display.V1.AttributeName";

/// How far pages can be counted off without a cookie.
const MOST_ROWS_BY_NUMBER: usize = 50_000;

/// One page of a result.
struct Rows<'a> {
    groups: Vec<Group<'a>>,
    has_more: bool,
    cookie: Option<String>,
}

impl Database {
    /// The FetchXML that a request gives, or that of the view that it names.
    pub(super) fn fetch_xml_of(&self, request: &Request<'_>) -> Result<Option<String>, Refusal> {
        if let Some(xml) = request.parameters.get("fetchXml") {
            // One of Microsoft's examples encodes it twice.
            let is_encoded = xml.starts_with('%');
            return Ok(Some(if is_encoded {
                percent_decode_str(xml).decode_utf8_lossy().into()
            } else {
                xml.into()
            }));
        }
        for (option, table) in [("savedQuery", "savedquery"), ("userQuery", "userquery")] {
            let Some(id) = request.parameters.get(option) else { continue };
            let key = Key::Id(Uuid::try_parse(id).map_err(|_| Refusal::syntax())?.into());
            let view =
                self.stores[self.entity(table)?].get(&key).map_err(|missing| match option {
                    "savedQuery" => Refusal::not_emulated(format_args!("the view {id}")),
                    _ => missing,
                })?;
            return Ok(Some(view.get_named("fetchxml").text().unwrap_or_default().to_owned()));
        }
        Ok(None)
    }

    pub(super) fn fetch(&self, request: &Request<'_>, scope: Scope<'_>, xml: &str) -> Answer {
        let table = &*scope.store.table;
        if let Some((option, _)) =
            request.parameters.0.iter().find(|(name, _)| name.starts_with('$') && name != "$count")
        {
            return Err(Refusal::not_emulated(format_args!("'{option}' beside FetchXML")));
        }
        if request.tracks_changes() {
            return Err(Refusal::not_emulated("change tracking with FetchXML"));
        }
        let mut fetch = Fetch::parse(self, request, self.set(&table.entity_set)?, xml)?;
        fetch.resume(table)?;
        let Rows { groups, has_more, cookie } = fetch.page(scope)?;
        let wants_count = fetch.wants_total || request.parameters.get("$count") == Some("true");
        let total = wants_count.then(|| fetch.count(scope)).transpose()?;

        let work = QueryWork::new(
            scope,
            groups.len(),
            Some(fetch.outputs.len()),
            fetch.selection.filter.listed(),
        );
        let renderer = Renderer::new(self, request);
        let response = renderer.page(&table.entity_set, work, total, |json| {
            if let Some(total) = total {
                json.key("@odata.count").value(total.min(LARGEST_PAGE));
            }
            // Published clients rely on getting it unasked, once they give a page number.
            let is_implied = fetch.has_page_number
                && preference(request.call, "odata.include-annotations").is_none();
            if let Some(cookie) =
                cookie.filter(|_| is_implied || request.wants_annotation(PAGING_COOKIE))
            {
                json.key(PAGING_COOKIE).value(cookie);
            }
            renderer.annotate(json, MORE_RECORDS, has_more.into());
            json.key("value").array(|json| {
                for group in &groups {
                    json.object(|json| fetch.write_row(json, &renderer, request, group));
                }
            });
        });
        Ok(response)
    }
}

impl Fetch {
    /// Whether its rows are groups or distinct values, and not rows of the table.
    fn is_reduced(&self) -> bool {
        self.is_aggregate || self.is_distinct
    }

    /// A cookie holds only columns of the root's rows. Other queries go by the page's number.
    fn goes_by_cookie(&self) -> bool {
        !self.is_reduced() && self.selection.order.iter().all(|term| term.by.join.is_none())
    }

    fn resume(&mut self, table: &Table) -> Result<(), Refusal> {
        if let Some(xml) = self.cookie.as_ref().filter(|_| self.goes_by_cookie()) {
            let (page, last) =
                cookie::read(xml, &self.selection, table).ok_or_else(Refusal::invalid_xml)?;
            // A cookie only leads to the page right after its own.
            self.selection.after = (page == self.selection.earlier_pages).then_some(last);
        }
        Ok(())
    }

    fn page<'a>(&'a self, scope: Scope<'a>) -> Result<Rows<'a>, Refusal> {
        let size = self
            .top
            .or(self.page_size)
            .unwrap_or(LARGEST_PAGE)
            .min(largest_page(&scope.store.table));
        let skipped = self.selection.earlier_pages.saturating_mul(size);
        if self.selection.after.is_none() && skipped >= MOST_ROWS_BY_NUMBER {
            return Err(Refusal::invalid_argument(
                "A paging cookie is required for rows past 50,000.",
            ));
        }
        let mut rows = if self.is_reduced() {
            let mut groups: Vec<_> = self.reduced(scope)?.into_iter().skip(skipped).collect();
            let has_more = groups.len() > size;
            groups.truncate(size);
            let cookie =
                has_more.then(|| cookie::write(&self.selection, &scope.store.table, &[], &[]));
            Rows { groups, has_more, cookie }
        } else {
            let Page { hits, cookie, .. } = self.selection.page(scope, Some(size));
            let groups = hits.into_iter().map(|hit| self.group_of(hit)).collect();
            Rows { groups, has_more: cookie.is_some(), cookie }
        };
        if self.top.is_some() {
            (rows.has_more, rows.cookie) = (false, None);
        }
        Ok(rows)
    }

    fn count(&self, scope: Scope<'_>) -> Result<usize, Refusal> {
        if self.is_reduced() {
            return Ok(self.reduced(scope)?.len());
        }
        Ok(self.selection.count(scope))
    }

    /// All rows of an aggregate, or of a query for distinct rows.
    fn reduced<'a>(&'a self, scope: Scope<'a>) -> Result<Vec<Group<'a>>, Refusal> {
        if self.is_aggregate {
            return self.groups(scope);
        }
        let mut seen = HashSet::new();
        let distinct =
            self.selection.sorted(scope, usize::MAX).filter(|hit| seen.insert(self.group_key(hit)));
        Ok(distinct.map(|hit| self.group_of(hit)).collect())
    }

    fn group_of<'a>(&self, hit: Hit<'a>) -> Group<'a> {
        let cells = self.outputs.iter().map(|output| hit.get(output.source).clone());
        Group { cells: cells.collect(), sample: Some(hit) }
    }

    /// Null columns are left out.
    fn write_row(
        &self,
        json: &mut Json,
        renderer: &Renderer<'_>,
        request: &Request<'_>,
        group: &Group<'_>,
    ) {
        if let Some(hit) = group.sample.as_ref().filter(|_| !self.is_reduced()) {
            json.key("@odata.etag").value(hit.row.etag());
        }
        for (Output { name, source, function }, cell) in self.outputs.iter().zip(&group.cells) {
            let row = group.sample.as_ref().and_then(|hit| hit.row_of(*source));
            match row.filter(|_| function.is_none_or(|function| !function.is_count())) {
                _ if cell.is_null() => {}
                None => json.key(name).cell(cell),
                Some(row) => {
                    let field = &row.table().fields[source.column];
                    if *name != field.property && request.wants_annotation(ATTRIBUTE_NAME) {
                        json.annotation(name, ATTRIBUTE_NAME).value(&field.logical_name);
                    }
                    if field.is_valid_for_read {
                        renderer.property(json, name, &field.round(cell.clone()), field, row);
                    }
                }
            }
        }
    }
}

//! Answers OData's reads of rows.

use super::{
    cookie,
    options::Query,
    render::{QueryWork, Renderer},
    selection::{LARGEST_PAGE, Page, Scope},
};
use crate::{
    api::{
        Answer, Database, Refusal,
        json::Json,
        navigation::Collection,
        preference,
        request::Request,
        store::{Key, RowRef, Store},
    },
    wire,
};
use bytes::Bytes;
use http::{Method, Response, StatusCode};

impl Database {
    pub(in crate::api) fn list(&self, request: &Request<'_>, rows: Collection) -> Answer {
        let lagging = self.lagging(request, rows.set);
        let scope = self.scope(rows, lagging.as_ref());
        if let Some(xml) = self.fetch_xml_of(request)? {
            return self.fetch(request, scope, &xml);
        }
        let mut query = Query::parse(self, request, rows.set)?;
        if request.tracks_changes() {
            return self.changes(request, scope, &query);
        }
        let renderer = Renderer::for_query(self, request, &query);
        let context = format!("{}{}", scope.store.table.entity_set, query.projection());
        query.selection.resume(request, &scope.store.table)?;
        Ok(answer_page(&renderer, request, scope, &query, &context, |json, row| {
            renderer.row(json, row, &query)
        }))
    }

    pub(in crate::api) fn list_references(
        &self,
        request: &Request<'_>,
        rows: Collection,
    ) -> Answer {
        let (scope, renderer) = (self.scope(rows, None), Renderer::new(self, request));
        let mut query =
            Query { selected: Some(Vec::new()), ..Query::parse(self, request, rows.set)? };
        query.selection.resume(request, &scope.store.table)?;
        Ok(answer_page(&renderer, request, scope, &query, "Collection($ref)", |json, row| {
            renderer.reference(json, row)
        }))
    }

    pub(in crate::api) fn count(&self, request: &Request<'_>, rows: Collection) -> Answer {
        request.require(Method::GET)?;
        if self.fetch_xml_of(request)?.is_some() {
            return Err(Refusal::not_emulated("'/$count' of FetchXML"));
        }
        let (query, lagging) =
            (Query::parse(self, request, rows.set)?, self.lagging(request, rows.set));
        let count = query.selection.count(self.scope(rows, lagging.as_ref())).min(LARGEST_PAGE);
        Ok(wire::content("text/plain", count.to_string()))
    }

    pub(in crate::api) fn retrieve(&self, request: &Request<'_>, set: usize, key: &Key) -> Answer {
        let (query, lagging) = (Query::parse(self, request, set)?, self.lagging(request, set));
        let row = lagging.as_ref().unwrap_or(&self.stores[set]).get(key)?;
        // The ETag says nothing of related rows or of labels.
        let is_plain = query.expansions.is_empty()
            && preference(request.call, "odata.include-annotations").is_none();
        if is_plain && request.call.header("if-none-match").is_some_and(|etag| etag == row.etag()) {
            return Ok(wire::empty(StatusCode::NOT_MODIFIED));
        }
        Ok(self.show(request, StatusCode::OK, row, &query))
    }

    pub(in crate::api) fn show(
        &self,
        request: &Request<'_>,
        status: StatusCode,
        row: RowRef<'_>,
        query: &Query,
    ) -> Response<Bytes> {
        let renderer = Renderer::for_query(self, request, query);
        let context = format!("{}{}/$entity", row.table().entity_set, query.projection());
        let mut response =
            renderer.response(status, &context, |json| renderer.row(json, row, query));
        wire::append(response.headers_mut(), "etag", row.etag());
        note_page_size(&mut response, request, LARGEST_PAGE);
        response
    }

    fn lagging(&self, request: &Request<'_>, set: usize) -> Option<Store> {
        self.stores[set].lagging(request.call.header("mscrm.sessiontoken"), request.context.now)
    }

    fn scope<'a>(&'a self, rows: Collection, lagging: Option<&'a Store>) -> Scope<'a> {
        Scope {
            database: self,
            store: lagging.unwrap_or(&self.stores[rows.set]),
            parent: rows.parent,
        }
    }
}

impl Query {
    fn page<'a>(&'a self, request: &Request<'_>, scope: Scope<'a>) -> Page<'a> {
        // A preferred page size overrides `$top`.
        match (request.preferred_page_size(), self.top) {
            (None, Some(top)) => Page { cookie: None, ..self.selection.page(scope, Some(top)) },
            (size, _) => self.selection.page(scope, size),
        }
    }

    pub(super) fn work(&self, scope: Scope<'_>, rows: usize) -> QueryWork {
        let selected = self.selected.as_ref().map(Vec::len);
        QueryWork::new(scope, rows, selected, self.selection.filter.listed())
    }
}

fn answer_page(
    renderer: &Renderer<'_>,
    request: &Request<'_>,
    scope: Scope<'_>,
    query: &Query,
    context: &str,
    write_row: impl Fn(&mut Json, RowRef<'_>),
) -> Response<Bytes> {
    let page = query.page(request, scope);
    let total = query.count.then(|| query.selection.count(scope));
    let mut response = renderer.page(context, query.work(scope, page.hits.len()), total, |json| {
        if let Some(total) = total {
            json.key("@odata.count").value(total.min(LARGEST_PAGE));
        }
        json.key("value").array(|json| {
            for hit in &page.hits {
                json.object(|json| write_row(json, hit.row));
            }
        });
        if let Some(cookie) = &page.cookie {
            let token = cookie::skip_token(cookie);
            json.key("@odata.nextLink").value(request.link(&[("$skiptoken", Some(&token))]));
        }
    });
    note_page_size(&mut response, request, page.size);
    response
}

/// Says which page size was applied, if the request preferred one.
pub(super) fn note_page_size(
    response: &mut Response<Bytes>,
    request: &Request<'_>,
    largest: usize,
) {
    if let Some(size) = request.preferred_page_size() {
        let applied = format_args!("odata.maxpagesize={}", size.min(largest));
        wire::add_preference(response.headers_mut(), applied);
    }
}

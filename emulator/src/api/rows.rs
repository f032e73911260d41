//! Lists, reads, writes and deletes rows, one at a time.

use super::{
    Answer, Database, Refusal, Table, Written,
    key::Key,
    payload, preference,
    query::Query,
    request::Request,
    row::{self, Row, Shape},
    store::{Conditions, Store},
    url::escape,
};
use crate::wire;
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde_json::Value;

impl Database {
    /// `key` comes with its text in the URL.
    pub(super) fn serve_rows(
        &mut self,
        request: &Request<'_>,
        set: usize,
        key: Option<(Key, &str)>,
    ) -> Answer {
        let is_read = request.call.method == Method::GET;
        let session_token = request.call.header("mscrm.sessiontoken");
        let lagging = is_read.then(|| self.stores[set].lagging(session_token)).flatten();
        let store = lagging.as_ref().unwrap_or(&self.stores[set]);
        if let (&Method::GET, None, Some(xml)) =
            (&request.call.method, &key, request.parameters.get("fetchXml"))
        {
            return request.fetch(store, xml);
        }
        let query = Query::parse(&request.parameters, &store.table)?;
        match (&request.call.method, key) {
            (&Method::GET, None) => Ok(request.list(store, &query)),
            (&Method::GET, Some((key, _))) => request.retrieve(store, &key, &query),
            (&Method::POST, key @ None) | (&Method::PATCH, key @ Some(_)) => {
                self.write(request, set, key, &query)
            }
            (&Method::DELETE, Some((key, _))) => {
                self.delete(set, &key, Conditions::of(request.call))?;
                Ok(wire::empty(StatusCode::NO_CONTENT))
            }
            (method, _) => Err(Refusal::method(method)),
        }
    }

    /// Creates a row, or upserts the one whose key is given.
    fn write(
        &mut self,
        request: &Request<'_>,
        set: usize,
        key: Option<(Key, &str)>,
        query: &Query,
    ) -> Answer {
        let values = self.decode(request, set, &payload::parse(request.call)?)?;
        let store = &mut self.stores[set];
        let alternate = key.as_ref().filter(|(key, _)| matches!(key, Key::Alternate(_)));
        let alternate = alternate.map(|(_, text)| format!("{}({text})", store.table.entity_set));
        let (id, created) = match key {
            None => (store.create(values, request.author)?, true),
            Some((key, _)) => {
                let key = key.partitioned_by(&values, &store.table);
                store.upsert(&key, values, Conditions::of(request.call), request.author)?
            }
        };
        let path = id.path(&store.table);
        let mut response = wire::empty(StatusCode::NO_CONTENT);
        if preference(request.call, "return") == Some("representation") {
            let status = if created { StatusCode::CREATED } else { StatusCode::OK };
            response = request.show(status, &store.table, store.get(&Key::Id(id))?.1, query);
            wire::append(response.headers_mut(), "preference-applied", "return=representation");
        } else {
            let url = format!("{}/{}", request.root, escape(alternate.as_ref().unwrap_or(&path)));
            wire::append(response.headers_mut(), "odata-entityid", &url);
            wire::append(response.headers_mut(), "location", &url);
        }
        if request.caller.references.is_some() {
            response.extensions_mut().insert(Written(path));
        }
        Ok(response)
    }
}

impl Request<'_> {
    pub(super) fn list(&self, store: &Store, query: &Query) -> Response<Bytes> {
        let page_size = preference(self.call, "odata.maxpagesize");
        let page_size = page_size.and_then(|size| size.parse::<usize>().ok());
        let page = query.page(store, page_size);
        let mut annotations = Vec::new();
        if query.count {
            annotations.push(("@odata.count", page.total.into()));
        }
        if let Some(cookie) = &page.cookie {
            let query = Query::next(self.call.uri.query().unwrap_or_default(), cookie);
            let link = format!("{}/{}?{query}", self.root, store.table.entity_set);
            annotations.push(("@odata.nextLink", link.into()));
        }
        let mut response = self.collection(&store.table, &page.rows, query.shape(), annotations);
        if page_size.is_some() {
            let applied = format_args!("odata.maxpagesize={}", page.size);
            wire::append(response.headers_mut(), "preference-applied", applied);
        }
        response
    }

    pub(super) fn collection(
        &self,
        table: &Table,
        rows: &[&Row],
        shape: Shape<'_>,
        annotations: Vec<(&str, Value)>,
    ) -> Response<Bytes> {
        let rows: Vec<_> = rows.iter().map(|row| row.render(table, shape, &[])).collect();
        let context = ("@odata.context", self.context(&table.entity_set).into());
        let members = ([context].into_iter().chain(annotations))
            .map(|(name, value): (_, Value)| (name, value.to_string()))
            .chain([("value", format!("[{}]", rows.join(",")))]);
        wire::json_text(StatusCode::OK, row::object(members))
    }

    pub(super) fn retrieve(&self, store: &Store, key: &Key, query: &Query) -> Answer {
        let (_, row) = store.get(key)?;
        match self.call.header("if-none-match").is_some_and(|etag| etag == row.etag()) {
            true => Ok(wire::empty(StatusCode::NOT_MODIFIED)),
            false => Ok(self.show(StatusCode::OK, &store.table, row, query)),
        }
    }

    fn show(&self, status: StatusCode, table: &Table, row: &Row, query: &Query) -> Response<Bytes> {
        let context = self.context(&format!("{}/$entity", table.entity_set));
        let json = row.render(table, query.shape(), &[("@odata.context", context.into())]);
        let mut response = wire::json_text(status, json);
        if !table.is_metadata {
            wire::append(response.headers_mut(), "etag", row.etag());
        }
        response
    }
}

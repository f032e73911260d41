//! The Web API: routes a request to a table, and shapes the answer.

mod key;
mod query;
mod refusal;
mod schema;
mod store;

pub use schema::{Column, Table};

use crate::{Call, wire};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use key::Key;
use percent_encoding::percent_decode_str;
use query::Query;
use refusal::Refusal;
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use store::{Conditions, Store};
use uuid::Uuid;

const LONGEST_URL: usize = 32_768;

pub(crate) struct Caller<'a> {
    pub(crate) user_id: Uuid,
    pub(crate) origin: &'a str,
}

pub(crate) struct Database {
    pub(crate) organization: Uuid,
    business_unit: Uuid,
    /// By entity set.
    stores: HashMap<String, Store>,
    rng: fastrand::Rng,
}

/// A request for one table.
struct Operation<'a> {
    call: &'a Call,
    caller: &'a Caller<'a>,
    /// The URL up to and including the version.
    root: &'a str,
    query: Query,
}

impl Database {
    pub(crate) fn new(mut rng: fastrand::Rng) -> Self {
        let (organization, business_unit) = (wire::new_id(&mut rng), wire::new_id(&mut rng));
        let mut database = Self { organization, business_unit, stores: HashMap::new(), rng };
        schema::standard_tables().into_iter().for_each(|table| database.add(table));
        database
    }

    pub(crate) fn add(&mut self, table: Table) {
        self.stores.insert(table.entity_set.clone(), Store::new(table, self.rng.u64(..)));
    }

    pub(crate) fn rows(&self, entity_set: &str) -> Vec<Value> {
        let rows = |store: &Store| store.ids().map(|id| store.render(id, None).into()).collect();
        self.stores.get(entity_set).map_or_else(Vec::new, rows)
    }

    pub(crate) fn respond(&mut self, call: &Call, caller: &Caller<'_>) -> Response<Bytes> {
        self.route(call, caller).unwrap_or_else(Refusal::into_response)
    }

    fn route(&mut self, call: &Call, caller: &Caller<'_>) -> Result<Response<Bytes>, Refusal> {
        let target = call.uri.path_and_query().map_or("", |target| target.as_str());
        if caller.origin.len() + target.len() > LONGEST_URL {
            return Ok(wire::empty(StatusCode::URI_TOO_LONG));
        }
        let path = percent_decode_str(call.uri.path()).decode_utf8_lossy();
        let (version, resource) =
            (path.strip_prefix("/api/data/").and_then(|rest| rest.split_once('/')))
                .filter(|(version, _)| ["v9.0", "v9.1", "v9.2"].contains(version))
                .ok_or_else(|| Refusal::no_segment(&path))?;
        let root = format!("{}/api/data/{version}", caller.origin);

        if let "WhoAmI" | "WhoAmI()" = resource {
            return self.who_am_i(call, caller, &root);
        }
        let (entity_set, rest) =
            resource.split_at(resource.find(['(', '/']).unwrap_or(resource.len()));
        if ["$batch", "$metadata", "EntityDefinitions", ""].contains(&entity_set) {
            return Err(Refusal::not_emulated(entity_set));
        }
        let store =
            self.stores.get_mut(entity_set).ok_or_else(|| Refusal::no_segment(entity_set))?;
        let key = match rest.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')) {
            Some(key) => Some(Key::parse(key, &store.table)?),
            None if rest.is_empty() => None,
            None if rest.contains('/') => return Err(Refusal::not_emulated(rest)),
            None => return Err(Refusal::syntax()),
        };
        let query = Query::parse(call.uri.query().unwrap_or_default(), &store.table)?;
        let operation = Operation { call, caller, root: &root, query };
        match (&call.method, key) {
            (&Method::GET, None) => operation.list(store),
            (&Method::GET, Some(key)) => operation.retrieve(store, &key),
            (&Method::POST, None) => operation.write(store, None),
            (&Method::PATCH, Some(key)) => operation.write(store, Some((&key, rest))),
            (&Method::DELETE, Some(key)) => {
                store.delete(&key, Conditions::of(call))?;
                Ok(wire::empty(StatusCode::NO_CONTENT))
            }
            _ => Err(Refusal::method(&call.method)),
        }
    }

    fn who_am_i(
        &self,
        call: &Call,
        caller: &Caller<'_>,
        root: &str,
    ) -> Result<Response<Bytes>, Refusal> {
        if call.method != Method::GET {
            return Err(Refusal::method(&call.method));
        }
        let body = json!({
            "@odata.context": format!("{root}/$metadata#Microsoft.Dynamics.CRM.WhoAmIResponse"),
            "BusinessUnitId": self.business_unit.to_string(),
            "UserId": caller.user_id.to_string(),
            "OrganizationId": self.organization.to_string(),
        });
        Ok(wire::json(StatusCode::OK, &body))
    }
}

impl Operation<'_> {
    fn list(&self, store: &Store) -> Result<Response<Bytes>, Refusal> {
        let entity_set = &store.table.entity_set;
        let page_size = self.preference("odata.maxpagesize").and_then(|size| size.parse().ok());
        let page = self.query.page(store, page_size);
        let rows = page.ids.iter().map(|&id| store.render(id, self.query.select()).into());
        let mut body = json!({
            "@odata.context": format!("{}/$metadata#{entity_set}", self.root),
            "value": Value::Array(rows.collect()),
        });
        if let Some(count) = page.count {
            body["@odata.count"] = count.into();
        }
        if let Some(query) = page.next_query {
            body["@odata.nextLink"] = format!("{}/{entity_set}?{query}", self.root).into();
        }
        let mut response = wire::json(StatusCode::OK, &body);
        if page_size.is_some() {
            let applied = format_args!("odata.maxpagesize={}", page.size);
            wire::append(response.headers_mut(), "preference-applied", applied);
        }
        Ok(response)
    }

    fn retrieve(&self, store: &Store, key: &Key) -> Result<Response<Bytes>, Refusal> {
        let id = store.find(key).ok_or_else(|| Refusal::no_row(&store.table, key))?;
        match self.call.header("if-none-match") == Some(&store.etag(id)) {
            true => Ok(wire::empty(StatusCode::NOT_MODIFIED)),
            false => Ok(self.row(StatusCode::OK, store, id)),
        }
    }

    /// Creates a row, or upserts the one whose key is given with its text in the URL.
    fn write(
        &self,
        store: &mut Store,
        key: Option<(&Key, &str)>,
    ) -> Result<Response<Bytes>, Refusal> {
        let values = self.json_body()?;
        let user = self.caller.user_id;
        let (id, created) = match key {
            None => (store.create(values, user)?, true),
            Some((key, _)) => store.upsert(key, values, Conditions::of(self.call), user)?,
        };
        if self.preference("return") == Some("representation") {
            let status = if created { StatusCode::CREATED } else { StatusCode::OK };
            let mut response = self.row(status, store, id);
            wire::append(response.headers_mut(), "preference-applied", "return=representation");
            return Ok(response);
        }
        let entity_set = &store.table.entity_set;
        let url = match key {
            Some((Key::Alternate(_), text)) => {
                format!("{}/{entity_set}{}", self.root, key::escape(text))
            }
            _ => format!("{}/{entity_set}({id})", self.root),
        };
        let mut response = wire::empty(StatusCode::NO_CONTENT);
        wire::append(response.headers_mut(), "odata-entityid", &url);
        wire::append(response.headers_mut(), "location", &url);
        Ok(response)
    }

    fn row(&self, status: StatusCode, store: &Store, id: Uuid) -> Response<Bytes> {
        let mut row = store.render(id, self.query.select());
        let context = format!("{}/$metadata#{}/$entity", self.root, store.table.entity_set);
        row.insert("@odata.context".into(), context.into());
        let mut response = wire::json(status, &row.into());
        wire::append(response.headers_mut(), "etag", store.etag(id));
        response
    }

    fn json_body(&self) -> Result<Map<String, Value>, Refusal> {
        let content_type = self.call.header("content-type").unwrap_or_default();
        if !content_type.to_ascii_lowercase().starts_with("application/json") {
            return Err(Refusal::media_type(content_type));
        }
        serde_json::from_slice(&self.call.body).map_err(Refusal::payload)
    }

    fn preference(&self, name: &str) -> Option<&str> {
        let lines =
            self.call.headers.get_all("prefer").iter().filter_map(|line| line.to_str().ok());
        let mut preferences = lines.flat_map(|line| line.split(','));
        preferences.find_map(|preference| preference.trim().strip_prefix(name)?.strip_prefix('='))
    }
}

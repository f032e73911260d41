//! Requests that create, upsert or delete one row.

use super::{
    payload::{self, Draft, Object},
    save::Conditions,
};
use crate::{
    api::{
        Answer, Database, Refusal, Written,
        navigation::{Collection, Link},
        preference,
        query::Query,
        request::{Context, Request},
        route::Address,
        store::{Key, RowId},
    },
    directory::Author,
    wire,
};
use bytes::Bytes;
use http::{Response, StatusCode};
use std::time::Duration;

impl Database {
    pub(in crate::api) fn serve_create(
        &mut self,
        request: &Request<'_>,
        rows: Collection,
    ) -> Answer {
        let (query, mut draft) = self.read_write(request, rows.set)?;
        if let Some((link, parent)) = rows.parent {
            draft.values.set(link.column, self.pointer_along(link, parent));
        }
        let id = self.create(&request.context, rows.set, draft)?;
        self.written(request, rows.set, &id, StatusCode::CREATED, &query)
    }

    /// Creates a row, and points the lookup of `child` at it.
    pub(in crate::api) fn serve_create_parent(
        &mut self,
        request: &Request<'_>,
        link: Link,
        child: &RowId,
    ) -> Answer {
        let (set, context) = (link.parent_set()?, &request.context);
        let (query, draft) = self.read_write(request, set)?;
        let id = self.atomically(|database| {
            let id = database.create(context, set, draft)?;
            let pointer = database.pointer_along(link, id.id);
            database.update_column(context, link.child, child, link.column, pointer).map(|()| id)
        })?;
        self.written(request, set, &id, StatusCode::CREATED, &query)
    }

    pub(in crate::api) fn serve_upsert(
        &mut self,
        request: &Request<'_>,
        row: Address<'_>,
    ) -> Answer {
        let Address { set, key, key_text } = row;
        let (query, draft) = self.read_write(request, set)?;
        let key = key.partitioned_by(&draft.values, self.table(set));
        let conditions = Conditions::of(request.call);
        let (id, created) = self.upsert(&request.context, set, &key, draft, conditions)?;
        let status = if created { StatusCode::CREATED } else { StatusCode::OK };
        let mut response = self.written(request, set, &id, status, &query)?;
        // The reply echoes an alternate key, and so does not tell the row's id.
        if let (Key::Alternate(_), Some(text), StatusCode::NO_CONTENT) =
            (key, key_text, response.status())
        {
            locate(&mut response, &request.url(&format!("{}({text})", self.table(set).entity_set)));
        }
        Ok(response)
    }

    pub(in crate::api) fn serve_delete(
        &mut self,
        request: &Request<'_>,
        row: &Address<'_>,
    ) -> Answer {
        self.delete(&request.context, row.set, &row.key, Conditions::of(request.call))?;
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    /// Creates a row as the user `SYSTEM`, without a request.
    pub(crate) fn add_row(
        &mut self,
        entity_set: &str,
        json: &str,
        origin: &str,
        elapsed: Duration,
    ) -> Result<(), Refusal> {
        let author = Author { user: self.seeds.system_user, delegate: None };
        let context = &Context { author, now: self.time_at(elapsed), origin, references: None };
        let object: Object<'_> = serde_json::from_str(json).map_err(Refusal::payload)?;
        let set = self.set(entity_set)?;
        let draft = self.decode(context, set, &object)?;
        self.create(context, set, draft).map(drop)
    }

    /// The options come first, so that a mistake in them writes nothing.
    fn read_write(&self, request: &Request<'_>, set: usize) -> Result<(Query, Draft), Refusal> {
        let query = Query::parse(self, request, set)?;
        Ok((query, self.decode(&request.context, set, &payload::parse(request.call)?)?))
    }

    /// The answer to a write. It has `status` if it shows the row.
    fn written(
        &self,
        request: &Request<'_>,
        set: usize,
        id: &RowId,
        status: StatusCode,
        query: &Query,
    ) -> Answer {
        let path = id.path(self.table(set));
        let mut response = wire::empty(StatusCode::NO_CONTENT);
        if preference(request.call, "return") == Some("representation") {
            let row = self.stores[set].get(&Key::Id(id.clone()))?;
            response = self.show(request, status, row, query);
            wire::add_preference(response.headers_mut(), "return=representation");
        } else {
            locate(&mut response, &request.url(&path));
        }
        if request.context.references.is_some() {
            response.extensions_mut().insert(Written(path));
        }
        Ok(response)
    }
}

fn locate(response: &mut Response<Bytes>, url: &str) {
    for name in ["odata-entityid", "location"] {
        response.headers_mut().remove(name);
        wire::append(response.headers_mut(), name, url);
    }
}

//! The rows that URLs in a payload name, and `$ref` requests.

use super::payload;
use crate::{
    api::{
        Answer, Database, Refusal,
        json::Json,
        navigation::Link,
        request::{Context, Request},
        store::{Key, RowId},
        url::{Parameters, Segment, split_root, strip_origin},
        value::Cell,
    },
    wire,
};
use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use uuid::Uuid;

impl Database {
    /// Reads, sets or clears the lookup of `child`.
    pub(in crate::api) fn serve_parent_reference(
        &mut self,
        request: &Request<'_>,
        link: Link,
        child: &RowId,
    ) -> Answer {
        let cell = match &request.call.method {
            &Method::PUT => self.pointer_to(&request.context, link, &odata_id(request)?)?,
            &Method::DELETE => Cell::Null,
            &Method::GET => {
                let child = self.stores[link.child].get(&Key::Id(child.clone()))?;
                let Some(parent) = self.parent(link, child) else {
                    return Ok(wire::empty(StatusCode::NO_CONTENT));
                };
                return Ok(Json::response(StatusCode::OK, |json| {
                    json.key("@odata.context").value(request.context_url("$ref"));
                    json.key("@odata.id").value(request.url(&parent.id().path(parent.table())));
                }));
            }
            method => return Err(Refusal::method(method)),
        };
        self.update_column(&request.context, link.child, child, link.column, cell)?;
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    /// Adds a row to the children of `parent`, or takes one out.
    pub(in crate::api) fn serve_child_reference(
        &mut self,
        request: &Request<'_>,
        link: Link,
        parent: Uuid,
        key: Option<Key>,
    ) -> Answer {
        let (context, method) = (&request.context, &request.call.method);
        let key = match (method, key) {
            (&Method::POST, None) => self.key_in(context, &odata_id(request)?, link.child)?,
            (&Method::DELETE, None) => {
                let url = absolute(request.parameters.get("$id").map(str::to_owned))?;
                self.key_in(context, &url, link.child)?
            }
            (&Method::DELETE, Some(key)) => key,
            _ => return Err(Refusal::method(method)),
        };
        let child = self.stores[link.child].get(&key)?;
        let is_child = self.parent_id(link, child).is_some_and(|(_, id)| id == parent);
        if method == Method::POST || is_child {
            let cell =
                if method == Method::POST { self.pointer_along(link, parent) } else { Cell::Null };
            self.update_column(context, link.child, &child.id(), link.column, cell)?;
        }
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    /// The key in a URL, which must be that of a row of `set`.
    pub(super) fn key_in(
        &self,
        context: &Context<'_>,
        url: &str,
        set: usize,
    ) -> Result<Key, Refusal> {
        self.address(context, url, |named| named == set).map(|(_, key)| key)
    }

    /// The value that makes the link's lookup point to the row at `url`, which must exist.
    pub(super) fn pointer_to(
        &self,
        context: &Context<'_>,
        link: Link,
        url: &str,
    ) -> Result<Cell, Refusal> {
        let is_target = |set| self.pointer(link, set, Uuid::nil()).is_some();
        let (set, key) = self.address(context, url, is_target)?;
        Ok(self.pointer(link, set, self.stores[set].get(&key)?.guid()).unwrap_or_default())
    }

    /// The table and the key in a URL, relative or absolute.
    fn address(
        &self,
        context: &Context<'_>,
        url: &str,
        is_allowed: impl Fn(usize) -> bool,
    ) -> Result<(usize, Key), Refusal> {
        let path = strip_origin(url, context.origin).unwrap_or(url);
        let path =
            split_root(path).map_or(path.strip_prefix('/').unwrap_or(path), |(_, rest)| rest);
        let path = percent_decode_str(path).decode_utf8_lossy();
        let Segment { name, arguments } = Segment::parse(context.dereference(&path)?)?;
        match self.set(name).ok().filter(|&set| is_allowed(set)).zip(arguments) {
            Some((set, key)) => {
                Ok((set, Key::parse(key, &self.stores[set], &Parameters::default())?))
            }
            None => {
                Err(Refusal::payload(format_args!("'{url}' is not a row of the related table.")))
            }
        }
    }
}

fn odata_id(request: &Request<'_>) -> Result<String, Refusal> {
    let body: payload::Object<'_> = payload::parse(request.call)?;
    let url = payload::text(&body, "@odata.id")?;
    // A context URL gives a relative one its base.
    match url {
        Some(url) if body.contains_key("@odata.context") => Ok(url),
        url => absolute(url),
    }
}

fn absolute(url: Option<String>) -> Result<String, Refusal> {
    url.filter(|url| url.contains("://") || url.starts_with('$'))
        .ok_or_else(|| Refusal::payload("The related row must be given as an absolute URL."))
}

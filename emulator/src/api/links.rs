//! Lookups: the rows that URLs in a payload name, and `$ref` requests.

use super::{
    Answer, Database, Refusal,
    cell::Cell,
    key::{Key, RowId},
    payload,
    request::Request,
    schema::Lookup,
    store::Conditions,
    url::{Parameters, Segment, split_root, strip_origin},
};
use crate::wire;
use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use uuid::Uuid;

impl Database {
    pub(super) fn serve_link(
        &mut self,
        request: &Request<'_>,
        set: usize,
        key: &Key,
        navigation: Segment<'_>,
    ) -> Answer {
        if !self.is_navigation(set, navigation.name) {
            return Err(Refusal::no_segment(navigation.name));
        }
        if request.call.method == Method::GET {
            return Err(Refusal::not_emulated("GET $ref"));
        }
        match self.collection_valued(set, navigation.name) {
            Some((children, lookup)) => {
                let (parent, column) = (self.stores[set].get(key)?.0.id, lookup.column);
                let child = self.child(request, children, navigation.arguments)?;
                let store = &mut self.stores[children];
                if request.call.method == Method::POST {
                    store.change(&child, column, Cell::Guid(parent))?;
                } else if store.get(&child)?.1.values.get(column).guid() == Some(parent) {
                    store.change(&child, column, Cell::Null)?;
                }
            }
            None if navigation.arguments.is_some() => return Err(Refusal::syntax()),
            None => {
                let Lookup { column, target, .. } = self.single_valued(set, navigation.name)?;
                let cell = match &request.call.method {
                    &Method::PUT => {
                        Cell::Guid(self.locate(request, &odata_id(request)?, target)?.id)
                    }
                    &Method::DELETE => Cell::Null,
                    method => return Err(Refusal::method(method)),
                };
                let column = *column;
                self.stores[set].change(key, column, cell)?;
            }
        }
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    /// The row that a request adds to a collection, or takes out of it.
    fn child(&self, request: &Request<'_>, set: usize, key: Option<&str>) -> Result<Key, Refusal> {
        let table = &self.stores[set].table;
        let url = match (&request.call.method, key) {
            (&Method::POST, None) => odata_id(request)?,
            (&Method::DELETE, None) => absolute(request.parameters.get("$id").map(str::to_owned))?,
            (&Method::DELETE, Some(key)) => return Key::parse(key, table, &request.parameters),
            (method, _) => return Err(Refusal::method(method)),
        };
        self.address(request, &url, &table.entity_set)
    }

    /// Deletes a row, and clears the lookups that point to it.
    pub(super) fn delete(
        &mut self,
        set: usize,
        key: &Key,
        conditions: Conditions<'_>,
    ) -> Result<Uuid, Refusal> {
        let deleted = self.stores[set].delete(key, conditions)?;
        let links: Vec<_> = self.links_to(set).map(|(set, lookup)| (set, lookup.column)).collect();
        for (children, column) in links {
            let store = &mut self.stores[children];
            for child in store.ids_where(column, |id| id == deleted) {
                store.change(&Key::Id(child), column, Cell::Null)?;
            }
        }
        Ok(deleted)
    }

    /// The key in a URL, relative or absolute, which must be that of a row of `entity_set`.
    pub(super) fn address(
        &self,
        request: &Request<'_>,
        url: &str,
        entity_set: &str,
    ) -> Result<Key, Refusal> {
        let path = strip_origin(url, request.caller.origin).unwrap_or(url);
        let path =
            split_root(path).map_or(path.strip_prefix('/').unwrap_or(path), |(_, rest)| rest);
        let path = percent_decode_str(path).decode_utf8_lossy();
        match Segment::parse(request.dereference(&path)?)? {
            Segment { name, arguments: Some(key) } if name == entity_set => {
                Key::parse(key, &self.stores[self.set(name)?].table, &Parameters::default())
            }
            _ => Err(Refusal::payload(format_args!("'{url}' is not a row of '{entity_set}'."))),
        }
    }

    /// The same, for a row that must exist.
    pub(super) fn locate(
        &self,
        request: &Request<'_>,
        url: &str,
        entity_set: &str,
    ) -> Result<&RowId, Refusal> {
        let key = self.address(request, url, entity_set)?;
        Ok(self.stores[self.set(entity_set)?].get(&key)?.0)
    }

    pub(super) fn is_navigation(&self, set: usize, name: &str) -> bool {
        self.stores[set].table.lookup_named(name).is_some()
            || self.collection_valued(set, name).is_some()
    }

    pub(super) fn single_valued(&self, set: usize, name: &str) -> Result<&Lookup, Refusal> {
        self.stores[set].table.lookup_named(name).ok_or_else(|| {
            match self.collection_valued(set, name) {
                Some(_) => Refusal::not_emulated("binding a collection"),
                None => Refusal::payload(format_args!(
                    "An undeclared property '{name}' which only has property annotations in the \
                     payload but no property value was found in the payload."
                )),
            }
        })
    }

    fn collection_valued(&self, set: usize, name: &str) -> Option<(usize, &Lookup)> {
        self.links_to(set).find(|(_, lookup)| lookup.collection == name)
    }

    /// The lookups whose target is `set`, each with the set that has it.
    fn links_to(&self, set: usize) -> impl Iterator<Item = (usize, &Lookup)> {
        let target = &self.stores[set].table.entity_set;
        (self.stores.iter().enumerate())
            .flat_map(|(set, store)| store.table.lookups.iter().map(move |lookup| (set, lookup)))
            .filter(move |(_, lookup)| lookup.target == *target)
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

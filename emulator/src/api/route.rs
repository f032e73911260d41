//! Finds what answers a URL.

use super::{
    Answer, Caller, Database, NAMESPACE, QueryWork, Refusal,
    navigation::{Collection, Navigation},
    request::{Context, Purpose, Request},
    schema::Kind,
    store::Key,
    url::{Parameters, Segment, split_root, split_unquoted},
    write::{Conditions, Message},
};
use crate::{Call, wire};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;

const LONGEST_URL: usize = 32_768;
const MOST_SEGMENTS: usize = 20;

const REF: Segment<'_> = Segment { name: "$ref", arguments: None };
const COUNT: Segment<'_> = Segment { name: "$count", arguments: None };

/// One row, as a URL names it.
pub(super) struct Address<'a> {
    pub(super) set: usize,
    pub(super) key: Key,
    /// What stands between the parentheses, unless the row was reached through a lookup.
    pub(super) key_text: Option<&'a str>,
}

impl Database {
    pub(crate) fn respond(&mut self, call: &Call, caller: &Caller<'_>) -> Response<Bytes> {
        self.route(call, caller, Purpose::Answer).unwrap_or_else(Refusal::into_response)
    }

    /// What `call` would read now, if it is a query of a table.
    pub(crate) fn measure(&mut self, call: &Call, caller: &Caller<'_>) -> Option<QueryWork> {
        let (_, resource) = split_root(call.uri.path()).filter(|_| call.method == Method::GET)?;
        let entity_set = resource.split(['(', '%']).next().filter(|_| !resource.ends_with(')'))?;
        self.named(entity_set)?;
        self.route(call, caller, Purpose::Measure).ok()?.extensions_mut().remove()
    }

    fn route(&mut self, call: &Call, caller: &Caller<'_>, purpose: Purpose) -> Answer {
        let target = call.uri.path_and_query().map_or("", |target| target.as_str());
        // A batch has a limit of its own.
        if caller.references.is_none() && caller.origin.len() + target.len() > LONGEST_URL {
            return Ok(wire::empty(StatusCode::URI_TOO_LONG));
        }
        let path = percent_decode_str(call.uri.path()).decode_utf8_lossy();
        let (root, resource) =
            split_root(&path).ok_or_else(|| match path.contains("/search/") {
                true => Refusal::not_emulated("search"),
                false => Refusal::no_segment(&path),
            })?;
        let request = &Request {
            call,
            purpose,
            root: format!("{}{root}", caller.origin),
            parameters: Parameters::parse(call.uri.query().unwrap_or_default()),
            context: Context {
                author: caller.directory.author(caller.app, call)?,
                now: self.time_at(call.arrived),
                origin: caller.origin,
                references: caller.references,
            },
        };
        request.check_headers()?;
        let mut segments = split_unquoted(resource.trim_end_matches('/'), '/', '\'');
        let first = segments.next().unwrap_or_default();
        let first = Segment::parse(request.context.dereference(first)?)?;
        let rest = segments.map(Segment::parse).collect::<Result<Vec<_>, _>>()?;
        match (first.name, &rest[..]) {
            _ if rest.len() > MOST_SEGMENTS => Err(Refusal::not_emulated("so long a path")),
            (name, []) if let Some(handler) = self.operations.get(name) => {
                request.invoke(handler, first, None)
            }
            (_, []) if let Some(answer) = self.call_function(request, first) => answer,
            ("BulkDelete", []) => self.bulk_delete(request),
            ("EntityDefinitions" | "RelationshipDefinitions" | "sdkmessagefilters", _) => {
                self.serve_metadata(request, first, &rest)
            }
            ("$metadata", []) => self.csdl(request),
            ("", []) => self.service_document(request),
            ("$batch", []) => Err(Refusal::method(&call.method)),
            _ => self.route_in_table(request, first, &rest),
        }
    }

    fn route_in_table(
        &mut self,
        request: &Request<'_>,
        first: Segment<'_>,
        rest: &[Segment<'_>],
    ) -> Answer {
        let set = self.set(first.name)?;
        let rows = Collection { set, parent: None };
        let mut response = self.route_in_collection(request, rows, first.arguments, rest)?;
        let has_token = !request.call.method.is_safe() && request.call.method != Method::DELETE;
        if let Some(token) = self.stores[set].session_token().filter(|_| has_token) {
            wire::append(response.headers_mut(), "x-ms-session-token", token);
        }
        Ok(response)
    }

    fn route_in_collection(
        &mut self,
        request: &Request<'_>,
        rows: Collection,
        key_text: Option<&str>,
        rest: &[Segment<'_>],
    ) -> Answer {
        let (set, method) = (rows.set, &request.call.method);
        let key = key_text.map(|text| Key::parse(text, &self.stores[set], &request.parameters));
        match (key.transpose()?, rows.parent, rest) {
            (None, _, []) if method == Method::GET => self.list(request, rows),
            (None, _, []) if method == Method::POST => self.serve_create(request, rows),
            (None, _, []) => Err(Refusal::method(method)),
            (None, _, [COUNT]) => self.count(request, rows),
            (None, _, [REF]) if method == Method::GET => self.list_references(request, rows),
            (key, Some((link, parent)), [REF]) => {
                self.serve_child_reference(request, link, parent, key)
            }
            (Some(key), None, _) => {
                self.route_in_row(request, Address { set, key, key_text }, rest)
            }
            (None, None, [Segment { name, arguments: None }])
                if let Some(message) = name.strip_prefix(NAMESPACE).and_then(Message::named) =>
            {
                self.serve_bulk(request, set, message)
            }
            (None, None, [operation]) if operation.name.starts_with(NAMESPACE) => {
                self.invoke_bound(request, *operation, None)
            }
            _ => Err(request.unemulated_path()),
        }
    }

    fn route_in_row(
        &mut self,
        request: &Request<'_>,
        row: Address<'_>,
        rest: &[Segment<'_>],
    ) -> Answer {
        let method = &request.call.method;
        let Some((next, rest)) = rest.split_first() else {
            return match *method {
                Method::GET => self.retrieve(request, row.set, &row.key),
                Method::PATCH => self.serve_upsert(request, row),
                Method::DELETE => self.serve_delete(request, &row),
                _ => Err(Refusal::method(method)),
            };
        };
        if !method.is_safe() {
            Conditions::of(request.call).get(&self.stores[row.set], &row.key)?;
        }
        if let Some(column) = self.table(row.set).place(next.name) {
            return match self.table(row.set).fields[column].kind {
                Kind::File | Kind::Image => self.serve_file(request, &row, column, rest),
                _ => self.serve_property(request, &row, column, rest),
            };
        }
        if next.name.starts_with(NAMESPACE) || next.name.starts_with('$') {
            let id = self.stores[row.set].get(&row.key)?.guid();
            return match rest {
                [] => self.invoke_bound(request, *next, Some(id)),
                _ => Err(request.unemulated_path()),
            };
        }
        let navigation = self.navigation(row.set, next.name, || Refusal::no_segment(next.name))?;
        let found = self.stores[row.set].get(&row.key)?;
        match (navigation, rest) {
            (Navigation::ToChildren(link), _) => {
                let children = link.children_of(found.guid());
                self.route_in_collection(request, children, next.arguments, rest)
            }
            _ if next.arguments.is_some() => Err(Refusal::syntax()),
            (Navigation::ToParent(link), [REF]) => {
                self.serve_parent_reference(request, link, &found.id())
            }
            (Navigation::ToParent(link), []) if method == Method::POST => {
                self.serve_create_parent(request, link, &found.id())
            }
            (Navigation::ToParent(link), _) if method == Method::GET => {
                let Some((_, id)) = self.parent_id(link, found) else {
                    return Ok(wire::empty(StatusCode::NO_CONTENT));
                };
                let (set, key) = (link.parent_set()?, Key::Id(id.into()));
                self.route_in_row(request, Address { set, key, key_text: None }, rest)
            }
            _ => Err(request.unemulated_path()),
        }
    }
}

//! Finds what answers a URL.

use super::{
    Answer, Caller, Database, NAMESPACE, Refusal,
    bulk::Message,
    key::Key,
    request::Request,
    url::{Parameters, Segment, split_root, split_unquoted},
};
use crate::{Call, wire};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

const LONGEST_URL: usize = 32_768;

impl Database {
    pub(crate) fn respond(&mut self, call: &Call, caller: &Caller<'_>) -> Response<Bytes> {
        self.route(call, caller).unwrap_or_else(Refusal::into_response)
    }

    fn route(&mut self, call: &Call, caller: &Caller<'_>) -> Answer {
        let target = call.uri.path_and_query().map_or("", |target| target.as_str());
        // A batch has a limit of its own.
        if caller.references.is_none() && caller.origin.len() + target.len() > LONGEST_URL {
            return Ok(wire::empty(StatusCode::URI_TOO_LONG));
        }
        let path = percent_decode_str(call.uri.path()).decode_utf8_lossy();
        let (root, resource) = split_root(&path).ok_or_else(|| Refusal::no_segment(&path))?;
        let request = &Request {
            call,
            caller,
            author: caller.directory.author(caller.app, call)?,
            root: format!("{}{root}", caller.origin),
            parameters: Parameters::parse(call.uri.query().unwrap_or_default()),
        };
        let mut segments = split_unquoted(resource, '/', '\'');
        let first = Segment::parse(request.dereference(segments.next().unwrap_or_default())?)?;
        let rest = segments.map(Segment::parse).collect::<Result<Vec<_>, _>>()?;
        match (first.name, &rest[..]) {
            (name, []) if let Some(handler) = self.operations.get(name) => {
                request.invoke(handler, first, None)
            }
            ("BulkDelete", []) => self.bulk_delete(request),
            ("WhoAmI", []) => self.who_am_i(request),
            ("EntityDefinitions", _) => self.entity_definitions(request, first.arguments, &rest),
            ("sdkmessagefilters", []) if first.arguments.is_none() => self.message_filters(request),
            ("$batch", []) => Err(Refusal::method(&call.method)),
            ("$metadata" | "sdkmessagefilters" | "", _) => Err(Refusal::not_emulated(resource)),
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
        self.stores[set].now = request.call.arrived;
        let mut response = self.route_in_set(request, set, first, rest)?;
        let has_token = !request.call.method.is_safe() && request.call.method != Method::DELETE;
        if let Some(token) = self.stores[set].session_token().filter(|_| has_token) {
            wire::append(response.headers_mut(), "x-ms-session-token", token);
        }
        Ok(response)
    }

    fn route_in_set(
        &mut self,
        request: &Request<'_>,
        set: usize,
        first: Segment<'_>,
        rest: &[Segment<'_>],
    ) -> Answer {
        let table = &self.stores[set].table;
        let key = first.arguments.map(|text| Key::parse(text, table, &request.parameters));
        match (key.transpose()?, rest) {
            (key, []) => self.serve_rows(request, set, key.zip(first.arguments)),
            (Some(key), [navigation, Segment { name: "$ref", arguments: None }]) => {
                self.serve_link(request, set, &key, *navigation)
            }
            (key, [operation])
                if let Some(name) = operation.name.strip_prefix(NAMESPACE)
                    && let Some(handler) = self.operations.get(name) =>
            {
                let target = key.map(|key| self.stores[set].get(&key)).transpose()?;
                request.invoke(handler, *operation, target.map(|(row, _)| row.id))
            }
            (None, [Segment { name, arguments: None }])
                if let Some(message) = name.strip_prefix(NAMESPACE).and_then(Message::named) =>
            {
                self.serve_bulk(request, set, message)
            }
            (_, [next, ..]) => Err(Refusal::not_emulated(next.name)),
        }
    }

    fn who_am_i(&self, request: &Request<'_>) -> Answer {
        request.require(Method::GET)?;
        let user = request.author.delegate.unwrap_or(request.author.user);
        let body = json!({
            "@odata.context": request.context("Microsoft.Dynamics.CRM.WhoAmIResponse"),
            "BusinessUnitId": self.business_unit.to_string(),
            "UserId": user.to_string(),
            "OrganizationId": self.organization.to_string(),
        });
        Ok(wire::json(StatusCode::OK, &body))
    }
}

//! Follows a URL through the metadata.

use super::{
    item::{Item, Related},
    options::{Options, unknown},
};
use crate::{
    api::{
        Answer, Database, NAMESPACE, Refusal,
        request::Request,
        schema::{Lacks, standard},
        url::{Segment, unquote},
    },
    wire,
};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde_json::{Map, Value};
use uuid::Uuid;

impl Database {
    pub(in crate::api) fn serve_metadata(
        &mut self,
        request: &Request<'_>,
        first: Segment<'_>,
        rest: &[Segment<'_>],
    ) -> Answer {
        if request.call.method != Method::GET {
            return self.edit_metadata(request, first, rest);
        }
        let root = match first.name {
            "EntityDefinitions" => Item::entities(self),
            "RelationshipDefinitions" => {
                Item::relationships(self.stores.iter().map(|store| &*store.table))
            }
            _ => Item::message_filters(self),
        };
        let mut options = Options {
            database: self,
            options: &request.parameters,
            aliases: &request.parameters,
            is_cast: false,
        };
        let mut found = self.narrow(request, Related::Many(root), first)?;
        for segment in rest {
            let type_name = segment.name.strip_prefix(NAMESPACE);
            options.is_cast = type_name.is_some();
            let next = match (found, type_name) {
                (found, Some(type_name)) => cast(found, type_name)?,
                (Related::One(Some(item)), None) => match item.related(self, segment.name) {
                    Some(related) => related,
                    None if rest.last() == Some(segment) => {
                        return self.property(request, &item, segment.name);
                    }
                    None => return Err(unknown(&item, segment.name)),
                },
                _ => return Err(request.unemulated_path()),
            };
            found = self.narrow(request, next, *segment)?;
        }
        let (body, suffix) = match found {
            Related::Many(items) => {
                (Map::from_iter([("value".to_owned(), options.list(&items)?)]), "")
            }
            Related::One(Some(item)) => (options.show(&item)?, "/$entity"),
            Related::One(None) => return Ok(wire::empty(StatusCode::NO_CONTENT)),
        };
        Ok(answer(request, body, suffix))
    }

    /// Picks the one item that the segment's key names, if it has a key.
    pub(super) fn narrow<'a>(
        &'a self,
        request: &Request<'_>,
        found: Related<'a>,
        segment: Segment<'_>,
    ) -> Result<Related<'a>, Refusal> {
        let (items, key) = match (found, segment.arguments) {
            (found, None) => return Ok(found),
            (Related::Many(items), Some(key)) => (items, key),
            (Related::One(_), Some(_)) => return Err(Refusal::syntax()),
        };
        let is_partial = matches!(items.first(), Some(Item::Attribute(table, _)) if table.lacks == Lacks::ColumnsAndRelationships);
        let mut items = items.into_iter();
        let item = match Uuid::try_parse(request.parameters.resolve(key)) {
            Ok(id) => items.find(|item| item.id().1 == id),
            Err(_) => {
                let (property, literal) =
                    request.parameters.arguments(key).next().ok_or_else(Refusal::syntax)??;
                let name = unquote(literal).ok_or_else(Refusal::syntax)?;
                let is_named = |item: &Item<'_>| {
                    item.properties(self, Some(&[property]))
                        .get(property)
                        .is_some_and(|own| *own == name)
                };
                let item = items.find(is_named);
                let is_gap = match segment.name {
                    "EntityDefinitions" => standard::is_absent_table(&name),
                    other => is_partial || other == "RelationshipDefinitions",
                };
                if item.is_none() && is_gap {
                    return Err(Refusal::not_emulated(format_args!("the definition of '{name}'")));
                }
                item
            }
        };
        item.map(|item| Related::One(Some(item)))
            .ok_or_else(|| Refusal::no_metadata(segment.name, key))
    }

    fn property(&self, request: &Request<'_>, item: &Item<'_>, name: &str) -> Answer {
        let value = item.properties(self, Some(&[name])).remove(name);
        let body = match value.ok_or_else(|| unknown(item, name))? {
            Value::Object(members) => members,
            value => Map::from_iter([("value".to_owned(), value)]),
        };
        Ok(answer(request, body, ""))
    }
}

/// Keeps the items of one type.
fn cast<'a>(found: Related<'a>, type_name: &str) -> Result<Related<'a>, Refusal> {
    if type_name == "EnumAttributeMetadata" {
        return Err(Refusal::invalid_query("A cast to EnumAttributeMetadata is not supported."));
    }
    if type_name == "ManyToManyRelationshipMetadata" {
        return Err(Refusal::not_emulated("many-to-many relationships"));
    }
    if !type_name.ends_with("Metadata") {
        return Err(Refusal::not_emulated(format_args!("'{type_name}'")));
    }
    let is_of_type = |item: &Item<'_>| item.type_name() == type_name;
    match found {
        Related::Many(items) => Ok(Related::Many(items.into_iter().filter(is_of_type).collect())),
        Related::One(item) if item.as_ref().is_none_or(is_of_type) => Ok(Related::One(item)),
        Related::One(_) => Err(Refusal::no_segment(type_name)),
    }
}

fn answer(request: &Request<'_>, mut body: Map<String, Value>, suffix: &str) -> Response<Bytes> {
    let path = request.call.uri.path().splitn(5, '/').last().unwrap_or_default();
    body.insert(
        "@odata.context".into(),
        request.context_url(format_args!("{path}{suffix}")).into(),
    );
    wire::json(StatusCode::OK, &body.into())
}

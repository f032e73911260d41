//! `CreateMultiple`, `UpdateMultiple`, `UpsertMultiple` and `DeleteMultiple`.

use super::{
    Answer, Database, NAMESPACE, Refusal, Table,
    key::{Key, RowId},
    payload::{self, Object},
    request::Request,
    row::Values,
    store::Conditions,
};
use crate::{Call, wire};
use http::{Method, StatusCode};
use serde_json::{Value, json, value::RawValue};
use std::collections::HashSet;
use uuid::Uuid;

const ERROR_DETAILS: &str = "@Microsoft.PowerApps.CDS.ErrorDetails.Plugin.BulkApiErrorDetails";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Message {
    Create,
    Update,
    Upsert,
    Delete,
}

impl Message {
    pub(super) const ALL: [Self; 4] = [Self::Create, Self::Update, Self::Upsert, Self::Delete];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|message| message.name() == name)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Create => "CreateMultiple",
            Self::Update => "UpdateMultiple",
            Self::Upsert => "UpsertMultiple",
            Self::Delete => "DeleteMultiple",
        }
    }

    pub(super) fn is_supported_by(self, table: &Table) -> bool {
        table.has_bulk_messages && (self != Self::Delete || table.is_elastic())
    }
}

/// How many targets `call` has, if it is one of the four messages.
pub(crate) fn count_targets(call: &Call) -> Option<usize> {
    Message::named(call.uri.path().rsplit_once(NAMESPACE)?.1)?;
    let targets =
        payload::parse::<Object<'_>>(call).ok().and_then(|body| body.get("Targets").copied());
    let targets = targets.and_then(|json| serde_json::from_str::<Vec<&RawValue>>(json.get()).ok());
    Some(targets.map_or(0, |targets| targets.len()))
}

struct Target {
    /// Its place in `Targets`.
    index: usize,
    key: Option<Key>,
    /// An error here fails only this row of an elastic table.
    values: Result<Values, Refusal>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Id(RowId),
    Fingerprint(Box<str>),
}

impl Database {
    pub(super) fn serve_bulk(
        &mut self,
        request: &Request<'_>,
        set: usize,
        message: Message,
    ) -> Answer {
        request.require(Method::POST)?;
        let table = &self.stores[set].table;
        if !message.is_supported_by(table) {
            return Err(Refusal::unsupported_message(table, message.name()));
        }
        let elastic = table.is_elastic();
        let targets = self.targets(request, set, message)?;
        let ids = match elastic {
            true => self.apply_each(request, set, message, targets)?,
            false => self.atomically(|database| {
                let apply = |target| database.apply(request, set, message, target);
                targets.into_iter().map(apply).collect()
            })?,
        };
        if message != Message::Create {
            return Ok(wire::empty(StatusCode::NO_CONTENT));
        }
        let context = request.context("Microsoft.Dynamics.CRM.CreateMultipleResponse");
        let ids: Value = ids.iter().map(Uuid::to_string).collect();
        Ok(wire::json(StatusCode::OK, &json!({ "@odata.context": context, "Ids": ids })))
    }

    /// Reads the whole payload before any row is written.
    fn targets(
        &self,
        request: &Request<'_>,
        set: usize,
        message: Message,
    ) -> Result<Vec<Target>, Refusal> {
        let mut body: Object<'_> = payload::parse(request.call)?;
        let json = body.remove("Targets").map_or("[]", RawValue::get);
        if let Some(name) = body.keys().find(|name| !name.contains('@')) {
            return Err(Refusal::payload(format_args!("'{name}' is not a valid parameter.")));
        }
        let objects: Vec<Object<'_>> = serde_json::from_str(json).map_err(Refusal::payload)?;
        if objects.is_empty() {
            return Err(Refusal::invalid_argument("Targets must hold at least one row."));
        }
        let (mut targets, mut seen) = (Vec::with_capacity(objects.len()), HashSet::new());
        for (index, object) in objects.iter().enumerate() {
            let target = self.target(request, set, message, index, object)?;
            let identity = match &target.key {
                _ if !matches!(message, Message::Update | Message::Upsert) => None,
                Some(Key::Id(id)) => Some(Identity::Id(id.clone())),
                Some(Key::Alternate(key)) => {
                    self.stores[set].fingerprint(key).map(Identity::Fingerprint)
                }
                None => None,
            };
            if identity.is_none_or(|identity| seen.insert(identity)) {
                targets.push(target);
            } else if message == Message::Upsert {
                return Err(Refusal::invalid_argument("Two targets have the same key."));
            }
        }
        Ok(targets)
    }

    fn target(
        &self,
        request: &Request<'_>,
        set: usize,
        message: Message,
        index: usize,
        object: &Object<'_>,
    ) -> Result<Target, Refusal> {
        let table = &self.stores[set].table;
        let kind = payload::text(object, "@odata.type")?.unwrap_or_default();
        if kind.trim_start_matches('#').strip_prefix(NAMESPACE) != Some(&table.logical_name) {
            return Err(Refusal::payload(format_args!(
                "Each target needs the '@odata.type' '{NAMESPACE}{}'.",
                table.logical_name
            )));
        }
        let values = match self.decode(request, set, object) {
            Err(refusal) if refusal.status() != StatusCode::NOT_FOUND => return Err(refusal),
            values => values,
        };
        let url = payload::text(object, "@odata.id")?;
        let key = url.map(|url| self.address(request, &url, &table.entity_set)).transpose()?;
        let Ok(given) = &values else { return Ok(Target { index, key, values }) };
        let key = match key {
            Some(Key::Alternate(key))
                if message == Message::Upsert && key.iter().any(|(at, _)| given.has(*at)) =>
            {
                return Err(Refusal::invalid_argument(
                    "The columns of the key in '@odata.id' must not be in the target too.",
                ));
            }
            Some(key) => Some(key.partitioned_by(given, table)),
            None => RowId::of(given, table).map(Key::Id),
        };
        Ok(Target { index, key, values })
    }

    fn apply(
        &mut self,
        request: &Request<'_>,
        set: usize,
        message: Message,
        Target { key, values, .. }: Target,
    ) -> Result<Uuid, Refusal> {
        let (store, values, author) = (&mut self.stores[set], values?, request.author);
        let written = match (message, key) {
            (Message::Create, _) | (Message::Upsert, None) => store.create(values, author),
            (_, None) => {
                Err(Refusal::invalid_argument("Entity Id must be specified for Operation"))
            }
            (Message::Delete, Some(key)) => return self.delete(set, &key, Conditions::default()),
            (Message::Update, Some(key)) => {
                store.upsert(&key, values, Conditions::UPDATE_ONLY, author).map(|(id, _)| id)
            }
            (Message::Upsert, Some(key)) => {
                store.upsert(&key, values, Conditions::default(), author).map(|(id, _)| id)
            }
        };
        written.map(|row| row.id).map_err(Refusal::in_bulk)
    }

    /// Carries on past failures, and then answers with the first.
    fn apply_each(
        &mut self,
        request: &Request<'_>,
        set: usize,
        message: Message,
        targets: Vec<Target>,
    ) -> Result<Vec<Uuid>, Refusal> {
        let (mut ids, mut details, mut first) = (Vec::new(), Vec::new(), None);
        for target in targets {
            let index = target.index;
            let id = if let Some(Key::Id(row)) = &target.key { row.id } else { Uuid::nil() };
            match self.apply(request, set, message, target) {
                Ok(id) => ids.push(id),
                Err(refusal) => {
                    let (id, status) = (id.to_string(), refusal.status().as_u16());
                    details.push(json!({ "RequestIndex": index, "Id": id, "StatusCode": status }));
                    first.get_or_insert(refusal);
                }
            }
        }
        match first {
            None => Ok(ids),
            Some(refusal) if request.wants_annotation(ERROR_DETAILS) => {
                Err(refusal.annotated(ERROR_DETAILS, Value::from(details).to_string()))
            }
            Some(refusal) => Err(refusal),
        }
    }
}

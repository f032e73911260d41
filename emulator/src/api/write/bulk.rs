//! `CreateMultiple`, `UpdateMultiple`, `UpsertMultiple` and `DeleteMultiple`.

use super::{
    payload::{self, Draft, Object},
    save::Conditions,
};
use crate::{
    Call, Switch,
    api::{
        Answer, Database, NAMESPACE, Refusal, Table,
        request::Request,
        store::{Key, RowId},
    },
    wire,
};
use http::{Method, StatusCode};
use serde_json::{Value, json, value::RawValue};
use std::collections::HashSet;
use uuid::Uuid;

const ERROR_DETAILS: &str = "@Microsoft.PowerApps.CDS.ErrorDetails.Plugin.BulkApiErrorDetails";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Message {
    Create,
    Update,
    Upsert,
    Delete,
}

impl Message {
    pub(crate) const ALL: [Self; 4] = [Self::Create, Self::Update, Self::Upsert, Self::Delete];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|message| message.name() == name)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Create => "CreateMultiple",
            Self::Update => "UpdateMultiple",
            Self::Upsert => "UpsertMultiple",
            Self::Delete => "DeleteMultiple",
        }
    }

    pub(crate) fn is_supported_by(self, table: &Table) -> bool {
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
    draft: Result<Draft, Refusal>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Id(RowId),
    Fingerprint(Box<str>),
}

impl Database {
    pub(in crate::api) fn serve_bulk(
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
        let apply_all = |database: &mut Self, targets: Vec<_>| {
            let apply = |target| database.apply(request, set, message, target);
            targets.into_iter().map(apply).collect::<Result<Vec<_>, _>>()
        };
        let mut ids = if elastic {
            self.apply_each(request, set, message, targets)?
        } else if self.switches.has(Switch::PartialBulkMessages) {
            apply_all(self, targets)?
        } else {
            self.atomically(|database| apply_all(database, targets))?
        };
        if self.switches.has(Switch::ReversedBulkIds) {
            ids.reverse();
        }
        if message != Message::Create {
            return Ok(wire::empty(StatusCode::NO_CONTENT));
        }
        let context = request.context_url("Microsoft.Dynamics.CRM.CreateMultipleResponse");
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
                    let store = &self.stores[set];
                    let print =
                        store.key_of(key).and_then(|columns| store.fingerprint(columns, key));
                    print.map(Identity::Fingerprint)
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
        let draft = match self.decode(&request.context, set, object) {
            Err(refusal) if refusal.status() != StatusCode::NOT_FOUND => return Err(refusal),
            draft => draft,
        };
        let url = payload::text(object, "@odata.id")?;
        let key = url.map(|url| self.key_in(&request.context, &url, set)).transpose()?;
        let Ok(Draft { values: given, .. }) = &draft else {
            return Ok(Target { index, key, draft });
        };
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
        Ok(Target { index, key, draft })
    }

    fn apply(
        &mut self,
        request: &Request<'_>,
        set: usize,
        message: Message,
        Target { key, draft, .. }: Target,
    ) -> Result<Uuid, Refusal> {
        let (context, draft) = (&request.context, draft?);
        let conditions = match message {
            Message::Update => Conditions::UPDATE_ONLY,
            _ => Conditions::default(),
        };
        let written = match (message, key) {
            (Message::Create, _) | (Message::Upsert, None) => self.create(context, set, draft),
            (_, None) => {
                Err(Refusal::invalid_argument("Entity Id must be specified for Operation"))
            }
            (Message::Delete, Some(key)) => return self.delete(context, set, &key, conditions),
            (Message::Update | Message::Upsert, Some(key)) => {
                self.upsert(context, set, &key, draft, conditions).map(|(id, _)| id)
            }
        };
        written.map(|row| row.id).map_err(|refusal| refusal.in_bulk(self.switches))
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

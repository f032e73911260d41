//! The ways to name a row.

use super::{Store, Values};
use crate::{
    Switch,
    api::{Refusal, Table, schema::PRIMARY_ID, url::Parameters, value::Cell},
};
use uuid::Uuid;

/// Dataverse cannot address a row whose key holds one of these.
const UNSUPPORTED: [char; 10] = ['/', '<', '>', '*', '%', '&', ':', '\\', '?', '+'];

/// What makes a row unique. Only rows of elastic tables have a partition.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RowId {
    pub(crate) id: Uuid,
    pub(crate) partition: Option<Box<str>>,
}

impl RowId {
    /// The row with this id in the partition that `values` name.
    pub(crate) fn new(id: Uuid, values: &Values, table: &Table) -> Self {
        let partition = table.partition.and_then(|column| values.get(column).text());
        Self { id, partition: partition.map(Box::from) }
    }

    /// The row whose primary id is among `values`.
    pub(crate) fn of(values: &Values, table: &Table) -> Option<Self> {
        Some(Self::new(values.get(PRIMARY_ID).guid()?, values, table))
    }

    pub(crate) fn values(&self, table: &Table) -> Values {
        let partition = table.partition.zip(self.partition.clone().map(Cell::Text));
        [(PRIMARY_ID, Cell::Guid(self.id))].into_iter().chain(partition).collect()
    }

    /// The row's path below the API's root, not yet escaped.
    pub(crate) fn path(&self, table: &Table) -> String {
        let (set, id) = (&table.entity_set, self.id);
        match &self.partition {
            None => format!("{set}({id})"),
            Some(partition) => {
                let (name, partition) = (table.primary_id(), partition.replace('\'', "''"));
                format!("{set}({name}={id},partitionid='{partition}')")
            }
        }
    }
}

impl From<Uuid> for RowId {
    fn from(id: Uuid) -> Self {
        Self { id, partition: None }
    }
}

#[derive(Clone)]
pub(crate) enum Key {
    Id(RowId),
    Alternate(Values),
}

impl Key {
    /// Parses what stands between the parentheses of `accounts(...)`.
    pub(crate) fn parse(
        text: &str,
        store: &Store,
        parameters: &Parameters<'_>,
    ) -> Result<Self, Refusal> {
        let table = &*store.table;
        if let Ok(id) = Uuid::try_parse(parameters.resolve(text)) {
            let partition = table.partition.and(parameters.get("partitionId")).map(Box::from);
            return Ok(Self::Id(RowId { id, partition }));
        }
        if text.contains(UNSUPPORTED) && !store.switches.has(Switch::OddKeysInUrls) {
            return Err(Refusal::syntax());
        }
        let mut values = Values::default();
        for argument in parameters.arguments(text) {
            let (name, literal) = argument?;
            let column = table.find(name)?;
            values.set(column, Cell::from_url(literal, &table.fields[column])?);
        }
        let is_identity = |column| column == PRIMARY_ID || Some(column) == table.partition;
        let only_identity = values.iter().all(|(column, _)| is_identity(*column));
        match RowId::of(&values, table) {
            Some(id) if only_identity => Ok(Self::Id(id)),
            _ if store.key_of(&values).is_some() => Ok(Self::Alternate(values)),
            _ => Err(Refusal::bad_request(
                "The key in the request URI is not valid for this resource.",
            )),
        }
    }

    /// A write may give an elastic row's partition in its body, and not in its URL.
    pub(crate) fn partitioned_by(self, values: &Values, table: &Table) -> Self {
        match self {
            Self::Id(RowId { id, partition: None }) => Self::Id(RowId::new(id, values, table)),
            key => key,
        }
    }
}

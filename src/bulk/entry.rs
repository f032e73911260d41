//! A row that has been found fit to send, and what identifies it.

use super::{Change, Mode, Outcome, Row, Status, plan::Plan};
use crate::api::{
    Error, Fingerprint, Key, Table,
    members::{Member, members, text_of},
};
use uuid::Uuid;

/// What a row costs in memory beside its text.
const OVERHEAD: usize = 512;
const LARGEST_ROW: usize = 16 * 1024 * 1024;
/// Dataverse allows 900 bytes of UTF-16. A lookup, or a number, is longer as text.
const LONGEST_KEY: usize = 2000;

pub(super) struct Entry {
    pub(super) index: u64,
    row: Row,
    pub(super) identity: Identity,
    /// It has values that a create would drop, and that an update must then set.
    pub(super) has_late_values: bool,
    pub(super) stage: Stage,
    /// What a comparison has found in the table.
    pub(super) stored: Option<Box<Stored>>,
}

/// What a row's next call does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Compare,
    Write,
}

pub(super) struct Stored {
    pub(super) id: Uuid,
    /// For each of the row's [values](Entry::values), whether the table has it already.
    pub(super) is_unchanged: Vec<bool>,
}

pub(super) struct Identity {
    pub(super) key: Key,
    /// `None` for a row that is named by an alternate key.
    pub(super) id: Option<Uuid>,
    pub(super) fingerprint: Fingerprint,
}

impl Entry {
    /// Gives the row back if it cannot be sent.
    pub(super) fn new(index: u64, row: Row, plan: &Plan) -> Result<Self, (Row, Error)> {
        let examined = parse(&row).and_then(|values| {
            let identity = Identity::of(&row, &values, plan)?;
            plan.note_ignored(&values);
            Ok((identity, values.iter().any(|value| plan.is_late(value))))
        });
        let stage = if plan.skips_unchanged { Stage::Compare } else { Stage::Write };
        match examined {
            Ok((identity, has_late_values)) => {
                Ok(Self { index, row, identity, has_late_values, stage, stored: None })
            }
            Err(error) => Err((row, error)),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.row.json().map_or(0, str::len) + self.row.source().map_or(0, str::len) + OVERHEAD
    }

    /// The values, without those that identify the row.
    pub(super) fn values(&self, plan: &Plan) -> Vec<Member<'_>> {
        let mut members = members(self.row.json().unwrap_or_default()).unwrap_or_default();
        let key = &self.identity.key;
        members.retain(|(name, value)| {
            !name.starts_with("@odata.")
                && *name != plan.table.primary_id_attribute
                && key.columns().iter().all(|(column, _)| column != name)
                && !(value.get() == "null" && key.is_set_by(name))
        });
        members
    }

    pub(super) fn end(self, status: Status, change: Option<Change>) -> Outcome {
        Outcome { index: self.index, row: self.row, id: self.identity.id, status, change }
    }
}

fn parse(row: &Row) -> Result<Vec<Member<'_>>, Error> {
    let json = row.values.as_ref().map_err(Error::clone)?.get();
    if json.len() > LARGEST_ROW {
        return Err(Error::invalid("the row is over the limit of 16 MiB"));
    }
    members(json).ok_or_else(|| Error::invalid("a row must be a JSON object"))
}

impl Identity {
    /// The columns of its alternate key, in order of name. It is empty for an id.
    pub(super) fn key_columns(&self) -> Vec<&str> {
        let columns = self.key.columns().iter().filter(|_| self.id.is_none());
        let mut columns: Vec<_> = columns.map(|(column, _)| &**column).collect();
        columns.sort_unstable();
        columns
    }

    fn of(row: &Row, values: &[Member<'_>], plan: &Plan) -> Result<Self, Error> {
        let (table, id_column) = (&plan.table, &plan.table.primary_id_attribute);
        let not_an_id = |_| Error::invalid(format!("`{id_column}` is not a GUID"));
        let own_id =
            text_of(values, id_column).map(|id| id.parse().map_err(not_an_id)).transpose()?;
        let mut partition = table.is_elastic().then(|| text_of(values, Table::PARTITION)).flatten();

        let id = match (&row.key, own_id, &row.source_key) {
            (Some(key), ..) => {
                check(key, values)?;
                let Some((id, in_key)) = table.split_address(key) else {
                    return Self::alternate(key, own_id, plan);
                };
                if own_id.is_some_and(|own| own != id) {
                    return Err(differs(id_column));
                }
                partition = in_key.map(str::to_owned).or(partition);
                id
            }
            (None, Some(id), _) => id,
            (None, None, Some(source)) if !source.is_empty() => {
                let no_job = || Error::invalid("a row with a source key needs a job with a job_id");
                Uuid::new_v5(&plan.namespace.ok_or_else(no_job)?, source.as_bytes())
            }
            (None, None, _) => {
                return Err(Error::invalid(format!(
                    "the row has no key, source key or `{id_column}`"
                )));
            }
        };
        // Dataverse would take it for no id, and make one up.
        if id.is_nil() {
            return Err(Error::invalid("the row's id is all zeros"));
        }
        let key = table.address(id, partition.as_deref());
        check(&key, &[])?;
        if !key.fits_url() {
            return Err(Error::invalid(
                r"a `partitionid` cannot hold a control character or one of / < > * % & : \ ? +",
            ));
        }
        Ok(Self { key, id: Some(id), fingerprint: id })
    }

    fn alternate(key: &Key, own_id: Option<Uuid>, plan: &Plan) -> Result<Self, Error> {
        if plan.mode == Mode::Create {
            return Err(Error::invalid("to create a row by an alternate key, use Mode::Upsert"));
        }
        if own_id.is_some() && plan.mode != Mode::Delete {
            return Err(Error::invalid("the row has both an alternate key and an id; give it one"));
        }
        Ok(Self { key: key.clone(), id: None, fingerprint: key.fingerprint() })
    }
}

fn check(key: &Key, values: &[Member<'_>]) -> Result<(), Error> {
    key.check()?;
    // The column is left out of the body, so another value in it would be lost.
    if let Some(column) = key.contradicted_by(values) {
        return Err(differs(column));
    }
    let mut length = 0;
    for (_, value) in key.columns() {
        length += value.to_plain()?.len();
    }
    if length > LONGEST_KEY {
        return Err(Error::invalid("the row's key is longer than Dataverse allows"));
    }
    Ok(())
}

fn differs(column: &str) -> Error {
    Error::invalid(format!("the row's `{column}` differs from its key"))
}

//! A row that has been found fit to send, and what identifies it.

use super::{
    Mode, Outcome, Row, Status,
    members::{Member, members},
    plan::Plan,
};
use crate::api::{Error, Key};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};
use uuid::Uuid;

/// What a row costs in memory beside its text.
const OVERHEAD: usize = 512;
const LARGEST_ROW: usize = 16 * 1024 * 1024;
/// Dataverse allows 900 bytes, and encoding can make each of them nine.
const LONGEST_KEY: usize = 10_000;
const PARTITION: &str = "partitionid";

/// Equal for rows that Dataverse may take for the same. Workers split their input by it, so it is
/// the same in every process.
pub(super) type Fingerprint = Uuid;

pub(super) struct Entry {
    pub(super) index: u64,
    row: Row,
    pub(super) identity: Identity,
}

pub(super) struct Identity {
    pub(super) key: Key,
    pub(super) id: Option<Uuid>,
    pub(super) is_derived: bool,
    pub(super) fingerprint: Fingerprint,
}

impl Entry {
    pub(super) fn new(index: u64, row: Row, identity: Identity) -> Self {
        Self { index, row, identity }
    }

    pub(super) fn bytes(&self) -> usize {
        self.row.json().map_or(0, str::len) + self.row.source().map_or(0, str::len) + OVERHEAD
    }

    /// The values, without those that identify the row.
    pub(super) fn values(&self, plan: &Plan) -> impl Iterator<Item = Member<'_>> {
        let mut members = members(self.row.json().unwrap_or_default()).unwrap_or_default();
        members.retain(|(name, _)| {
            !name.starts_with("@odata.")
                && *name != plan.table.primary_id_attribute
                && self.identity.key.columns().iter().all(|(column, _)| column != name)
        });
        members.into_iter()
    }

    /// The partition of a row of an elastic table.
    pub(super) fn partition(&self) -> Option<(&str, &str)> {
        let (_, value) = self.identity.key.columns().iter().find(|(name, _)| name == PARTITION)?;
        Some((PARTITION, value.to_plain().ok()?)).filter(|_| self.identity.id.is_some())
    }

    pub(super) fn end(self, status: Status) -> Outcome {
        Outcome { index: self.index, row: self.row, id: self.identity.id, status }
    }
}

impl Identity {
    pub(super) fn of(row: &Row, plan: &Plan) -> Result<Self, Error> {
        let json = row.values.as_ref().map_err(Error::clone)?.get();
        if json.len() > LARGEST_ROW {
            return Err(Error::invalid("the row is over the limit of 16 MiB"));
        }
        let values = members(json).ok_or_else(|| Error::invalid("a row must be a JSON object"))?;
        let text_of = |column: &str| {
            let (_, value) =
                values.iter().rfind(|(name, v)| name == column && v.get() != "null")?;
            Some(serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned()))
        };
        let id_column = &plan.table.primary_id_attribute;
        let not_an_id = |_| Error::invalid(format!("`{id_column}` is not a GUID"));
        let own_id =
            text_of(id_column).map(|id: String| id.parse().map_err(not_an_id)).transpose()?;

        let (id, is_derived) = match (&row.key, own_id, &row.source_key) {
            (Some(key), ..) if key.id().is_none() => {
                return Self::alternate(key, own_id, plan, text_of);
            }
            (Some(key), Some(id), _) if key.id() != Some(id) => return Err(differs(id_column)),
            (Some(key), ..) => (key.id().unwrap_or_default(), false),
            (None, Some(id), _) => (id, false),
            (None, None, Some(source)) if !source.is_empty() => {
                let no_job = || Error::invalid("a row with a source key needs a job with a job_id");
                (Uuid::new_v5(&plan.namespace.ok_or_else(no_job)?, source.as_bytes()), true)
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
        let key = match text_of(PARTITION).filter(|_| plan.table.is_elastic()) {
            Some(partition) => Key::new(id_column, id).and(PARTITION, partition),
            None => id.into(),
        };
        check(&key)?;
        Ok(Self { key, id: Some(id), is_derived, fingerprint: id })
    }

    fn alternate(
        key: &Key,
        own_id: Option<Uuid>,
        plan: &Plan,
        text_of: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Error> {
        if plan.mode == Mode::Create {
            return Err(Error::invalid("to create a row by an alternate key, use Mode::Upsert"));
        }
        if own_id.is_some() && plan.mode != Mode::Delete {
            return Err(Error::invalid("the row has both an alternate key and an id; give it one"));
        }
        check(key)?;
        let mut parts = Vec::new();
        for (column, value) in key.columns() {
            let value = value.to_plain()?;
            // The column is left out of the body, so another value in it would be lost.
            if text_of(column).is_some_and(|text| text != value) {
                return Err(differs(column));
            }
            parts.push(format!("{column}={}\n", collate(value)));
        }
        parts.sort();
        Ok(Self {
            key: key.clone(),
            id: None,
            is_derived: false,
            fingerprint: Uuid::new_v5(&Uuid::nil(), parts.concat().as_bytes()),
        })
    }
}

fn check(key: &Key) -> Result<(), Error> {
    match key.to_path()?.len() {
        ..=LONGEST_KEY => Ok(()),
        _ => Err(Error::invalid("the row's key is longer than Dataverse allows")),
    }
}

fn differs(column: &str) -> Error {
    Error::invalid(format!("the row's `{column}` differs from its key"))
}

/// The database ignores case and trailing spaces, and in most languages accents and width.
fn collate(text: &str) -> String {
    let letters = text.trim_end().nfkd().filter(|&c| !is_combining_mark(c));
    letters.flat_map(char::to_uppercase).collect()
}

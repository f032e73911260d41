//! Where a query or a scan has got to.

use super::{Error, members::members, scan::IdRange};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};
use uuid::Uuid;

const FORMAT: u32 = 1;

/// Where a query or a scan has got to. [`Query::resume`](super::Query::resume) goes on from there,
/// in this process or another.
///
/// Store it with serde, or as text with `to_string` and `parse`. It holds ids, and for a query that
/// is sorted or filtered also the values that say where it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    format: u32,
    /// Tells the query from any other.
    query: Uuid,
    position: Position,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Position {
    Start,
    /// The ranges that a scan has yet to give.
    Ranges(Vec<IdRange>),
    Page(PagePosition),
    End,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct PagePosition {
    /// `None` for the first page.
    pub(super) link: Option<String>,
    /// The rows from there on that have been given. A count would go wrong if the page changed.
    pub(super) given: Vec<RowMark>,
    /// How many rows have been given in all.
    pub(super) count: usize,
}

/// Tells a row from the others of its table, without knowing which column is its id.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct RowMark(Uuid);

impl RowMark {
    /// Made of the row's own ids. Lookups, whose names start with `_`, can change.
    pub(super) fn of(row: &str) -> Self {
        let mut identity = members(row).unwrap_or_default();
        identity.retain(|(name, value)| {
            let is_id =
                name.ends_with("id") && Uuid::try_parse(value.get().trim_matches('"')).is_ok();
            is_id && !name.starts_with('_') || name == "partitionid"
        });
        identity.sort_by(|a, b| a.0.cmp(&b.0));
        let text: String = identity.iter().map(|(_, value)| value.get()).collect();
        Self(fingerprint(&text))
    }
}

/// The same in every release, since users store it.
pub(super) fn fingerprint(text: &str) -> Uuid {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, text.as_bytes())
}

impl Checkpoint {
    pub(super) fn new(query: Uuid, position: Position) -> Self {
        Self { format: FORMAT, query, position }
    }

    /// Whether every row has been given.
    pub fn is_finished(&self) -> bool {
        matches!(self.position, Position::End)
    }

    pub(super) fn position_in(self, query: Uuid) -> Result<Position, Error> {
        if self.format != FORMAT {
            return Err(Error::invalid("the checkpoint is of a later release"));
        }
        if self.query != query {
            return Err(Error::invalid(
                "the checkpoint is of another query; the environment, impersonated user, table, \
                 columns, filters and values must be the same",
            ));
        }
        Ok(self.position)
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        serde_json::from_str(text).map_err(|_| Error::invalid("the text is not a checkpoint"))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").finish_non_exhaustive()
    }
}

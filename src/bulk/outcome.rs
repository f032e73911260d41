use super::Row;
use crate::api::Error;
use std::fmt;
use uuid::Uuid;

/// What became of one row.
#[derive(Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The row's position in the input, from 0. Outcomes come in any order.
    pub index: u64,
    /// The row, to be logged or tried again.
    pub row: Row,
    /// Its id, unless it was named by an alternate key.
    pub id: Option<Uuid>,
    /// How it ended.
    pub status: Status,
    /// What the job did to the table, for a row that is written. It is `None` if the table was so
    /// already, and where the server does not say: for `UpsertMultiple`, and after a lost reply.
    pub change: Option<Change>,
}

/// What a write did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Change {
    /// It made a new row.
    Created,
    /// It changed a row that existed.
    Updated,
    /// It removed a row.
    Deleted,
}

/// How a row ended.
#[derive(Clone, Debug)]
pub enum Status {
    /// The table is as the row asks.
    Written {
        /// It was so already: the row was there with the same values, or a row to delete was not
        /// there.
        already: bool,
    },
    /// The server refused the row, or it could not be sent as it is.
    Rejected(Error),
    /// A reply was lost, and reading the row back did not settle it. Running the job again is safe.
    Unknown(Error),
    /// The job had stopped, for this reason. The row is not written.
    NotAttempted(Error),
}

/// The counts of a job. When it has ended, the four statuses add up to `read`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Rows taken from the input, not counting those of other partitions.
    pub read: u64,
    /// Rows that are written.
    pub written: u64,
    /// Those of them that were so already.
    pub already: u64,
    /// Those of them that are known to be [created](Change::Created).
    pub created: u64,
    /// Those of them that are known to be [updated](Change::Updated).
    pub updated: u64,
    /// Rows that were rejected.
    pub rejected: u64,
    /// Rows whose outcome is unknown.
    pub unknown: u64,
    /// Rows that were not attempted.
    pub not_attempted: u64,
    /// An upper bound on the operations on rows that count against the daily licence entitlement:
    /// each row of each write that may have run, even if it was rolled back, and each query.
    pub operations: u64,
}

impl Progress {
    /// The rows that have an outcome.
    pub fn done(&self) -> u64 {
        self.written + self.rejected + self.unknown + self.not_attempted
    }

    pub(super) fn count(&mut self, Outcome { status, change, .. }: &Outcome) {
        self.created += u64::from(*change == Some(Change::Created));
        self.updated += u64::from(*change == Some(Change::Updated));
        self.already += u64::from(matches!(status, Status::Written { already: true }));
        *match status {
            Status::Written { .. } => &mut self.written,
            Status::Rejected(_) => &mut self.rejected,
            Status::Unknown(_) => &mut self.unknown,
            Status::NotAttempted(_) => &mut self.not_attempted,
        } += 1;
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Outcome").field("index", &self.index).field("status", &self.status))
            .field("change", &self.change)
            .finish_non_exhaustive()
    }
}

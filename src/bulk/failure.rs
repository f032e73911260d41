//! What the error of a call, or of one row in it, asks the job to do.

use crate::{
    ErrorKind as StackError,
    api::{Error, ErrorKind, codes},
    classify::SqlFailure,
};
use serde::Deserialize;
use std::collections::HashSet;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// It was throttled or not admitted, and waiting cures that.
    Busy,
    /// The database failed, and may well work another time.
    Interrupted(SqlFailure),
    /// A plug-in refused the row, on a table that may have kept it all the same.
    RefusedLate,
    /// It was rolled back or not taken, for its size.
    TooLarge,
    /// It may have run, and may still be running.
    Lost { timed_out: bool },
    /// No call can work.
    Fatal,
    /// The server does not want these rows.
    Refused,
}

impl FailureKind {
    pub(super) fn of(error: &Error) -> Self {
        let stack = error.of_stack().map(crate::Error::kind);
        let status = error.status().map(|status| status.as_u16());
        match (error.kind(), status, error.code()) {
            (ErrorKind::NotRun, ..) => match stack {
                None | Some(StackError::Busy | StackError::QueueFull) => Self::Busy,
                Some(_) => Self::Fatal,
            },
            (ErrorKind::Invalid, ..) => Self::Refused,
            (_, Some(429), _) => Self::Busy,
            (_, Some(500), _) if let Some(failure) = error.sql_failure() => {
                Self::Interrupted(failure)
            }
            (ErrorKind::Unknown, Some(..502), _) if error.may_follow_write() => Self::RefusedLate,
            (ErrorKind::Unknown | ErrorKind::Unreadable, ..) => {
                Self::Lost { timed_out: status == Some(504) || stack == Some(StackError::TimedOut) }
            }
            _ if let Some(failure) = error.sql_failure() => Self::Interrupted(failure),
            (_, Some(401), _) => Self::Fatal,
            (.., Some(codes::ENVIRONMENT_DISABLED | codes::ADMINISTRATION_MODE)) => Self::Fatal,
            (_, Some(413), _) | (.., Some(codes::SQL_TIMEOUT)) => Self::TooLarge,
            _ => Self::Refused,
        }
    }
}

/// The positions of the rows that failed in a call on an elastic table, if the error
/// lists them. The list can also have rows that succeeded.
pub(super) fn failed_targets(error: &Error, targets: usize) -> Option<HashSet<usize>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Detail {
        request_index: usize,
        status_code: Option<u16>,
    }
    let details: Vec<Detail> = serde_json::from_str(error.row_details()?).ok()?;
    let failed = details.iter().filter(|detail| !matches!(detail.status_code, Some(200..300)));
    let failed: HashSet<_> = failed.map(|detail| detail.request_index).collect();
    (!failed.is_empty() && failed.iter().all(|&index| index < targets)).then_some(failed)
}

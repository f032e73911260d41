//! What the error of a call, or of one row in it, asks the job to do.

use crate::{
    ErrorKind as StackError,
    api::{Error, ErrorKind, codes},
};
use serde::Deserialize;
use std::collections::HashSet;

/// A deadlock, and the three that the first bulk calls on a new table can meet.
const PASSING_SQL_ERRORS: [&str; 4] = ["1205", "3732", "2766", "2812"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trouble {
    /// Nothing ran, and waiting cures it.
    Busy,
    /// It was rolled back, and may well work another time.
    Contended,
    /// It was rolled back or not taken, for its size.
    TooLarge,
    /// It may have run, and may still be running.
    Lost { timed_out: bool },
    /// No call can work.
    Fatal,
    /// The server does not want these rows.
    Refused,
}

impl Trouble {
    pub(super) fn of(error: &Error) -> Self {
        let stack = error.of_stack().map(crate::Error::kind);
        let status = error.status().map(|status| status.as_u16());
        match (error.kind(), status, error.code()) {
            (ErrorKind::NotRun, ..) => match stack {
                None | Some(StackError::Busy | StackError::QueueFull) => Self::Busy,
                Some(_) => Self::Fatal,
            },
            (ErrorKind::Invalid, ..) => Self::Refused,
            (ErrorKind::Unknown | ErrorKind::Unreadable, ..) => {
                Self::Lost { timed_out: status == Some(504) || stack == Some(StackError::TimedOut) }
            }
            (_, Some(429), _) => Self::Busy,
            (_, Some(300..=399 | 401), _) => Self::Fatal,
            (.., Some(codes::ENVIRONMENT_DISABLED | codes::ADMINISTRATION_MODE)) => Self::Fatal,
            (_, Some(413), _) | (.., Some(codes::SQL_TIMEOUT)) => Self::TooLarge,
            (.., Some(codes::ROLLED_BACK)) => Self::Contended,
            (.., Some(codes::SQL)) if is_passing(error) => Self::Contended,
            _ => Self::Refused,
        }
    }
}

fn is_passing(error: &Error) -> bool {
    let number = error.message().and_then(|message| message.rsplit_once("Sql Number: "));
    let number = number.and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next());
    number.is_some_and(|number| PASSING_SQL_ERRORS.contains(&number))
}

/// The positions of the rows that failed in a call on an elastic table, if the error lists them.
pub(super) fn failed_targets(error: &Error, targets: usize) -> Option<HashSet<usize>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Failure {
        request_index: usize,
    }
    let details = error.detail("BulkApiErrorDetails")?.as_str()?;
    let failures: Vec<Failure> = serde_json::from_str(details).ok()?;
    let failed: HashSet<_> = failures.iter().map(|failure| failure.request_index).collect();
    (!failed.is_empty() && failed.iter().all(|&index| index < targets)).then_some(failed)
}

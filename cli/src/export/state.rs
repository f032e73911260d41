//! The file that `--changes` keeps between runs.

use crate::whole_file::WholeFile;
use dataverse_tower::api::ChangeToken;
use serde::{Deserialize, Serialize};
use std::{io::ErrorKind, path::Path};
use tower::BoxError;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    format: u32,
    #[serde(flatten)]
    subject: Subject,
    token: ChangeToken,
    /// Whether the run that saved this wrote every row.
    full_copy: bool,
}

/// What a token is good for.
#[derive(Serialize, Deserialize)]
pub(super) struct Subject {
    pub(super) environment: String,
    pub(super) table: String,
    pub(super) columns: Vec<String>,
    pub(super) labels: bool,
}

impl State {
    pub(super) fn new(subject: Subject, token: ChangeToken, full_copy: bool) -> Self {
        Self { format: FORMAT, subject, token, full_copy }
    }

    /// `None` if a full copy is needed.
    pub(super) fn token_for(now: &Subject, path: &Path) -> Result<Option<ChangeToken>, BoxError> {
        let Some(Self { subject: then, token, .. }) = Self::read(path)? else { return Ok(None) };
        if (&then.environment, &then.table) != (&now.environment, &now.table) {
            let Subject { table, environment, .. } = then;
            return Err(format!("it follows `{table}` at {environment}; name another file").into());
        }
        // The earlier files lack such a column, and so would the token's rows.
        if let Some(added) = now.columns.iter().find(|column| !then.columns.contains(column)) {
            eprintln!("dvtower: the column `{added}` is new, so this is a full copy");
            return Ok(None);
        }
        if then.labels != now.labels {
            eprintln!("dvtower: --labels differs from the last run, so this is a full copy");
            return Ok(None);
        }
        Ok(Some(token))
    }

    fn read(path: &Path) -> Result<Option<Self>, BoxError> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        // A script that wants a fresh name often makes an empty file.
        if text.trim().is_empty() {
            return Ok(None);
        }
        let foreign = |error| format!("it is not the state of an export ({error})");
        match serde_json::from_str::<Version>(&text).map_err(foreign)?.format {
            FORMAT => Ok(Some(serde_json::from_str(&text).map_err(foreign)?)),
            other => Err(format!("its format is {other}, and this release reads {FORMAT}").into()),
        }
    }

    pub(super) fn save(&self, file: WholeFile) -> std::io::Result<()> {
        serde_json::to_writer_pretty(file.file(), self)?;
        file.commit()
    }
}

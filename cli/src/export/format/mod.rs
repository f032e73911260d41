//! The formats of files, and what their writers have in common.

mod csv;
mod json_lines;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "xlsx")]
mod xlsx;

use super::{columns::Columns, row::Cell};
use std::{fs::File, path::Path};
use tower::BoxError;

const BUFFER_BYTES: usize = 256 * 1024;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Csv {
        is_raw: bool,
    },
    JsonLines,
    #[cfg(feature = "parquet")]
    Parquet,
    #[cfg(feature = "xlsx")]
    Xlsx,
}

pub(super) trait Writer {
    /// `row` has one cell for each field.
    fn write(&mut self, row: &[Cell<'_>]) -> Result<(), BoxError>;

    fn finish(self: Box<Self>) -> Result<(), BoxError>;
}

impl Format {
    pub(super) fn of(path: &Path, is_raw: bool) -> Result<Self, String> {
        match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "csv" => Ok(Self::Csv { is_raw }),
            "jsonl" | "ndjson" => Ok(Self::JsonLines),
            #[cfg(feature = "parquet")]
            "parquet" => Ok(Self::Parquet),
            #[cfg(feature = "xlsx")]
            "xlsx" => Ok(Self::Xlsx),
            other if ["parquet", "xlsx"].contains(&other) => {
                Err(format!("this dvtower was built without the feature `{other}`"))
            }
            _ => Err("the name must end in .csv, .jsonl, .xlsx or .parquet".into()),
        }
    }

    pub(super) fn writer(
        self,
        columns: &Columns,
        file: File,
    ) -> Result<Box<dyn Writer + '_>, BoxError> {
        let fields = &columns.fields;
        Ok(match self {
            Self::Csv { is_raw } => Box::new(csv::Csv::new(fields, file, is_raw)?),
            Self::JsonLines => Box::new(json_lines::JsonLines::new(fields, file)?),
            #[cfg(feature = "parquet")]
            Self::Parquet => Box::new(parquet::Parquet::new(&columns.table, fields, file)?),
            #[cfg(feature = "xlsx")]
            Self::Xlsx => Box::new(xlsx::Xlsx::new(&columns.table, fields, file)?),
        })
    }
}

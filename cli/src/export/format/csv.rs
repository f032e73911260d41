//! CSV in UTF-8, with a header.

use super::{BUFFER_BYTES, Cell, Writer};
use crate::export::columns::Field;
use std::fs::File;
use tower::BoxError;

pub(super) struct Csv {
    writer: csv::Writer<File>,
    is_raw: bool,
}

impl Csv {
    pub(super) fn new(fields: &[Field], file: File, is_raw: bool) -> csv::Result<Self> {
        let mut writer = csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(file);
        writer.write_record(fields.iter().map(|field| &field.name))?;
        Ok(Self { writer, is_raw })
    }
}

impl Writer for Csv {
    fn write(&mut self, row: &[Cell<'_>]) -> Result<(), BoxError> {
        for cell in row {
            match cell {
                Cell::Text(text) if !self.is_raw && needs_guard(text) => {
                    self.writer.write_field(format!("'{text}"))?;
                }
                _ => self.writer.write_field(cell.as_str())?,
            }
        }
        Ok(self.writer.write_record(None::<&str>)?)
    }

    fn finish(mut self: Box<Self>) -> Result<(), BoxError> {
        Ok(self.writer.flush()?)
    }
}

/// Text that only looks guarded is guarded too, so that a reader can always undo the guard.
fn needs_guard(text: &str) -> bool {
    text.trim_start_matches(['\'', ' ']).starts_with(['=', '+', '-', '@', '\t', '\r', '\n'])
}

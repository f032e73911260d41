//! One JSON object on each line.

use super::{BUFFER_BYTES, Cell, Writer};
use crate::export::columns::Field;
use std::{
    fs::File,
    io::{BufWriter, Write},
};
use tower::BoxError;

pub(super) struct JsonLines {
    out: BufWriter<File>,
    /// What comes before each field's value, such as `,"name":`.
    keys: Vec<String>,
}

impl JsonLines {
    pub(super) fn new(fields: &[Field], file: File) -> serde_json::Result<Self> {
        let keys = fields.iter().enumerate().map(|(place, field)| {
            let separator = if place == 0 { '{' } else { ',' };
            Ok(format!("{separator}{}:", serde_json::to_string(&field.name)?))
        });
        let keys = keys.collect::<serde_json::Result<_>>()?;
        Ok(Self { out: BufWriter::with_capacity(BUFFER_BYTES, file), keys })
    }
}

impl Writer for JsonLines {
    fn write(&mut self, row: &[Cell<'_>]) -> Result<(), BoxError> {
        for (key, cell) in self.keys.iter().zip(row) {
            self.out.write_all(key.as_bytes())?;
            match cell {
                Cell::Null => self.out.write_all(b"null")?,
                Cell::Text(text) => serde_json::to_writer(&mut self.out, text)?,
                _ => self.out.write_all(cell.as_str().as_bytes())?,
            }
        }
        Ok(self.out.write_all(b"}\n")?)
    }

    fn finish(mut self: Box<Self>) -> Result<(), BoxError> {
        Ok(self.out.flush()?)
    }
}

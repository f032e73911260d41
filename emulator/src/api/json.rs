//! Writes JSON as text, since a `Value` cannot hold every decimal and is slow for large pages.

use super::value::Cell;
use crate::wire;
use bytes::Bytes;
use http::{Response, StatusCode};
use serde::Serialize;
use std::{fmt::Display, io::Write};

/// Every value is followed by a comma, which the end of its object or array takes back.
#[derive(Default)]
pub(super) struct Json(Vec<u8>);

impl Json {
    pub(super) fn object(&mut self, members: impl FnOnce(&mut Self)) {
        self.enclose(b'{', members, b'}');
    }

    pub(super) fn array(&mut self, items: impl FnOnce(&mut Self)) {
        self.enclose(b'[', items, b']');
    }

    pub(super) fn key(&mut self, name: &str) -> &mut Self {
        self.write(name, b':')
    }

    /// The key of an annotation, whose name starts with `@`, on a property.
    pub(super) fn annotation(&mut self, property: &str, name: &str) -> &mut Self {
        self.write(format_args!("{property}{name}"), b':')
    }

    pub(super) fn value(&mut self, value: impl Serialize) {
        self.write(value, b',');
    }

    pub(super) fn text(&mut self, text: impl Display) {
        self.value(format_args!("{text}"));
    }

    pub(super) fn cell(&mut self, cell: &Cell) {
        match cell {
            Cell::Null => self.value(()),
            Cell::Text(text) => self.value(text),
            Cell::Integer(number) => self.value(number),
            Cell::Boolean(value) => self.value(value),
            Cell::Decimal(digits) => _ = write!(self.0, "{digits},"),
            _ => self.text(cell),
        }
    }

    pub(super) fn into_bytes(mut self) -> Bytes {
        self.0.pop_if(|last| *last == b',');
        self.0.into()
    }

    /// A response whose body is an object with these members.
    pub(super) fn response(status: StatusCode, members: impl FnOnce(&mut Self)) -> Response<Bytes> {
        let mut json = Self::default();
        json.object(members);
        wire::json_text(status, json.into_bytes())
    }

    fn write(&mut self, value: impl Serialize, separator: u8) -> &mut Self {
        // Writing plain values to memory cannot fail.
        _ = serde_json::to_writer(&mut self.0, &value);
        self.0.push(separator);
        self
    }

    fn enclose(&mut self, open: u8, content: impl FnOnce(&mut Self), close: u8) {
        self.0.push(open);
        content(self);
        self.0.pop_if(|last| *last == b',');
        self.0.extend([close, b',']);
    }
}

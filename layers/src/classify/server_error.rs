//! Reads the error in the body of a reply.

use memchr::memmem;
use serde::Deserialize;
use serde_json::Value;
use std::fmt;

const SQL_ERROR: u32 = 0x8004_4150;
const ALREADY_ROLLED_BACK: u32 = 0x8004_0255;

/// The error object in a body. It is found by scanning, since the body may be cut short or be
/// multipart. Quotes inside JSON strings are escaped, so no message or row can imitate a key.
#[derive(Clone, Copy)]
pub struct ServerError<'a> {
    /// The text from the start of the object on.
    json: &'a [u8],
    code_key: &'static str,
    message_key: &'static str,
}

/// A failure of the database that another attempt may not meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SqlFailure {
    /// The transaction clashed with another, and was rolled back.
    Conflict,
    /// The database took no work, as during a failover.
    Unavailable,
    /// Any other, such as a connection that broke. The transaction may have committed.
    Other,
}

impl<'a> ServerError<'a> {
    /// The last error in `body`, in OData's shape or the older flat one.
    pub fn find(body: &'a [u8]) -> Option<Self> {
        let nested = memmem::rfind_iter(body, br#""error""#).find_map(|at| {
            let json = value_after(&body[at..], r#""error""#)?.strip_prefix(b"{")?;
            let error = Self { json, code_key: r#""code""#, message_key: r#""message""# };
            error.value(error.code_key).map(|_| error)
        });
        nested.or_else(|| {
            let flat = Self { json: body, code_key: r#""ErrorCode""#, message_key: r#""Message""# };
            flat.value(flat.code_key).map(|_| flat)
        })
    }

    /// The code as it is written, in lower case.
    pub fn code_text(self) -> String {
        match self.value(self.code_key) {
            Some(Value::String(text)) => text.trim().to_ascii_lowercase(),
            Some(Value::Number(number)) => number.to_string(),
            _ => String::new(),
        }
    }

    /// The code, if it is one of Dataverse's. An empty code, or a small number, is some gateway's.
    pub fn code(self) -> Option<u32> {
        let text = self.code_text();
        match text.strip_prefix("0x") {
            Some(hex) => u32::from_str_radix(hex, 16).ok(),
            // The same 32 bits as a signed decimal.
            None => text.parse::<i32>().ok().filter(|code| *code < 0).map(i32::cast_unsigned),
        }
    }

    /// The message, which can name a row.
    pub fn message(self) -> String {
        self.text(self.message_key).unwrap_or_default()
    }

    /// The status of each row of a bulk message that an elastic table reports on, as JSON text.
    pub fn row_details(self) -> Option<String> {
        self.text(r#"BulkApiErrorDetails""#)
    }

    /// `None` if the error is not the database's, or if every attempt would meet it.
    pub fn sql_failure(self) -> Option<SqlFailure> {
        match self.code()? {
            ALREADY_ROLLED_BACK => return Some(SqlFailure::Conflict),
            SQL_ERROR => {}
            _ => return None,
        }
        match sql_number(&self.message()) {
            // A broken constraint or unique index, or a value that does not fit its column.
            Some(515 | 547 | 2601 | 2627 | 2628 | 8115 | 8152) => None,
            // A deadlock, and the races that the first bulk calls on a new table can meet.
            Some(1205 | 2766 | 2812 | 3732) => Some(SqlFailure::Conflict),
            // Azure SQL refuses the connection or the request before any of it runs.
            Some(4060 | 4221 | 10928 | 10929 | 40501 | 40613 | 49918..=49920) => {
                Some(SqlFailure::Unavailable)
            }
            _ => Some(SqlFailure::Other),
        }
    }

    fn text(self, key: &str) -> Option<String> {
        self.value(key).and_then(|value| serde_json::from_value(value).ok())
    }

    fn value(self, key: &str) -> Option<Value> {
        let json = value_after(self.json, key)?;
        Value::deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()
    }
}

/// The text from the start of the value of the first `key` in `json`.
fn value_after<'a>(json: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let after_key = &json[memmem::find(json, key.as_bytes())? + key.len()..];
    Some(after_key.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}

fn sql_number(message: &str) -> Option<u32> {
    let (_, rest) = message.rsplit_once("Sql Number: ")?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

impl fmt::Debug for ServerError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerError").field("code", &self.code_text()).finish_non_exhaustive()
    }
}

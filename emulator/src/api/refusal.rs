//! Dataverse's errors, with the statuses and codes that it is documented or seen to use.

use super::{Table, key::Key};
use crate::wire;
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use std::fmt::Display;

#[derive(Debug)]
pub(super) struct Refusal(StatusCode, &'static str, String);

impl Refusal {
    pub(super) fn into_response(self) -> Response<Bytes> {
        wire::error(self.0, self.1, &self.2)
    }

    pub(super) fn not_emulated(what: &str) -> Self {
        Self(
            StatusCode::NOT_IMPLEMENTED,
            "0x0",
            format!("The emulator does not implement '{what}'."),
        )
    }

    pub(super) fn no_segment(segment: &str) -> Self {
        let message = format!("Resource not found for the segment '{segment}'.");
        Self(StatusCode::NOT_FOUND, "0x8006088a", message)
    }

    pub(super) fn method(method: &Method) -> Self {
        let message = format!("The requested resource does not support http method '{method}'.");
        Self(StatusCode::METHOD_NOT_ALLOWED, "", message)
    }

    pub(super) fn media_type(given: &str) -> Self {
        let message = format!("The request entity's media type '{given}' is not supported.");
        Self(StatusCode::UNSUPPORTED_MEDIA_TYPE, "", message)
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self(StatusCode::BAD_REQUEST, "0x0", message.to_string())
    }

    pub(super) fn syntax() -> Self {
        Self::bad_request("Bad Request - Error in query syntax.")
    }

    pub(super) fn no_column(table: &Table, column: &str) -> Self {
        let table = &table.logical_name;
        Self::bad_request(format_args!(
            "Could not find a property named '{column}' on type 'Microsoft.Dynamics.CRM.{table}'."
        ))
    }

    pub(super) fn payload(cause: impl Display) -> Self {
        let message = format!("Error identified in Payload provided by the user: {cause}");
        Self(StatusCode::BAD_REQUEST, "0x80048d19", message)
    }

    pub(super) fn too_long(table: &Table, column: &str, most: usize) -> Self {
        let message = format!(
            "A validation error occurred.  The length of the '{column}' attribute of the '{}' \
             entity exceeded the maximum allowed length of '{most}'.",
            table.logical_name
        );
        Self(StatusCode::BAD_REQUEST, "0x80044331", message)
    }

    pub(super) fn no_row(table: &Table, key: &Key) -> Self {
        let table = &table.logical_name;
        let (code, message) = match key {
            Key::Id(id) => ("0x80040217", format!("{table} With Id = {id} Does Not Exist")),
            Key::Alternate(_) => (
                "0x80060891",
                format!("A record with the specified key values does not exist in {table} entity"),
            ),
        };
        Self(StatusCode::NOT_FOUND, code, message)
    }

    pub(super) fn duplicate_id() -> Self {
        let message = "A record with matching key values already exists.";
        Self(StatusCode::PRECONDITION_FAILED, "0x80040237", message.into())
    }

    pub(super) fn duplicate_key(columns: &[String]) -> Self {
        let columns = columns.join(", ");
        let message = format!(
            "Entity Key {columns} violated. A record with the same value for {columns} already exists."
        );
        Self(StatusCode::PRECONDITION_FAILED, "0x80060892", message)
    }

    pub(super) fn stale_etag() -> Self {
        let message =
            "The version of the existing record doesn't match the RowVersion property provided.";
        Self(StatusCode::PRECONDITION_FAILED, "0x80060882", message.into())
    }
}

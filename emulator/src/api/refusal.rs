//! Dataverse's errors, with the statuses and codes that it is documented or seen to use.

use super::{Table, schema::Field, store::Key};
use crate::{
    switch::{Switch, Switches},
    wire,
};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use std::fmt::Display;
use uuid::Uuid;

const DUPLICATE_ID: &str = "0x80040237";
const NO_SUCH_ID: &str = "0x80040217";

#[derive(Debug)]
pub(crate) struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
    annotation: Option<(&'static str, String)>,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: String) -> Self {
        Self { status, code, message, annotation: None }
    }

    pub(crate) fn into_response(self) -> Response<Bytes> {
        let mut body = wire::error_body(self.code, &self.message);
        if let Some((name, value)) = self.annotation {
            body["error"][name] = value.into();
        }
        wire::json(self.status, &body)
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    pub(super) fn status(&self) -> StatusCode {
        self.status
    }

    pub(super) fn annotated(self, name: &'static str, value: String) -> Self {
        Self { annotation: Some((name, value)), ..self }
    }

    /// As a bulk message words it.
    pub(super) fn in_bulk(self, switches: Switches) -> Self {
        match self.code {
            _ if switches.has(Switch::GenericBulkErrors) => Self::new(
                StatusCode::BAD_REQUEST,
                "0x80040216",
                "An unexpected error occurred.".into(),
            ),
            DUPLICATE_ID => Self { message: "Cannot insert duplicate key.".into(), ..self },
            _ => self,
        }
    }

    /// As `table` words it.
    fn for_table(self, table: &Table) -> Self {
        let (status, code) = match self.code {
            DUPLICATE_ID if table.has_bare_error_codes => (StatusCode::CONFLICT, "409"),
            NO_SUCH_ID if table.has_bare_error_codes => (StatusCode::NOT_FOUND, "404"),
            _ => return self,
        };
        Self { status, code, message: status.to_string(), ..self }
    }

    pub(super) fn invalid_status(status: i64, state: i64) -> Self {
        let message = format!("{status} is not a valid status code for state code {state}.");
        Self::new(StatusCode::BAD_REQUEST, "0x80048408", message)
    }

    pub(crate) fn invalid_argument(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "0x80040203", message.to_string())
    }

    pub(super) fn unsupported_message(table: &Table, message: &str) -> Self {
        let table = &table.logical_name;
        let message =
            format!("The '{message}' method does not support entities of type '{table}'.");
        Self::new(StatusCode::BAD_REQUEST, "0x80040800", message)
    }

    pub(super) fn no_metadata(kind: &str, key: &str) -> Self {
        let message = format!("{kind} With Id = {key} does not exist.");
        Self::new(StatusCode::NOT_FOUND, "0x80060888", message)
    }

    pub(super) fn no_entity(name: &str) -> Self {
        let message =
            format!("The entity with a name = '{name}' was not found in the MetadataCache.");
        Self::new(StatusCode::BAD_REQUEST, "0x80041102", message)
    }

    pub(super) fn name_taken(name: &str) -> Self {
        let message = format!("The schema name {name} is not unique.");
        Self::new(StatusCode::BAD_REQUEST, "0x80044363", message)
    }

    pub(super) fn invalid_query(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "0x80060888", message.to_string())
    }

    pub(super) fn too_many_to_aggregate() -> Self {
        let message = "AggregateQueryRecordLimit exceeded. Cannot perform this operation.";
        Self::new(StatusCode::BAD_REQUEST, "0x8004e023", message.into())
    }

    pub(super) fn elastic_join() -> Self {
        Self::new(StatusCode::BAD_REQUEST, "0x80048d0b", "Link entities are not supported.".into())
    }

    pub(super) fn untracked(table: &Table) -> Self {
        let message = format!("Entity: {} isn't enabled for change tracking", table.logical_name);
        Self::new(StatusCode::BAD_REQUEST, "0x80072491", message)
    }

    pub(super) fn expired_token() -> Self {
        let message =
            "Version stamp associated with the client has expired. Please perform a full sync.";
        Self::new(StatusCode::BAD_REQUEST, "0x80044352", message.into())
    }

    pub(super) fn required(field: &Field) -> Self {
        Self::invalid_argument(format_args!(
            "Attribute: {} cannot be set to NULL",
            field.logical_name
        ))
    }

    pub(super) fn not_an_option(table: &Table, field: &Field, value: i64) -> Self {
        let accepted: Vec<_> =
            field.options.iter().map(|option| option.value.to_string()).collect();
        let message = format!(
            "A validation error occurred. The value {value} of '{}' on record of type '{}' is \
             outside the valid range. Accepted Values: {}",
            field.logical_name,
            table.logical_name,
            accepted.join(",")
        );
        Self::new(StatusCode::BAD_REQUEST, "0x8004431a", message)
    }

    pub(super) fn too_early(time: impl Display) -> Self {
        let message = format!(
            "DateTime is less than minimum value supported by CrmDateTime. Actual value: {time}, \
             Minimum value supported: 01/01/1753 00:00:00"
        );
        Self::new(StatusCode::BAD_REQUEST, "0x80040239", message)
    }

    pub(super) fn file_too_large() -> Self {
        Self::new(StatusCode::BAD_REQUEST, "0x80044a02", "Attachment file size is too big.".into())
    }

    pub(super) fn no_file(field: &Field, id: Uuid) -> Self {
        let message = format!(
            "No file attachment found for attribute: {} EntityId: {id}.",
            field.logical_name
        );
        Self::new(StatusCode::NOT_FOUND, NO_SUCH_ID, message)
    }

    pub(super) fn restricted() -> Self {
        let message = "The object you tried to delete is associated with another object and cannot be deleted.";
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "0x80040227", message.into())
    }

    pub(super) fn invalid_xml() -> Self {
        Self::new(StatusCode::BAD_REQUEST, "0x80040201", "Invalid XML.".into())
    }

    pub(super) fn no_attribute(table: &Table, name: &str) -> Self {
        let table = &table.logical_name;
        let message = format!("'{table}' entity doesn't contain attribute with Name = '{name}'.");
        Self::new(StatusCode::BAD_REQUEST, "0x80041103", message)
    }

    pub(super) fn too_many_conditions() -> Self {
        let message = "Number of conditions in query exceeded maximum limit.";
        Self::new(StatusCode::BAD_REQUEST, "0x8004430c", message.into())
    }

    pub(super) fn out_of_range(table: &Table, field: &Field) -> Self {
        let column = &field.logical_name;
        let message = format!(
            "A validation error occurred. The value of '{column}' on record of type '{}' is \
             outside the valid range.",
            table.logical_name
        );
        Self::new(StatusCode::BAD_REQUEST, "0x8004432f", message)
    }

    pub(crate) fn no_id(logical_name: &str, id: Uuid) -> Self {
        let message = format!("{logical_name} With Id = {id} Does Not Exist");
        Self::new(StatusCode::NOT_FOUND, NO_SUCH_ID, message)
    }

    pub(crate) fn not_emulated(what: impl Display) -> Self {
        let message = format!(
            "The emulator does not implement {what}. That is a gap in the emulator, and not \
             Dataverse's answer."
        );
        Self::new(StatusCode::NOT_IMPLEMENTED, "0x0", message)
    }

    pub(super) fn no_segment(segment: &str) -> Self {
        let message = format!("Resource not found for the segment '{segment}'.");
        Self::new(StatusCode::NOT_FOUND, "0x8006088a", message)
    }

    pub(super) fn method(method: &Method) -> Self {
        let message = format!("The requested resource does not support http method '{method}'.");
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "", message)
    }

    pub(super) fn media_type(given: &str) -> Self {
        let message = format!("The request entity's media type '{given}' is not supported.");
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "", message)
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "0x0", message.to_string())
    }

    pub(super) fn syntax() -> Self {
        Self::bad_request("Bad Request - Error in query syntax.")
    }

    pub(super) fn no_column(table: &Table, column: &str) -> Self {
        Self::no_property(&table.logical_name, column)
    }

    pub(super) fn no_property(type_name: &str, name: &str) -> Self {
        Self::bad_request(format_args!(
            "Could not find a property named '{name}' on type 'Microsoft.Dynamics.CRM.{type_name}'."
        ))
    }

    pub(crate) fn payload(cause: impl Display) -> Self {
        let message = format!("Error identified in Payload provided by the user: {cause}");
        Self::new(StatusCode::BAD_REQUEST, "0x80048d19", message)
    }

    pub(super) fn too_long(table: &Table, field: &Field, most: usize) -> Self {
        let column = &field.logical_name;
        let message = format!(
            "A validation error occurred.  The length of the '{column}' attribute of the '{}' \
             entity exceeded the maximum allowed length of '{most}'.",
            table.logical_name
        );
        Self::new(StatusCode::BAD_REQUEST, "0x80044331", message)
    }

    pub(super) fn no_row(table: &Table, key: &Key) -> Self {
        if let Key::Id(row) = key {
            return Self::no_id(&table.logical_name, row.id).for_table(table);
        }
        let table = &table.logical_name;
        let message =
            format!("A record with the specified key values does not exist in {table} entity");
        Self::new(StatusCode::NOT_FOUND, "0x80060891", message)
    }

    pub(super) fn duplicate_id(table: &Table) -> Self {
        let message = "A record with matching key values already exists.";
        Self::new(StatusCode::PRECONDITION_FAILED, DUPLICATE_ID, message.into()).for_table(table)
    }

    pub(super) fn duplicate_key(table: &Table, key: &[usize]) -> Self {
        let columns: Vec<_> =
            key.iter().map(|&column| &*table.fields[column].logical_name).collect();
        let columns = columns.join(", ");
        let message = format!(
            "Entity Key {columns} violated. A record with the same value for {columns} already exists."
        );
        Self::new(StatusCode::PRECONDITION_FAILED, "0x80060892", message)
    }

    pub(super) fn stale_etag() -> Self {
        let message =
            "The version of the existing record doesn't match the RowVersion property provided.";
        Self::new(StatusCode::PRECONDITION_FAILED, "0x80060882", message.into())
    }
}

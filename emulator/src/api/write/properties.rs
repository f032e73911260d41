//! Requests for one column of one row.

use super::{
    payload::{self, Draft, Object},
    save::Conditions,
};
use crate::{
    api::{Answer, Database, Refusal, json::Json, request::Request, route::Address, url::Segment},
    wire,
};
use http::{Method, StatusCode};
use serde_json::value::RawValue;

impl Database {
    pub(in crate::api) fn serve_property(
        &mut self,
        request: &Request<'_>,
        row: &Address<'_>,
        column: usize,
        rest: &[Segment<'_>],
    ) -> Answer {
        let body: Object<'_>;
        let json = match (&request.call.method, rest) {
            (&Method::GET, []) => return self.read_property(request, row, column),
            (&Method::GET, [Segment { name: "$value", .. }]) => {
                let cell = self.stores[row.set].get(&row.key)?.get(column);
                return Ok(match cell.is_null() {
                    true => wire::empty(StatusCode::NO_CONTENT),
                    false => wire::content("text/plain; charset=utf-8", cell.to_string()),
                });
            }
            (&Method::PUT, []) => {
                body = payload::parse(request.call)?;
                body.get("value").ok_or_else(|| Refusal::payload("'value' is missing."))?
            }
            (&Method::DELETE, []) => RawValue::NULL,
            (method, []) => return Err(Refusal::method(method)),
            _ => return Err(request.unemulated_path()),
        };
        let draft = Draft::of(column, payload::cell(json, &self.table(row.set).fields[column])?);
        self.upsert(&request.context, row.set, &row.key, draft, Conditions::UPDATE_ONLY)?;
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    pub(super) fn read_property(
        &self,
        request: &Request<'_>,
        row: &Address<'_>,
        column: usize,
    ) -> Answer {
        let row = self.stores[row.set].get(&row.key)?;
        let (table, cell) = (row.table(), row.get(column));
        if cell.is_null() || !table.fields[column].is_valid_for_read {
            return Ok(wire::empty(StatusCode::NO_CONTENT));
        }
        let path = format!("{}/{}", row.id().path(table), table.fields[column].property);
        Ok(Json::response(StatusCode::OK, |json| {
            json.key("@odata.context").value(request.context_url(path));
            json.key("value").cell(cell);
        }))
    }
}

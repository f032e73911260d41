//! The `BulkDelete` action, for lists of ids. Its job is done before it answers.

use super::{payload, save::Conditions};
use crate::{
    api::{
        Answer, Database, Refusal,
        request::Request,
        schema::PRIMARY_ID,
        store::{Key, RowRef},
        value::Cell,
    },
    wire,
};
use http::{Method, StatusCode};
use serde_json::{Value, json};

impl Database {
    pub(in crate::api) fn bulk_delete(&mut self, request: &Request<'_>) -> Answer {
        request.require(Method::POST)?;
        let body: Value = payload::parse(request.call)?;
        let is_complete = body["JobName"].is_string() && body["StartDateTime"].is_string();
        let queries = body["QuerySet"].as_array().filter(|_| is_complete).ok_or_else(|| {
            Refusal::payload("'JobName', 'StartDateTime' and 'QuerySet' are required.")
        })?;
        if body["RecurrencePattern"].as_str().is_some_and(|pattern| !pattern.is_empty()) {
            return Err(Refusal::not_emulated("a BulkDelete that recurs"));
        }
        let lists =
            queries.iter().map(|query| self.listed(query)).collect::<Result<Vec<_>, _>>()?;
        for (set, ids) in lists {
            let rows = self.stores[set].matching(PRIMARY_ID, &ids, &(0..=u128::MAX));
            for key in rows.map(RowRef::id).map(Key::Id).collect::<Vec<_>>() {
                // An earlier deletion may have cascaded to it.
                if self.stores[set].find(&key).is_some() {
                    self.delete(&request.context, set, &key, Conditions::default())?;
                }
            }
        }
        let context = request.context_url("Microsoft.Dynamics.CRM.BulkDeleteResponse");
        let job = self.ids.next();
        Ok(wire::json(StatusCode::OK, &json!({ "@odata.context": context, "JobId": job })))
    }

    /// The set and the ids that a query names.
    fn listed(&self, query: &Value) -> Result<(usize, Vec<Cell>), Refusal> {
        let set = self.entity(query["EntityName"].as_str().unwrap_or_default())?;
        let (criteria, condition) = (&query["Criteria"], &query["Criteria"]["Conditions"][0]);
        let further =
            [&criteria["Conditions"][1], &criteria["Filters"][0], &query["LinkEntities"][0]];
        let is_list = condition["Operator"] == "In"
            && condition["AttributeName"] == self.stores[set].table.primary_id()
            && further.iter().all(|more| more.is_null());
        if !is_list {
            return Err(Refusal::not_emulated("BulkDelete of anything but a list of ids"));
        }
        let id = |value: &Value| value["Value"].as_str()?.parse().ok().map(Cell::Guid);
        let ids = condition["Values"].as_array().and_then(|values| values.iter().map(id).collect());
        Ok((set, ids.ok_or_else(|| Refusal::payload("Each 'Value' must be a GUID."))?))
    }
}

//! The `BulkDelete` action, for lists of ids. Its job is done before it answers.

use super::{
    Answer, Database, Refusal, key::Key, payload, request::Request, schema::PRIMARY_ID,
    store::Conditions,
};
use crate::wire;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use std::collections::HashSet;
use uuid::Uuid;

impl Database {
    pub(super) fn bulk_delete(&mut self, request: &Request<'_>) -> Answer {
        request.require(Method::POST)?;
        let body: Value = payload::parse(request.call)?;
        let is_complete = body["JobName"].is_string() && body["StartDateTime"].is_string();
        let queries = body["QuerySet"].as_array().filter(|_| is_complete).ok_or_else(|| {
            Refusal::payload("'JobName', 'StartDateTime' and 'QuerySet' are required.")
        })?;
        let lists =
            queries.iter().map(|query| self.listed(query)).collect::<Result<Vec<_>, _>>()?;
        for (set, ids) in lists {
            for row in self.stores[set].ids_where(PRIMARY_ID, |id| ids.contains(&id)) {
                self.delete(set, &Key::Id(row), Conditions::default())?;
            }
        }
        let context = request.context("Microsoft.Dynamics.CRM.BulkDeleteResponse");
        let job = wire::new_id(&mut self.rng).to_string();
        Ok(wire::json(StatusCode::OK, &json!({ "@odata.context": context, "JobId": job })))
    }

    /// The set and the ids that a query names.
    fn listed(&self, query: &Value) -> Result<(usize, HashSet<Uuid>), Refusal> {
        let name = &query["EntityName"];
        let set = (self.stores.iter().position(|store| *name == store.table.logical_name))
            .ok_or_else(|| Refusal::invalid_argument(format_args!("No entity is named {name}.")))?;
        let (criteria, condition) = (&query["Criteria"], &query["Criteria"]["Conditions"][0]);
        let further =
            [&criteria["Conditions"][1], &criteria["Filters"][0], &query["LinkEntities"][0]];
        let is_list = condition["Operator"] == "In"
            && condition["AttributeName"] == self.stores[set].table.primary_id()
            && further.iter().all(|more| more.is_null());
        if !is_list {
            return Err(Refusal::not_emulated("BulkDelete of anything but a list of ids"));
        }
        let id = |value: &Value| value["Value"].as_str()?.parse().ok();
        let ids = condition["Values"].as_array().and_then(|values| values.iter().map(id).collect());
        Ok((set, ids.ok_or_else(|| Refusal::payload("Each 'Value' must be a GUID."))?))
    }
}

//! The functions that are built in.

use super::{Answer, Database, Refusal, request::Request, url::Segment};
use http::Method;
use serde_json::{Value, json};

/// A code and an English name on each line.
const TIME_ZONES: &str = include_str!("../../schema/time-zones.txt");

impl Database {
    /// `None` if there is no function of that name.
    pub(super) fn call_function(&self, request: &Request<'_>, call: Segment<'_>) -> Option<Answer> {
        let function = match call.name {
            "WhoAmI" => Self::who_am_i,
            "RetrieveTotalRecordCount" => Self::total_record_count,
            "RetrieveAvailableLanguages" => Self::languages,
            "GetTimeZoneCodeByLocalizedName" => Self::time_zone_code,
            _ => return None,
        };
        let answer = || {
            request.require(Method::GET)?;
            let output = function(self, request, &request.input(call)?.into())?;
            Ok(request.output(call, output))
        };
        Some(answer())
    }

    fn who_am_i(&self, request: &Request<'_>, _: &Value) -> Result<Value, Refusal> {
        let author = request.context.author;
        Ok(json!({
            "BusinessUnitId": self.seeds.business_unit,
            "UserId": author.delegate.unwrap_or(author.user),
            "OrganizationId": self.seeds.organization,
        }))
    }

    fn total_record_count(&self, _: &Request<'_>, input: &Value) -> Result<Value, Refusal> {
        let names = input["EntityNames"].as_array();
        let names =
            names.ok_or_else(|| Refusal::invalid_argument("EntityNames must be a list."))?;
        let count = |name: &Value| Ok(self.stores[self.entity(name.as_str().unwrap_or(""))?].len());
        let counts = names.iter().map(count).collect::<Result<Vec<_>, Refusal>>()?;
        let collection =
            json!({ "Count": names.len(), "IsReadOnly": false, "Keys": names, "Values": counts });
        Ok(json!({ "EntityRecordCountCollection": collection }))
    }

    fn languages(&self, _: &Request<'_>, _: &Value) -> Result<Value, Refusal> {
        Ok(json!({ "LocaleIds": [1033] }))
    }

    fn time_zone_code(&self, _: &Request<'_>, input: &Value) -> Result<Value, Refusal> {
        let name = &input["LocalizedStandardName"];
        let mut zones = TIME_ZONES.lines().filter_map(|line| line.split_once(' '));
        let zone = zones.find(|(_, english)| name == english && input["LocaleId"] == 1033);
        let code = zone.and_then(|(code, _)| code.parse::<u32>().ok());
        let code =
            code.ok_or_else(|| Refusal::not_emulated(format_args!("the time zone {name}")))?;
        Ok(json!({ "TimeZoneCode": code }))
    }
}

//! What the environment says about a table's columns, lookups and alternate keys.

use super::{
    Answer, Column, Database, NAMESPACE, Refusal, Table,
    request::Request,
    schema::{Field, PRIMARY_ID},
    url::Segment,
};
use crate::wire;
use http::StatusCode;
use serde_json::{Value, json};

impl Database {
    /// Answers for the segments after `EntityDefinitions(...)`.
    pub(super) fn describe(
        &self,
        request: &Request<'_>,
        table: &Table,
        segments: &[Segment<'_>],
    ) -> Answer {
        let names: Vec<_> = segments.iter().map(|segment| segment.name).collect();
        let is_plain = segments.iter().all(|segment| segment.arguments.is_none());
        let fields = table.fields.iter().enumerate();
        let mut items: Vec<Value> = match names[..] {
            _ if !is_plain => return Err(Refusal::not_emulated(&names.join("/"))),
            ["Attributes"] => fields.map(|(at, field)| attribute(table, at, field)).collect(),
            ["Attributes", cast] => {
                let name = cast.strip_prefix(NAMESPACE);
                match name.and_then(|name| name.strip_suffix("AttributeMetadata")) {
                    Some("Picklist") => Vec::new(),
                    Some(name @ ("Decimal" | "Money" | "Double" | "DateTime")) => fields
                        .filter(|(at, field)| type_name(table, *at, field) == name)
                        .map(|(at, field)| with_details(attribute(table, at, field), field.kind))
                        .collect(),
                    _ => return Err(Refusal::not_emulated(cast)),
                }
            }
            ["ManyToOneRelationships"] => self.relationships(table),
            ["Keys"] => keys(table),
            _ => return Err(Refusal::not_emulated(&names.join("/"))),
        };
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            for (option, list) in &request.parameters.0 {
                if option != "$select" {
                    return Err(Refusal::not_emulated(option));
                }
                if let Some(name) = list.split(',').find(|name| !item.contains_key(*name)) {
                    return Err(Refusal::not_emulated(name));
                }
                item.retain(|name, _| list.split(',').any(|wanted| wanted == name));
            }
        }
        let path = format!("EntityDefinitions('{}')/{}", table.logical_name, names.join("/"));
        let body = json!({ "@odata.context": request.context(&path), "value": items });
        Ok(wire::json(StatusCode::OK, &body))
    }

    fn relationships(&self, table: &Table) -> Vec<Value> {
        let mut relationships = Vec::new();
        for lookup in &table.lookups {
            let Ok(target) = self.set(&lookup.target) else { continue };
            relationships.push(json!({
                "ReferencingAttribute": table.fields[lookup.column].attribute(),
                "ReferencingEntityNavigationPropertyName": lookup.navigation,
                "ReferencedEntity": self.stores[target].table.logical_name,
            }));
        }
        relationships
    }
}

fn attribute(table: &Table, column: usize, field: &Field) -> Value {
    json!({
        "LogicalName": field.attribute(),
        "AttributeTypeName": { "Value": format!("{}Type", type_name(table, column, field)) },
        "IsValidForCreate": field.is_valid_for_create,
        "IsValidForUpdate": field.is_valid_for_update && column != PRIMARY_ID,
        "IsValidForRead": true,
    })
}

fn type_name(table: &Table, column: usize, field: &Field) -> &'static str {
    match field.kind {
        _ if table.state.is_some_and(|state| state.code == column) => "State",
        _ if table.state.is_some_and(|state| state.status == column) => "Status",
        Column::Text(_) => "String",
        Column::Integer => "Integer",
        Column::Decimal => "Decimal",
        Column::Money => "Money",
        Column::Boolean => "Boolean",
        Column::Guid if field.name != field.attribute() => "Lookup",
        Column::Guid => "Uniqueidentifier",
        Column::DateTime => "DateTime",
        Column::Choices => "MultiSelectPicklist",
        Column::Image => "Image",
    }
}

fn with_details(mut attribute: Value, kind: Column) -> Value {
    match kind {
        Column::Money => {
            attribute["Precision"] = 2.into();
            attribute["PrecisionSource"] = 0.into();
        }
        Column::DateTime => attribute["DateTimeBehavior"] = json!({ "Value": "UserLocal" }),
        _ => attribute["Precision"] = 10.into(),
    }
    attribute
}

fn keys(table: &Table) -> Vec<Value> {
    let describe = |key: Vec<usize>| {
        let names: Vec<_> = key.iter().map(|&column| table.fields[column].attribute()).collect();
        json!({ "KeyAttributes": names, "EntityKeyIndexStatus": "Active" })
    };
    table.key_columns().into_iter().map(describe).collect()
}

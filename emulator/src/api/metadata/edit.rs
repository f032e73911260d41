//! Creates, relabels and deletes tables, and adds columns and keys to them.

use super::{
    item::{Item, Related},
    options::Options,
};
use crate::{
    api::{
        Answer, Database, NAMESPACE, Refusal, Table, preference,
        request::Request,
        schema::{AlternateKey, Choice, Field, Kind, standard},
        url::{Parameters, Segment},
        value::{Cell, Decimal},
        write::payload,
    },
    wire,
};
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{collections::HashSet, sync::Arc};

impl Database {
    pub(super) fn edit_metadata(
        &mut self,
        request: &Request<'_>,
        first: Segment<'_>,
        rest: &[Segment<'_>],
    ) -> Answer {
        // In a batch, a change set could not undo it.
        if first.name != "EntityDefinitions" || request.context.references.is_some() {
            return Err(request.unemulated_path());
        }
        let existing = match self.narrow(request, Related::Many(Item::entities(self)), first)? {
            Related::One(Some(Item::Entity(table))) => Some(table.clone()),
            _ => None,
        };
        let body = || payload::parse::<Value>(request.call);
        let part = rest
            .iter()
            .map(|segment| segment.arguments.map_or(segment.name, |_| ""))
            .collect::<Vec<_>>();
        let (table, added) = match (&request.call.method, existing, &part[..]) {
            (&Method::POST, None, []) => {
                let table = new_table(&body()?)?;
                if self.named(&table.logical_name).or(self.named(&table.entity_set)).is_some() {
                    return Err(Refusal::name_taken(&table.logical_name));
                }
                (table, None)
            }
            (&Method::PUT, Some(mut table), []) => {
                let body = body()?;
                if body["EntitySetName"].as_str().is_some_and(|name| name != table.entity_set) {
                    return Err(Refusal::not_emulated("renaming an entity set"));
                }
                relabel(&mut table, &body);
                (table, None)
            }
            (&Method::POST, Some(mut table), ["Attributes"]) => {
                let name = add_column(&mut table, &body()?)?;
                (table, Some(("Attributes", name)))
            }
            (&Method::POST, Some(mut table), ["Keys"]) => {
                let name = self.add_key(&mut table, &body()?)?;
                (table, Some(("Keys", name)))
            }
            (&Method::DELETE, Some(table), []) if table.description.is_custom => {
                self.stores.retain(|store| store.table.entity_set != table.entity_set);
                return Ok(wire::empty(StatusCode::NO_CONTENT));
            }
            _ => return Err(request.unemulated_path()),
        };
        let name = table.entity_set.clone();
        match self.named(&name) {
            Some(set) => {
                self.stores[set] = self.stores[set].redefined(Arc::new(table), self.switches)
            }
            None => self.add(table),
        }
        self.edited(request, self.table(self.set(&name)?), added)
    }

    /// `added` is the collection that has a new member, and that member's schema name.
    fn edited(
        &self,
        request: &Request<'_>,
        table: &Table,
        added: Option<(&str, String)>,
    ) -> Answer {
        let mut item = Item::Entity(table);
        let mut path = format!("EntityDefinitions({})", item.id().1);
        if let Some((collection, name)) = added
            && let Some(Related::Many(members)) = item.related(self, collection)
            && let Some(member) = members.into_iter().find(|member| {
                member.properties(self, Some(&["SchemaName"])).values().any(|own| *own == name)
            })
        {
            path = format!("{path}/{collection}({})", member.id().1);
            item = member;
        }
        let mut response = wire::empty(StatusCode::NO_CONTENT);
        if preference(request.call, "return") == Some("representation") {
            let none = &Parameters::default();
            let shown = Options { database: self, options: none, aliases: none, is_cast: false }
                .show(&item)?;
            let status = if request.call.method == Method::POST {
                StatusCode::CREATED
            } else {
                StatusCode::OK
            };
            response = wire::json(status, &shown.into());
        }
        wire::append(response.headers_mut(), "odata-entityid", request.url(&path));
        Ok(response)
    }

    /// A key that the rows do not keep is added, but never becomes active.
    fn add_key(&self, table: &mut Table, json: &Value) -> Result<String, Refusal> {
        let (name, columns): (String, Vec<String>) =
            (member(json, "SchemaName")?, member(json, "KeyAttributes")?);
        let places = columns
            .iter()
            .map(|column| table.find_attribute(column))
            .collect::<Result<Vec<_>, _>>()?;
        let store = &self.stores[self.set(&table.entity_set)?];
        let mut seen = HashSet::new();
        let mut prints = store.rows().filter_map(|row| store.fingerprint(&places, row.values()));
        let is_inactive = !prints.all(|print| seen.insert(print));
        table.keys.push(AlternateKey { name: name.clone(), columns, is_inactive });
        Ok(name)
    }
}

fn new_table(json: &Value) -> Result<Table, Refusal> {
    let schema_name: String = member(json, "SchemaName")?;
    let name = schema_name.to_lowercase();
    let entity_set =
        member::<Option<String>>(json, "EntitySetName")?.unwrap_or_else(|| standard::plural(&name));
    if json["IsActivity"] == true {
        return Err(Refusal::not_emulated("custom activities"));
    }
    let mut table = Table::new(&name, &entity_set).with_system_columns();
    table.description.schema_name = schema_name;
    table.description.ownership = member(json, "OwnershipType")?;
    relabel(&mut table, json);
    for column in member::<Vec<Value>>(json, "Attributes")? {
        add_column(&mut table, &column)?;
    }
    Ok(if json["TableType"] == "Elastic" { table.elastic() } else { table })
}

fn relabel(table: &mut Table, json: &Value) {
    table.description.label = label(&json["DisplayName"]);
    table.description.plural_label = label(&json["DisplayCollectionName"]);
    table.tracks_changes = json["ChangeTrackingEnabled"].as_bool().unwrap_or(table.tracks_changes);
}

/// Returns its schema name.
fn add_column(table: &mut Table, json: &Value) -> Result<String, Refusal> {
    let type_name: String = member(json, "@odata.type")?;
    let kind = type_name
        .trim_start_matches('#')
        .trim_start_matches(NAMESPACE)
        .trim_end_matches("AttributeMetadata");
    let kind = serde_json::from_value::<Kind>(kind.into())
        .ok()
        .filter(|kind| kind.is_stored() && !kind.is_lookup());
    let kind = kind.filter(|_| json.get("GlobalOptionSet@odata.bind").is_none());
    let kind =
        kind.ok_or_else(|| Refusal::not_emulated(format_args!("adding this {type_name}")))?;
    let schema_name: String = member(json, "SchemaName")?;
    if table.attribute_place(&schema_name.to_lowercase()).is_some() {
        return Err(Refusal::name_taken(&schema_name));
    }
    let set = &json["OptionSet"];
    let options = set["Options"]
        .as_array()
        .into_iter()
        .flatten()
        .chain([&set["FalseOption"], &set["TrueOption"]]);
    // An option that is given no value gets one with the default publisher's prefix.
    let choice = |(option, next): (&Value, i64)| {
        Some(Choice {
            value: option["Value"].as_i64().unwrap_or(next),
            label: label(&option["Label"])?,
            pair: None,
        })
    };
    let limit = |name: &str| Some(Decimal::parse(&json[name].to_string())?.scaled());
    let field = Field {
        label: label(&json["DisplayName"]),
        is_custom: true,
        required: member::<Option<_>>(&json["RequiredLevel"], "Value")?.unwrap_or_default(),
        max_length: member(json, "MaxLength")?,
        max_kilobytes: member(json, "MaxSizeInKB")?,
        min: limit("MinValue"),
        max: limit("MaxValue"),
        precision: member(json, "Precision")?,
        format: json["FormatName"]["Value"].as_str().or(json["Format"].as_str()).map(str::to_owned),
        behavior: member::<Option<_>>(&json["DateTimeBehavior"], "Value")?.unwrap_or_default(),
        options: options.zip(100_000_000..).filter_map(choice).collect(),
        default: json["DefaultValue"]
            .as_bool()
            .filter(|_| kind == Kind::Boolean)
            .map_or(Cell::Null, Cell::Boolean),
        schema_name: schema_name.clone(),
        ..Field::new(&schema_name.to_lowercase(), kind)
    };
    let column = table.declare(if kind == Kind::File { field.read_only() } else { field });
    if kind == Kind::Money {
        table.add_currency_columns(column);
    }
    if json["IsPrimaryName"] == true {
        table.primary_name = Some(column);
    }
    Ok(schema_name)
}

fn label(json: &Value) -> Option<String> {
    json["LocalizedLabels"][0]["Label"].as_str().map(str::to_owned)
}

fn member<T: DeserializeOwned>(json: &Value, name: &str) -> Result<T, Refusal> {
    T::deserialize(&json[name]).map_err(|error| Refusal::payload(format_args!("'{name}': {error}")))
}

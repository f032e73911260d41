//! Reads schema files: those of the built-in tables, and those that `dvtower schema` saves.

use super::{
    AlternateKey, Behavior, Choice, Description, Field, Kind, Lacks, Lookup, OnDelete,
    RequiredLevel, Table,
};
use crate::{
    InvalidInput,
    api::value::{Cell, Decimal},
};
use serde::Deserialize;
use serde_json::{Number, value::RawValue};
use std::collections::HashSet;
use uuid::Uuid;

const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Deserialize)]
struct File {
    tables: Vec<TableEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TableEntry {
    name: String,
    logical_name: Option<String>,
    entity_set: String,
    id: Option<Uuid>,
    label: Option<String>,
    plural_label: Option<String>,
    primary_id: String,
    primary_name: Option<String>,
    type_code: Option<u32>,
    ownership: Option<String>,
    #[serde(default)]
    table_type: TableType,
    #[serde(default)]
    custom: bool,
    #[serde(default)]
    activity: bool,
    #[serde(default)]
    change_tracking: bool,
    bulk_messages: Option<bool>,
    #[serde(default)]
    partial: bool,
    columns: Vec<ColumnEntry>,
    #[serde(default)]
    lookups: Vec<LookupEntry>,
    #[serde(default)]
    keys: Vec<AlternateKey>,
}

#[derive(Default, PartialEq, Deserialize)]
enum TableType {
    #[default]
    Standard,
    Elastic,
    Virtual,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ColumnEntry {
    name: String,
    logical_name: Option<String>,
    id: Option<Uuid>,
    #[serde(rename = "type")]
    kind: Kind,
    label: Option<String>,
    #[serde(default)]
    custom: bool,
    #[serde(default)]
    not_for: Vec<Operation>,
    #[serde(default)]
    required: RequiredLevel,
    max_length: Option<usize>,
    max_kb: Option<usize>,
    min: Option<Number>,
    max: Option<Number>,
    precision: Option<u32>,
    #[serde(default)]
    precision_source: u32,
    format: Option<String>,
    #[serde(default)]
    behavior: Behavior,
    #[serde(default)]
    options: Vec<Choice>,
    default: Option<Box<RawValue>>,
    #[serde(default)]
    targets: Vec<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Create,
    Update,
    Read,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LookupEntry {
    name: String,
    column: String,
    target: String,
    navigation: Option<String>,
    collection: Option<String>,
    #[serde(default)]
    on_delete: OnDelete,
}

pub(crate) fn read(json: &str) -> Result<Vec<Table>, InvalidInput> {
    let malformed = |error: serde_json::Error| InvalidInput(format!("not a schema file: {error}"));
    let json = json.trim_start_matches('\u{feff}');
    let Version { format } = serde_json::from_str(json).map_err(malformed)?;
    if format != FORMAT {
        return Err(InvalidInput(format!(
            "the schema file has format {format}, and this version reads format {FORMAT}"
        )));
    }
    let File { tables } = serde_json::from_str(json).map_err(malformed)?;
    let table = |entry: TableEntry| {
        let name = entry.name.clone();
        entry.into_table().map_err(|cause| InvalidInput(format!("the table `{name}` {cause}")))
    };
    tables.into_iter().map(table).collect()
}

impl TableEntry {
    fn into_table(self) -> Result<Table, String> {
        let fields = self.columns.into_iter().map(ColumnEntry::into_field);
        let fields = fields.collect::<Result<Vec<_>, _>>()?;
        let mut names = HashSet::new();
        if let Some(field) = fields.iter().find(|field| !names.insert(&field.logical_name)) {
            return Err(format!("has two columns named `{}`", field.logical_name));
        }
        let is_primary_id = |field: &&Field| {
            field.logical_name == self.primary_id && field.kind == Kind::Uniqueidentifier
        };
        let primary_id = fields.iter().find(is_primary_id).ok_or_else(|| {
            format!("has no Uniqueidentifier column `{}` for its primary id", self.primary_id)
        })?;

        let logical_name = self.logical_name.unwrap_or_else(|| self.name.to_lowercase());
        let mut table = Table {
            description: Description {
                id: self.id,
                schema_name: self.name,
                label: self.label,
                plural_label: self.plural_label,
                type_code: self.type_code,
                ownership: self.ownership,
                is_custom: self.custom,
                is_activity: self.activity,
                is_virtual: self.table_type == TableType::Virtual,
            },
            has_bulk_messages: self.bulk_messages.unwrap_or(true),
            tracks_changes: self.change_tracking,
            lacks: if self.partial { Lacks::ColumnsAndRelationships } else { Lacks::Relationships },
            ..Table::bare(&logical_name, &self.entity_set, primary_id.clone())
        };
        for field in fields {
            table.declare(field);
        }
        table.set_first_state();
        if let Some(name) = &self.primary_name {
            table.primary_name = Some(place(&table, name)?);
        }
        for entry in self.lookups {
            let column = place(&table, &entry.column)?;
            if !table.fields[column].kind.is_lookup() {
                return Err(format!(
                    "has a relationship on `{}`, which is no lookup",
                    entry.column
                ));
            }
            table.add_lookup(Lookup {
                column,
                navigation: entry.navigation.unwrap_or(entry.column),
                target: entry.target,
                collection: entry.collection.unwrap_or_else(|| entry.name.clone()),
                schema_name: entry.name,
                on_delete: entry.on_delete,
            });
        }
        for name in self.keys.iter().flat_map(|key| &key.columns) {
            place(&table, name)?;
        }
        table.keys = self.keys;
        Ok(if self.table_type == TableType::Elastic { table.elastic() } else { table })
    }
}

impl Table {
    /// A new row has the first state, and that state's default status.
    fn set_first_state(&mut self) {
        let state = self.fields.iter().find(|field| field.kind == Kind::State);
        let Some(first) = state.and_then(|state| state.options.first()).cloned() else { return };
        for field in &mut self.fields {
            match field.kind {
                Kind::State => field.default = Cell::Integer(first.value),
                Kind::Status => field.default = first.pair.map_or(Cell::Null, Cell::Integer),
                _ => {}
            }
        }
    }
}

impl ColumnEntry {
    fn into_field(self) -> Result<Field, String> {
        let logical_name = self.logical_name.unwrap_or_else(|| self.name.to_lowercase());
        let scaled = |number: Number| Some(Decimal::parse(&number.to_string())?.scaled());
        let mut field = Field {
            schema_name: self.name,
            id: self.id,
            label: self.label,
            is_custom: self.custom,
            is_valid_for_create: !self.not_for.contains(&Operation::Create),
            is_valid_for_update: !self.not_for.contains(&Operation::Update),
            is_valid_for_read: !self.not_for.contains(&Operation::Read),
            required: self.required,
            max_length: self.max_length,
            max_kilobytes: self.max_kb,
            min: self.min.and_then(scaled),
            max: self.max.and_then(scaled),
            precision: self.precision,
            precision_source: self.precision_source,
            format: self.format,
            behavior: self.behavior,
            options: self.options,
            targets: self.targets,
            ..Field::new(&logical_name, self.kind)
        };
        if let Some(json) = self.default {
            field.default = Cell::from_json(&json, &field).ok_or_else(|| {
                format!("gives `{logical_name}` the default {json}, which is not of its type")
            })?;
        }
        Ok(field)
    }
}

fn place(table: &Table, name: &str) -> Result<usize, String> {
    table.attribute_place(name).ok_or_else(|| format!("names the column `{name}`, which it lacks"))
}

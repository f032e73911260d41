//! `dvtower schema`: saves the definitions of tables in the emulator's format.

use crate::{
    say,
    source::Source,
    whole_file::{WholeFile, about},
};
use dataverse_tower::api::metadata::{
    Column, ColumnType, Relationship, RequiredLevel, TableMetadata,
};
use serde::Serialize;
use serde_json::{Value, json};
use std::{
    fmt::Debug,
    io::Write,
    path::{Path, PathBuf},
};
use tower::BoxError;

const FORMAT: u32 = 1;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    source: Source,
    /// The logical name or the entity set of each table
    #[arg(value_name = "TABLE", required = true)]
    tables: Vec<String>,
    /// Write to this file, and not to standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let client = options.source.connect()?.client();
    let (mut names, mut tables) = (Vec::new(), Vec::new());
    for name in &options.tables {
        let table = client.metadata(name).await.map_err(|error| format!("{name}: {error}"))?;
        if !names.contains(&table.logical_name) {
            names.push(table.logical_name.clone());
            tables.push(table_entry(&table));
        }
    }
    let text = format!("{{\"format\":{FORMAT},\"tables\":[\n{}\n]}}", tables.join(",\n"));
    match &options.out {
        Some(path) => save(path, &text).map_err(about(path))?,
        None => say(text),
    }
    Ok(())
}

fn save(path: &Path, text: &str) -> std::io::Result<()> {
    let file = WholeFile::create(path)?;
    writeln!(file.file(), "{text}")?;
    file.commit()
}

/// Each column, lookup and key has a line of its own, so that changes show well in a diff.
fn table_entry(table: &TableMetadata) -> String {
    let head = Entry::named(&table.schema_name, &table.logical_name)
        .with("entity_set", &table.entity_set)
        .with("id", table.id)
        .with("label", &table.display_name)
        .with("plural_label", &table.display_collection_name)
        .with("primary_id", &table.primary_id)
        .with(
            "primary_name",
            table.primary_name.as_ref().filter(|name| table.column(name).is_some()),
        )
        .with("type_code", table.object_type_code)
        .with("ownership", &table.ownership_type)
        .with("table_type", name_of(table.table_type))
        .with("custom", table.is_custom.then_some(true))
        .with("activity", table.is_activity.then_some(true))
        .with("change_tracking", table.has_change_tracking)
        .with("bulk_messages", table.has_bulk_messages);
    let columns = table.columns.iter().map(column_entry);
    let lookups = table.relationships.iter().filter_map(|one| lookup_entry(table, one));
    let keys = table.keys.iter().map(|key| {
        let entry = Entry::default().with("name", &key.schema_name).with("columns", &key.columns);
        entry.with("inactive", (!key.is_active).then_some(true))
    });
    let list = |entries: Vec<Entry>| {
        entries
            .iter()
            .map(|entry| format!("\n  {{{}}}", entry.0.join(",")))
            .collect::<Vec<_>>()
            .join(",")
    };
    format!(
        "{{{},\n\"columns\":[{}\n],\n\"lookups\":[{}\n],\n\"keys\":[{}\n]}}",
        head.0.join(","),
        list(columns.collect()),
        list(lookups.collect()),
        list(keys.collect()),
    )
}

fn column_entry(column: &Column) -> Entry {
    let validity = [
        ("create", column.is_valid_for_create),
        ("update", column.is_valid_for_update),
        ("read", column.is_valid_for_read),
    ];
    let not_for: Vec<_> =
        validity.iter().filter(|(_, is_valid)| !is_valid).map(|(name, _)| name).collect();
    let options = column.options.iter().map(|option| {
        let label = option.label.as_deref().unwrap_or_default();
        match option.state.or(option.default_status) {
            Some(pair) => json!([option.value, label, pair]),
            None => json!([option.value, label]),
        }
    });
    let default = column.default_option.map(|value| match column.kind {
        ColumnType::Boolean => Value::from(value == 1),
        _ => value.into(),
    });
    let kind =
        if column.kind == ColumnType::Other { "Virtual".into() } else { name_of(column.kind) };
    let required = Some(column.required_level).filter(|level| *level != RequiredLevel::None);
    Entry::named(&column.schema_name, &column.logical_name)
        .with("type", kind)
        .with("label", &column.display_name)
        .with("custom", column.is_custom.then_some(true))
        .with("not_for", not_for)
        .with("required", required.map(name_of))
        .with("max_length", column.max_length)
        .with("max_kb", column.max_kilobytes)
        .with("min", &column.min_value)
        .with("max", &column.max_value)
        .with("precision", column.precision)
        .with("precision_source", column.precision_source)
        .with("format", &column.format)
        .with("behavior", column.date_time_behavior.map(name_of))
        .with("options", options.collect::<Vec<_>>())
        .with("default", default)
        .with("targets", &column.targets)
        .with("id", column.id)
}

/// Dataverse also has relationships on images and on other columns that are no lookups.
fn lookup_entry(table: &TableMetadata, relationship: &Relationship) -> Option<Entry> {
    table.column(&relationship.column).filter(|column| column.kind.is_lookup())?;
    let entry = Entry::default()
        .with("name", &relationship.schema_name)
        .with("column", &relationship.column)
        .with("target", &relationship.target)
        .with("navigation", relationship.navigation.as_ref()?)
        .with("collection", &relationship.collection)
        .with("on_delete", name_of(relationship.on_delete));
    Some(entry)
}

/// The variants of the metadata's enums are named as Dataverse names them.
fn name_of(variant: impl Debug) -> String {
    format!("{variant:?}")
}

/// The members of a JSON object, in the order in which they were added.
#[derive(Default)]
struct Entry(Vec<String>);

impl Entry {
    fn named(schema_name: &str, logical_name: &str) -> Self {
        let differs = schema_name.to_lowercase() != logical_name;
        Self::default()
            .with("name", schema_name)
            .with("logical_name", differs.then_some(logical_name))
    }

    /// Null and an empty list are left out.
    fn with(mut self, name: &str, value: impl Serialize) -> Self {
        let json = serde_json::to_string(&value).ok().filter(|json| json != "null" && json != "[]");
        self.0.extend(json.map(|json| format!("\"{name}\":{json}")));
        self
    }
}

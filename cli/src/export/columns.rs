//! Chooses the file's columns from the table's metadata.

use super::Options;
use dataverse_tower::api::metadata::{Column, ColumnType, DateTimeBehavior, TableMetadata};
use serde_json::{json, value::RawValue};
use std::collections::HashMap;
use uuid::Uuid;

pub(super) const DELETED: &str = "_deleted";

const LOOKUP_NAME: &str = "OData.Community.Display.V1.FormattedValue";
const LOOKUP_TABLE: &str = "Microsoft.Dynamics.CRM.lookuplogicalname";

/// Currencies have up to this many decimal places, whatever a column's own precision says.
const LEAST_SCALE: u32 = 10;

pub(super) struct Columns {
    #[cfg_attr(not(any(feature = "parquet", feature = "xlsx")), expect(dead_code))]
    pub(super) table: String,
    pub(super) fields: Vec<Field>,
    /// What to ask the server for.
    pub(super) properties: Vec<String>,
    /// The place in `fields` of each member of the server's rows.
    pub(super) places: HashMap<String, usize>,
    pub(super) primary_id: String,
}

/// A column of the file.
pub(super) struct Field {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// The label of each choice, if labels take the place of values.
    pub(super) labels: Option<HashMap<String, String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    Boolean,
    Integer,
    BigInt,
    Decimal {
        scale: u32,
    },
    Double,
    Date,
    /// A time in UTC.
    Instant,
    /// A time that belongs to no zone.
    ClockTime,
}

impl Columns {
    pub(super) fn choose(table: &TableMetadata, options: &Options) -> Result<Self, String> {
        let mut chosen = match &options.select[..] {
            [] => all_of(table),
            names => {
                let names = names.iter().filter(|name| !name.trim().is_empty());
                names.map(|name| find(table, name)).collect::<Result<_, _>>()?
            }
        };
        if chosen.iter().all(|column| column.logical_name != table.primary_id) {
            chosen.insert(0, find(table, &table.primary_id)?);
        }
        let mut columns = Self {
            table: table.logical_name.clone(),
            fields: Vec::new(),
            properties: Vec::new(),
            places: HashMap::new(),
            primary_id: table.primary_id.clone(),
        };
        for column in chosen {
            columns.add_column(table, column, options.labels);
        }
        if options.changes.is_some() {
            columns.add(DELETED.into(), Field::new(DELETED, Kind::Boolean));
        }
        Ok(columns)
    }

    fn add_column(&mut self, table: &TableMetadata, column: &Column, has_labels: bool) {
        let (name, property) = (&column.logical_name, column.property());
        if self.properties.contains(&property) {
            return;
        }
        let mut field = Field::new(name, Kind::of(column));
        if has_labels && !column.options.is_empty() && column.kind != ColumnType::Boolean {
            let choices = column.options.iter();
            let labels =
                choices.filter_map(|one| Some((one.value.to_string(), one.label.clone()?)));
            (field.kind, field.labels) = (Kind::Text, Some(labels.collect()));
        }
        self.add(property.clone(), field);

        // Dataverse's own names for a lookup's table and for its row's name end like this.
        let has_many_targets = column.targets.len() > 1 || column.kind == ColumnType::Owner;
        for (ending, annotation, is_wanted) in
            [("type", LOOKUP_TABLE, has_many_targets), ("name", LOOKUP_NAME, has_labels)]
        {
            let name = format!("{name}{ending}");
            if is_wanted && column.kind.is_lookup() && table.column(&name).is_none() {
                self.add(format!("{property}@{annotation}"), Field::new(&name, Kind::Text));
            }
        }
        self.properties.push(property);
    }

    fn add(&mut self, member: String, field: Field) {
        self.places.insert(member, self.fields.len());
        self.fields.push(field);
    }

    /// The preference that asks for the annotations which the fields come from, if any do.
    pub(super) fn annotations(&self) -> Option<String> {
        let is_used = |annotation: &&str| self.places.keys().any(|name| name.ends_with(annotation));
        let used: Vec<_> = [LOOKUP_TABLE, LOOKUP_NAME].into_iter().filter(is_used).collect();
        (!used.is_empty()).then(|| format!("odata.include-annotations=\"{}\"", used.join(",")))
    }

    /// The row that stands for a deletion.
    pub(super) fn deletion(&self, id: Uuid) -> serde_json::Result<Box<RawValue>> {
        serde_json::value::to_raw_value(&json!({ &self.primary_id: id, DELETED: true }))
    }
}

impl Field {
    fn new(name: &str, kind: Kind) -> Self {
        Self { name: name.to_owned(), kind, labels: None }
    }
}

impl Kind {
    fn of(column: &Column) -> Self {
        use ColumnType::*;
        match (column.kind, column.date_time_behavior) {
            (Boolean, _) => Self::Boolean,
            (Integer | Picklist | State | Status, _) => Self::Integer,
            (BigInt, _) => Self::BigInt,
            (Decimal | Money, _) => {
                Self::Decimal { scale: column.precision.unwrap_or(0).max(LEAST_SCALE) }
            }
            (Double, _) => Self::Double,
            (DateTime, Some(DateTimeBehavior::DateOnly)) => Self::Date,
            (DateTime, Some(DateTimeBehavior::TimeZoneIndependent)) => Self::ClockTime,
            (DateTime, _) => Self::Instant,
            _ => Self::Text,
        }
    }
}

/// The columns that a row has without `$select`, by name, and without the primary id.
fn all_of(table: &TableMetadata) -> Vec<&Column> {
    let is_in_row = |column: &&Column| {
        column.is_valid_for_read
            && column.logical_name != table.primary_id
            && !matches!(column.kind, ColumnType::File | ColumnType::Image | ColumnType::Other)
    };
    let mut columns: Vec<_> = table.columns.iter().filter(is_in_row).collect();
    columns.sort_by_key(|column| &column.logical_name);
    columns
}

fn find<'a>(table: &'a TableMetadata, name: &str) -> Result<&'a Column, String> {
    let wanted = name.trim().to_lowercase();
    let is_it = |column: &&Column| column.logical_name == wanted || column.property() == wanted;
    match table.columns.iter().find(is_it) {
        Some(column) if column.is_valid_for_read => Ok(column),
        Some(_) => Err(format!("the column `{name}` cannot be read")),
        None => Err(format!(
            "`{0}` has no column `{name}`; `dvtower schema {0}` lists them",
            table.logical_name
        )),
    }
}

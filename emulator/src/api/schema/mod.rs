//! The definitions of tables, which drive their storage, their validation and the metadata API.

mod builder;
mod field;
mod file;
pub(super) mod standard;

pub use builder::Column;

pub(super) use field::{Behavior, Choice, Field, Kind, RequiredLevel};
pub(super) use file::read as read_file;

use super::Refusal;
use serde::Deserialize;
use std::{collections::HashMap, time::Duration};
use uuid::Uuid;

/// The place of the primary id among a table's columns.
pub(super) const PRIMARY_ID: usize = 0;

/// The target of an owner's relationship, which stands for a user or a team.
pub(super) const OWNER: &str = "owner";

/// The definition of a table. Writes and queries that name any other column are refused.
///
/// ```
/// # use dataverse_emulator::{Column, Emulator, Table};
/// let invoices = Table::new("new_invoice", "new_invoices")
///     .column("new_number", Column::Text(20))
///     .column("new_total", Column::Decimal)
///     .choice("new_terms", [(1, "Net 30"), (2, "Prepaid")])
///     .alternate_key(["new_number"]);
/// Emulator::default().add_table(invoices);
/// ```
///
/// To copy the tables of a real environment, see [`Emulator::add_schema`].
///
/// [`Emulator::add_schema`]: crate::Emulator::add_schema
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    pub(super) logical_name: String,
    pub(super) entity_set: String,
    pub(super) description: Description,
    pub(super) fields: Vec<Field>,
    /// The place of each field, by its name in OData.
    places: HashMap<String, usize>,
    pub(super) primary_name: Option<usize>,
    pub(super) keys: Vec<AlternateKey>,
    pub(super) lookups: Vec<Lookup>,
    /// The place of `partitionid`, which elastic tables have.
    pub(super) partition: Option<usize>,
    pub(super) has_bulk_messages: bool,
    pub(super) tracks_changes: bool,
    pub(super) read_lag: Duration,
    pub(super) has_bare_error_codes: bool,
    pub(super) lacks: Lacks,
}

/// What only the metadata API shows of a table.
#[derive(Clone, Debug, Default)]
pub(super) struct Description {
    pub(super) id: Option<Uuid>,
    pub(super) schema_name: String,
    pub(super) label: Option<String>,
    pub(super) plural_label: Option<String>,
    pub(super) type_code: Option<u32>,
    pub(super) ownership: Option<String>,
    pub(super) is_custom: bool,
    pub(super) is_activity: bool,
    pub(super) is_virtual: bool,
}

/// What the real table has, and the emulator's copy does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lacks {
    Nothing,
    Relationships,
    ColumnsAndRelationships,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AlternateKey {
    pub(super) name: String,
    pub(super) columns: Vec<String>,
    /// Its index has not been built, so it neither finds rows nor keeps them unique.
    #[serde(default, rename = "inactive")]
    pub(super) is_inactive: bool,
}

/// A many-to-one relationship. A polymorphic lookup has one for each target.
#[derive(Clone, Debug)]
pub(super) struct Lookup {
    pub(super) schema_name: String,
    pub(super) column: usize,
    pub(super) navigation: String,
    /// One of the column's targets, or [`OWNER`].
    pub(super) target: String,
    /// The navigation property that leads back from the target.
    pub(super) collection: String,
    pub(super) on_delete: OnDelete,
}

/// What becomes of a row when the target of its lookup is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(super) enum OnDelete {
    #[default]
    RemoveLink,
    Cascade,
    Restrict,
    NoCascade,
}

impl Table {
    /// A table that has only its primary id.
    fn bare(logical_name: &str, entity_set: &str, primary_id: Field) -> Self {
        Self {
            logical_name: logical_name.to_owned(),
            entity_set: entity_set.to_owned(),
            description: Description::default(),
            places: HashMap::from([(primary_id.property.clone(), PRIMARY_ID)]),
            fields: vec![Field { is_valid_for_update: false, ..primary_id }],
            primary_name: None,
            keys: Vec::new(),
            lookups: Vec::new(),
            partition: None,
            has_bulk_messages: true,
            tracks_changes: false,
            read_lag: Duration::ZERO,
            has_bare_error_codes: false,
            lacks: Lacks::Nothing,
        }
    }

    /// Adds a column unless there is one of that name, and returns its place.
    pub(super) fn declare(&mut self, field: Field) -> usize {
        if let Some(column) = self.place(&field.property) {
            return column;
        }
        let column = self.fields.len();
        let file_name = (field.kind == Kind::File).then(|| format!("{}_name", field.property));
        self.places.insert(field.property.clone(), column);
        self.fields.push(field);
        if let Some(name) = file_name {
            self.declare(Field::new(&name, Kind::String).read_only());
        }
        column
    }

    pub(super) fn primary_id(&self) -> &str {
        &self.fields[PRIMARY_ID].property
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.logical_name == name || self.entity_set == name
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.partition.is_some()
    }

    /// The place of a column, by its name in OData.
    pub(super) fn place(&self, property: &str) -> Option<usize> {
        self.places.get(property).copied()
    }

    /// The same, by its logical name.
    pub(super) fn attribute_place(&self, logical_name: &str) -> Option<usize> {
        let column =
            self.place(logical_name).or_else(|| self.place(&format!("_{logical_name}_value")));
        column.filter(|&column| self.fields[column].logical_name == logical_name)
    }

    /// The column that a request names in OData.
    pub(super) fn find(&self, property: &str) -> Result<usize, Refusal> {
        self.require(self.place(property), property, Refusal::no_column)
    }

    /// The column that a request names by its logical name.
    pub(super) fn find_attribute(&self, name: &str) -> Result<usize, Refusal> {
        let column = self.attribute_place(name);
        let shadowed = name.strip_suffix("name").and_then(|name| self.attribute_place(name));
        if column.is_none() && shadowed.is_some() {
            return Err(Refusal::not_emulated(format_args!("the name column '{name}'")));
        }
        self.require(column, name, Refusal::no_attribute)
    }

    fn require(
        &self,
        column: Option<usize>,
        name: &str,
        unknown: fn(&Self, &str) -> Refusal,
    ) -> Result<usize, Refusal> {
        let may_be_real = || {
            self.lacks == Lacks::ColumnsAndRelationships && !self.resembles(name)
                || self.is_unserved_companion(name)
        };
        match column {
            Some(column) if self.fields[column].kind.is_stored() => Ok(column),
            None if !may_be_real() => Err(unknown(self, name)),
            _ => Err(Refusal::not_emulated(format_args!(
                "the column '{name}' of '{}'",
                self.logical_name
            ))),
        }
    }

    /// Whether Dataverse adds this column to an elastic table, or to one with such an image.
    fn is_unserved_companion(&self, name: &str) -> bool {
        let image = name.strip_suffix("_url").or(name.strip_suffix("_timestamp"));
        let image = image.and_then(|name| self.place(name));
        image.is_some_and(|column| self.fields[column].kind == Kind::Image)
            || self.is_elastic() && name == "ttlinseconds"
    }

    /// Whether `name` is a column's or a lookup's but for its case or form, and so is a mistake.
    pub(super) fn resembles(&self, name: &str) -> bool {
        let columns = self.fields.iter().flat_map(|field| [&field.logical_name, &field.property]);
        let mut known = columns.chain(self.lookups.iter().map(|lookup| &lookup.navigation));
        known.any(|known| known.eq_ignore_ascii_case(name))
    }

    pub(super) fn lookup_named(&self, navigation: &str) -> Option<&Lookup> {
        self.lookups.iter().find(|lookup| lookup.navigation == navigation)
    }

    /// `None` if the table lacks one of them.
    pub(super) fn key_columns(&self, key: &AlternateKey) -> Option<Vec<usize>> {
        key.columns.iter().map(|name| self.place(name).or(self.attribute_place(name))).collect()
    }
}

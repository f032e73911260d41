//! The definitions of tables.

use super::{
    Refusal,
    cell::Cell,
    row::Values,
    system_columns::{Creation, State},
};
use std::time::Duration;

// The places of the columns that every table has.
pub(super) const PRIMARY_ID: usize = 0;
pub(super) const CREATED_BY: usize = 1;
pub(super) const CREATED_ON_BEHALF_BY: usize = 2;

/// The definition of a table. Writes and queries that name any other column are refused.
///
/// ```
/// # use dataverse_emulator::{Column, Emulator, Table};
/// let invoices = Table::new("new_invoice", "new_invoices")
///     .column("new_number", Column::Text(20))
///     .column("new_total", Column::Decimal)
///     .alternate_key(["new_number"]);
/// Emulator::default().add_table(invoices);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    pub(super) logical_name: String,
    pub(super) entity_set: String,
    pub(super) fields: Vec<Field>,
    keys: Vec<Vec<String>>,
    pub(super) lookups: Vec<Lookup>,
    /// The place of `partitionid`, which elastic tables have.
    pub(super) partition: Option<usize>,
    pub(super) has_bulk_messages: bool,
    pub(super) state: Option<State>,
    pub(super) creation: Option<Creation>,
    pub(super) read_lag: Duration,
    pub(super) has_bare_error_codes: bool,
    /// Describes other tables, and has only some of its real columns.
    pub(super) is_metadata: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Field {
    /// In OData, where a lookup is `_<attribute>_value`.
    pub(super) name: String,
    pub(super) kind: Column,
    pub(super) is_valid_for_create: bool,
    pub(super) is_valid_for_update: bool,
}

impl Field {
    fn new(name: &str, kind: Column) -> Self {
        Self { name: name.to_owned(), kind, is_valid_for_create: true, is_valid_for_update: true }
    }

    /// The logical name, as FetchXML has it.
    pub(super) fn attribute(&self) -> &str {
        let lookup = self.name.strip_prefix('_').and_then(|name| name.strip_suffix("_value"));
        lookup.unwrap_or(&self.name)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Lookup {
    pub(super) column: usize,
    pub(super) navigation: String,
    /// An entity set.
    pub(super) target: String,
    /// The navigation property that leads back from the target.
    pub(super) collection: String,
}

/// The type of a column. Any of them may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Column {
    /// Text of at most this many UTF-16 units. Empty text is stored as null.
    Text(usize),
    /// A 32-bit whole number, or a choice.
    Integer,
    /// A decimal number. It keeps its digits exactly, to ten places.
    Decimal,
    /// Yes or no.
    Boolean,
    /// A GUID.
    Guid,
    /// Money. It is rounded to two places, and reads back with four.
    Money,
    /// A time. It is stored in UTC, to the second.
    DateTime,
    /// A multi-select choice, such as `"9, 1"`. It reads back in order and without spaces.
    Choices,
    /// An image in base64. It reads back as a thumbnail, which is the same for all.
    Image,
}

impl Table {
    /// A table whose only column is its primary id, named `{logical_name}id`.
    pub fn new(logical_name: &str, entity_set: &str) -> Self {
        Self::with_primary_id(logical_name, entity_set, &format!("{logical_name}id"))
    }

    pub(super) fn with_primary_id(logical_name: &str, entity_set: &str, primary_id: &str) -> Self {
        Self { is_metadata: false, ..Self::metadata(logical_name, entity_set, primary_id) }
            .read_only_column("_createdby_value", Column::Guid)
            .read_only_column("_createdonbehalfby_value", Column::Guid)
    }

    pub(super) fn metadata(logical_name: &str, entity_set: &str, primary_id: &str) -> Self {
        Self {
            logical_name: logical_name.to_owned(),
            entity_set: entity_set.to_owned(),
            fields: vec![Field::new(primary_id, Column::Guid)],
            keys: Vec::new(),
            lookups: Vec::new(),
            partition: None,
            has_bulk_messages: true,
            state: None,
            creation: None,
            read_lag: Duration::ZERO,
            has_bare_error_codes: false,
            is_metadata: true,
        }
    }

    /// Adds a column.
    pub fn column(mut self, name: &str, column: Column) -> Self {
        self.declare(name, column);
        self
    }

    /// Adds a column that is valid for neither create nor update. A value for it is dropped.
    pub fn read_only_column(mut self, name: &str, column: Column) -> Self {
        let column = self.declare(name, column);
        self.fields[column].is_valid_for_create = false;
        self.fields[column].is_valid_for_update = false;
        self
    }

    /// Adds `statecode` and `statuscode`, where state `n` has the one status `n + 1`. A create
    /// ignores `statecode`, and is refused if its status is not 1.
    pub fn with_state(mut self) -> Self {
        let [code, status] =
            ["statecode", "statuscode"].map(|name| self.declare(name, Column::Integer));
        self.fields[code].is_valid_for_create = false;
        Self { state: Some(State { code, status }), ..self }
    }

    /// Adds `createdon` and `overriddencreatedon`. A value for the second is stored in the first,
    /// and the second then holds the time of the create.
    pub fn with_creation_time(mut self) -> Self {
        self = self.read_only_column("createdon", Column::DateTime);
        let [time, overridden] =
            ["createdon", "overriddencreatedon"].map(|name| self.declare(name, Column::DateTime));
        self.fields[overridden].is_valid_for_update = false;
        Self { creation: Some(Creation { time, overridden }), ..self }
    }

    /// Adds a lookup, which is written as `<navigation_property>@odata.bind` and read as
    /// `_<column>_value`. Give the same column again for each further table that it may point to.
    pub fn lookup(
        mut self,
        column: &str,
        navigation_property: &str,
        target_entity_set: &str,
        collection_navigation_property_on_target: &str,
    ) -> Self {
        let column = self.declare(&format!("_{column}_value"), Column::Guid);
        self.lookups.push(Lookup {
            column,
            navigation: navigation_property.to_owned(),
            target: target_entity_set.to_owned(),
            collection: collection_navigation_property_on_target.to_owned(),
        });
        self
    }

    /// Makes the table elastic, and adds the text column `partitionid`, which with the id
    /// identifies a row. Nothing is rolled back, so a bulk message can succeed in part, and an
    /// upsert replaces the whole row. A page has at most 500 rows. Only elastic tables have
    /// `DeleteMultiple`.
    pub fn elastic(mut self) -> Self {
        self.partition = Some(self.declare("partitionid", Column::Text(100)));
        self
    }

    /// Makes reads miss the writes of the last `lag`, as an elastic table's can. A write's reply
    /// has an `x-ms-session-token`, and a read with that as `MSCRM.SessionToken` sees it.
    pub fn with_read_lag(self, lag: Duration) -> Self {
        Self { read_lag: lag, ..self }
    }

    /// Answers a duplicate with 409 and the code `409`, and a missing row with the code `404`, as
    /// elastic tables have been seen to do over SOAP.
    pub fn with_bare_error_codes(self) -> Self {
        Self { has_bare_error_codes: true, ..self }
    }

    /// Refuses `CreateMultiple` and the other bulk messages with `0x80040800`.
    pub fn without_bulk_messages(mut self) -> Self {
        self.has_bulk_messages = false;
        self
    }

    /// Makes these columns unique together, and usable in place of the id.
    pub fn alternate_key<'a>(mut self, columns: impl IntoIterator<Item = &'a str>) -> Self {
        self.keys.push(columns.into_iter().map(str::to_owned).collect());
        self
    }

    /// The place of the column, which is added if it is new.
    fn declare(&mut self, name: &str, kind: Column) -> usize {
        self.find(name).map(|(column, _)| column).unwrap_or_else(|_| {
            self.fields.push(Field::new(name, kind));
            self.fields.len() - 1
        })
    }

    pub(super) fn primary_id(&self) -> &str {
        &self.fields[PRIMARY_ID].name
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.partition.is_some()
    }

    /// The place and type of a column, by its name in OData.
    pub(super) fn find(&self, name: &str) -> Result<(usize, Column), Refusal> {
        self.find_by(|field| field.name == name).ok_or_else(|| match self.is_metadata {
            true => Refusal::not_emulated(name),
            false => Refusal::no_column(self, name),
        })
    }

    /// The same, by its logical name.
    pub(super) fn find_attribute(&self, name: &str) -> Option<(usize, Column)> {
        self.find_by(|field| field.attribute() == name)
    }

    fn find_by(&self, wanted: impl Fn(&Field) -> bool) -> Option<(usize, Column)> {
        self.fields.iter().position(wanted).map(|column| (column, self.fields[column].kind))
    }

    pub(super) fn lookup_named(&self, navigation: &str) -> Option<&Lookup> {
        self.lookups.iter().find(|lookup| lookup.navigation == navigation)
    }

    /// The columns of each alternate key.
    pub(super) fn key_columns(&self) -> Vec<Vec<usize>> {
        let place = |name: &String| {
            Some(self.find_by(|field| field.name == *name || field.attribute() == name)?.0)
        };
        self.keys.iter().filter_map(|key| key.iter().map(place).collect()).collect()
    }

    /// Checks lengths and ranges.
    pub(super) fn validate(&self, values: &Values) -> Result<(), Refusal> {
        values.iter().try_for_each(|(column, cell)| {
            let Field { name, kind, .. } = &self.fields[*column];
            match (*kind, cell) {
                (Column::Text(most), Cell::Text(text)) if text.encode_utf16().count() > most => {
                    Err(Refusal::too_long(self, name, most))
                }
                (_, Cell::Decimal(decimal)) if !decimal.is_in_range() => {
                    Err(Refusal::out_of_range(self, name))
                }
                _ => Ok(()),
            }
        })
    }
}

//! The definition of a column, and the values that it takes.

use super::Table;
use crate::api::{
    Refusal,
    value::{Cell, Decimal},
};
use serde::Deserialize;
use uuid::Uuid;

/// The bound of a money column, which is wider than that of any other with a fraction.
const LARGEST_DECIMAL: i128 = 922_337_203_685_477 * Decimal::ONE;
const EARLIEST_YEAR: i32 = 1753;

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub(crate) logical_name: String,
    pub(crate) schema_name: String,
    /// Its name in OData, which for a lookup is `_<logical name>_value`.
    pub(crate) property: String,
    pub(crate) id: Option<Uuid>,
    pub(crate) kind: Kind,
    pub(crate) label: Option<String>,
    pub(crate) is_custom: bool,
    pub(crate) is_valid_for_create: bool,
    pub(crate) is_valid_for_update: bool,
    pub(crate) is_valid_for_read: bool,
    pub(crate) required: RequiredLevel,
    /// In UTF-16 units.
    pub(crate) max_length: Option<usize>,
    pub(crate) max_kilobytes: Option<usize>,
    /// In the units of [`Decimal::scaled`].
    pub(crate) min: Option<i128>,
    pub(crate) max: Option<i128>,
    pub(crate) precision: Option<u32>,
    pub(crate) precision_source: u32,
    pub(crate) format: Option<String>,
    pub(crate) behavior: Behavior,
    /// If there are none, any value is taken.
    pub(crate) options: Vec<Choice>,
    /// What a row holds until it is given another value.
    pub(crate) default: Cell,
    /// The tables that a lookup can point to, each by its logical name or its entity set.
    pub(crate) targets: Vec<String>,
}

/// As in `AttributeTypeName`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum Kind {
    String,
    Memo,
    EntityName,
    Integer,
    BigInt,
    Decimal,
    Double,
    Money,
    Boolean,
    Picklist,
    MultiSelectPicklist,
    State,
    Status,
    DateTime,
    Uniqueidentifier,
    Lookup,
    Customer,
    Owner,
    File,
    Image,
    Virtual,
    PartyList,
    ManagedProperty,
    CalendarRules,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum Behavior {
    #[default]
    UserLocal,
    DateOnly,
    TimeZoneIndependent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum RequiredLevel {
    #[default]
    None,
    Recommended,
    ApplicationRequired,
    SystemRequired,
}

/// One option of a choice.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Choice {
    pub(crate) value: i64,
    pub(crate) label: String,
    /// A status's state, or a state's default status.
    #[serde(default)]
    pub(crate) pair: Option<i64>,
}

impl Kind {
    pub(crate) fn is_text(self) -> bool {
        matches!(self, Self::String | Self::Memo | Self::EntityName)
    }

    /// Whether its values are numbers in JSON.
    pub(crate) fn is_number(self) -> bool {
        use Kind::*;
        matches!(self, Integer | BigInt | Decimal | Double | Money | Picklist | State | Status)
    }

    pub(crate) fn is_lookup(self) -> bool {
        matches!(self, Self::Lookup | Self::Customer | Self::Owner)
    }

    pub(crate) fn has_options(self) -> bool {
        use Kind::*;
        matches!(self, Boolean | Picklist | MultiSelectPicklist | State | Status)
    }

    /// Whether the emulator stores its values. The other kinds are only described.
    pub(crate) fn is_stored(self) -> bool {
        use Kind::*;
        !matches!(self, Virtual | PartyList | ManagedProperty | CalendarRules)
    }
}

impl Field {
    pub(crate) fn new(logical_name: &str, kind: Kind) -> Self {
        let property =
            if kind.is_lookup() { format!("_{logical_name}_value") } else { logical_name.into() };
        Self {
            logical_name: logical_name.to_owned(),
            schema_name: logical_name.to_owned(),
            property,
            id: None,
            kind,
            label: None,
            is_custom: false,
            is_valid_for_create: true,
            is_valid_for_update: true,
            is_valid_for_read: true,
            required: RequiredLevel::None,
            max_length: None,
            max_kilobytes: None,
            min: None,
            max: None,
            precision: None,
            precision_source: 0,
            format: None,
            behavior: Behavior::UserLocal,
            options: Vec::new(),
            default: Cell::Null,
            targets: Vec::new(),
        }
    }

    pub(crate) fn read_only(self) -> Self {
        Self { is_valid_for_create: false, is_valid_for_update: false, ..self }
    }

    /// Whether a read without `$select` shows it.
    pub(crate) fn is_shown(&self) -> bool {
        self.is_valid_for_read && self.kind.is_stored()
    }

    pub(crate) fn is_in_base_currency(&self) -> bool {
        self.kind == Kind::Money && !self.is_valid_for_create && self.property.ends_with("_base")
    }

    pub(crate) fn option(&self, value: i64) -> Option<&Choice> {
        self.options.iter().find(|option| option.value == value)
    }

    /// The label of an option. A value that the column does not list stands for itself.
    pub(crate) fn label_of(&self, value: i64) -> String {
        match self.option(value) {
            Some(option) => option.label.clone(),
            None if self.kind == Kind::Boolean => if value == 0 { "No" } else { "Yes" }.to_owned(),
            None => value.to_string(),
        }
    }

    /// The size of the largest file, in bytes.
    pub(crate) fn max_size(&self) -> usize {
        self.max_kilobytes.unwrap_or(32_768).saturating_mul(1024)
    }

    /// Rounds a value as it is stored, and checks it against the column's limits.
    pub(crate) fn accept(&self, cell: Cell, table: &Table) -> Result<Cell, Refusal> {
        let cell = self.round(cell);
        let is_outside = |number: i128| {
            self.min.is_some_and(|min| number < min)
                || self.max.is_some_and(|max| number > max)
                || self.kind != Kind::BigInt && number.abs() > LARGEST_DECIMAL
        };
        let is_unknown = |value: &i64| !self.options.is_empty() && self.option(*value).is_none();
        match &cell {
            Cell::Null if self.required == RequiredLevel::SystemRequired => {
                Err(Refusal::required(self))
            }
            _ if self.kind.has_options() => match cell.choices().into_iter().find(is_unknown) {
                Some(value) => Err(Refusal::not_an_option(table, self, value)),
                None => Ok(cell),
            },
            Cell::Text(text)
                if let Some(most) = self.max_length
                    && text.encode_utf16().count() > most =>
            {
                Err(Refusal::too_long(table, self, most))
            }
            Cell::Time(time) | Cell::Date(time) if time.year() < EARLIEST_YEAR => {
                Err(Refusal::too_early(&cell))
            }
            Cell::File(file) | Cell::Image(file) if file.content.len() > self.max_size() => {
                Err(Refusal::file_too_large())
            }
            _ if cell.scaled().is_some_and(is_outside) => Err(Refusal::out_of_range(table, self)),
            _ => Ok(cell),
        }
    }

    pub(crate) fn round(&self, cell: Cell) -> Cell {
        match cell {
            Cell::Decimal(number) if self.kind == Kind::Money => {
                let rounded = number.rounded(self.precision.unwrap_or(2));
                Cell::Decimal(Decimal::with_places(rounded.scaled(), 4))
            }
            Cell::Decimal(number) => Cell::Decimal(number.rounded(self.precision.unwrap_or(10))),
            Cell::Time(time) => Cell::Time(time.truncate_to_second()),
            cell => cell,
        }
    }
}

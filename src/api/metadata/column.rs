//! The definition of a column.

use super::{Named, label};
use crate::api::Decimal;
use serde::{Deserialize, Deserializer};
use uuid::Uuid;

/// The definition of a column. What does not apply to its type is `None` or empty.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Column {
    /// Its `MetadataId`.
    #[serde(rename = "MetadataId")]
    pub id: Uuid,
    /// Its name in rows and queries, but see [`property`](Self::property).
    pub logical_name: String,
    /// The same with capitals, such as `AccountNumber`.
    pub schema_name: String,
    /// Its name in the user's language.
    #[serde(deserialize_with = "label")]
    pub display_name: Option<String>,
    /// Its type.
    #[serde(rename = "AttributeTypeName", deserialize_with = "Named::value")]
    pub kind: ColumnType,
    /// Whether it is not one of Microsoft's standard columns.
    #[serde(rename = "IsCustomAttribute", deserialize_with = "or_default")]
    pub is_custom: bool,
    /// If not, a create drops its value without a word.
    #[serde(deserialize_with = "unless_false")]
    pub is_valid_for_create: bool,
    /// If not, an update drops its value without a word.
    #[serde(deserialize_with = "unless_false")]
    pub is_valid_for_update: bool,
    /// If not, it reads as null.
    #[serde(deserialize_with = "unless_false")]
    pub is_valid_for_read: bool,
    /// Whether it has column security, and so reads as null for a user who may not read it.
    #[serde(deserialize_with = "or_default")]
    pub is_secured: bool,
    /// Who insists on a value.
    #[serde(deserialize_with = "Named::value")]
    pub required_level: RequiredLevel,
    /// Of text, in UTF-16 units.
    pub max_length: Option<usize>,
    /// Of a file or an image.
    #[serde(rename = "MaxSizeInKB")]
    pub max_kilobytes: Option<usize>,
    /// The least that a number may be.
    pub min_value: Option<Decimal>,
    /// The most that a number may be.
    pub max_value: Option<Decimal>,
    /// The places that a number is rounded to, unless its `precision_source` says otherwise.
    pub precision: Option<u32>,
    /// Where money's places come from: 0 for `precision`, 1 for the organization's, and 2 for the
    /// currency's.
    pub precision_source: Option<u32>,
    /// How forms show it, such as `Email` or `DateOnly`.
    pub format: Option<String>,
    /// How a date and time is stored.
    #[serde(deserialize_with = "Named::value")]
    pub date_time_behavior: Option<DateTimeBehavior>,
    /// The options of a choice, a state or a status. A yes-or-no column has 0 and 1.
    #[serde(rename = "OptionSet", deserialize_with = "options")]
    pub options: Vec<Choice>,
    /// The option that a new row has.
    #[serde(rename = "DefaultFormValue", alias = "DefaultValue", deserialize_with = "default")]
    pub default_option: Option<i32>,
    /// The logical names of the tables that a lookup can point to.
    #[serde(deserialize_with = "or_default")]
    pub targets: Vec<String>,
    attribute_of: Option<String>,
}

/// The type of a column, as its `AttributeTypeName` has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[non_exhaustive]
pub enum ColumnType {
    /// One line of text.
    #[serde(rename = "StringType")]
    String,
    /// Several lines of text.
    #[serde(rename = "MemoType")]
    Memo,
    /// The logical name of a table.
    #[serde(rename = "EntityNameType")]
    EntityName,
    /// A 32-bit whole number.
    #[serde(rename = "IntegerType")]
    Integer,
    /// A 64-bit whole number.
    #[serde(rename = "BigIntType")]
    BigInt,
    /// An exact number with a fraction.
    #[serde(rename = "DecimalType")]
    Decimal,
    /// A floating-point number.
    #[serde(rename = "DoubleType")]
    Double,
    /// An amount in the row's currency.
    #[serde(rename = "MoneyType")]
    Money,
    /// Yes or no.
    #[serde(rename = "BooleanType")]
    Boolean,
    /// A choice of one option.
    #[serde(rename = "PicklistType")]
    Picklist,
    /// A choice of several, written like `"1,9"`.
    #[serde(rename = "MultiSelectPicklistType")]
    MultiSelectPicklist,
    /// `statecode`.
    #[serde(rename = "StateType")]
    State,
    /// `statuscode`.
    #[serde(rename = "StatusType")]
    Status,
    /// A date, with or without a time.
    #[serde(rename = "DateTimeType")]
    DateTime,
    /// A GUID.
    #[serde(rename = "UniqueidentifierType")]
    Uniqueidentifier,
    /// A lookup.
    #[serde(rename = "LookupType")]
    Lookup,
    /// A lookup to an account or a contact.
    #[serde(rename = "CustomerType")]
    Customer,
    /// A lookup to a user or a team.
    #[serde(rename = "OwnerType")]
    Owner,
    /// A file, which is uploaded by itself.
    #[serde(rename = "FileType")]
    File,
    /// An image, which reads back as a thumbnail.
    #[serde(rename = "ImageType")]
    Image,
    /// One that holds no plain value, such as a list of an activity's parties.
    #[default]
    #[serde(other)]
    Other,
}

/// Who insists that a column has a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum RequiredLevel {
    /// Forms suggest one.
    Recommended,
    /// Forms do, and the Web API does not.
    ApplicationRequired,
    /// The server does.
    SystemRequired,
    /// Nobody does.
    #[default]
    #[serde(other)]
    None,
}

/// How a date and time is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum DateTimeBehavior {
    /// As an instant in UTC, which each user sees in their own zone.
    UserLocal,
    /// As a date alone.
    DateOnly,
    /// As the clock reads, in no zone.
    TimeZoneIndependent,
}

/// One option of a choice.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Choice {
    /// What rows hold.
    pub value: i32,
    /// What users see.
    #[serde(deserialize_with = "label")]
    pub label: Option<String>,
    /// The state that a status belongs to.
    pub state: Option<i32>,
    /// The status that a state brings, unless another is given.
    pub default_status: Option<i32>,
}

impl Column {
    /// The name under which it is read, which for a lookup is `_<logical name>_value`.
    pub fn property(&self) -> String {
        match self.kind.is_lookup() {
            true => format!("_{}_value", self.logical_name),
            false => self.logical_name.clone(),
        }
    }

    /// Whether it only holds another column's label or name. Images also belong to another column,
    /// but have a value of their own.
    pub(super) fn is_shadow(&self) -> bool {
        self.attribute_of.is_some() && self.kind != ColumnType::Image
    }
}

impl ColumnType {
    /// Whether it is written through a navigation property, with `@odata.bind`.
    pub fn is_lookup(self) -> bool {
        matches!(self, Self::Lookup | Self::Customer | Self::Owner)
    }
}

fn unless_false<'de, D: Deserializer<'de>>(json: D) -> Result<bool, D::Error> {
    Option::deserialize(json).map(|flag| flag.unwrap_or(true))
}

pub(super) fn or_default<'de, D, T>(json: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(json).map(Option::unwrap_or_default)
}

fn options<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<Choice>, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct OptionSet {
        options: Option<Vec<Choice>>,
        false_option: Option<Choice>,
        true_option: Option<Choice>,
    }
    let set: OptionSet = or_default(json)?;
    Ok(set.options.into_iter().flatten().chain(set.false_option).chain(set.true_option).collect())
}

/// A choice without a default has -1.
fn default<'de, D: Deserializer<'de>>(json: D) -> Result<Option<i32>, D::Error> {
    let value = serde_json::Value::deserialize(json)?;
    let number = value.as_i64().and_then(|number| number.try_into().ok());
    Ok(value.as_bool().map(i32::from).or(number.filter(|number| *number != -1)))
}

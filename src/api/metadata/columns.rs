//! How a table stores the values of its columns.

use super::{Table, list_if_allowed};
use crate::api::{Client, Error, Options};
use futures_util::future::try_join_all;
use serde::Deserialize;
use std::collections::HashMap;

/// By logical name. It is empty for a user who may not read them.
pub(crate) type Columns = HashMap<String, Column>;

#[derive(Clone, Copy)]
pub(crate) struct Column {
    pub(crate) kind: ColumnType,
    pub(crate) is_valid_for_create: bool,
    pub(crate) is_valid_for_update: bool,
    pub(crate) is_valid_for_read: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ColumnType {
    /// It is rounded to `places`, where that is known.
    Number {
        places: Option<u32>,
    },
    /// It is converted to UTC if it `has_zone`, and is otherwise stored as the clock reads.
    Time {
        has_zone: bool,
    },
    Id,
    /// A multi-select choice.
    Choices,
    Image,
    Lookup,
    /// It takes a default in place of null.
    Defaulted,
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Attribute {
    logical_name: String,
    attribute_type_name: Option<Named>,
    is_valid_for_create: Option<bool>,
    is_valid_for_update: Option<bool>,
    is_valid_for_read: Option<bool>,
    precision: Option<u32>,
    precision_source: Option<u32>,
    date_time_behavior: Option<Named>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Named {
    value: String,
}

impl Table {
    /// The columns, without the precision of numbers and the behaviour of times.
    pub(crate) async fn columns(
        &self,
        client: &Client,
        options: &Options,
    ) -> Result<Columns, Error> {
        let target = self.part("Attributes").option(
            "$select",
            "LogicalName,AttributeTypeName,IsValidForCreate,IsValidForUpdate,IsValidForRead",
        );
        let attributes = list_if_allowed::<Attribute>(client, target, options).await?;
        let describe = |attribute: Attribute| {
            let name = attribute.attribute_type_name.map(|name| name.value);
            let column = Column {
                kind: ColumnType::named(&name.unwrap_or_default()),
                is_valid_for_create: attribute.is_valid_for_create.unwrap_or(true),
                is_valid_for_update: attribute.is_valid_for_update.unwrap_or(true),
                is_valid_for_read: attribute.is_valid_for_read.unwrap_or(true),
            };
            (attribute.logical_name, column)
        };
        Ok(attributes.into_iter().flatten().map(describe).collect())
    }

    /// Adds those, which takes a request for each type.
    pub(crate) async fn with_details(
        &self,
        mut columns: Columns,
        client: &Client,
        options: &Options,
    ) -> Result<Columns, Error> {
        let types = [
            ("Decimal", "Precision"),
            ("Double", "Precision"),
            ("Money", "Precision,PrecisionSource"),
            ("DateTime", "DateTimeBehavior"),
        ];
        let reads = types.map(|(kind, fields)| {
            let target = self
                .part(&format!("Attributes/Microsoft.Dynamics.CRM.{kind}AttributeMetadata"))
                .option("$select", &format!("LogicalName,{fields}"));
            list_if_allowed::<Attribute>(client, target, options)
        });
        for attribute in try_join_all(reads).await?.into_iter().flatten().flatten() {
            match columns.get_mut(&attribute.logical_name).map(|column| &mut column.kind) {
                // With another source, the places are the currency's or the organization's.
                Some(ColumnType::Number { places }) => {
                    let is_own = attribute.precision_source.is_none_or(|source| source == 0);
                    *places = attribute.precision.filter(|_| is_own);
                }
                Some(ColumnType::Time { has_zone }) => {
                    *has_zone = attribute.date_time_behavior.is_none_or(|b| b.value == "UserLocal");
                }
                _ => {}
            }
        }
        Ok(columns)
    }
}

impl ColumnType {
    fn named(name: &str) -> Self {
        match name.trim_end_matches("Type") {
            "Decimal" | "Double" | "Money" => Self::Number { places: None },
            "Integer" | "BigInt" | "Picklist" => Self::Number { places: Some(0) },
            "DateTime" => Self::Time { has_zone: true },
            "Uniqueidentifier" => Self::Id,
            "MultiSelectPicklist" => Self::Choices,
            "Image" => Self::Image,
            "Lookup" | "Customer" | "Owner" => Self::Lookup,
            "Boolean" | "State" | "Status" => Self::Defaulted,
            _ => Self::Other,
        }
    }
}

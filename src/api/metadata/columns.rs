//! Reads a table's columns. What is particular to a type takes a request for that type.

use super::{Column, ColumnType, Table, list};
use crate::api::{Client, Error, Options};
use futures_util::future::try_join_all;
use std::collections::HashMap;

/// By logical name. It is empty for a user who may not read them.
pub(crate) type Columns = HashMap<String, Column>;

/// How much to read of each column.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Detail {
    /// Its type, and what it is valid for.
    Validity,
    /// Also what the server makes of a value: the places of numbers, and the zones of times.
    Storage,
    All,
}

const VALIDITY: &str =
    "LogicalName,AttributeTypeName,IsValidForCreate,IsValidForUpdate,IsValidForRead,IsSecured";
const DESCRIPTION: &str = "SchemaName,DisplayName,AttributeOf,IsCustomAttribute,RequiredLevel";

impl Table {
    pub(crate) async fn read_columns(
        &self,
        client: &Client,
        detail: Detail,
        options: &Options,
    ) -> Result<Columns, Error> {
        let common = match detail {
            Detail::All => &format!("{VALIDITY},{DESCRIPTION}"),
            _ => VALIDITY,
        };
        let all =
            list::<Column>(client, self.part("Attributes").option("$select", common), options);
        let all = all.await?;

        let mut casts: Vec<_> = all.iter().filter_map(|column| Cast::of(column.kind)).collect();
        casts.retain(|cast| cast.detail <= detail);
        casts.sort_by_key(|cast| cast.name);
        casts.dedup_by_key(|cast| cast.name);
        let reads = casts.iter().map(|Cast { name, properties, has_options, .. }| {
            let path = format!("Attributes/Microsoft.Dynamics.CRM.{name}AttributeMetadata");
            let target = self.part(&path).option("$select", &format!("{common}{properties}"));
            let target = if *has_options { target.option("$expand", "OptionSet") } else { target };
            list::<Column>(client, target, options)
        });
        // A column's entry from its own type's list replaces the one from the list of all.
        let columns = all.into_iter().chain(try_join_all(reads).await?.into_iter().flatten());
        Ok(columns.map(|column| (column.logical_name.clone(), column)).collect())
    }
}

/// The list of one type's columns.
struct Cast {
    name: &'static str,
    /// Those that only this type has, each after a comma.
    properties: &'static str,
    has_options: bool,
    /// The least that needs it.
    detail: Detail,
}

impl Cast {
    fn of(kind: ColumnType) -> Option<Self> {
        use ColumnType::*;
        let (name, properties) = match kind {
            String => ("String", ",MaxLength,Format"),
            Memo => ("Memo", ",MaxLength,Format"),
            Integer => ("Integer", ",MinValue,MaxValue,Format"),
            Decimal => ("Decimal", ",MinValue,MaxValue,Precision"),
            Double => ("Double", ",MinValue,MaxValue,Precision"),
            Money => ("Money", ",MinValue,MaxValue,Precision,PrecisionSource"),
            DateTime => ("DateTime", ",DateTimeBehavior,Format"),
            Boolean => ("Boolean", ",DefaultValue"),
            Picklist => ("Picklist", ",DefaultFormValue"),
            MultiSelectPicklist => ("MultiSelectPicklist", ""),
            State => ("State", ""),
            Status => ("Status", ""),
            Lookup | Customer | Owner => ("Lookup", ",Targets"),
            File => ("File", ",MaxSizeInKB"),
            Image => ("Image", ",MaxSizeInKB"),
            EntityName | BigInt | Uniqueidentifier | Other => return None,
        };
        let has_options = matches!(kind, Boolean | Picklist | MultiSelectPicklist | State | Status);
        let is_stored_otherwise = matches!(kind, Decimal | Double | Money | DateTime);
        let detail = if is_stored_otherwise { Detail::Storage } else { Detail::All };
        Some(Self { name, properties, has_options, detail })
    }
}

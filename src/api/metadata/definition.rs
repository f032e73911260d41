//! All that is known of a table, for callers of the client.

use super::{Column, Detail, Table, column::or_default, label, list};
use crate::api::{
    Client, Error, Options,
    url::{self, Target},
};
use futures_util::future::try_join5;
use serde::{Deserialize, Deserializer};
use uuid::Uuid;

/// The definition of a table. See [`Client::metadata`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct TableMetadata {
    /// Its `MetadataId`.
    #[serde(rename = "MetadataId")]
    pub id: Uuid,
    /// Such as `account`.
    pub logical_name: String,
    /// The same with capitals, such as `Account`.
    pub schema_name: String,
    /// Its name in URLs and in the client's calls, such as `accounts`.
    #[serde(rename = "EntitySetName", deserialize_with = "or_default")]
    pub entity_set: String,
    /// What users call one row.
    #[serde(deserialize_with = "label")]
    pub display_name: Option<String>,
    /// What they call several.
    #[serde(deserialize_with = "label")]
    pub display_collection_name: Option<String>,
    /// The logical name of the column that holds a row's id.
    #[serde(rename = "PrimaryIdAttribute")]
    pub primary_id: String,
    /// That of the column that lookups show.
    #[serde(rename = "PrimaryNameAttribute")]
    pub primary_name: Option<String>,
    /// Its number, which for a custom table differs between environments.
    pub object_type_code: Option<u32>,
    /// Such as `UserOwned` or `OrganizationOwned`.
    pub ownership_type: Option<String>,
    /// Where its rows are kept.
    #[serde(deserialize_with = "or_default")]
    pub table_type: TableType,
    /// Whether it is not one of Microsoft's standard tables.
    #[serde(rename = "IsCustomEntity", deserialize_with = "or_default")]
    pub is_custom: bool,
    /// Whether it is an activity, as tasks and emails are.
    #[serde(deserialize_with = "or_default")]
    pub is_activity: bool,
    /// Whether its changes can be asked for.
    #[serde(rename = "ChangeTrackingEnabled", deserialize_with = "or_default")]
    pub has_change_tracking: bool,
    /// Whether it has both `CreateMultiple` and `UpdateMultiple`.
    #[serde(skip)]
    pub has_bulk_messages: bool,
    /// In order of logical name. Those that only hold another's label or name are left out.
    #[serde(skip)]
    pub columns: Vec<Column>,
    /// One for each table that each of its lookups can point to.
    #[serde(skip)]
    pub relationships: Vec<Relationship>,
    /// Its alternate keys.
    #[serde(skip)]
    pub keys: Vec<AlternateKey>,
}

/// Where a table's rows are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum TableType {
    /// In Cosmos DB, without transactions.
    Elastic,
    /// Outside Dataverse.
    Virtual,
    /// In SQL Server.
    #[default]
    #[serde(other)]
    Standard,
}

/// A many-to-one relationship: one table that a lookup column can point to.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Relationship {
    /// Its own name.
    #[serde(rename = "SchemaName")]
    pub schema_name: String,
    /// The logical name of the lookup column.
    #[serde(rename = "ReferencingAttribute")]
    pub column: String,
    /// The logical name of the table that it points to. An owner's is `owner`.
    #[serde(rename = "ReferencedEntity")]
    pub target: String,
    /// The navigation property to bind with, or to expand.
    #[serde(rename = "ReferencingEntityNavigationPropertyName")]
    pub navigation: Option<String>,
    /// The one that leads back from the target.
    #[serde(rename = "ReferencedEntityNavigationPropertyName")]
    pub collection: Option<String>,
    /// What the deletion of the target does to the row.
    #[serde(rename = "CascadeConfiguration", deserialize_with = "on_delete")]
    pub on_delete: OnDelete,
}

/// What becomes of a row when the target of its lookup is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum OnDelete {
    /// It is deleted too.
    Cascade,
    /// Its lookup is cleared.
    RemoveLink,
    /// The deletion is refused.
    Restrict,
    /// Nothing.
    #[default]
    #[serde(other)]
    NoCascade,
}

/// Columns that are unique together, and can name a row.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct AlternateKey {
    /// Its own name.
    #[serde(rename = "SchemaName")]
    pub schema_name: String,
    /// Their logical names.
    #[serde(rename = "KeyAttributes")]
    pub columns: Vec<String>,
    /// Whether its index has been built. Until then it does nothing.
    #[serde(rename = "EntityKeyIndexStatus", deserialize_with = "is_active")]
    pub is_active: bool,
}

const PROPERTIES: &str = "LogicalName,SchemaName,EntitySetName,DisplayName,DisplayCollectionName,\
    PrimaryIdAttribute,PrimaryNameAttribute,ObjectTypeCode,OwnershipType,TableType,IsCustomEntity,\
    IsActivity,ChangeTrackingEnabled";

impl TableMetadata {
    /// The column with this logical name.
    pub fn column(&self, logical_name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.logical_name == logical_name)
    }

    pub(super) async fn read(
        client: &Client,
        name: &str,
        options: &Options,
    ) -> Result<Self, Error> {
        let logical_name = url::name("a table", name)?.to_lowercase();
        let target = Target::table("EntityDefinitions").option("$select", PROPERTIES).option(
            "$filter",
            &format!("LogicalName eq '{logical_name}' or EntitySetName eq '{name}'"),
        );
        // The client's other calls go by the entity set, so that comes first.
        let found = list::<Self>(client, target, options).await?.into_iter();
        let found = found.max_by_key(|table| table.entity_set == name);
        let unknown =
            || Error::invalid(format!("no table has the logical name or entity set `{name}`"));
        let found = found.ok_or_else(unknown)?;

        let table = Table::of(&found);
        let has_message = |message| table.has_message(client, message, options);
        let (columns, mut relationships, keys, creates, updates) = try_join5(
            table.read_columns(client, Detail::All, options),
            table.relationships(client, options),
            table.keys(client, options),
            has_message("CreateMultiple"),
            has_message("UpdateMultiple"),
        )
        .await?;
        let mut columns: Vec<_> =
            columns.into_values().filter(|column| !column.is_shadow()).collect();
        columns.sort_by(|a, b| a.logical_name.cmp(&b.logical_name));
        relationships.sort_by(|a, b| (&a.column, &a.target).cmp(&(&b.column, &b.target)));
        Ok(Self { columns, relationships, keys, has_bulk_messages: creates && updates, ..found })
    }
}

fn on_delete<'de, D: Deserializer<'de>>(json: D) -> Result<OnDelete, D::Error> {
    #[derive(Default, Deserialize)]
    struct Cascades {
        #[serde(rename = "Delete")]
        delete: Option<OnDelete>,
    }
    or_default(json).map(|cascades: Cascades| cascades.delete.unwrap_or_default())
}

fn is_active<'de, D: Deserializer<'de>>(json: D) -> Result<bool, D::Error> {
    String::deserialize(json).map(|status| status == "Active")
}

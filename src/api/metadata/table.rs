//! A table's definition, and its messages, lookups and keys.

use super::{
    AlternateKey, Relationship, TableMetadata, TableType, column::or_default, if_allowed, list,
};
use crate::api::{
    Client, Error, Key, Literal, Options,
    url::{self, Target},
};
use serde::{Deserialize, de::IgnoredAny};
use uuid::Uuid;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Table {
    pub(crate) logical_name: String,
    #[serde(skip)]
    pub(crate) entity_set: String,
    pub(crate) primary_id_attribute: String,
    #[serde(default, deserialize_with = "or_default")]
    table_type: TableType,
}

impl Table {
    /// The column that, with the id, identifies a row of an elastic table.
    pub(crate) const PARTITION: &str = "partitionid";

    pub(super) async fn read(
        client: &Client,
        name: &str,
        options: &Options,
    ) -> Result<Self, Error> {
        let name = url::name("a table", name)?;
        let target = Target::table("EntityDefinitions")
            .option("$select", "LogicalName,PrimaryIdAttribute,TableType")
            .option("$filter", &format!("EntitySetName eq '{name}'"));
        let table: Self = list(client, target, options).await?.pop().ok_or_else(|| {
            Error::invalid(format!(
                "no table has the entity set `{name}`; that is a plural such as `accounts`"
            ))
        })?;
        Ok(Self { entity_set: name.to_owned(), ..table })
    }

    pub(super) fn of(metadata: &TableMetadata) -> Self {
        Self {
            logical_name: metadata.logical_name.clone(),
            entity_set: metadata.entity_set.clone(),
            primary_id_attribute: metadata.primary_id.clone(),
            table_type: metadata.table_type,
        }
    }

    /// Whether a call that fails is sure to be rolled back as a whole.
    pub(crate) fn is_transactional(&self) -> bool {
        self.table_type == TableType::Standard
    }

    pub(crate) fn is_elastic(&self) -> bool {
        self.table_type == TableType::Elastic
    }

    /// The key of the row with this id. Only an elastic table has partitions.
    pub(crate) fn address(&self, id: Uuid, partition: Option<&str>) -> Key {
        match partition.filter(|_| self.is_elastic()) {
            Some(name) => Key::new(&self.primary_id_attribute, id).and(Self::PARTITION, name),
            None => id.into(),
        }
    }

    /// The id and the partition in a key, unless it is an alternate key.
    pub(crate) fn split_address<'a>(&self, key: &'a Key) -> Option<(Uuid, Option<&'a str>)> {
        let value =
            |column: &str| key.columns().iter().find(|(name, _)| name == column)?.1.to_plain().ok();
        let partition = value(Self::PARTITION).filter(|_| self.is_elastic());
        let has_no_more = key.columns().len() == 1 + usize::from(partition.is_some());
        let in_column = || value(&self.primary_id_attribute).filter(|_| has_no_more)?.parse().ok();
        Some((key.id().or_else(in_column)?, partition))
    }

    /// A user who may not ask gets no for an answer.
    pub(crate) async fn has_message(
        &self,
        client: &Client,
        message: &str,
        options: &Options,
    ) -> Result<bool, Error> {
        let target = Target::table("sdkmessagefilters")
            .option("$select", "sdkmessagefilterid")
            .option("$filter", "sdkmessageid/name eq @message and primaryobjecttypecode eq @table")
            .alias("message", &message.into())
            .alias("table", &Literal::from(&self.logical_name));
        let filters = if_allowed(list::<IgnoredAny>(client, target, options).await)?;
        Ok(filters.is_some_and(|filters| !filters.is_empty()))
    }

    pub(crate) async fn relationships(
        &self,
        client: &Client,
        options: &Options,
    ) -> Result<Vec<Relationship>, Error> {
        let target = self.part("ManyToOneRelationships").option(
            "$select",
            "SchemaName,ReferencingAttribute,ReferencingEntityNavigationPropertyName,\
             ReferencedEntity,ReferencedEntityNavigationPropertyName,CascadeConfiguration",
        );
        list(client, target, options).await
    }

    pub(super) async fn keys(
        &self,
        client: &Client,
        options: &Options,
    ) -> Result<Vec<AlternateKey>, Error> {
        let target =
            self.part("Keys").option("$select", "SchemaName,KeyAttributes,EntityKeyIndexStatus");
        list(client, target, options).await
    }

    /// Whether these columns, in order of name, are an alternate key. A user who may not ask is
    /// taken at their word.
    pub(super) async fn has_key(
        &self,
        client: &Client,
        columns: &[String],
        options: &Options,
    ) -> Result<bool, Error> {
        let is_wanted = |mut key: AlternateKey| {
            key.columns.sort();
            key.columns == columns && key.is_active
        };
        let keys = if_allowed(self.keys(client, options).await)?;
        Ok(keys.is_none_or(|keys| keys.into_iter().any(is_wanted)))
    }

    pub(super) fn part(&self, path: &str) -> Target {
        let name = url::name("a table", &self.logical_name);
        Target::new(name.map(|name| format!("EntityDefinitions(LogicalName='{name}')/{path}")))
    }
}

impl Relationship {
    /// The name under which the column is read, and under which a key names it.
    pub(crate) fn property(&self) -> String {
        format!("_{}_value", self.column)
    }

    /// The entity set of the table that it points to.
    pub(super) async fn target_set(
        &self,
        client: &Client,
        options: &Options,
    ) -> Result<String, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Definition {
            entity_set_name: String,
        }
        let name = url::name("a table", &self.target)?;
        let target = Target::table("EntityDefinitions")
            .option("$select", "EntitySetName")
            .option("$filter", &format!("LogicalName eq '{name}'"));
        let definition: Option<Definition> = list(client, target, options).await?.pop();
        let unknown = || Error::invalid(format!("no table is named `{name}`"));
        Ok(definition.ok_or_else(unknown)?.entity_set_name)
    }
}

//! What the metadata says about a table.

use super::{Client, Error, ErrorKind, Options};
use futures_util::TryStreamExt;
use serde::{Deserialize, de::IgnoredAny};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Table {
    pub(crate) logical_name: String,
    pub(crate) primary_id_attribute: String,
    table_type: Option<String>,
}

impl Table {
    pub(crate) async fn find(
        client: &Client,
        entity_set: &str,
        options: &Options,
    ) -> Result<Self, Error> {
        let name = super::url::name("a table", entity_set)?;
        let mut query = (client.query("EntityDefinitions"))
            .select(["LogicalName", "PrimaryIdAttribute", "TableType"])
            .filter(&format!("EntitySetName eq '{name}'"));
        query.options = options.without_headers();
        query.rows().try_next().await?.ok_or_else(|| {
            Error::invalid(format!(
                "no table has the entity set `{name}`; that is a plural such as `accounts`"
            ))
        })
    }

    /// Whether a call that fails is sure to be rolled back as a whole.
    pub(crate) fn is_transactional(&self) -> bool {
        !self.is_elastic() && self.table_type.as_deref() != Some("Virtual")
    }

    pub(crate) fn is_elastic(&self) -> bool {
        self.table_type.as_deref() == Some("Elastic")
    }

    /// A user who may not ask gets no for an answer.
    pub(crate) async fn has_message(
        &self,
        client: &Client,
        message: &str,
        options: &Options,
    ) -> Result<bool, Error> {
        let mut query = (client.query("sdkmessagefilters").select(["sdkmessagefilterid"]))
            .filter("sdkmessageid/name eq @message and primaryobjecttypecode eq @table")
            .param("message", message)
            .param("table", &self.logical_name);
        query.options = options.without_headers();
        match query.rows::<IgnoredAny>().try_next().await {
            Err(error)
                if error.kind() == ErrorKind::Refused
                    && error.status().is_some_and(|s| s != 429) =>
            {
                Ok(false)
            }
            result => Ok(result?.is_some()),
        }
    }
}

//! What the environment says about its tables. Each answer is a query on a table made for it.

use super::{
    Answer, Column, Database, Refusal, Table,
    bulk::Message,
    cell::Cell,
    key::{Key, RowId},
    query::Query,
    request::Request,
    row::Row,
    store::Store,
    url::Segment,
};
use http::Method;
use std::hash::{DefaultHasher, Hash, Hasher};
use uuid::Uuid;

impl Database {
    pub(super) fn entity_definitions(
        &self,
        request: &Request<'_>,
        key: Option<&str>,
        rest: &[Segment<'_>],
    ) -> Answer {
        let rows = self.stores.iter().map(|Store { table, .. }| {
            let kind = if table.is_elastic() { "Elastic" } else { "Standard" };
            [&table.logical_name, &table.entity_set, table.primary_id(), kind]
        });
        let table = Table::metadata("EntityMetadata", "EntityDefinitions", "MetadataId");
        let columns = ["LogicalName", "EntitySetName", "PrimaryIdAttribute", "TableType"];
        let store = catalog(request, table.alternate_key(["LogicalName"]), columns, rows)?;
        let query = || Query::parse(&request.parameters, &store.table);
        let Some(text) = key else {
            return match rest {
                [] => Ok(request.list(&store, &query()?)),
                [next, ..] => Err(Refusal::not_emulated(next.name)),
            };
        };
        let key = Key::parse(text, &store.table, &request.parameters)?;
        let is_exact = |row: &Row| match &key {
            Key::Alternate(key) => key.iter().all(|(at, name)| row.values.get(*at).is(name)),
            Key::Id(_) => true,
        };
        let row = store.get(&key).ok().map(|(_, row)| row).filter(|row| is_exact(row));
        let row = row.ok_or_else(|| Refusal::no_metadata(text))?;
        if rest.is_empty() {
            return request.retrieve(&store, &key, &query()?);
        }
        let entity_set = row.values.get(store.table.find("EntitySetName")?.0).to_string();
        self.describe(request, &self.stores[self.set(&entity_set)?].table, rest)
    }

    /// As at the real service, `UpsertMultiple` is never listed.
    pub(super) fn message_filters(&self, request: &Request<'_>) -> Answer {
        let rows = self.stores.iter().flat_map(|Store { table, .. }| {
            let bulk = (Message::ALL.into_iter())
                .filter(|&message| message != Message::Upsert && message.is_supported_by(table));
            let single = ["Create", "Retrieve", "RetrieveMultiple", "Update", "Delete"];
            (single.into_iter().chain(bulk.map(Message::name)))
                .map(|message| [table.logical_name.as_str(), message])
        });
        let table = Table::metadata("sdkmessagefilter", "sdkmessagefilters", "sdkmessagefilterid");
        let store = catalog(request, table, ["primaryobjecttypecode", "sdkmessageid/name"], rows)?;
        let mut query = Query::parse(&request.parameters, &store.table)?;
        // The message's name is another table's column, so it is only there to filter by.
        query.select.get_or_insert(vec![store.table.find("primaryobjecttypecode")?.0]);
        Ok(request.list(&store, &query))
    }
}

/// Fills a read-only table with text.
fn catalog<'a, const N: usize>(
    request: &Request<'_>,
    table: Table,
    columns: [&str; N],
    rows: impl Iterator<Item = [&'a str; N]>,
) -> Result<Store, Refusal> {
    if request.call.method != Method::GET {
        return Err(Refusal::not_emulated("changing metadata"));
    }
    let table =
        columns.iter().fold(table, |table, name| table.column(name, Column::Text(usize::MAX)));
    let mut store = Store::new(table, 0);
    for row in rows {
        let id = RowId { id: derived_id(row), partition: None };
        let cells = (1..).zip(row.map(|text| Cell::Text(text.into()))).collect();
        store.put(&id, id.values(&store.table).overlaid(cells))?;
    }
    Ok(store)
}

/// Stays the same from one request to the next, without a draw from a seeded generator.
fn derived_id(source: impl Hash) -> Uuid {
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    crate::wire::new_id(&mut fastrand::Rng::with_seed(hasher.finish()))
}

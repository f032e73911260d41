//! Finds, before an operation is sent, the rows that it cannot simply name.
//!
//! A key that no URL can hold is exchanged for the row's id. And since Dataverse's upsert replaces
//! the whole row of an elastic table, an upsert there becomes an update or a create.

use super::{
    Client, Error, Key, Options, Table,
    find::{self, Found},
    key::logical_name,
    members::{BIND, Member, binding, text_of},
    prepared::{NamedRow, Prepared, Upsert},
};
use bytes::Bytes;
use http::{HeaderValue, Method, Uri, header};
use serde_json::value::{RawValue, to_raw_value};
use std::collections::{BTreeMap, HashMap, HashSet};
use uuid::Uuid;

/// What an upsert has been turned into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Guess {
    Update,
    Create,
}

/// Makes `operations`, which are to run in this order, fit to send. Returns the guess made for each.
pub(super) async fn resolve(
    client: &Client,
    operations: &mut [Prepared],
    options: &Options,
) -> Result<Vec<Option<Guess>>, Error> {
    let mut wanted: Vec<(usize, NamedRow, bool)> = Vec::new();
    for (index, operation) in operations.iter().enumerate() {
        if let Some(own) = &operation.rows.own {
            let is_needed =
                own.stand_in.is_some() || would_erase(client, operation, options).await?;
            wanted.extend(is_needed.then(|| (index, own.clone(), true)));
        }
        let others = operation.rows.others.iter().filter(|row| row.stand_in.is_some());
        wanted.extend(others.map(|row| (index, row.clone(), false)));
    }
    let mut guesses = vec![None; operations.len()];
    if wanted.is_empty() {
        return Ok(guesses);
    }

    let mut keys = Vec::new();
    for (index, row, is_own) in &wanted {
        let table = client.table(&row.table, options).await?;
        // A write may give an elastic row's partition among its values.
        let partition = text_of(&operations[*index].values(), Table::PARTITION).filter(|_| *is_own);
        let key =
            row.key.id().map_or(row.key.clone(), |id| table.address(id, partition.as_deref()));
        keys.push((table, key));
    }
    let rows: Vec<_> = keys.iter().map(|(table, key)| (&*table.entity_set, key)).collect();
    let found = find::locate(client, &rows, options).await;
    let values: Vec<_> = operations.iter().map(Prepared::values).collect();
    for (((index, ..), (table, key)), found) in wanted.iter().zip(&keys).zip(&found) {
        if let (Ok(found), false) = (found, key.fits_url()) {
            let mut earlier = operations[..*index].iter().zip(&values);
            if earlier.any(|(earlier, values)| may_move_key(earlier, values, table, key, found)) {
                return Err(Error::invalid(
                    "a batch cannot name a row by a key that no URL can hold after it has given or \
                     taken that key; name the row by its id",
                ));
            }
        }
    }

    // The rows that earlier operations of the same batch create, by table and key, and delete.
    let (mut created, mut deleted) = (HashMap::new(), HashSet::new());
    for (((index, row, is_own), (table, key)), found) in wanted.into_iter().zip(keys).zip(found) {
        let (operation, spelling) = (&mut operations[index], spelling(&table, &key));
        let found = found?.filter(|found| !deleted.contains(&found.id));
        let address = (found.as_ref())
            .map(|found| table.address(found.id, found.partition.as_deref()))
            .or_else(|| created.get(&spelling).cloned());
        if is_own && operation.request.method() == Method::DELETE {
            created.remove(&spelling);
            deleted.extend(found.map(|found| found.id));
        }
        let named = row.stand_in.map_or(row.key, Key::from);
        if let Some(address) = &address {
            operation.rename(&named.to_path()?, &address.to_path()?)?;
        }
        if !is_own || operation.upsert.is_none() || operation.has_condition(header::IF_MATCH) {
            continue;
        }
        if address.is_none() {
            if row.stand_in.is_some() {
                let added = key_values(client, &table, &key, &operation.values(), options).await?;
                operation.add_values(added)?;
            }
            created.insert(spelling, if row.stand_in.is_some() { named } else { key });
        }
        let may_replace = operation.upsert == Some(Upsert::Replace) && address.is_some();
        if !may_replace && !operation.has_condition(header::IF_NONE_MATCH) {
            let guess = if address.is_some() { Guess::Update } else { Guess::Create };
            operation.restrict_to(guess);
            guesses[index] = Some(guess);
        }
    }
    Ok(guesses)
}

/// Whether the operation is an upsert that would replace a row without having asked to.
async fn would_erase(
    client: &Client,
    operation: &Prepared,
    options: &Options,
) -> Result<bool, Error> {
    let is_conditional =
        [header::IF_MATCH, header::IF_NONE_MATCH].into_iter().any(|h| operation.has_condition(h));
    let Some(upsert) = operation.upsert.filter(|_| !is_conditional) else { return Ok(false) };
    let is_elastic = client.table(operation.entity_set(), options).await?.is_elastic();
    if upsert == Upsert::Replace && !is_elastic {
        return Err(Error::invalid("only the rows of an elastic table can be replaced"));
    }
    Ok(upsert == Upsert::Merge && is_elastic)
}

/// Whether `operation` may change which row has `key`. Rows are found before their batch runs, so
/// `found` would then be out of date.
fn may_move_key(
    operation: &Prepared,
    values: &[Member<'_>],
    table: &Table,
    key: &Key,
    found: &Option<Found>,
) -> bool {
    let own = operation.rows.own.as_ref().map(|own| &own.key);
    let has_same_columns = |own: &Key| {
        own.id().is_none() && own.columns().iter().all(|(column, _)| key.is_set_by(column))
    };
    if own.is_some_and(has_same_columns) || operation.entity_set() != table.entity_set {
        return false;
    }
    let sets_key = values.iter().any(|(name, _)| key.is_set_by(name));
    let gives_key = values.iter().any(|(name, value)| key.is_set_by(name) && value.get() != "null")
        && key.contradicted_by(values).is_none();
    let may_be_found_row = (own.zip(found.as_ref()))
        .is_some_and(|(own, found)| own.id().is_none_or(|id| id == found.id));
    let takes_key = operation.request.method() == Method::DELETE || sets_key && !gives_key;
    if may_be_found_row { takes_key } else { gives_key }
}

fn spelling(table: &Table, key: &Key) -> (String, Option<Uuid>, BTreeMap<String, String>) {
    let columns = (key.columns().iter())
        .map(|(column, value)| (column.clone(), value.to_plain().unwrap_or_default().to_owned()));
    (table.entity_set.clone(), key.id(), columns.collect())
}

/// The members that give a new row its alternate key, where `values` do not have them already.
pub(crate) async fn key_values(
    client: &Client,
    table: &Table,
    key: &Key,
    values: &[Member<'_>],
    options: &Options,
) -> Result<Vec<(String, Box<RawValue>)>, Error> {
    let mut added = Vec::new();
    for (column, value) in key.columns() {
        let name = logical_name(column);
        if name == column {
            let is_given = text_of(values, column).is_some();
            added.extend((!is_given).then_some((column.clone(), value.to_json()?)));
            continue;
        }
        let lookups = client.lookup_targets(table, name, options).await?;
        let is_given = |(navigation, _): &(String, _)| {
            values.iter().filter_map(binding).any(|(bound, _)| bound == navigation)
        };
        match &lookups[..] {
            _ if lookups.iter().any(is_given) => {}
            [(navigation, entity_set)] => {
                let url = format!("{entity_set}({})", value.to_plain()?);
                added.push((
                    format!("{navigation}{BIND}"),
                    to_raw_value(&url).map_err(Error::unwritable)?,
                ));
            }
            _ => {
                return Err(Error::invalid(format!(
                    "to create a row by this key, also set `{name}` by its `{BIND}`"
                )));
            }
        }
    }
    Ok(added)
}

impl Prepared {
    pub(super) fn restrict_to(&mut self, guess: Guess) {
        let (any, none) = (HeaderValue::from_static("*"), HeaderValue::from_static("null"));
        let headers = self.request.headers_mut();
        match guess {
            Guess::Update => {
                headers.insert(header::IF_MATCH, any);
                headers.insert(header::IF_NONE_MATCH, none);
            }
            Guess::Create => {
                headers.remove(header::IF_MATCH);
                headers.insert(header::IF_NONE_MATCH, any);
            }
        }
    }

    fn has_condition(&self, name: header::HeaderName) -> bool {
        self.request.headers().get(name).is_some_and(|value| value != "null")
    }

    /// Changes one key into another, in the URL and in the body of a `$ref`.
    fn rename(&mut self, from: &str, to: &str) -> Result<(), Error> {
        let uri = Uri::try_from(self.request.uri().to_string().replacen(from, to, 1));
        *self.request.uri_mut() = uri.map_err(|_| Error::invalid("the URL is too long"))?;
        if self.request.uri().path().ends_with("/$ref") {
            let body = String::from_utf8_lossy(self.request.body()).replacen(from, to, 1);
            *self.request.body_mut() = body.into();
        }
        Ok(())
    }

    fn add_values(&mut self, added: Vec<(String, Box<RawValue>)>) -> Result<(), Error> {
        let own = self.values();
        let own = own.iter().map(|(name, value)| (&**name, *value));
        let all: BTreeMap<_, _> = own.chain(added.iter().map(|(n, v)| (&**n, &**v))).collect();
        let body = serde_json::to_vec(&all).map_err(Error::unwritable)?;
        *self.request.body_mut() = Bytes::from(body);
        Ok(())
    }
}

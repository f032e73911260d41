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
use http::{HeaderValue, Uri, header};
use serde_json::value::{RawValue, to_raw_value};
use std::collections::{BTreeMap, HashMap};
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
    for (((index, ..), (table, key)), found) in wanted.iter().zip(&keys).zip(&found) {
        if matches!(found, Ok(None)) && !key.fits_url() {
            check_is_not_created_by(&operations[..*index], table, key)?;
        }
    }

    // The rows that earlier upserts of the same batch create, by table and key.
    let mut created = HashMap::new();
    for (((index, row, is_own), (table, key)), found) in wanted.into_iter().zip(keys).zip(found) {
        let (operation, spelling) = (&mut operations[index], spelling(&table, &key));
        let found =
            found?.map(|Found { id, partition, .. }| table.address(id, partition.as_deref()));
        let address = found.or_else(|| created.get(&spelling).cloned());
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

/// Rows are found before their batch runs, so one that the batch itself gives its key is missed.
fn check_is_not_created_by(earlier: &[Prepared], table: &Table, key: &Key) -> Result<(), Error> {
    let gives_key = |operation: &Prepared| {
        let values = operation.values();
        let is_by_same_key = operation.rows.own.as_ref().is_some_and(|own| own.stand_in.is_some());
        let mut given = key.columns().iter().filter_map(|(c, _)| Some((c, text_of(&values, c)?)));
        !is_by_same_key
            && given.clone().next().is_some()
            && given.all(|(column, text)| key.agrees(column, &text))
    };
    let mut earlier = earlier.iter().filter(|operation| operation.entity_set() == table.entity_set);
    if earlier.any(gives_key) {
        return Err(Error::invalid(
            "a batch cannot name a row that it creates by a key that no URL can hold; give the \
             row an id, and name it by that",
        ));
    }
    Ok(())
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

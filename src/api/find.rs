//! Reads many rows by their keys in few queries, since each read counts toward the daily
//! entitlement, and since a query can name rows that a URL cannot.

use super::{
    Client, Error, Key, Literal, Options, Table,
    key::{self, Fingerprint, logical_name},
    members::{members, text_of},
    url,
};
use futures_util::TryStreamExt;
use http::StatusCode;
use serde_json::value::RawValue;
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};
use uuid::Uuid;

/// Dataverse allows a query 500 conditions. Past as many values, an `In` is slow.
const MAX_VALUES: usize = 500;

/// The parts of a URL, which together leave room for a paging token.
const LONGEST_FILTER: usize = 20_000;
const LONGEST_SELECT: usize = 8_000;

/// A row that has been found.
#[derive(Clone)]
pub(crate) struct Found {
    pub(crate) id: Uuid,
    pub(crate) partition: Option<String>,
    pub(crate) json: Arc<RawValue>,
}

/// A search of one table.
#[derive(Clone, Copy)]
pub(crate) struct Finder<'a> {
    pub(crate) client: &'a Client,
    pub(crate) table: &'a Table,
    pub(crate) options: &'a Options,
    /// The columns to read beside those that identify a row. `None` is all.
    pub(crate) select: Option<&'a [String]>,
}

#[derive(PartialEq)]
enum AfterError {
    GoOn,
    Stop,
}

/// What one key is searched by: the id column, or the columns of an alternate key.
struct Term {
    key: Key,
    /// The places of the keys that come to this term.
    places: Vec<usize>,
}

/// Finds rows of any tables, each given by its entity set and key. It reads on nobody's behalf, so
/// that a row which the caller may not see is refused to them later, and not taken to be missing.
pub(crate) async fn locate(
    client: &Client,
    rows: &[(&str, &Key)],
    options: &Options,
) -> Vec<Result<Option<Found>, Error>> {
    let (options, mut results) = (&options.for_own_read(), vec![Ok(None); rows.len()]);
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for (place, (table, _)) in rows.iter().enumerate() {
        by_table.entry(*table).or_default().push(place);
    }
    for (name, places) in by_table {
        let keys: Vec<_> = places.iter().map(|&place| rows[place].1).collect();
        let found = match &client.table(name, options).await {
            Ok(table) => Finder { client, table, options, select: Some(&[]) }.find(&keys).await,
            Err(error) => vec![Err(error.clone()); keys.len()],
        };
        for (place, found) in places.into_iter().zip(found) {
            results[place] = found;
        }
    }
    results
}

impl Finder<'_> {
    /// The row of each key. An id alone finds the row of an elastic table in any partition.
    pub(crate) async fn find(self, keys: &[&Key]) -> Vec<Result<Option<Found>, Error>> {
        self.search(keys, AfterError::GoOn).await
    }

    /// The same, up to the first error.
    pub(crate) async fn find_all(self, keys: &[&Key]) -> Result<Vec<Option<Found>>, Error> {
        self.search(keys, AfterError::Stop).await.into_iter().collect()
    }

    async fn search(self, keys: &[&Key], after: AfterError) -> Vec<Result<Option<Found>, Error>> {
        let mut results = vec![Ok(None); keys.len()];
        let mut queries = self.divide(keys);
        while let Some(mut terms) = queries.pop() {
            let rows = self.query(&terms).await;
            // One key that does not fit its column has the whole query refused.
            let must_split = match &rows {
                Ok(rows) => rows.is_none(),
                Err(error) => terms.len() > 1 && error.status() == Some(StatusCode::BAD_REQUEST),
            };
            if must_split {
                queries.extend([terms.split_off(terms.len() / 2), terms]);
                continue;
            }
            for (index, term) in terms.iter().enumerate() {
                for &place in &term.places {
                    results[place] = match &rows {
                        Ok(rows) => {
                            self.choose(keys[place], rows.as_ref().map_or(&[], |r| &r[index]))
                        }
                        Err(error) => Err(error.clone()),
                    };
                }
            }
            if rows.is_err() && after == AfterError::Stop {
                break;
            }
        }
        results
    }

    /// The terms of each query. They have the same columns, and no two have one fingerprint, so that
    /// a row which comes back can be told to belong to one of them.
    fn divide(self, keys: &[&Key]) -> Vec<Vec<Term>> {
        let mut spellings = HashMap::<Fingerprint, Vec<Vec<_>>>::new();
        let mut groups = BTreeMap::<_, BTreeMap<Fingerprint, Term>>::new();
        for (place, &key) in keys.iter().enumerate() {
            let key = match self.table.split_address(key) {
                Some((id, _)) => Key::new(&self.table.primary_id_attribute, id),
                None => key.clone(),
            };
            let (columns, spelling): (Vec<_>, Vec<_>) = (key.columns().iter())
                .map(|(column, value)| (column.clone(), value.to_plain().ok().map(str::to_owned)))
                .unzip();
            let fingerprint = key.fingerprint();
            let known = spellings.entry(fingerprint).or_default();
            let round = known.iter().position(|other| *other == spelling).unwrap_or_else(|| {
                known.push(spelling);
                known.len() - 1
            });
            let term = groups.entry((columns, round)).or_default().entry(fingerprint);
            term.or_insert(Term { key, places: Vec::new() }).places.push(place);
        }

        let mut queries: Vec<Vec<Term>> = Vec::new();
        for ((columns, _), terms) in groups {
            let (mut query, mut length) = (Vec::new(), 0);
            for term in terms.into_values() {
                let size = term.length_in_url();
                let is_full = (query.len() + 1) * columns.len() > MAX_VALUES
                    || length + size > LONGEST_FILTER;
                if is_full && !query.is_empty() {
                    queries.push(std::mem::take(&mut query));
                    length = 0;
                }
                length += size;
                query.push(term);
            }
            queries.push(query);
        }
        queries
    }

    /// The rows of each term. `None` if a row came back that the server takes to match some term,
    /// and we do not: its collation is then wider than ours, and it must be asked about fewer.
    async fn query(self, terms: &[Term]) -> Result<Option<Vec<Vec<Found>>>, Error> {
        let Self { client, table, options, select } = self;
        let Some(first) = terms.first().map(|term| &term.key) else { return Ok(Some(Vec::new())) };
        terms.iter().try_for_each(|term| term.key.check())?;
        if table.split_address(first).is_none() {
            client.check_alternate_key(table, first, options).await?;
        }
        let columns: Vec<_> = first.columns().iter().map(|(column, _)| &**column).collect();

        let mut query = client.query(&table.entity_set);
        query.options = options.clone();
        query = match columns[..] {
            [column] => {
                let values = terms.iter().map(|term| term.key.columns()[0].1.to_plain());
                (query.filter("Microsoft.Dynamics.CRM.In(PropertyName=@a,PropertyValues=@b)"))
                    .param("a", logical_name(column))
                    .param("b", Literal::json(&values.collect::<Result<Vec<_>, _>>()?))
            }
            _ => {
                let conditions = terms.iter().map(Term::condition);
                query.filter(&conditions.collect::<Result<Vec<_>, _>>()?.join(" or "))
            }
        };
        if let Some(select) = select {
            let mut all: Vec<_> = select.iter().map(String::as_str).collect();
            all.extend(columns.iter().chain([&&*table.primary_id_attribute]));
            all.extend(table.is_elastic().then_some(Table::PARTITION));
            all.sort_unstable();
            all.dedup();
            if all.iter().map(|name| name.len() + 1).sum::<usize>() <= LONGEST_SELECT {
                query = query.select(all);
            }
        }
        if let Some(token) = client.tables().lock().session_tokens.get(&table.entity_set) {
            query.options.headers.insert("mscrm.sessiontoken", token.clone());
        }

        let places: HashMap<_, _> = terms.iter().map(|t| t.key.fingerprint()).zip(0..).collect();
        let mut rows = vec![Vec::new(); terms.len()];
        for json in query.rows::<Box<RawValue>>().try_collect::<Vec<_>>().await? {
            let (found, fingerprint) = self.identify(json, &columns)?;
            match places.get(&fingerprint) {
                Some(&place) => rows[place].push(found),
                None if terms.len() == 1 => rows[0].push(found),
                None => return Ok(None),
            }
        }
        Ok(Some(rows))
    }

    fn identify(
        self,
        json: Box<RawValue>,
        columns: &[&str],
    ) -> Result<(Found, Fingerprint), Error> {
        let values = members(json.get()).unwrap_or_default();
        let id = text_of(&values, &self.table.primary_id_attribute).and_then(|id| id.parse().ok());
        let id = id.ok_or_else(|| Error::new(super::ErrorKind::Unreadable, "a row has no id"))?;
        let partition = text_of(&values, Table::PARTITION).filter(|_| self.table.is_elastic());
        let key_value = |&column: &&str| {
            let is_text = values.iter().any(|(name, v)| name == column && v.get().starts_with('"'));
            let text = text_of(&values, column).unwrap_or_default();
            if is_text { text } else { key::unpadded(&text).to_owned() }
        };
        let key_values: Vec<_> = columns.iter().map(key_value).collect();
        let fingerprint =
            key::fingerprint(columns.iter().copied().zip(key_values.iter().map(String::as_str)));
        Ok((Found { id, partition, json: json.into() }, fingerprint))
    }

    fn choose(self, key: &Key, rows: &[Found]) -> Result<Option<Found>, Error> {
        let address = self.table.split_address(key);
        let is_exact = |row: &&Found| address == Some((row.id, row.partition.as_deref()));
        match (rows.iter().find(is_exact), address, rows) {
            (Some(row), ..) => Ok(Some(row.clone())),
            (None, Some((_, Some(_))), _) | (.., []) => Ok(None),
            (.., [row]) => Ok(Some(row.clone())),
            (_, Some(_), _) => Err(Error::invalid(
                "rows of several partitions have this id; give its `partitionid` too",
            )),
            (_, None, _) => Err(Error::invalid("several rows have this key")),
        }
    }
}

impl Term {
    fn condition(&self) -> Result<String, Error> {
        let equalities = (self.key.columns().iter())
            .map(|(column, value)| Ok(format!("{column} eq {}", value.to_odata()?)));
        Ok(format!("({})", equalities.collect::<Result<Vec<_>, Error>>()?.join(" and ")))
    }

    /// What it adds to a filter, once that is percent-encoded.
    fn length_in_url(&self) -> usize {
        let text = match self.key.columns() {
            [(_, value)] => serde_json::to_string(value.to_plain().unwrap_or_default()).ok(),
            _ => self.condition().ok().map(|condition| condition + " or "),
        };
        url::escape(&text.unwrap_or_default()).to_string().len() + 1
    }
}

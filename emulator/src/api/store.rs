//! The rows of one table.

use super::{Refusal, Table, key::Key, schema::CREATED_BY};
use crate::Call;
use serde_json::{Map, Value};
use std::collections::{BTreeMap, HashMap};
use uuid::Uuid;

type Values = Map<String, Value>;

pub(super) struct Store {
    pub(super) table: Table,
    rows: BTreeMap<Uuid, Row>,
    /// Finds rows by the [`fingerprint`] of each alternate key.
    index: HashMap<String, Uuid>,
    id_prefix: u64,
    version: u64,
}

struct Row {
    values: Values,
    version: u64,
}

/// The `If-Match` and `If-None-Match` of a write.
#[derive(Clone, Copy)]
pub(super) struct Conditions<'a> {
    if_match: Option<&'a str>,
    create_only: bool,
}

impl<'a> Conditions<'a> {
    /// The `If-None-Match: null` that Microsoft tells clients to send is no condition.
    pub(super) fn of(call: &'a Call) -> Self {
        Self {
            if_match: call.header("if-match"),
            create_only: call.header("if-none-match") == Some("*"),
        }
    }
}

impl Store {
    pub(super) fn new(table: Table, id_prefix: u64) -> Self {
        Self { table, rows: BTreeMap::new(), index: HashMap::new(), id_prefix, version: 1_000_000 }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Uuid> {
        self.rows.keys().copied()
    }

    pub(super) fn find(&self, key: &Key) -> Option<Uuid> {
        match key {
            Key::Id(id) => self.rows.contains_key(id).then_some(*id),
            Key::Alternate(values) => {
                let mut keys = self.table.keys.iter().filter(|key| key.len() == values.len());
                self.index.get(&keys.find_map(|key| fingerprint(key, values))?).copied()
            }
        }
    }

    pub(super) fn value(&self, id: Uuid, column: &str) -> &Value {
        self.rows.get(&id).and_then(|row| row.values.get(column)).unwrap_or(&Value::Null)
    }

    pub(super) fn etag(&self, id: Uuid) -> String {
        format!("W/\"{}\"", self.rows.get(&id).map_or(0, |row| row.version))
    }

    /// The row as JSON: its id and ETag, and the selected columns or else all.
    pub(super) fn render(&self, id: Uuid, select: Option<&[String]>) -> Values {
        let all = self.table.columns.iter().map(|(name, _)| name.as_str()).chain([CREATED_BY]);
        let wanted =
            all.filter(|name| select.is_none_or(|select| select.iter().any(|s| s == name)));
        let mut row: Values = (wanted.chain([self.table.primary_id.as_str()]))
            .map(|name| (name.to_owned(), self.value(id, name).clone()))
            .collect();
        row.insert("@odata.etag".into(), self.etag(id).into());
        row
    }

    pub(super) fn create(&mut self, values: Values, user: Uuid) -> Result<Uuid, Refusal> {
        let mut values = self.checked(values)?;
        let given = values.get(&self.table.primary_id).and_then(Value::as_str);
        // Like the real service's, generated ids are sequential.
        let id = (given.and_then(|id| id.parse().ok()))
            .unwrap_or_else(|| Uuid::from_u64_pair(self.id_prefix, self.version));
        if self.rows.contains_key(&id) {
            return Err(Refusal::duplicate_id());
        }
        values.insert(self.table.primary_id.clone(), id.to_string().into());
        values.insert(CREATED_BY.into(), user.to_string().into());
        self.put(id, values).map(|()| id)
    }

    /// Returns the row's id, and whether it was created.
    pub(super) fn upsert(
        &mut self,
        key: &Key,
        values: Values,
        conditions: Conditions<'_>,
        user: Uuid,
    ) -> Result<(Uuid, bool), Refusal> {
        let mut values = self.checked(values)?;
        let Some(id) = self.find_matching(key, conditions)? else {
            match key {
                Key::Id(id) => {
                    _ = values.insert(self.table.primary_id.clone(), id.to_string().into())
                }
                // On create, key columns in the body override those in the URL.
                Key::Alternate(key) => values = key.clone().into_iter().chain(values).collect(),
            }
            return Ok((self.create(values, user)?, true));
        };
        values.remove(&self.table.primary_id);
        if let Key::Alternate(key) = key {
            values.retain(|name, _| !key.contains_key(name));
        }
        let old = self.rows.get(&id).into_iter().flat_map(|row| row.values.clone());
        self.put(id, old.chain(values).collect()).map(|()| (id, false))
    }

    pub(super) fn delete(&mut self, key: &Key, conditions: Conditions<'_>) -> Result<(), Refusal> {
        let id = self
            .find_matching(key, conditions)?
            .ok_or_else(|| Refusal::no_row(&self.table, key))?;
        self.remove(id);
        Ok(())
    }

    fn find_matching(
        &self,
        key: &Key,
        conditions: Conditions<'_>,
    ) -> Result<Option<Uuid>, Refusal> {
        match (self.find(key), conditions.if_match) {
            (None, Some(_)) => Err(Refusal::no_row(&self.table, key)),
            (Some(_), _) if conditions.create_only => Err(Refusal::duplicate_id()),
            (Some(id), Some(etag)) if etag != "*" && etag != self.etag(id) => {
                Err(Refusal::stale_etag())
            }
            (found, _) => Ok(found),
        }
    }

    fn checked(&self, mut values: Values) -> Result<Values, Refusal> {
        values.retain(|name, _| !name.starts_with("@odata.") && name != CREATED_BY);
        values.iter().try_for_each(|(name, value)| self.table.check(name, value))?;
        Ok(values)
    }

    fn put(&mut self, id: Uuid, values: Values) -> Result<(), Refusal> {
        let mut fingerprints = Vec::new();
        for key in &self.table.keys {
            let Some(fingerprint) = fingerprint(key, &values) else { continue };
            if self.index.get(&fingerprint).is_some_and(|&other| other != id) {
                return Err(Refusal::duplicate_key(key));
            }
            fingerprints.push((fingerprint, id));
        }
        self.remove(id);
        self.index.extend(fingerprints);
        self.version += 1;
        self.rows.insert(id, Row { values, version: self.version });
        Ok(())
    }

    fn remove(&mut self, id: Uuid) {
        let Some(row) = self.rows.remove(&id) else { return };
        for fingerprint in self.table.keys.iter().filter_map(|key| fingerprint(key, &row.values)) {
            self.index.remove(&fingerprint);
        }
    }
}

/// Equal for equal keys, ignoring case as the database's collation does. `None` if a part is null.
fn fingerprint(key: &[String], values: &Values) -> Option<String> {
    let part = |name: &String| {
        let value = values.get(name).filter(|value| !value.is_null())?;
        Some(format!("{name}={value};").to_lowercase())
    };
    key.iter().map(part).collect()
}

//! The rows of one table.

use super::{
    Refusal, Table,
    cell::Cell,
    key::{Key, RowId, fingerprint},
    row::{Row, Values},
    schema::{CREATED_BY, CREATED_ON_BEHALF_BY, PRIMARY_ID},
};
use crate::{Call, directory::Author};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};
use uuid::Uuid;

pub(super) struct Store {
    pub(super) table: Table,
    keys: Vec<Vec<usize>>,
    rows: BTreeMap<RowId, Row>,
    /// Finds rows by the [`fingerprint`] of each alternate key.
    index: HashMap<Box<str>, RowId>,
    /// During a transaction, what each write replaced.
    undo: Option<Vec<(RowId, Option<Row>)>>,
    id_prefix: u64,
    version: u64,
    /// When the request that is being served arrived.
    pub(super) now: Duration,
    /// The writes that a read may still miss, oldest first.
    recent: VecDeque<RecentWrite>,
}

struct RecentWrite {
    at: Duration,
    version: u64,
    id: RowId,
    replaced: Option<Row>,
}

/// The `If-Match` and `If-None-Match` of a write.
#[derive(Clone, Copy, Default)]
pub(super) struct Conditions<'a> {
    if_match: Option<&'a str>,
    create_only: bool,
}

impl<'a> Conditions<'a> {
    pub(super) const UPDATE_ONLY: Self = Self { if_match: Some("*"), create_only: false };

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
        let (keys, rows, index) = (table.key_columns(), BTreeMap::new(), HashMap::new());
        let (now, recent) = Default::default();
        Self { table, keys, rows, index, undo: None, id_prefix, version: 1_000_000, now, recent }
    }

    /// What lets a read see every write so far, if reads lag.
    pub(super) fn session_token(&self) -> Option<String> {
        (!self.table.read_lag.is_zero()).then(|| format!("0:1#{}", self.version))
    }

    /// The table as a read with this session token sees it, if that is not as it is now.
    pub(super) fn lagging(&self, session_token: Option<&str>) -> Option<Self> {
        let seen = session_token.and_then(|token| token.rsplit_once('#')?.1.parse::<u64>().ok());
        let is_missed = |write: &&RecentWrite| {
            write.at + self.table.read_lag > self.now && Some(write.version) > seen
        };
        let mut missed = self.recent.iter().rev().take_while(is_missed).peekable();
        missed.peek()?;
        let (rows, index) = (self.rows.clone(), self.index.clone());
        let mut earlier = Self { rows, index, ..Self::new(self.table.clone(), 0) };
        for write in missed {
            earlier.replace(&write.id, write.replaced.clone());
        }
        Some(earlier)
    }

    /// The rows whose `column` may hold one of `cells`, if an index can tell.
    pub(super) fn indexed(&self, column: usize, cells: &[Cell]) -> Option<Vec<&Row>> {
        if column == PRIMARY_ID {
            let partitions = |id| {
                let first = RowId { id, partition: None };
                self.rows.range(first..).take_while(move |(row, _)| row.id == id)
            };
            let rows = cells.iter().filter_map(Cell::guid).flat_map(partitions);
            return Some(rows.map(|(_, row)| row).collect());
        }
        let find = |cell: &Cell| {
            Some(self.find(&Key::Alternate([(column, cell.clone())].into_iter().collect()))?.1)
        };
        self.keys.contains(&vec![column]).then(|| cells.iter().filter_map(find).collect())
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.values()
    }

    /// The ids of the rows whose `column` holds one of the GUIDs that are `wanted`.
    pub(super) fn ids_where(&self, column: usize, wanted: impl Fn(Uuid) -> bool) -> Vec<RowId> {
        let holds = |row: &Row| row.values.get(column).guid().is_some_and(&wanted);
        self.rows.iter().filter(|(_, row)| holds(row)).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn get(&self, key: &Key) -> Result<(&RowId, &Row), Refusal> {
        self.find(key).ok_or_else(|| Refusal::no_row(&self.table, key))
    }

    fn find(&self, key: &Key) -> Option<(&RowId, &Row)> {
        self.rows.get_key_value(match key {
            Key::Id(id) => id,
            Key::Alternate(values) => self.index.get(&self.fingerprint(values)?)?,
        })
    }

    /// Of the alternate key that is made of exactly these columns.
    pub(super) fn fingerprint(&self, values: &Values) -> Option<Box<str>> {
        let mut keys = self.keys.iter().filter(|key| key.len() == values.iter().count());
        keys.find_map(|key| fingerprint(key, values))
    }

    pub(super) fn create(&mut self, mut values: Values, author: Author) -> Result<RowId, Refusal> {
        self.table.prepare_create(&mut values, self.now)?;
        // Like the real service's, generated ids are sequential.
        let id = (values.get(PRIMARY_ID).guid())
            .unwrap_or_else(|| Uuid::from_u64_pair(self.id_prefix, self.version));
        values.set(PRIMARY_ID, Cell::Guid(id));
        values.set(CREATED_BY, Cell::Guid(author.user));
        if let Some(delegate) = author.delegate {
            values.set(CREATED_ON_BEHALF_BY, Cell::Guid(delegate));
        }
        let id = RowId::new(id, &values, &self.table);
        if self.rows.contains_key(&id) {
            return Err(Refusal::duplicate_id(&self.table));
        }
        self.put(&id, values).map(|()| id)
    }

    /// Returns the row's id, and whether it was created.
    pub(super) fn upsert(
        &mut self,
        key: &Key,
        mut values: Values,
        conditions: Conditions<'_>,
        author: Author,
    ) -> Result<(RowId, bool), Refusal> {
        let Some((id, row)) = self.find_matching(key, conditions)? else {
            let values = match key {
                Key::Id(id) => values.overlaid(id.values(&self.table)),
                // On create, key columns in the body override those in the URL.
                Key::Alternate(key) => key.clone().overlaid(values),
            };
            return Ok((self.create(values, author)?, true));
        };
        let in_key = |column| matches!(key, Key::Alternate(key) if key.has(column));
        let is_fixed = |column| {
            [PRIMARY_ID, CREATED_BY, CREATED_ON_BEHALF_BY].contains(&column)
                || Some(column) == self.table.partition
                || in_key(column)
        };
        values.retain(|column| !is_fixed(column));
        self.table.prepare_update(&mut values)?;
        let (id, mut old) = (id.clone(), row.values.clone());
        // An elastic upsert replaces the row, where an update merges.
        if self.table.is_elastic() && conditions.if_match.is_none() {
            old.retain(is_fixed);
        }
        self.put(&id, old.overlaid(values)).map(|()| (id, false))
    }

    /// Changes one column of a row that exists.
    pub(super) fn change(&mut self, key: &Key, column: usize, cell: Cell) -> Result<(), Refusal> {
        let (id, row) = self.get(key)?;
        let (id, mut values) = (id.clone(), row.values.clone());
        values.set(column, cell);
        self.put(&id, values)
    }

    pub(super) fn delete(
        &mut self,
        key: &Key,
        conditions: Conditions<'_>,
    ) -> Result<Uuid, Refusal> {
        let found = self.find_matching(key, conditions)?;
        let id = found.ok_or_else(|| Refusal::no_row(&self.table, key))?.0.clone();
        self.version += 1;
        self.write(&id, None);
        Ok(id.id)
    }

    /// Starts a transaction. Returns its savepoint, which the outermost one does not have.
    pub(super) fn begin(&mut self) -> Option<usize> {
        let savepoint = self.undo.as_ref().map(Vec::len);
        self.undo.get_or_insert_default();
        savepoint
    }

    pub(super) fn end(&mut self, savepoint: Option<usize>, commit: bool) {
        let mut undo = self.undo.take().unwrap_or_default();
        if !commit {
            for (id, row) in undo.drain(savepoint.unwrap_or(0)..).rev() {
                self.replace(&id, row);
            }
        }
        self.undo = savepoint.map(|_| undo);
    }

    fn find_matching(
        &self,
        key: &Key,
        conditions: Conditions<'_>,
    ) -> Result<Option<(&RowId, &Row)>, Refusal> {
        match (self.find(key), conditions.if_match) {
            (None, Some(_)) => Err(Refusal::no_row(&self.table, key)),
            (Some(_), _) if conditions.create_only => Err(Refusal::duplicate_id(&self.table)),
            (Some((_, row)), Some(etag)) if etag != "*" && etag != row.etag() => {
                Err(Refusal::stale_etag())
            }
            (found, _) => Ok(found),
        }
    }

    pub(super) fn put(&mut self, id: &RowId, values: Values) -> Result<(), Refusal> {
        self.table.validate(&values)?;
        for key in &self.keys {
            let holder = fingerprint(key, &values).and_then(|print| self.index.get(&print));
            if holder.is_some_and(|holder| holder != id) {
                return Err(Refusal::duplicate_key(&self.table, key));
            }
        }
        self.version += 1;
        self.write(id, Some(Row::new(values, self.version)));
        Ok(())
    }

    fn write(&mut self, id: &RowId, row: Option<Row>) {
        let old = self.replace(id, row);
        if !self.table.read_lag.is_zero() {
            let (at, lag) = (self.now, self.table.read_lag);
            while self.recent.pop_front_if(|write| write.at + lag <= at).is_some() {}
            let (version, id, replaced) = (self.version, id.clone(), old.clone());
            self.recent.push_back(RecentWrite { at, version, id, replaced });
        }
        // Elastic tables take no part in transactions.
        if let Some(undo) = self.undo.as_mut().filter(|_| !self.table.is_elastic()) {
            undo.push((id.clone(), old));
        }
    }

    fn replace(&mut self, id: &RowId, row: Option<Row>) -> Option<Row> {
        let fingerprints = |row: &Option<Row>| -> Vec<_> {
            self.keys.iter().filter_map(|key| fingerprint(key, &row.as_ref()?.values)).collect()
        };
        let added = fingerprints(&row);
        let old = match row {
            Some(row) => self.rows.insert(id.clone(), row),
            None => self.rows.remove(id),
        };
        for removed in fingerprints(&old) {
            self.index.remove(&removed);
        }
        self.index.extend(added.into_iter().map(|print| (print, id.clone())));
        old
    }
}

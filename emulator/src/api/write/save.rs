//! Creates and updates rows, with those that are related to them.

use super::payload::{Draft, Related};
use crate::{
    Call, Switch,
    api::{
        Database, Refusal, Table,
        navigation::Link,
        request::Context,
        schema::{Field, Kind, OnDelete, PRIMARY_ID, RequiredLevel},
        store::{Key, RowId, RowRef, Store, Values},
        value::Cell,
    },
};
use uuid::Uuid;

/// The `If-Match` and `If-None-Match` of a write.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conditions<'a> {
    if_match: Option<&'a str>,
    create_only: bool,
}

impl<'a> Conditions<'a> {
    pub(super) const UPDATE_ONLY: Self = Self { if_match: Some("*"), create_only: false };

    /// The `If-None-Match: null` that Microsoft tells clients to send is no condition.
    pub(crate) fn of(call: &'a Call) -> Self {
        Self {
            if_match: call.header("if-match"),
            create_only: call.header("if-none-match") == Some("*"),
        }
    }

    /// The row, if there is one. Fails unless the conditions hold.
    pub(super) fn find<'s>(
        self,
        store: &'s Store,
        key: &Key,
    ) -> Result<Option<RowRef<'s>>, Refusal> {
        match (store.find(key), self.if_match) {
            (None, Some(_)) => Err(Refusal::no_row(&store.table, key)),
            (Some(_), _) if self.create_only => Err(Refusal::duplicate_id(&store.table)),
            (Some(row), Some(etag)) if etag != "*" && etag != row.etag() => {
                Err(Refusal::stale_etag())
            }
            (found, _) => Ok(found),
        }
    }

    /// The same, for a row that must exist.
    pub(crate) fn get<'s>(self, store: &'s Store, key: &Key) -> Result<RowRef<'s>, Refusal> {
        self.find(store, key)?.ok_or_else(|| Refusal::no_row(&store.table, key))
    }
}

impl Database {
    pub(super) fn create(
        &mut self,
        context: &Context<'_>,
        set: usize,
        Draft { mut values, related }: Draft,
    ) -> Result<RowId, Refusal> {
        if related.is_empty() {
            return self.insert(context, set, values);
        }
        self.atomically(|database| {
            let mut children = Vec::new();
            for (link, row) in related {
                match row {
                    Related::NewParent(draft) => {
                        let parent = database.create(context, link.parent_set()?, draft)?;
                        values.set(link.column, database.pointer_along(link, parent.id));
                    }
                    child => children.push((link, child)),
                }
            }
            let id = database.insert(context, set, values)?;
            database.adopt(context, id.id, children).map(|()| id)
        })
    }

    /// Returns the row's id, and whether it was created.
    pub(super) fn upsert(
        &mut self,
        context: &Context<'_>,
        set: usize,
        key: &Key,
        Draft { mut values, related }: Draft,
        conditions: Conditions<'_>,
    ) -> Result<(RowId, bool), Refusal> {
        let (store, table) = (&self.stores[set], self.table(set));
        let Some(row) = conditions.find(store, key)? else {
            let values = match key {
                Key::Id(id) => values.overlaid(id.values(table)),
                // On create, key columns in the body override those in the URL.
                Key::Alternate(key) => key.clone().overlaid(values),
            };
            return Ok((self.create(context, set, Draft { values, related })?, true));
        };
        if related.iter().any(|(_, row)| !matches!(row, Related::Child(_))) {
            return Err(Refusal::not_emulated("creating related rows in an update"));
        }
        let is_fixed = |column: usize| {
            !table.fields[column].is_valid_for_update
                || Some(column) == table.partition
                || matches!(key, Key::Alternate(key) if key.has(column))
        };
        values.retain(|column, _| !is_fixed(column));
        let (id, mut old) = (row.id(), row.values().clone());
        // An elastic upsert replaces the row, where an update merges.
        if table.is_elastic() && conditions.if_match.is_none() {
            old.retain(|column, _| is_fixed(column) || table.fields[column].kind == Kind::Owner);
        }
        if related.is_empty() {
            self.modify(context, set, &id, old, values)?;
        } else {
            self.atomically(|database| {
                database.modify(context, set, &id, old, values)?;
                database.adopt(context, id.id, related)
            })?;
        }
        Ok((id, false))
    }

    /// Changes one column of a row that exists, as a request to update it would.
    pub(super) fn update_column(
        &mut self,
        context: &Context<'_>,
        set: usize,
        id: &RowId,
        column: usize,
        cell: Cell,
    ) -> Result<(), Refusal> {
        let (key, draft) = (Key::Id(id.clone()), Draft::of(column, cell));
        self.upsert(context, set, &key, draft, Conditions::UPDATE_ONLY).map(drop)
    }

    /// Changes columns of a row that exists, whether or not a request could.
    pub(super) fn overwrite(
        &mut self,
        context: &Context<'_>,
        set: usize,
        id: &RowId,
        changes: Values,
    ) -> Result<(), Refusal> {
        let old = self.stores[set].get(&Key::Id(id.clone()))?.values().clone();
        self.modify(context, set, id, old, changes)
    }

    /// The value that points to a row of the link's own parent table.
    pub(super) fn pointer_along(&self, link: Link, parent: Uuid) -> Cell {
        link.parent.and_then(|set| self.pointer(link, set, parent)).unwrap_or_default()
    }

    /// Makes these rows the children of `parent`.
    fn adopt(
        &mut self,
        context: &Context<'_>,
        parent: Uuid,
        children: Vec<(Link, Related)>,
    ) -> Result<(), Refusal> {
        for (link, child) in children {
            let pointer = self.pointer_along(link, parent);
            match child {
                Related::NewChild(mut draft) => {
                    draft.values.set(link.column, pointer);
                    self.create(context, link.child, draft)?;
                }
                Related::Child(id) => {
                    self.update_column(context, link.child, &id, link.column, pointer)?;
                }
                Related::NewParent(_) => {}
            }
        }
        Ok(())
    }

    fn insert(
        &mut self,
        context: &Context<'_>,
        set: usize,
        mut values: Values,
    ) -> Result<RowId, Refusal> {
        let table = &self.stores[set].table;
        let takes_state = self.switches.has(Switch::StateOnCreate);
        values.retain(|column, cell| {
            let Field { is_valid_for_create, kind, required, .. } = table.fields[column];
            // The server fills in what it requires, so there null is as good as nothing.
            let is_left_open = cell.is_null() && required == RequiredLevel::SystemRequired;
            (is_valid_for_create || takes_state && kind == Kind::State) && !is_left_open
        });
        let mut values = accept(table, values)?;
        let id = values.get(PRIMARY_ID).guid().unwrap_or_else(|| self.ids.next());
        values.set(PRIMARY_ID, Cell::Guid(id));
        let id = RowId::new(id, &values, table);
        if self.stores[set].find(&Key::Id(id.clone())).is_some() {
            return Err(Refusal::duplicate_id(table));
        }
        self.complete_new_row(context, set, &mut values)?;
        self.stores[set].put(&id, values, context.now).map(|()| id)
    }

    fn modify(
        &mut self,
        context: &Context<'_>,
        set: usize,
        id: &RowId,
        old: Values,
        changes: Values,
    ) -> Result<(), Refusal> {
        let changes = accept(self.table(set), changes)?;
        let owner = self.stores[set].system.owner.and_then(|column| changes.given(column)).cloned();
        let values = self.complete_changed_row(context, set, old, changes)?;
        self.stores[set].put(id, values, context.now)?;
        owner.map_or(Ok(()), |owner| self.assign_children(context, set, id.id, &owner))
    }

    /// The rows that would be deleted along with a row also follow it to a new owner.
    fn assign_children(
        &mut self,
        context: &Context<'_>,
        set: usize,
        id: Uuid,
        owner: &Cell,
    ) -> Result<(), Refusal> {
        let mut parents = vec![(set, id)];
        while let Some((set, id)) = parents.pop() {
            for (Link { child: set, .. }, on_delete, child) in self.dependents(set, id) {
                let (store, key) = (&self.stores[set], Key::Id(child.clone()));
                let Some(column) = store.system.owner.filter(|_| on_delete == OnDelete::Cascade)
                else {
                    continue;
                };
                let old = store.get(&key)?.values().clone();
                if old.get(column).guid() != owner.guid() {
                    let changes = Values::from_iter([(column, owner.clone())]);
                    let values = self.complete_changed_row(context, set, old, changes)?;
                    self.stores[set].put(&child, values, context.now)?;
                    parents.push((set, child.id));
                }
            }
        }
        Ok(())
    }
}

fn accept(table: &Table, values: Values) -> Result<Values, Refusal> {
    let accept =
        |(column, cell): (usize, _)| Ok((column, table.fields[column].accept(cell, table)?));
    values.into_iter().map(accept).collect()
}

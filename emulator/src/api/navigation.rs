//! Follows relationships between tables.

use super::{
    Database, Refusal,
    schema::{Field, Lacks, Lookup, OWNER},
    store::{Key, Ranks, RowRef},
    value::Cell,
};
use uuid::Uuid;

/// A relationship between two tables that exist.
#[derive(Clone, Copy)]
pub(super) struct Link {
    /// The table that has the lookup.
    pub(super) child: usize,
    pub(super) column: usize,
    /// `None` for an owner, which is a user or a team.
    pub(super) parent: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Navigation {
    ToParent(Link),
    ToChildren(Link),
}

/// The rows of a table: all of them, or the children of one row.
#[derive(Clone, Copy)]
pub(super) struct Collection {
    pub(super) set: usize,
    pub(super) parent: Option<(Link, Uuid)>,
}

impl Link {
    pub(super) fn children_of(self, parent: Uuid) -> Collection {
        Collection { set: self.child, parent: Some((self, parent)) }
    }

    /// The parent's table, for a query that reads its columns.
    pub(super) fn parent_set(self) -> Result<usize, Refusal> {
        self.parent.ok_or_else(|| {
            Refusal::not_emulated("queries through 'ownerid'; use 'owninguser' or 'owningteam'")
        })
    }
}

impl Database {
    /// The navigation property of this name. `unknown` is Dataverse's answer if there is none.
    pub(super) fn navigation(
        &self,
        set: usize,
        name: &str,
        unknown: impl FnOnce() -> Refusal,
    ) -> Result<Navigation, Refusal> {
        if let Some(navigation) = self.find_navigation(set, name) {
            return Ok(navigation);
        }
        let table = self.table(set);
        let is_mistake = table.resembles(name)
            || self.links_to(set).any(|(_, lookup)| lookup.collection.eq_ignore_ascii_case(name));
        let may_be_real = match table.lacks {
            Lacks::Nothing => false,
            // A name without `_` is that of one of the table's own lookups, which are all known.
            Lacks::Relationships => name.contains('_'),
            Lacks::ColumnsAndRelationships => true,
        };
        if table.lookup_named(name).is_some() || may_be_real && !is_mistake {
            let table = &table.logical_name;
            return Err(Refusal::not_emulated(format_args!(
                "a relationship '{name}' of '{table}'"
            )));
        }
        Err(unknown())
    }

    pub(super) fn find_navigation(&self, set: usize, name: &str) -> Option<Navigation> {
        let Some(Lookup { column, target, .. }) = self.table(set).lookup_named(name) else {
            let (link, _) = self.links_to(set).find(|(_, lookup)| lookup.collection == name)?;
            return Some(Navigation::ToChildren(link));
        };
        let parent = if target == OWNER { None } else { Some(self.named(target)?) };
        Some(Navigation::ToParent(Link { child: set, column: *column, parent }))
    }

    /// The relationships in which `set` is the parent.
    pub(super) fn links_to(&self, set: usize) -> impl Iterator<Item = (Link, &Lookup)> {
        self.stores.iter().enumerate().flat_map(move |(child, store)| {
            let lookups = store.table.lookups.iter();
            let lookups = lookups.filter(move |lookup| self.table(set).is_named(&lookup.target));
            lookups.map(move |lookup| {
                (Link { child, column: lookup.column, parent: Some(set) }, lookup)
            })
        })
    }

    /// The table that a lookup's value points into.
    pub(super) fn target_of(&self, cell: &Cell, field: &Field) -> Option<usize> {
        let Cell::Lookup(_, target) = cell else { return None };
        self.named(field.targets.get(usize::from(*target))?)
    }

    pub(super) fn row_named_by(&self, cell: &Cell, field: &Field) -> Option<RowRef<'_>> {
        self.stores[self.target_of(cell, field)?].find(&Key::Id(cell.guid()?.into()))
    }

    /// The value that makes the link's lookup point to a row of `set`, if it may.
    pub(super) fn pointer(&self, link: Link, set: usize, id: Uuid) -> Option<Cell> {
        let targets = &self.table(link.child).fields[link.column].targets;
        let target = targets.iter().position(|name| self.table(set).is_named(name))?;
        let is_allowed = link.parent.is_none_or(|parent| parent == set);
        is_allowed.then_some(Cell::Lookup(id, target.try_into().ok()?))
    }

    /// The table and the id of a row's parent. A polymorphic lookup may point along another link.
    pub(super) fn parent_id(&self, link: Link, child: RowRef<'_>) -> Option<(usize, Uuid)> {
        let cell = child.get(link.column);
        let set = self.target_of(cell, &child.table().fields[link.column])?;
        link.parent.is_none_or(|parent| parent == set).then_some((set, cell.guid()?))
    }

    pub(super) fn parent(&self, link: Link, child: RowRef<'_>) -> Option<RowRef<'_>> {
        let (set, id) = self.parent_id(link, child)?;
        self.stores[set].find(&Key::Id(id.into()))
    }

    pub(super) fn children(
        &self,
        link: Link,
        parent: Uuid,
        ranks: &Ranks,
    ) -> impl DoubleEndedIterator<Item = RowRef<'_>> + use<'_> {
        let rows = self.stores[link.child].matching(link.column, &[Cell::Guid(parent)], ranks);
        rows.filter(move |row| self.parent_id(link, *row).is_some())
    }
}

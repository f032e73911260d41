//! Deletes a row, and does to its children what their relationships say.

use super::save::Conditions;
use crate::api::{
    Database, Refusal,
    navigation::Link,
    request::Context,
    schema::OnDelete,
    store::{Key, RowId, Values},
    value::Cell,
};
use uuid::Uuid;

impl Database {
    pub(super) fn delete(
        &mut self,
        context: &Context<'_>,
        set: usize,
        key: &Key,
        conditions: Conditions<'_>,
    ) -> Result<Uuid, Refusal> {
        let row = conditions.get(&self.stores[set], key)?.id();
        let id = row.id;
        // A list, where recursion would overflow on a long chain of rows.
        let mut doomed = vec![(set, row)];
        self.atomically(|database| {
            while let Some((set, row)) = doomed.pop() {
                database.stores[set].remove(&row, context.now);
                for (link, on_delete, child) in database.dependents(set, row.id) {
                    match on_delete {
                        OnDelete::Cascade => doomed.push((link.child, child)),
                        OnDelete::Restrict => return Err(Refusal::restricted()),
                        OnDelete::RemoveLink | OnDelete::NoCascade => {
                            let cleared = Values::from_iter([(link.column, Cell::Null)]);
                            database.overwrite(context, link.child, &child, cleared)?;
                        }
                    }
                }
            }
            Ok(id)
        })
    }

    /// The rows that the deletion of this one bears on.
    pub(super) fn dependents(&self, set: usize, id: Uuid) -> Vec<(Link, OnDelete, RowId)> {
        let links =
            self.links_to(set).filter(|(_, lookup)| lookup.on_delete != OnDelete::NoCascade);
        let dependents = links.flat_map(|(link, lookup)| {
            let children = self.children(link, id, &(0..=u128::MAX));
            children.map(move |child| (link, lookup.on_delete, child.id()))
        });
        dependents.collect()
    }
}

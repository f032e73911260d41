//! Finds the rows that cannot simply be named, and decides how each is to be written.

use super::{Next, Step, Task, pending::PendingRow};
use crate::{
    api::{Error, find, key_values},
    bulk::{
        Mode,
        failure::FailureKind,
        write::{Address, Write},
    },
};
use uuid::Uuid;

impl Task {
    pub(super) async fn locate(&self, rows: Vec<PendingRow>) -> Next {
        let (plan, mut next) = (&self.plan, Next::default());
        let keys: Vec<_> =
            rows.iter().map(|row| (&*plan.table.entity_set, &row.identity.key)).collect();
        let results = find::locate(&plan.client, &keys, &plan.options).await;
        for (mut row, result) in rows.into_iter().zip(results) {
            let write = match (result, plan.mode) {
                (Ok(Some(found)), mode) => {
                    let merges = mode == Mode::Upsert && !plan.replaces;
                    let key = plan.table.address(found.id, found.partition.as_deref());
                    let mode = if merges { Mode::Update } else { mode };
                    Ok(Write { mode, address: Address::Found(key) })
                }
                // The server's word on a missing row is better than a query's, which can be stale.
                (Ok(None), mode) if row.identity.id.is_some() => {
                    let mode = if mode == Mode::Upsert { Mode::Create } else { mode };
                    Ok(Write { mode, address: Address::Own })
                }
                (Ok(None), Mode::Delete) => {
                    self.was_not_there(row);
                    continue;
                }
                (Ok(None), Mode::Update) => Err(Error::no_such_key()),
                // A create has met a duplicate, and not of this key.
                (Ok(None), _) if let Some(refusal) = row.refusal.take() => Err(refusal),
                (Ok(None), _) => self.as_new_row(&row).await,
                (Err(error), _) => Err(error),
            };
            match write {
                Ok(write) => {
                    (row.write, row.refusal) = (Some(write), None);
                    next.add(Step::Send, row);
                }
                Err(error) if FailureKind::of(&error) == FailureKind::Refused => {
                    self.refused(row, error, &mut next)
                }
                Err(error) => self.read_failed(row, Step::Locate, &error, &mut next),
            }
        }
        next
    }

    async fn as_new_row(&self, row: &PendingRow) -> Result<Write, Error> {
        let (plan, key) = (&self.plan, &row.identity.key);
        let key_values =
            key_values(&plan.client, &plan.table, key, &row.values(plan), &plan.options).await?;
        let id = row.has_late_values.then(Uuid::new_v4);
        Ok(Write { mode: Mode::Create, address: Address::New { id, key_values } })
    }
}

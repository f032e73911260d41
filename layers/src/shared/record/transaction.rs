//! Reads a record, moves its clock, changes it and writes it back, in one step of a store.

use super::{FORMAT, Record, migration::from_format_1, recovery::RECOVERY};
use crate::{
    budget::{Millis, millis},
    shared::{Scope, Store},
};
use parking_lot::Mutex;
use serde::Deserialize;
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};
use tower::BoxError;
use uuid::Uuid;

pub(in crate::shared) const STORE_TIMEOUT: Duration = Duration::from_secs(3);

/// A record as it was read, with its clock moved to the present.
pub(in crate::shared) struct Draft {
    pub(in crate::shared) record: Record,
    /// It is new, or the store's clock has stepped back.
    must_write: bool,
    /// What the record's clock said when it was last written.
    pub(super) last_change: Millis,
}

/// Returns what `change` did on the attempt that counted, and the record after it. The record is
/// written only if something other than its clock has changed.
pub(in crate::shared) async fn transact<T: Send + 'static>(
    store: &dyn Store,
    scope: Scope,
    mut change: impl FnMut(&mut Draft) -> T + Send + 'static,
) -> Result<(T, Record), BoxError> {
    let (result, is_volatile) = (Arc::new(Mutex::new(None)), store.is_volatile());
    let output = result.clone();
    let apply = move |stored: Option<&[u8]>, time: SystemTime| {
        let (bytes, outcome) = match open(stored, time, is_volatile) {
            Err(error) => (None, Err(error)),
            Ok(mut draft) => {
                let before = draft.record.clone();
                let value = change(&mut draft);
                let is_changed = draft.must_write || draft.record != before;
                draft.record.revision += u64::from(is_changed);
                let bytes = is_changed.then(|| serde_json::to_vec(&draft.record).ok()).flatten();
                (bytes, Ok((value, draft.record)))
            }
        };
        *output.lock() = Some(outcome);
        bytes
    };
    let update = tokio::time::timeout(STORE_TIMEOUT, store.update(scope, Box::new(apply)));
    update.await.map_err(|_| "it gave no answer within 3 s")??;
    result.lock().take().unwrap_or_else(|| Err("it did not apply the change".into()))
}

/// The record's clock never steps back, whatever the store's does.
fn open(stored: Option<&[u8]>, time: SystemTime, is_volatile: bool) -> Result<Draft, BoxError> {
    let time = millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
    let mut record = match stored {
        Some(bytes) => decode(bytes)?,
        None => Record {
            format: FORMAT,
            epoch: Uuid::new_v4().as_u64_pair().1,
            epoch_began: time,
            now: time,
            store_time: time,
            recovering_until: if is_volatile { time + RECOVERY } else { 0 },
            ..Record::default()
        },
    };
    let (last_change, must_write) = (record.now, stored.is_none() || time < record.store_time);
    record.now = record.now.saturating_add(time.saturating_sub(record.store_time));
    record.store_time = time;
    Ok(Draft { record, must_write, last_change })
}

fn decode(bytes: &[u8]) -> Result<Record, BoxError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let record = serde_json::from_slice::<Record>(bytes);
    let format = match &record {
        Ok(record) => Some(record.format),
        Err(_) => serde_json::from_slice(bytes).ok().map(|Header { format }| format),
    };
    let damaged = |error| format!("its record is damaged: {error}").into();
    match format {
        Some(format) if format > FORMAT => Err(format!(
            "its record has format {format}, and this release reads up to {FORMAT}; upgrade this worker"
        )
        .into()),
        Some(1) => {
            let migrated = serde_json::from_slice(bytes).ok().and_then(from_format_1);
            serde_json::from_value(migrated.unwrap_or_default()).map_err(damaged)
        }
        _ => record.map_err(damaged),
    }
}

//! Reads a record, moves its clock, changes it and writes it back, in one step of a store.

use super::{FORMAT, Millis, Record, millis, recovery::RECOVERY};
use crate::shared::{Scope, Store};
use parking_lot::Mutex;
use serde::Deserialize;
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};
use tower::BoxError;
use uuid::Uuid;

const PATIENCE: Duration = Duration::from_secs(3);

/// A record as it was read, with its clock moved to the present.
pub(in crate::shared) struct Draft {
    pub(in crate::shared) record: Record,
    pub(super) is_new: bool,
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
        let mut draft = match open(stored, time, is_volatile) {
            Ok(draft) => draft,
            Err(error) => return output.lock().replace(Err(error)).and(None),
        };
        let (before, has_stepped_back) = (draft.0.record.clone(), draft.1);
        let value = change(&mut draft.0);
        let Draft { mut record, is_new, .. } = draft.0;
        let is_changed = is_new || has_stepped_back || record != before;
        record.revision += u64::from(is_changed);
        let bytes = is_changed.then(|| serde_json::to_vec(&record).ok()).flatten();
        *output.lock() = Some(Ok((value, record)));
        bytes
    };
    let update = tokio::time::timeout(PATIENCE, store.update(scope, Box::new(apply)));
    update.await.map_err(|_| "it gave no answer within 3 s")??;
    result.lock().take().unwrap_or_else(|| Err("it did not apply the change".into()))
}

/// Also returns whether the store's clock has stepped back. The record's never does.
fn open(
    stored: Option<&[u8]>,
    time: SystemTime,
    is_volatile: bool,
) -> Result<(Draft, bool), BoxError> {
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
    let (last_change, has_stepped_back) = (record.now, time < record.store_time);
    record.now = record.now.saturating_add(time.saturating_sub(record.store_time));
    record.store_time = time;
    Ok((Draft { record, is_new: stored.is_none(), last_change }, has_stepped_back))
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
    match format {
        Some(format) if format > FORMAT => Err(format!(
            "its record has format {format}, and this release reads up to {FORMAT}; upgrade this worker"
        )
        .into()),
        _ => record.map_err(|error| format!("its record is damaged: {error}").into()),
    }
}

//! Reads rows before they are written, so that only what differs is sent.

use super::{Next, Task, pending::PendingRow};
use crate::bulk::{Status, entry::Stored};

impl Task {
    /// The rows that differ go back to the job, which gathers them into full calls.
    pub(super) async fn compare(&self, rows: Vec<PendingRow>) -> Next {
        let stored = self.read_stored(&rows, |comparison, values, found| Stored {
            id: found.id,
            is_unchanged: comparison.unchanged(values, found.json.get()),
        });
        // Writing a row whole is never wrong, so one that cannot be read is simply written.
        let mut stored = stored.await.unwrap_or_default().into_iter();
        for row in rows {
            match stored.next().and_then(Result::ok).flatten() {
                Some(stored) if stored.is_unchanged.iter().all(|is_unchanged| *is_unchanged) => {
                    row.end(Status::Written { already: true }, None)
                }
                stored => row.hand_back(stored),
            }
        }
        Next::default()
    }
}

//! Encodes and writes rows on a thread of its own, beside the one that reads them.

use super::{columns::Columns, format::Format, row::cells};
use crate::whole_file::WholeFile;
use serde_json::value::RawValue;
use std::{fs::File, mem, path::Path, sync::Arc};
use tokio::{sync::mpsc, task::JoinHandle};
use tower::BoxError;

/// Rows go to the thread in batches of about this many bytes.
const BATCH_BYTES: usize = 256 * 1024;
const QUEUED_BATCHES: usize = 16;

type Batch = Vec<Box<RawValue>>;

pub(super) struct Output {
    file: WholeFile,
    batch: Batch,
    batch_bytes: usize,
    /// An empty batch says that the rows are complete.
    batches: mpsc::Sender<Batch>,
    thread: JoinHandle<Result<(), BoxError>>,
}

impl Output {
    pub(super) fn create(
        path: &Path,
        format: Format,
        columns: Arc<Columns>,
    ) -> std::io::Result<Self> {
        let file = WholeFile::create(path)?;
        let (handle, (batches, queue)) = (file.file().try_clone()?, mpsc::channel(QUEUED_BATCHES));
        let thread = tokio::task::spawn_blocking(move || encode(format, &columns, handle, queue));
        Ok(Self { file, batch: Vec::new(), batch_bytes: 0, batches, thread })
    }

    pub(super) async fn write(&mut self, row: Box<RawValue>) -> Result<(), BoxError> {
        if self.batch_bytes >= BATCH_BYTES {
            self.send().await?;
        }
        self.batch_bytes += row.get().len();
        self.batch.push(row);
        Ok(())
    }

    pub(super) async fn commit(mut self) -> Result<(), BoxError> {
        if !self.batch.is_empty() {
            self.send().await?;
        }
        self.send().await?;
        self.thread.await??;
        Ok(self.file.commit()?)
    }

    async fn send(&mut self) -> Result<(), BoxError> {
        self.batch_bytes = 0;
        match self.batches.send(mem::take(&mut self.batch)).await {
            Ok(()) => Ok(()),
            // The thread ends early only with an error.
            Err(_) => (&mut self.thread).await?,
        }
    }
}

fn encode(
    format: Format,
    columns: &Columns,
    file: File,
    mut batches: mpsc::Receiver<Batch>,
) -> Result<(), BoxError> {
    let mut writer = format.writer(columns, file)?;
    while let Some(batch) = batches.blocking_recv() {
        if batch.is_empty() {
            return writer.finish();
        }
        for row in &batch {
            let cells = cells(columns, row)?;
            writer.write(&cells).map_err(|error| {
                let id = columns.places.get(&columns.primary_id).map(|&at| cells[at].as_str());
                format!("at the row {}: {error}", id.unwrap_or_default())
            })?;
        }
    }
    Err("the rows are not complete".into())
}

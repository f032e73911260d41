use super::{Job, Row, pace::Pace, plan::Plan, row::namespace_of};
use crate::{
    Priority, WaitLimit,
    api::{Client, Error, Options, Table, options},
};
use futures_util::Stream;
use std::{fmt, time::Duration};

/// What a job does with each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Creates it. If its id is taken, the row counts as written when the stored values are the
    /// same. When they differ, a row with a derived id is updated, since it is the job's own, and a
    /// row with an id of its own is rejected.
    Create,
    /// Changes it. A row that does not exist is rejected, never created.
    Update,
    /// Changes it, or creates it if there is none.
    Upsert,
    /// Deletes it. A row that does not exist counts as written already.
    Delete,
}

/// The settings of a bulk job. See the [module docs](super).
#[derive(Clone)]
#[must_use]
pub struct BulkWriter {
    client: Client,
    table: String,
    mode: Mode,
    job_id: Option<String>,
    partition: (u64, u64),
    call_time: Duration,
    most_failures: usize,
    options: Options,
}

impl Client {
    /// Starts a bulk job on one table.
    pub fn bulk(&self, table: &str, mode: Mode) -> BulkWriter {
        let writer = BulkWriter {
            client: self.clone(),
            table: table.to_owned(),
            mode,
            job_id: None,
            partition: (0, 1),
            call_time: Duration::from_secs(5),
            most_failures: 500,
            options: Options::default(),
        };
        writer.priority(Priority::Background)
    }
}

impl BulkWriter {
    /// Names the job, for rows that have a [source key](Row::source_key). The same name and key
    /// always give the same row, so keep the name for a run that is to finish or repeat another.
    pub fn job_id(self, job_id: &str) -> Self {
        Self { job_id: Some(job_id.to_owned()), ..self }
    }

    /// Takes only this worker's share of the input, split by key. `worker` counts from 0.
    ///
    /// Give every worker the same input. Each row gets its outcome from exactly one of them.
    pub fn partition(self, worker: u64, workers: u64) -> Self {
        Self { partition: (worker, workers), ..self }
    }

    /// How long one call should take. The default is 5 seconds.
    pub fn call_time(self, time: Duration) -> Self {
        Self { call_time: time, ..self }
    }

    /// Stops the job when more than this many of the last 1,000 rows were rejected or unknown. The
    /// default is 500; from 1,000 on it never stops.
    pub fn max_failures(self, rows: usize) -> Self {
        Self { most_failures: rows, ..self }
    }

    options!();

    /// Reads the table's metadata, and returns the job, which works while it is polled. If this
    /// fails, no row has been taken.
    pub async fn write<S: Stream<Item = Row>>(self, rows: S) -> Result<Job<S>, Error> {
        let Self { client, table: entity_set, mode, partition, mut options, .. } = self;
        if partition.0 >= partition.1 {
            return Err(Error::invalid("a worker's number must be below the number of workers"));
        }
        options.check()?;
        // No row is to fail for having waited, whatever limit the stack has for other callers.
        options.extensions.get_or_insert(WaitLimit::WithoutProgress(Duration::from_secs(20 * 60)));

        let table = Table::find(&client, &entity_set, &options).await?;
        let mut has_multiple = mode != Mode::Delete || table.is_elastic();
        for message in match mode {
            Mode::Create => &["CreateMultiple"][..],
            Mode::Update => &["UpdateMultiple"],
            Mode::Upsert => &["CreateMultiple", "UpdateMultiple"],
            Mode::Delete => &[],
        } {
            has_multiple = has_multiple && table.has_message(&client, message, &options).await?;
        }
        let pace = Pace::new(self.call_time, has_multiple, table.is_elastic());
        let namespace = self.job_id.as_deref().map(namespace_of);
        let plan = Plan { client, entity_set, table, mode, namespace, options, pace: pace.into() };
        Ok(Job::new(plan, rows, partition, self.most_failures))
    }
}

impl fmt::Debug for BulkWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("BulkWriter").field("table", &self.table).field("mode", &self.mode))
            .finish_non_exhaustive()
    }
}

use super::{Job, Row, pace::Pace, plan::Plan, row::namespace_of};
use crate::api::{Client, Error, Options, options};
use futures_util::Stream;
use std::{fmt, sync::Arc, time::Duration};

/// What a job does with each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Creates it, and never changes a row that exists. If its id is taken, the row counts as
    /// written already when the stored values are the same, and is otherwise rejected as a duplicate.
    Create,
    /// Changes it. A row that does not exist is rejected, never created.
    Update,
    /// Changes the given columns, or creates it if there is none.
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
    replaces: bool,
    skips_unchanged: bool,
    job_id: Option<String>,
    partition: (u64, u64),
    call_time: Option<Duration>,
    max_failures: usize,
    options: Options,
}

impl Client {
    /// Starts a bulk job on one table.
    pub fn bulk(&self, table: &str, mode: Mode) -> BulkWriter {
        let (client, options) = self.unscoped();
        BulkWriter {
            client,
            table: table.to_owned(),
            mode,
            replaces: false,
            skips_unchanged: false,
            job_id: None,
            partition: (0, 1),
            call_time: None,
            max_failures: 500,
            options,
        }
    }
}

impl BulkWriter {
    /// Names the job, for rows that have a [source key](Row::source_key). The same name and key
    /// always give the same row, so keep the name for a run that is to finish or repeat another.
    pub fn job_id(self, job_id: &str) -> Self {
        Self { job_id: Some(job_id.to_owned()), ..self }
    }

    /// Makes an upsert on an elastic table replace whole rows, so that the columns which a row does
    /// not give are cleared. It also spares the queries that a merging upsert needs there.
    pub fn replace(self) -> Self {
        Self { replaces: true, ..self }
    }

    /// Makes an update or an upsert read its rows first, and send only the columns that differ. A row
    /// in which none does counts as written already, and runs no plug-in or flow.
    ///
    /// Every row of an elastic or virtual table is still written, since its reads can lag.
    pub fn skip_unchanged(self) -> Self {
        Self { skips_unchanged: true, ..self }
    }

    /// Takes only this worker's share of the input, split by key. `worker` counts from 0.
    ///
    /// Give every worker the same input. Each row gets its outcome from exactly one of them. A row
    /// that is named by other columns than the first row is rejected.
    pub fn partition(self, worker: u64, workers: u64) -> Self {
        Self { partition: (worker, workers), ..self }
    }

    /// How long one call should take. By default that is 5 seconds, and up to 20 in a job that is long
    /// enough to run out of execution time.
    pub fn call_time(self, time: Duration) -> Self {
        Self { call_time: Some(time), ..self }
    }

    /// Stops the job when more than this many of the last 1,000 rows were rejected or unknown. The
    /// default is 500; from 1,000 on it never stops.
    pub fn max_failures(self, rows: usize) -> Self {
        Self { max_failures: rows, ..self }
    }

    options!();

    /// Reads the table's metadata, and returns the job, which works while it is polled. If this
    /// fails, no row has been taken.
    pub async fn write<S: Stream<Item = Row>>(self, rows: S) -> Result<Job<S>, Error> {
        let Self { client, mode, replaces, partition, mut options, .. } = self;
        if partition.0 >= partition.1 {
            return Err(Error::invalid("a worker's number must be below the number of workers"));
        }
        options.check()?;
        options.default_to_long_job();
        let operations = options.reads.insert(Arc::default()).clone();

        let table = client.table(&self.table, &options).await?;
        if replaces && !(mode == Mode::Upsert && table.is_elastic()) {
            return Err(Error::invalid("only an upsert on an elastic table can replace rows"));
        }
        let columns = match mode {
            Mode::Delete => Arc::default(),
            _ => client.columns(&table, &options).await?,
        };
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
        let skips_unchanged = self.skips_unchanged
            && matches!(mode, Mode::Update | Mode::Upsert)
            && table.is_transactional();
        let namespace = self.job_id.as_deref().map(namespace_of);
        let (pace, (ignored_columns, schema)) = (pace.into(), Default::default());
        let plan = Plan {
            client,
            table,
            columns,
            mode,
            replaces,
            skips_unchanged,
            namespace,
            options,
            pace,
            operations,
            ignored_columns,
            schema,
        };
        Ok(Job::new(plan, rows, partition, self.max_failures))
    }
}

impl fmt::Debug for BulkWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("BulkWriter").field("table", &self.table).field("mode", &self.mode))
            .finish_non_exhaustive()
    }
}

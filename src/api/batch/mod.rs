mod rounds;

use super::{
    Call, Client, Error, Options,
    call::Reader,
    options,
    options::{CALLER_HEADERS, is_privileged},
    prepared::{Outcome, Prepared},
    resolve::resolve,
};
use crate::{Operation, batch::multipart::MOST_OPERATIONS};
use http::HeaderMap;
use std::{fmt, sync::Arc, time::Duration};

/// Inside a batch Dataverse takes 65,536, of which [`http::Uri`] holds all but two.
const LONGEST_URL: usize = 65_534;

/// An explicit `$batch` of up to 1,000 operations, which run in order.
///
/// It stops at the first failure unless told to [continue](Self::continue_on_error). An
/// operation that is throttled, or rolled back by a deadlock or a failover, is sent again with any
/// that were not reached. Impersonation
/// and bypass options must be the same for all operations, so set them on the batch. Its
/// priority and other extensions hold for them all.
///
/// ```
/// # use serde_json::json;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// # let emulator = dataverse_emulator::Emulator::default();
/// # let client = dataverse_tower::Dataverse::builder()
/// #     .connection_string("a", &emulator.add_user("a").connection_string(&emulator.url()))
/// #     .authority_host(&emulator.url())
/// #     .transport(dataverse_tower::Transport::new(emulator))
/// #     .build()?
/// #     .client();
/// let mut batch = client.batch();
/// let mut together = batch.change_set();
/// let account = together.add(client.create("accounts", &json!({ "name": "Contoso" })));
/// let row = json!({ "parentcustomerid_account@odata.bind": account.reference() });
/// let contact = together.add(client.create("contacts", &row));
///
/// let results = batch.send().await?;
/// let (account_id, contact_id) = (results.get(account)?, results.get(contact)?);
/// # Ok(()) }
/// ```
#[must_use = "a batch does nothing until it is sent"]
pub struct Batch {
    client: Client,
    identity: Arc<()>,
    operations: Vec<Prepared>,
    entries: Vec<Entry>,
    continues: bool,
    /// The bulk writer turns this off, since it has its own rules for a rollback.
    pub(crate) repeats_rollbacks: bool,
    pub(crate) options: Options,
}

/// Consecutive operations that get one part.
#[derive(Clone)]
struct Entry {
    operations: std::ops::Range<usize>,
    is_change_set: bool,
}

/// Writes that succeed or fail together. On elastic tables Dataverse does not roll them back, so
/// when one fails, the outcome of the others is unknown.
#[derive(Debug)]
pub struct ChangeSet<'a>(&'a mut Batch);

/// An operation in a batch. It is exchanged for its result with [`BatchResults::get`].
pub struct Pending<T> {
    batch: Arc<()>,
    index: usize,
    read: Reader<T>,
}

/// What became of each operation of a batch.
pub struct BatchResults {
    batch: Arc<()>,
    pub(crate) results: Vec<Outcome>,
    /// The time that the first call took, once admitted.
    pub(crate) took: Duration,
}

impl Batch {
    pub(super) fn new(client: &Client) -> Self {
        let ((operations, entries), (client, options)) = (Default::default(), client.unscoped());
        Self {
            client,
            identity: Arc::new(()),
            operations,
            entries,
            continues: false,
            repeats_rollbacks: true,
            options,
        }
    }

    /// Runs the operations after one that fails. One that is throttled or rolled back then runs
    /// after them, unless one of them has written to its row.
    pub fn continue_on_error(self) -> Self {
        Self { continues: true, ..self }
    }

    options!();

    /// Adds an operation that stands alone.
    pub fn add<T: 'static>(&mut self, call: Call<T>) -> Pending<T> {
        self.open(false);
        self.push(call)
    }

    /// Starts a change set.
    pub fn change_set(&mut self) -> ChangeSet<'_> {
        self.open(true);
        ChangeSet(self)
    }

    /// Sends the batch. An error here is about the batch as a whole.
    pub async fn send(mut self) -> Result<BatchResults, Error> {
        self.options.check()?;
        if self.operations.len() > MOST_OPERATIONS {
            return Err(Error::invalid(format!(
                "a batch holds at most {MOST_OPERATIONS} operations"
            )));
        }
        self.entries.retain(|entry| !entry.operations.is_empty());
        self.spread_headers()?;
        let resolved = resolve(&self.client, &mut self.operations, &self.options).await;
        resolved.map_err(Error::before_sending)?;
        self.options.extensions.get_or_insert(Operation::new("batch"));
        let (results, took) = rounds::run(&self).await?;
        Ok(BatchResults { batch: self.identity, results, took })
    }

    fn open(&mut self, is_change_set: bool) {
        let next = self.operations.len();
        self.entries.push(Entry { operations: next..next, is_change_set });
    }

    fn push<T: 'static>(&mut self, call: Call<T>) -> Pending<T> {
        let (operation, read) = call.prepare(LONGEST_URL);
        let index = self.operations.len();
        match (operation, self.entries.last_mut()) {
            (Ok(operation), Some(entry)) => {
                if entry.is_change_set && !operation.is_write() {
                    let mistake = Error::invalid("a change set cannot hold a read");
                    self.options.mistake.get_or_insert(mistake);
                }
                entry.operations.end += 1;
                self.operations.push(operation);
            }
            // The batch then fails as a whole, so no result is ever looked up.
            (operation, _) => {
                self.options.mistake = self.options.mistake.take().or(operation.err())
            }
        }
        Pending { batch: self.identity.clone(), index, read }
    }

    /// It is not documented whether Dataverse heeds impersonation on the batch or on its parts.
    fn spread_headers(&mut self) -> Result<(), Error> {
        let privileged_in = |headers: &HeaderMap| -> HeaderMap {
            let privileged = headers.iter().filter(|(name, _)| is_privileged(name));
            privileged.map(|(name, value)| (name.clone(), value.clone())).collect()
        };
        let own = privileged_in(&self.options.headers);
        let mut agreed = None;
        for operation in &mut self.operations {
            operation.inherit(&self.options.headers);
            let privileged = privileged_in(operation.request.headers());
            let keeps_own = own.iter().all(|(name, value)| privileged.get(name) == Some(value));
            let has_two_callers = CALLER_HEADERS.iter().all(|name| privileged.contains_key(*name));
            if !keeps_own
                || has_two_callers
                || *agreed.get_or_insert_with(|| privileged.clone()) != privileged
            {
                return Err(Error::invalid(
                    "the operations of a batch differ in impersonation or bypass options",
                ));
            }
        }
        self.options.headers.extend(agreed.unwrap_or_default());
        if self.continues {
            self.options.add("prefer", "odata.continue-on-error");
        }
        Ok(())
    }
}

impl ChangeSet<'_> {
    /// Adds a write.
    pub fn add<T: 'static>(&mut self, call: Call<T>) -> Pending<T> {
        self.0.push(call)
    }
}

impl<T> Pending<T> {
    /// Stands for the row in an `@odata.bind` of a later write of the same change set.
    pub fn reference(&self) -> String {
        format!("${}", content_id(self.index))
    }
}

fn content_id(index: usize) -> usize {
    index + 1
}

impl BatchResults {
    /// The result of one operation.
    pub fn get<T>(&self, operation: Pending<T>) -> Result<T, Error> {
        let result = self
            .results
            .get(operation.index)
            .filter(|_| Arc::ptr_eq(&self.batch, &operation.batch));
        (operation.read)(
            result.ok_or_else(|| Error::invalid("the operation is of another batch"))?.clone(),
        )
    }

    /// The errors, each with the position of its operation.
    pub fn errors(&self) -> impl Iterator<Item = (usize, &Error)> {
        (self.results.iter().enumerate())
            .filter_map(|(index, result)| Some((index, result.as_ref().err()?)))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("operations", &self.operations.len()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("index", &self.index).finish_non_exhaustive()
    }
}

impl fmt::Debug for BatchResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchResults")
            .field("errors", &self.errors().count())
            .finish_non_exhaustive()
    }
}

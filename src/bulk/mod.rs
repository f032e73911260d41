//! Writes a stream of rows to one table, and accounts for every one of them.
//!
//! Each row ends with one [`Status`]: written, rejected, unknown or not attempted.
//!
//! - **Calls.** Rows go by `CreateMultiple` and its siblings where the table has them, and by
//!   `$batch` otherwise. Calls take about 5 seconds, or up to 20 in a long job, and run as
//!   [`Background`](crate::Priority::Background) at whatever concurrency the stack allows.
//! - **Bad rows.** When a call is refused, its rows are sent one by one in a `$batch`, so the good
//!   ones land. Deadlocks and failovers are retried. A flood of failures stops the job.
//! - **Order.** Rows with the same key are written in input order, and are never in two calls that
//!   may be running. A row that is named by other columns than the one before it waits for all
//!   earlier rows, since it may be one of them.
//! - **Lost replies.** The rows are read back. Those that are there count as written, and the
//!   others are sent again once the lost call can no longer be running.
//! - **Running it again.** A created row's id is its own, or comes from the job's id and the row's
//!   source key. So the same job, run again after a crash, finds the rows that it has written,
//!   leaves them as they are, and creates the rest.
//! - **Memory.** At most 64 MiB of rows are held, however long the input is.
//!
//! # Example
//!
//! ```
//! use dataverse_tower::bulk::{Mode, Row, Status};
//! use futures_util::{StreamExt, stream};
//! use serde_json::json;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let emulator = dataverse_emulator::Emulator::default();
//! # let client = dataverse_tower::Dataverse::builder()
//! #     .connection_string("a", &emulator.add_user("a").connection_string(&emulator.url()))
//! #     .authority_host(&emulator.url())
//! #     .transport(dataverse_tower::Transport::new(emulator))
//! #     .build()?
//! #     .client();
//! let rows = stream::iter(0..1000)
//!     .map(|n| Row::new(&json!({ "name": format!("Customer {n}") })).source_key(n));
//!
//! let mut job = client.bulk("accounts", Mode::Create).job_id("erp-customers").write(rows).await?;
//! while let Some(outcome) = job.next().await {
//!     if let Status::Rejected(error) = &outcome.status {
//!         eprintln!("row {}: {error}", outcome.index);
//!     }
//! }
//! assert_eq!(job.progress().written, 1000);
//! # Ok(()) }
//! ```

mod backlog;
mod call_size;
mod compare;
mod entry;
mod failure;
mod job;
mod outcome;
mod pace;
mod plan;
mod row;
mod steps;
mod write;
mod writer;

pub use job::Job;
pub use outcome::{Change, Outcome, Progress, Status};
pub use row::{Row, SourceKey, derive_id};
pub use writer::{BulkWriter, Mode};

//! Writes rows, and reads what the server says of each.

use super::{Next, Step, Task, pending::PendingRow, recover::Ended};
use crate::{
    Receipt,
    api::{BatchResults, Error, ErrorKind, codes},
    bulk::{
        Change, Mode,
        failure::{FailureKind, failed_targets},
    },
};
use http::StatusCode;
use std::sync::atomic::Ordering::Relaxed;
use tokio::time::Instant;

impl Task {
    /// Sends rows whose writes all have this mode in one `*Multiple` message.
    pub(super) async fn send_together(&self, mode: Mode, rows: Vec<PendingRow>) -> Next {
        let (plan, started) = (&self.plan, Instant::now());
        let call = plan.write_all(mode, rows.iter().filter_map(PendingRow::with_write));
        let weight = plan.pace.lock().together.weight(rows.len());
        let result = call.extension(self.on_admit.clone()).extension(weight).await;
        self.count(rows.len(), &result);
        let response = match result {
            Ok(response) => response,
            Err(error) => return self.message_failed(rows, &error, started),
        };
        let waited = response.extensions().get().map(Receipt::waited).unwrap_or_default();
        let took = started.elapsed().saturating_sub(waited);
        plan.pace.lock().message_ended(rows.len(), took, waited);
        for row in rows {
            self.confirmed(row, response.status());
        }
        Next::default()
    }

    fn message_failed(&self, rows: Vec<PendingRow>, error: &Error, started: Instant) -> Next {
        let (plan, mut next) = (&self.plan, Next::default());
        let (kind, call) = (FailureKind::of(error), Ended::now(started, rows.len()));
        if let FailureKind::TooLarge | FailureKind::Lost { timed_out: true } = kind {
            plan.pace.lock().together.overran(rows.len());
        }
        if error.code() == Some(codes::NOT_SUPPORTED) {
            plan.pace.lock().has_multiple = false;
        }
        let has_met_earlier_run = plan.mode == Mode::Create && error.is_duplicate_id();
        // The next read turns this off again if it finds few of its rows.
        plan.pace.lock().is_resuming |= has_met_earlier_run;
        // The rows of such a table are written one by one, so any refusal can be partial.
        let is_partial = !plan.table.is_transactional()
            && error.status().is_some()
            && !matches!(kind, FailureKind::Lost { .. } | FailureKind::Fatal);
        let failed = failed_targets(error, rows.len()).filter(|_| is_partial);
        for (index, mut row) in rows.into_iter().enumerate() {
            let listed = failed.as_ref().map(|failed| failed.contains(&index));
            // A row that is listed as failed is not written, unless it failed after the write.
            if is_partial && listed.is_none_or(|has_failed| has_failed && error.may_follow_write())
            {
                row.doubt(error, call.at);
            }
            match (listed, kind) {
                (Some(false), _) => self.confirmed(row, StatusCode::NO_CONTENT),
                (Some(true), _) => next.add(Step::Isolate, row),
                (None, FailureKind::Refused | FailureKind::TooLarge) if is_partial => {
                    next.add(self.settling_step(Step::Isolate), row)
                }
                (None, _) if is_partial => {
                    self.try_again(row, self.settling_step(Step::Send), error, call, &mut next)
                }
                (None, FailureKind::Refused) if has_met_earlier_run && row.finding.is_none() => {
                    next.add(Step::Check, row)
                }
                (None, FailureKind::Refused | FailureKind::TooLarge) => {
                    next.add(Step::Isolate, row)
                }
                _ => self.try_again(row, Step::Send, error, call, &mut next),
            }
        }
        next
    }

    pub(super) async fn send_singly(&self, rows: Vec<PendingRow>) -> Next {
        let (plan, started, mut next) = (&self.plan, Instant::now(), Next::default());
        let results = self.send_batch(&rows).await;
        let call = Ended::now(started, rows.len());
        let results = match results {
            Ok(results) => results,
            Err(error) => {
                self.count(
                    rows.iter().map(PendingRow::operations).sum(),
                    &Err::<(), _>(error.clone()),
                );
                return self.batch_failed(rows, &error, call);
            }
        };
        plan.pace.lock().batch_ended(
            rows.len(),
            results.took,
            started.elapsed().saturating_sub(results.took),
        );

        let mut results = results.results.into_iter();
        for row in rows {
            // Of a change set, the operation that failed says why the other was rolled back.
            let result = results.by_ref().take(row.operations()).reduce(|first, second| {
                let is_cause = |error: &Error| error.status().is_some();
                if second.as_ref().is_err_and(|e| first.is_ok() || is_cause(e)) {
                    second
                } else {
                    first
                }
            });
            let Some(result) = result else { continue };
            self.count(row.operations(), &result);
            match result {
                Ok(response) => self.confirmed(row, response.status()),
                Err(error) => self.row_failed(row, error, call, &mut next),
            }
        }
        next
    }

    async fn send_batch(&self, rows: &[PendingRow]) -> Result<BatchResults, Error> {
        let mut batch = self.plan.client.batch();
        (batch.options, batch.repeats_rollbacks) = (self.plan.options.clone(), false);
        let batch = batch.continue_on_error().extension(self.on_admit.clone());
        let mut batch = batch.extension(self.plan.pace.lock().singly.weight(rows.len()));
        for (entry, write) in rows.iter().filter_map(PendingRow::with_write) {
            match self.plan.write_one(entry, write) {
                (call, None) => _ = batch.add(call),
                (first, Some(second)) => {
                    let mut together = batch.change_set();
                    together.add(first);
                    together.add(second);
                }
            }
        }
        batch.send().await
    }

    fn row_failed(&self, mut row: PendingRow, error: Error, call: Ended, next: &mut Next) {
        let mode = row.write.as_ref().map_or(self.plan.mode, |write| write.mode);
        match (self.plan.mode, mode) {
            (Mode::Delete, _) if error.is_own_row_missing() => self.was_not_there(row),
            (Mode::Create, _) if error.is_duplicate_id() => {
                row.refusal = Some(error);
                next.add(Step::Check, row);
            }
            (Mode::Upsert, Mode::Create) if error.is_duplicate_key() => {
                self.guess_again(row, error, next)
            }
            (Mode::Upsert, Mode::Update) if error.is_own_row_missing() => {
                self.guess_again(row, error, next)
            }
            _ => self.try_again(row, Step::Isolate, &error, call, next),
        }
    }

    fn batch_failed(&self, rows: Vec<PendingRow>, error: &Error, call: Ended) -> Next {
        let (kind, mut next) = (FailureKind::of(error), Next::default());
        if let FailureKind::TooLarge | FailureKind::Lost { timed_out: true } = kind {
            self.plan.pace.lock().singly.overran(call.rows);
        }
        for mut row in rows {
            match kind {
                // A gateway can refuse a whole call for one row in it.
                FailureKind::TooLarge | FailureKind::Refused if call.rows > 1 => {
                    row.max_call_rows = call.rows.div_ceil(2);
                    next.add(Step::Isolate, row);
                }
                _ => self.try_again(row, Step::Isolate, error, call, &mut next),
            }
        }
        next
    }

    /// The server has answered the row's write with success.
    fn confirmed(&self, row: PendingRow, status: StatusCode) {
        let change = match (row.write.as_ref().map(|write| write.mode), status) {
            (Some(Mode::Create), _) | (_, StatusCode::CREATED) => Some(Change::Created),
            // A call that was lost may have created it.
            _ if self.plan.mode == Mode::Upsert && row.doubt.is_some() => None,
            (Some(Mode::Update), _) | (Some(Mode::Upsert), StatusCode::OK) => Some(Change::Updated),
            (Some(Mode::Delete), _) => Some(Change::Deleted),
            _ => None,
        };
        self.written(row, change);
    }

    /// Counts operations, unless `result` shows that they did not reach the table.
    fn count<T>(&self, operations: usize, result: &Result<T, Error>) {
        let was_turned_away = |error: &Error| match error.kind() {
            ErrorKind::NotRun | ErrorKind::Invalid => true,
            ErrorKind::Refused => {
                error.status().is_some_and(|status| status == 429 || status == 401)
            }
            _ => false,
        };
        if !result.as_ref().is_err_and(was_turned_away) {
            self.plan.operations.fetch_add(operations as u64, Relaxed);
        }
    }
}

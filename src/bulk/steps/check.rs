//! Reads rows back, to settle a call that may have written them or an id that is taken.

use super::{Next, Step, Task, pending::PendingRow};
use crate::{
    api::{
        Error, Key,
        find::{self, Finder, Found},
        members::{Member, binding},
    },
    bulk::{
        Change, Mode, Status,
        compare::{Comparison, Likeness},
        entry::Entry,
        failure::FailureKind,
    },
};
use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};
use tokio::time::Instant;
use uuid::Uuid;

/// The waits after this many failed reads, or failed writes in an outage, take about 20 minutes.
pub(super) const MAX_OUTAGE_WAITS: u32 = 16;

/// An elastic table's reads can lag its writes, so a row that may have been written is read this
/// many times more, over about half a minute.
const MAX_REREADS: u32 = 4;

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Finding {
    /// With the name of the value that is least alike.
    Stored(Likeness, String),
    Absent,
    /// The read was refused, as for a user who may only write.
    Hidden,
}

impl Task {
    pub(super) async fn check(&self, rows: Vec<PendingRow>) -> Next {
        let (plan, mut next) = (&self.plan, Next::default());
        // A call that was over by then cannot have written anything that the reads missed.
        let asked = Instant::now();
        let findings =
            self.read_back(&rows).await.unwrap_or_else(|error| vec![Err(error); rows.len()]);
        let may_be_stale = plan.table.is_elastic();
        if plan.mode == Mode::Create && !may_be_stale && rows.iter().all(|r| r.doubt.is_none()) {
            let found = findings.iter().filter(|f| matches!(f, Ok(Finding::Stored(..)))).count();
            plan.pace.lock().is_resuming = 2 * found > findings.len() && found > 10;
        }
        for (mut row, finding) in rows.into_iter().zip(findings) {
            let finding = match finding {
                Ok(finding) => finding,
                Err(error) if FailureKind::of(&error) == FailureKind::Refused => Finding::Hidden,
                Err(error) => {
                    self.read_failed(row, Step::Check, &error, &mut next);
                    continue;
                }
            };
            row.finding = Some(finding.clone());
            // A stale read can show the row as an earlier write left it. Only a duplicate id proves
            // that a row is there now.
            let is_proven = match &finding {
                Finding::Stored(..) => row.refusal.as_ref().is_some_and(Error::is_duplicate_id),
                Finding::Absent => false,
                Finding::Hidden => true,
            };
            if may_be_stale && !is_proven && row.rereads < MAX_REREADS {
                row.rereads += 1;
                next.add_after(self.back_off(row.rereads), Step::Check, row);
                continue;
            }
            match (plan.mode, finding) {
                (Mode::Create, Finding::Stored(likeness, name)) => {
                    self.id_is_taken(row, likeness, &name, asked)
                }
                // A query also misses a row that the user may not see.
                (Mode::Delete, Finding::Absent) => match row.refusal.take() {
                    Some(refusal) if refusal.is_missing_privilege() => row.give_up(&refusal),
                    _ => self.written(row, None),
                },
                (Mode::Update, Finding::Stored(Likeness::Same, _)) => {
                    self.written(row, Some(Change::Updated))
                }
                (Mode::Upsert, Finding::Stored(Likeness::Same, _)) => self.written(row, None),
                _ => self.not_written(row, asked, &mut next),
            }
        }
        next
    }

    async fn read_back(&self, rows: &[PendingRow]) -> Result<Vec<Result<Finding, Error>>, Error> {
        let findings = self.read_stored(rows, |comparison, values, found| {
            let (likeness, name) = comparison.compare(values, found.json.get());
            Finding::Stored(likeness, name.to_owned())
        });
        let or_absent = |finding: Option<_>| finding.unwrap_or(Finding::Absent);
        Ok(findings.await?.into_iter().map(|finding| finding.map(or_absent)).collect())
    }

    /// What `judge` makes of each row's values beside the stored row, where there is one.
    pub(super) async fn read_stored<T>(
        &self,
        rows: &[PendingRow],
        judge: impl Fn(&Comparison<'_>, &[Member<'_>], &Found) -> T,
    ) -> Result<Vec<Result<Option<T>, Error>>, Error> {
        let plan = &*self.plan;
        let mut comparison =
            Comparison { plan, schema: plan.schema().await?, targets: HashMap::new() };
        let values =
            |row| if plan.mode == Mode::Delete { Vec::new() } else { Entry::values(row, plan) };
        let values: Vec<_> = rows.iter().map(|row| values(row)).collect();
        let mut options = plan.options.for_own_read();
        options.extensions.insert(self.on_admit.clone());
        let select = comparison.columns(&values);
        let finder = Finder {
            client: &plan.client,
            table: &plan.table,
            options: &options,
            select: select.as_deref(),
        };
        let found =
            finder.find(&rows.iter().map(|row| &row.identity.key).collect::<Vec<_>>()).await;

        let stored = values.iter().zip(&found).filter(|(_, found)| matches!(found, Ok(Some(_))));
        let members: Vec<_> = stored.flat_map(|(values, _)| values).collect();
        comparison.targets = self.find_targets(&members).await?;
        let rows = values.iter().zip(found);
        Ok(rows.map(|(values, row)| Ok(row?.map(|row| judge(&comparison, values, &row)))).collect())
    }

    /// The ids of the rows that lookups among `values` name by an alternate key.
    async fn find_targets(
        &self,
        values: &[&Member<'_>],
    ) -> Result<HashMap<String, Option<Uuid>>, Error> {
        let references: BTreeMap<String, (String, Key)> =
            (values.iter().filter_map(|v| binding(v)))
                .filter_map(|(_, url)| Some((url.clone(), Key::parse_reference(&url)?)))
                .filter(|(_, (_, key))| key.id().is_none())
                .collect();
        let rows: Vec<_> = references.values().map(|(table, key)| (&**table, key)).collect();
        let found = find::locate(&self.plan.client, &rows, &self.plan.options).await;
        let mut targets = HashMap::new();
        for (url, found) in references.into_keys().zip(found) {
            match found {
                Ok(found) => _ = targets.insert(url, found.map(|row| row.id)),
                Err(error) if FailureKind::of(&error) == FailureKind::Refused => {}
                Err(error) => return Err(error),
            }
        }
        Ok(targets)
    }

    /// A create never changes a row that exists.
    fn id_is_taken(&self, mut row: PendingRow, likeness: Likeness, name: &str, asked: Instant) {
        // A create that is still running can now only fail, so later rows need not wait for it.
        if let Some(doubt) = &mut row.doubt {
            doubt.until = asked;
        }
        match (likeness, &row.doubt) {
            // It is another's row, or ours as a plug-in has changed it.
            (Likeness::Differs, Some(doubt)) => {
                let cause = doubt.error.clone();
                row.end(Status::Unknown(cause), None);
            }
            (Likeness::Differs, None) => {
                let mut error = row.refusal.take().unwrap_or_else(Error::duplicate_id);
                error.explain(&format!("a row with this id exists, and its `{name}` differs"));
                self.rejected(row, error);
            }
            (_, Some(_)) => self.written(row, None),
            (_, None) => self.written_already(row),
        }
    }

    fn not_written(&self, mut row: PendingRow, asked: Instant, next: &mut Next) {
        if let Some(doubt) = row.doubt.as_mut().filter(|doubt| asked < doubt.until) {
            doubt.checks += 1;
            let left = Duration::from_secs((doubt.until - asked).as_secs() + 1);
            return next.add_after(self.back_off(doubt.checks).min(left), Step::Check, row);
        }
        match row.refusal.take() {
            // The row that has taken the id may be ours, though the query cannot see it.
            Some(refusal) if row.doubt.is_some() && refusal.is_duplicate_id() => {
                row.give_up(&refusal)
            }
            Some(refusal) => self.refused(row, refusal, next),
            None => self.send_again(row, Duration::ZERO, next),
        }
    }

    /// Reads again at `step`, until that has failed for as long as a job waits.
    pub(super) fn read_failed(
        &self,
        mut row: PendingRow,
        step: Step,
        error: &Error,
        next: &mut Next,
    ) {
        let kind = FailureKind::of(error);
        row.failed_reads += u32::from(kind != FailureKind::Busy);
        if kind == FailureKind::Fatal || row.failed_reads > MAX_OUTAGE_WAITS {
            self.plan.stop(error);
            return row.give_up(error);
        }
        if let Some(cause) = self.plan.stopped_by().filter(|_| kind == FailureKind::Busy) {
            return row.give_up(&cause);
        }
        next.add_after(self.back_off(row.failed_reads + 1), step, row);
    }
}

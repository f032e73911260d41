use super::{
    Scope, Store,
    record::{Draft, OperatorSettings, Record, SlotId, Source, transact},
};
use crate::budget::{Millis, REQUESTS, TIME};
use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tower::BoxError;

/// Looks at the budgets in a store, and steers all the workers that share them.
#[derive(Clone)]
pub struct Operator(Arc<dyn Store>);

/// One identity's shared budget at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BudgetStatus {
    /// Whose it is.
    pub scope: Scope,
    /// The slots in use, abandoned ones included.
    pub in_use: usize,
    /// The limit on them. Interactive calls may pass an automatic one.
    pub limit: usize,
    /// Who has set that limit.
    pub limit_source: LimitSource,
    /// What is left of the server's pause.
    pub paused_for: Option<Duration>,
    /// Whether an operator holds it.
    pub is_held: bool,
    /// Whether some worker is strict, so that no slot is taken back.
    pub is_strict: bool,
    /// The longest window that a worker has set.
    pub window: Duration,
    /// The requests in that window.
    pub requests: u64,
    /// The smallest budget for them that a worker has set.
    pub request_budget: Option<u64>,
    /// The time of those requests, as the workers saw it.
    pub execution_time: Duration,
    /// The smallest budget for it that a worker has set.
    pub execution_time_budget: Option<Duration>,
    /// The workers heard from in the last 15 seconds.
    pub workers: Vec<WorkerStatus>,
    /// The slots of calls that were abandoned, or whose worker died.
    pub abandoned: Vec<AbandonedSlot>,
    /// The latest 200 writes whose outcome is unknown, the oldest first.
    pub unconfirmed: Vec<UnconfirmedWrite>,
    /// How many older ones there was no room for.
    pub unconfirmed_dropped: u64,
}

/// Who has set a limit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LimitSource {
    /// An operator.
    Operator,
    /// The worker of this name, whose fixed limit is the smallest.
    Fixed(String),
    /// The worker of this name sizes it, if there is one.
    Automatic(Option<String>),
}

/// A worker that shares a budget.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// Its name.
    pub name: String,
    /// Its slots.
    pub in_flight: usize,
    /// Whether it wants more.
    pub is_waiting: bool,
    /// Its own fixed limit.
    pub limit: Option<usize>,
    /// The time since its last heartbeat.
    pub silent_for: Duration,
}

/// A slot that is kept because its call may still be running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AbandonedSlot {
    /// For [`Operator::resolve`].
    pub id: String,
    /// When it comes free by itself, unless the budget is strict.
    pub free_in: Option<Duration>,
}

/// A write that may or may not have taken effect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UnconfirmedWrite {
    /// For [`Operator::resolve`]. Its slot has the same.
    pub id: String,
    /// Its `x-ms-client-request-id`. For a batch, that of the first request in it.
    pub request_id: Option<String>,
    /// Its [`Operation`](crate::Operation), or else its method.
    pub operation: String,
    /// The requests in it: more than one for a batch, unless its worker died without saying so.
    pub requests: usize,
    /// When it was sent.
    pub sent: SystemTime,
    /// The name of the worker that sent it.
    pub worker: String,
}

impl Operator {
    /// An operator of the budgets in `store`.
    pub fn new(store: impl Store) -> Self {
        Self(Arc::new(store))
    }

    /// Every budget that has been used. Nothing is changed.
    pub async fn status(&self) -> Result<Vec<BudgetStatus>, BoxError> {
        let mut budgets = Vec::new();
        for scope in self.0.scopes().await? {
            let read = transact(&*self.0, scope, |_| ()).await;
            let ((), mut record) = read.map_err(|error| format!("{scope}: {error}"))?;
            record.expire();
            budgets.push(describe(scope, &record));
        }
        budgets.sort_by_key(|budget| budget.scope);
        Ok(budgets)
    }

    /// Stops every worker from sending as this identity, until [`release`](Self::release).
    pub async fn hold(&self, scope: Scope) -> Result<(), BoxError> {
        self.order(scope, |orders| orders.is_held = true).await
    }

    /// Lifts a hold. A pause that the server has asked for stays.
    pub async fn release(&self, scope: Scope) -> Result<(), BoxError> {
        self.order(scope, |orders| orders.is_held = false).await
    }

    /// Sets the limit over the workers' own, or with `None` gives it back to them.
    pub async fn resize(&self, scope: Scope, limit: Option<usize>) -> Result<(), BoxError> {
        self.order(scope, move |orders| orders.limit = limit).await
    }

    /// Takes an unconfirmed write off the list and frees an abandoned slot, whichever have this id.
    /// Returns whether there was either.
    pub async fn resolve(&self, scope: Scope, id: &str) -> Result<bool, BoxError> {
        let id = id.to_owned();
        let resolve = move |draft: &mut Draft| {
            draft.record.expire();
            draft.record.resolve(|slot| name(slot) == id)
        };
        Ok(transact(&*self.0, scope, resolve).await?.0)
    }

    async fn order(
        &self,
        scope: Scope,
        give: impl Fn(&mut OperatorSettings) + Send + 'static,
    ) -> Result<(), BoxError> {
        let change = move |draft: &mut Draft| {
            give(&mut draft.record.orders);
            draft.record.orders.at = draft.record.now;
        };
        transact(&*self.0, scope, change).await.map(drop)
    }
}

fn name((worker, slot): SlotId) -> String {
    format!("{worker:016x}-{slot}")
}

fn describe(scope: Scope, record: &Record) -> BudgetStatus {
    let time_to = |at: Millis| Duration::from_millis(at.saturating_sub(record.now));
    let ([_, limit, _], source) = record.limits();
    let (spent, terms) = (record.account.spent.total(), record.terms());
    let workers = record.workers.iter().map(|worker| WorkerStatus {
        name: worker.settings.name.clone(),
        in_flight: worker.slots.len(),
        is_waiting: worker.waiting != [None; _],
        limit: worker.settings.limit,
        silent_for: Duration::from_millis(record.now.saturating_sub(worker.seen)),
    });
    let abandoned = (record.orphans.iter())
        .map(|orphan| AbandonedSlot { id: name(orphan.slot), free_in: orphan.until.map(time_to) });
    let unconfirmed = record.unconfirmed.iter().map(|entry| UnconfirmedWrite {
        id: name(entry.slot),
        request_id: entry.write.request_id.clone(),
        operation: entry.write.operation.clone(),
        requests: entry.write.requests.into(),
        sent: SystemTime::UNIX_EPOCH + Duration::from_millis(entry.write.sent),
        worker: entry.worker.clone(),
    });
    BudgetStatus {
        scope,
        in_use: record.in_use(),
        limit,
        limit_source: match source {
            Source::Operator => LimitSource::Operator,
            Source::Fixed(worker) => LimitSource::Fixed(worker.settings.name.clone()),
            Source::Automatic(leader) => {
                LimitSource::Automatic(leader.map(|w| w.settings.name.clone()))
            }
        },
        paused_for: Some(time_to(record.paused_until)).filter(|left| !left.is_zero()),
        is_held: record.orders.is_held,
        is_strict: record.is_strict(),
        window: Duration::from_millis(terms.window),
        requests: spent[REQUESTS],
        request_budget: terms.caps[REQUESTS],
        execution_time: Duration::from_millis(spent[TIME]),
        execution_time_budget: terms.caps[TIME].map(Duration::from_millis),
        workers: workers.collect(),
        abandoned: abandoned.collect(),
        unconfirmed: unconfirmed.collect(),
        unconfirmed_dropped: record.unconfirmed_dropped,
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").finish_non_exhaustive()
    }
}

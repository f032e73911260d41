//! Exchanges with the store. Each scope has one at a time, which carries all that has piled up.

use super::{
    Handle, Worker,
    link::{Call, Grant, Heard},
    sizing::outlook,
};
use crate::{
    Priority,
    admission::{DEFAULT_RUN_ON, GateContext, Shared, State},
    budget::millis,
    shared::{
        Scope, Store,
        record::{Draft, End, Record, Report, STORE_TIMEOUT, Settings, View, transact},
    },
};
use std::{sync::Arc, time::Duration};
use tokio::{runtime, time::Instant};
use tower::BoxError;

/// Working out the hold takes a sort, so it is done this often.
const HOLD_REFRESH: Duration = Duration::from_secs(1);

/// How long the task of an exchange may take to be polled.
const TO_START: Duration = Duration::from_millis(250);

impl Worker {
    /// Starts the exchanges that are due, and sets the alarm for the next.
    pub(super) fn schedule(&mut self, handle: &Handle, cx: &mut GateContext) {
        for (&scope, link) in &mut self.links {
            // An exchange may be on a runtime that has stopped running, so each has a deadline.
            match link.exchange.map(|(_, deadline)| deadline).or_else(|| link.due(cx.now)) {
                Some(at) if cx.now < at => cx.wake_at(at),
                Some(_) => {
                    let Some(pool) = cx.shared.upgrade() else { return };
                    self.exchanges += 1;
                    link.exchange = Some((self.exchanges, cx.now + TO_START));
                    cx.wake_at(cx.now + TO_START);
                    let (worker, number) = (handle.clone(), self.exchanges);
                    let exchange =
                        Exchange { worker, pool, scope, number, sent: None, result: None };
                    cx.effects.tasks.push(Box::pin(exchange.run(self.settings.store.clone())));
                }
                None => link.go_idle(),
            }
            cx.effects.needs_timer |= link.exchange.is_some();
        }
    }

    fn report(&mut self, scope: Scope, number: u64, state: &State) -> Option<Report> {
        let now = state.cx.now;
        let exchange =
            self.links.get_mut(&scope)?.exchange.as_mut().filter(|(own, _)| *own == number)?;
        exchange.1 = now + STORE_TIMEOUT + TO_START;
        let has_orphans = self.links.get(&scope)?.ended.iter().any(|end| end.charge.runs_on);
        let fresh = self.sizing.hold.filter(|&(_, at)| !has_orphans && now < at + HOLD_REFRESH);
        self.sizing.hold = fresh.or_else(|| Some((state.run_on()?, now)));
        let hold = self.sizing.hold.map_or(DEFAULT_RUN_ON, |(hold, _)| hold);
        let budget = self.settings.budget;
        let settings = Settings {
            name: self.settings.name.clone(),
            joined: self.joined,
            limit: self.settings.concurrency,
            caps: budget.caps(),
            window: millis(budget.window),
            is_strict: self.settings.is_strict,
            hold: millis(hold),
            load: self.sizing.own_load(&self.links, now),
            suggested_limits: self.sizing.suggest_limits(&self.links, scope, &state.cx),
        };
        let outlook = outlook(&self.links, scope, now);
        let link = self.links.get_mut(&scope)?;
        link.is_outdated = false;
        let asks = link.calls.values().filter_map(|call| match call {
            Call::Asking { slot, .. } => Some(slot.clone()),
            _ => None,
        });
        Some(Report {
            was_cut_off: link.failure.is_some(),
            worker: self.id,
            settings,
            held: link.grants().map(|grant| grant.slot.clone()).collect(),
            ended: link.ended.clone(),
            asks: asks.collect(),
            // A worker that cannot hear the store must not hold a turn.
            wants: link.wants.map(|wants| wants && link.failure.is_none()),
            last_request: state.cx.last_request,
            pause: link.pause.filter(|&(_, is_told)| !is_told).map(|(until, _)| until),
            outlook,
            copy: link.heard.as_ref().map(|heard| (heard.record.clone(), heard.asked)),
        })
    }

    /// Returns whether the prospects of waiting requests have changed for the worse.
    fn hear(
        &mut self,
        scope: Scope,
        report: &Report,
        heard: Heard,
        cx: &mut GateContext,
    ) -> Option<bool> {
        let own = heard.record.workers.iter().find(|worker| worker.id == self.id)?;
        self.joined = own.settings.joined;
        let link = self.links.get_mut(&scope)?;
        if link.failure.take().is_some() {
            tracing::info!("the shared budget's store is back");
        }
        link.ended.drain(..report.ended.len());
        link.pause =
            link.pause.map(|(until, is_told)| (until, is_told || report.pause == Some(until)));
        let told_before =
            std::mem::replace(&mut link.told_wants, own.waiting.map(|since| since.is_some()));
        link.wants = [false; _];
        if !link.has_news() {
            link.listeners.clear();
        }
        let last =
            link.heard.as_ref().map(|last| (last.record.paused_until, last.view.room.map(|r| r.1)));
        let is_refused_anew = |priority: usize| {
            link.told_wants[priority] && !told_before[priority] && heard.view.room[priority].0 == 0
        };
        let is_news = last != Some((heard.record.paused_until, heard.view.room.map(|r| r.1)))
            || (0..Priority::ALL.len()).any(is_refused_anew);
        let known = link.heard.as_ref().map_or(0, |last| last.record.serial);
        self.sizing.observe(scope, &heard, known, cx.now);

        let (spent_before, in_use_before) =
            (heard.record.account.spent.total(), heard.record.in_use());
        for ask in &report.asks {
            let slot = own.slots.iter().find(|slot| slot.id == ask.id).cloned();
            let grant =
                slot.map(|slot| Grant { slot, asked: heard.asked, spent_before, in_use_before });
            match link.calls.get_mut(&ask.id) {
                Some(call) => cx
                    .effects
                    .wakers
                    .extend(call.answer(grant.map_or(Call::Refused, Call::Granted))),
                // Its caller has left. The next report gives the slot back, by leaving it out.
                None => link.is_outdated |= grant.is_some(),
            }
        }
        link.heard = Some(heard);
        Some(is_news)
    }
}

/// Reports when it is dropped, so that nothing can leave the scope waiting.
struct Exchange {
    worker: Handle,
    pool: Arc<Shared>,
    scope: Scope,
    number: u64,
    sent: Option<(Arc<Report>, Instant)>,
    result: Option<Result<(View, Record), BoxError>>,
}

impl Exchange {
    async fn run(mut self, store: Arc<dyn Store>) {
        let report =
            self.pool.with(|state| self.worker.lock().report(self.scope, self.number, state));
        let Some(report) = report.map(Arc::new) else { return };
        self.sent = Some((report.clone(), Instant::now()));
        // The store may run this on a thread of its own, where tokio's clock must still hold.
        let runtime = runtime::Handle::current();
        let exchange = move |draft: &mut Draft| {
            let _entered = runtime.enter();
            draft.exchange(&report, Instant::now())
        };
        self.result = Some(transact(&*store, self.scope, exchange).await);
    }

    /// Returns whether waiting requests need another look.
    fn conclude(&mut self, cx: &mut GateContext) -> Option<bool> {
        let mut worker = self.worker.lock();
        let link = worker.links.get_mut(&self.scope)?;
        if link.exchange.take_if(|(number, _)| *number == self.number).is_none() {
            // Another has taken over, and this one may have written old news after it.
            link.is_outdated |= self.sent.is_some();
            return None;
        }
        match self.result.take().unwrap_or_else(|| Err("the task that used it was stopped".into()))
        {
            Ok((view, record)) => {
                let (report, asked) = self.sent.take()?;
                let limit = record.limits().0[Priority::Normal as usize];
                worker.hear(
                    self.scope,
                    &report,
                    Heard { record: Arc::new(record), view, limit, asked, at: cx.now },
                    cx,
                )
            }
            Err(error) => {
                let cause: Arc<str> =
                    format!("the shared budget's store cannot be used: {error}").into();
                let asks = self.sent.iter().flat_map(|(report, _)| &report.asks);
                link.ended.extend(asks.cloned().map(End::unused));
                let is_news = link.fail(cause.clone(), cx.now, &mut cx.effects.wakers);
                if is_news && self.sent.is_some() {
                    tracing::warn!(%cause, "nothing is admitted");
                }
                Some(is_news)
            }
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.pool.clone().with(|state| {
            match self.conclude(&mut state.cx) {
                Some(true) => state.reconsider(),
                _ => state.dispatch(),
            }
            state.cx.effects.has_changed |= state.cx.is_shut_down;
            self.worker.lock().schedule(&self.worker, &mut state.cx);
        });
    }
}

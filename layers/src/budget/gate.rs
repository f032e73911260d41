//! Keeps an account for each identity of a pool, in memory.

use super::{
    Account, Amounts, Budget, ByPriority, Charge, Demand, Millis, Outlook, Terms, WINDOW, millis,
};
use crate::{
    Priority,
    admission::{PerIdentity, Serial, SlotUse},
    classify::Verdict,
    clock::after,
    gate::{
        Attempt, AttemptOutcome, Closed, Gate, GateContext, IdentityId, IdentityView, Report,
        Severity,
    },
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

const BUCKETS: u64 = 600;

/// An identity that has been found open within this time can take requests now.
const LATELY: Millis = 10_000;

/// Dataverse's own limits hold for five minutes, so a longer budget of the user's is kept beside
/// one that learns those.
pub(super) struct BudgetGate(Vec<Window>);

struct Window {
    budget: Budget,
    /// The zero of the accounts' clock.
    began: Instant,
    identities: PerIdentity<Spender>,
}

#[derive(Default)]
struct Spender {
    account: Account,
    in_flight: ByPriority<usize>,
    /// What had been spent when each call in flight was admitted.
    spent_before: BTreeMap<Serial, Amounts>,
    /// When it was last seen in service, and whether it was then working.
    last_seen: Option<(Millis, bool)>,
}

impl BudgetGate {
    pub(super) fn new(budget: Budget) -> Self {
        let learned = (budget.window > WINDOW).then(Budget::learned);
        let new = |budget| Window { budget, began: Instant::now(), identities: PerIdentity::new() };
        Self([budget].into_iter().chain(learned).map(new).collect())
    }
}

impl Gate for BudgetGate {
    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        // The window that learns comes last, as its answer may be only a preference.
        self.0.iter_mut().try_for_each(|window| window.check(identity, priority, cx))
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        for window in &mut self.0 {
            let (spender, _) = window.spender(attempt.identity, attempt.admitted);
            spender.in_flight[attempt.priority as usize] += 1;
            spender.spent_before.insert(attempt.serial, spender.account.spent.total());
        }
    }

    fn on_finish(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, cx: &mut GateContext) {
        for window in &mut self.0 {
            let (spender, terms) = window.spender(attempt.identity, cx.now());
            let Some(spent_before) = spender.spent_before.remove(&attempt.serial) else { continue };
            spender.in_flight[attempt.priority as usize] -= 1;
            spender.account.charge(&Charge::of(attempt, outcome, spent_before), &terms);
            if let Some(verdict) = outcome.verdict {
                spender.last_seen = Some((terms.now, verdict == Verdict::Answered));
            }
        }
    }

    fn on_report(&mut self, id: IdentityId, report: Report, _: &mut GateContext) {
        for window in self.0.iter_mut().filter(|_| report == Report::Replaced) {
            window.identities.remove(id);
        }
    }
}

impl Window {
    /// The identity's account, brought up to the present.
    fn spender(&mut self, id: IdentityId, now: Instant) -> (&mut Spender, Terms) {
        let window = millis(self.budget.window);
        let now = millis(now - self.began);
        let terms = Terms { now, window, grain: window / BUCKETS, caps: self.budget.caps() };
        let spender = self.identities.get_or_insert_with(id, Spender::default);
        spender.account.expire(&terms);
        (spender, terms)
    }

    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &GateContext,
    ) -> Result<(), Closed> {
        let (id, learns) = (identity.id(), self.budget.window <= WINDOW);
        let (spender, terms) = self.spender(id, cx.now());
        spender.last_seen = Some((terms.now, identity.is_working(cx.now())));
        let demand =
            Demand { priority, most_urgent: cx.most_urgent(), in_flight: spender.in_flight };
        let Some(Spender { account, .. }) = self.identities.get(id) else { return Ok(()) };
        let fits_limits =
            || account.room_in_limits(&demand, &terms, || self.outlook(id, &terms)) > 0;
        if account.room_in_caps(&demand, &terms) > 0 && (!learns || fits_limits()) {
            let is_exploring =
                learns && account.is_exploring(&demand, &terms, || self.outlook(id, &terms));
            return if is_exploring { Err(Closed::last_resort()) } else { Ok(()) };
        }

        let reason = "every usable identity has spent its budget";
        let closed = Closed::new(Severity::OverBudget, reason).may_fail_open();
        let instant = |at: Millis| after(self.began, Duration::from_millis(at));
        let next_look = (terms.now + 1).next_multiple_of(terms.grain);
        Err(match account.refills_at(&terms) {
            Some(at) => closed.until(instant(at)),
            // A long budget may keep its reserve for hours, which is no lack of progress.
            None if !learns && demand.in_flight == [0; _] => closed.until(instant(next_look)),
            None => closed.recheck_at(instant(next_look)),
        })
    }

    fn outlook(&self, own: IdentityId, terms: &Terms) -> Outlook {
        let in_use = self.identities.iter().filter_map(|(id, spender)| {
            let (at, was_open) =
                spender.last_seen.filter(|(at, _)| terms.now < at + terms.window)?;
            Some((id, &spender.account, was_open && terms.now < at + LATELY))
        });
        Outlook::of(own, in_use)
    }
}

impl Charge {
    pub(crate) fn of(attempt: &Attempt, outcome: &AttemptOutcome, spent_before: Amounts) -> Self {
        Self {
            priority: attempt.priority,
            verdict: outcome.verdict,
            may_have_run: outcome.may_have_run(),
            runs_on: outcome.slot_use == SlotUse::Abandoned,
            took: millis(outcome.latency),
            signals: outcome.signals,
            spent_before,
        }
    }
}

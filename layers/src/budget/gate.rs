use super::{
    Budget,
    account::Account,
    ledger::{Ledger, REQUESTS, SECONDS, Spend, sum},
    rules::{DOCUMENTED, MEMORY_WINDOWS, WINDOW, reserve},
};
use crate::{
    Priority,
    admission::PerIdentity,
    classify::{ThrottleKind, Verdict},
    clock::smooth,
    gate::{
        Attempt, AttemptOutcome, Closed, Gate, GateContext, IdentityId, IdentityView, Report,
        Severity,
    },
};
use std::time::Duration;
use tokio::time::Instant;

/// Dataverse's own limits hold for five minutes, so a longer budget of the user's is kept beside
/// one that learns those.
pub(super) struct BudgetGate(Vec<Window>);

struct Window {
    window: Duration,
    /// It learns the server's limits, beside keeping the user's.
    learns: bool,
    /// What the user has set; infinite where nothing is.
    caps: Spend,
    accounts: PerIdentity<Account>,
    /// Smoothed latencies in seconds, of interactive calls and of the others.
    interactive_cost: Option<f64>,
    other_cost: Option<f64>,
    /// The best evidence of what one identity can spend in this environment.
    proven: Spend,
    /// When a refusal last set `proven`.
    lowered: [Option<Instant>; 2],
    interactive: Option<InteractiveTraffic>,
    /// The identity that may go without a reserve, and when it last asked to.
    explorer: Option<(IdentityId, Instant)>,
}

struct InteractiveTraffic {
    since: Instant,
    latest: Instant,
    spent: Ledger,
}

/// An identity's spending in the window, and the expected cost of its calls in flight.
struct Spending {
    spent: Spend,
    reserved: Spend,
    /// The sum of the two, for calls that are not interactive.
    other: Spend,
}

impl BudgetGate {
    pub(super) fn new(budget: Budget) -> Self {
        let learned = (budget.window > WINDOW).then(Budget::learned);
        Self([budget].into_iter().chain(learned).map(Window::new).collect())
    }
}

impl Gate for BudgetGate {
    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        self.0.iter_mut().try_for_each(|window| window.check(identity, priority, cx.now()))
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        for window in &mut self.0 {
            window.on_admit(attempt);
        }
    }

    fn on_finish(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, cx: &mut GateContext) {
        for window in &mut self.0 {
            window.charge(attempt, outcome, cx.now());
            if window.learns {
                window.learn(attempt, outcome, cx.now());
            }
        }
    }

    fn on_report(&mut self, id: IdentityId, report: Report, _: &mut GateContext) {
        for window in self.0.iter_mut().filter(|_| report == Report::Replaced) {
            window.accounts.remove(id);
            window.explorer.take_if(|(explorer, _)| *explorer == id);
        }
    }
}

impl Window {
    fn new(budget: Budget) -> Self {
        let mut caps = [f64::INFINITY; 2];
        caps[REQUESTS] = budget.requests.map_or(f64::INFINITY, |requests| requests as f64);
        caps[SECONDS] = budget.execution_time.map_or(f64::INFINITY, |time| time.as_secs_f64());
        Self {
            learns: budget.window <= WINDOW,
            window: budget.window,
            caps,
            accounts: PerIdentity::new(),
            interactive_cost: None,
            other_cost: None,
            proven: DOCUMENTED,
            lowered: [None; 2],
            interactive: None,
            explorer: None,
        }
    }

    fn account(&mut self, id: IdentityId) -> &mut Account {
        self.accounts.get_or_insert_with(id, || Account::new(self.window))
    }

    fn spending(&mut self, id: IdentityId, now: Instant) -> Spending {
        let (interactive_cost, other_cost) = (self.interactive_cost, self.other_cost);
        let expected =
            |calls: usize, cost: Option<f64>| [calls as f64, calls as f64 * cost.unwrap_or(1.0)];
        let account = self.account(id);
        let (spent, reserved) =
            (account.other.total(now), expected(account.other_in_flight, other_cost));
        Spending {
            spent: sum(spent, account.interactive.total(now)),
            reserved: sum(reserved, expected(account.interactive_in_flight, interactive_cost)),
            other: sum(spent, reserved),
        }
    }

    fn admits(&mut self, id: IdentityId, priority: Priority, now: Instant) -> bool {
        let window = self.window;
        self.interactive.take_if(|interactive| interactive.latest + window <= now);
        if priority == Priority::Interactive {
            let new = || InteractiveTraffic { since: now, latest: now, spent: Ledger::new(window) };
            self.interactive.get_or_insert_with(new).latest = now;
        }
        let spending = self.spending(id, now);
        let Spending { spent, reserved, .. } = spending;
        if [REQUESTS, SECONDS]
            .iter()
            .any(|&which| spent[which] + reserved[which] >= self.caps[which])
        {
            return false;
        }
        if priority == Priority::Interactive {
            return true;
        }
        self.forget_old_observed_limits(id, now);
        let mut observed_limits = self.account(id).observed_limits.into_iter().enumerate();
        observed_limits.all(|(which, observed)| {
            observed.is_none_or(|l| l.allows(spent[which], reserved[which], window, now))
        }) && self.spares_reserve(id, &spending, now)
    }

    /// Work that is held just under a level never tests it, so an observed limit must not last.
    fn forget_old_observed_limits(&mut self, id: IdentityId, now: Instant) {
        let memory = MEMORY_WINDOWS * self.window;
        let is_old = |at: Instant| at + memory <= now;
        for which in [REQUESTS, SECONDS] {
            self.account(id).observed_limits[which].take_if(|observed| is_old(observed.at));
            if self.lowered[which].take_if(|at| is_old(*at)).is_some() {
                self.proven[which] = self.proven[which].max(DOCUMENTED[which]);
            }
        }
    }

    fn spares_reserve(&mut self, id: IdentityId, spending: &Spending, now: Instant) -> bool {
        let Some(interactive) = &mut self.interactive else { return true };
        // Interactive traffic may all land on the identities that are not exploring.
        let in_use = |(_, account): &(_, &Account)| {
            account.last_open.is_some_and(|at| now < at + self.window)
        };
        let keepers = self.accounts.iter().filter(in_use).count().saturating_sub(1).max(1) as f64;
        let seen_for = (now - interactive.since).div_duration_f64(self.window).clamp(0.1, 1.0);
        let demand = interactive.spent.total(now).map(|spent| spent / seen_for / keepers);
        let leaves_reserve = |which: usize, budget: f64| {
            budget.is_infinite() || spending.other[which] < budget - reserve(budget, demand[which])
        };
        if ![REQUESTS, SECONDS].iter().all(|&which| leaves_reserve(which, self.caps[which])) {
            return false;
        }

        if !self.learns {
            return true;
        }

        let (window, proven, caps) = (self.window, self.proven, self.caps);
        let account = self.account(id);
        let keeps = [REQUESTS, SECONDS].iter().all(|&which| {
            let assumed = if caps[which].is_finite() { caps[which] } else { proven[which] };
            let own = account.observed_limits[which];
            leaves_reserve(which, own.map_or(assumed, |observed| observed.level.min(assumed)))
        });
        let is_warned = account.next_slowed_call(window).is_some_and(|at| now < at);
        (keeps && !is_warned) || self.may_explore(id, now)
    }

    fn may_explore(&mut self, id: IdentityId, now: Instant) -> bool {
        let window = self.window;
        let is_taken =
            self.explorer.is_some_and(|(other, asked)| other != id && now < asked + 2 * window);
        let is_serving =
            |account: &Account| account.last_open.is_some_and(|at| now < at + window / 30);
        let may = !is_taken
            && self.accounts.iter().any(|(other, account)| other != id && is_serving(account));
        if may {
            self.explorer = Some((id, now));
        }
        may
    }

    /// The next time at which the passing of time alone may change the answer.
    fn next_change(&mut self, id: IdentityId, now: Instant) -> Option<Instant> {
        let (window, interactive) =
            (self.window, self.interactive.as_ref().map(|interactive| interactive.latest));
        let account = self.account(id);
        let rests = account.observed_limits.map(|observed| observed?.rests_until(window));
        let others = [
            account.interactive.next_expiry(),
            account.other.next_expiry(),
            account.next_slowed_call(window),
            interactive.map(|latest| latest + window),
        ];
        rests.into_iter().chain(others).flatten().filter(|&at| at > now).min()
    }

    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        now: Instant,
    ) -> Result<(), Closed> {
        let id = identity.id();
        self.account(id).last_open =
            identity.pause_end().is_none_or(|end| end <= now).then_some(now);
        if self.admits(id, priority, now) {
            return Ok(());
        }
        let reason = "every usable identity has spent its budget";
        let closed = Closed::new(Severity::OverBudget, reason).may_fail_open();
        let Some(at) = self.next_change(id, now) else { return Err(closed) };
        // Only a budget that was set, and is spent, is certain to stay closed. A long one may also
        // keep its reserve for hours, which is no lack of progress.
        let spent = self.spending(id, now).spent;
        let is_spent = spent.iter().zip(self.caps).any(|(&spent, cap)| spent >= cap);
        let is_certain = is_spent || !self.learns && self.account(id).other_in_flight == 0;
        Err(if is_certain { closed.until(at) } else { closed.recheck_at(at) })
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        let account = self.account(attempt.identity);
        if attempt.priority == Priority::Interactive {
            account.interactive_in_flight += 1;
        } else {
            account.other_in_flight += 1;
            account.last_other = Some(attempt.admitted);
        }
    }

    fn charge(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, now: Instant) {
        let (id, is_interactive) = (attempt.identity, attempt.priority == Priority::Interactive);
        let cost = if is_interactive { &mut self.interactive_cost } else { &mut self.other_cost };
        let mut seconds = outcome.latency.as_secs_f64();
        match outcome.verdict {
            Some(Verdict::Answered) => smooth(cost, seconds),
            // An abandoned call runs on.
            None => seconds = seconds.max(cost.unwrap_or(0.0)),
            Some(_) => {}
        }
        let spend = [1.0, seconds];
        if let Some(interactive) =
            self.interactive.as_mut().filter(|_| is_interactive && outcome.may_have_run())
        {
            interactive.spent.add(spend, now);
        }
        let account = self.account(id);
        let (ledger, in_flight) = if is_interactive {
            (&mut account.interactive, &mut account.interactive_in_flight)
        } else {
            (&mut account.other, &mut account.other_in_flight)
        };
        *in_flight -= 1;
        if outcome.may_have_run() {
            ledger.add(spend, now);
        }
    }

    fn learn(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, now: Instant) {
        let id = attempt.identity;
        let spent = self.spending(id, now).spent;
        match outcome.verdict {
            Some(Verdict::Answered) => {
                let proven = self.proven;
                let account = self.account(id);
                account.answered(spent, outcome.signals);
                if spent.iter().zip(proven).any(|(&spent, proven)| spent > proven) {
                    // The server checks on arrival, so only what was spent by then is proven.
                    let later = sum(
                        account.interactive.since(attempt.admitted),
                        account.other.since(attempt.admitted),
                    );
                    self.proven = [REQUESTS, SECONDS]
                        .map(|which| proven[which].max(spent[which] - later[which]));
                }
            }
            Some(Verdict::Throttled(throttle)) => {
                let which = match throttle.kind {
                    ThrottleKind::Requests => REQUESTS,
                    ThrottleKind::ExecutionTime => SECONDS,
                    ThrottleKind::Operation => return,
                    _ => return self.account(id).last_open = None,
                };
                if let Some(level) =
                    self.account(id).refused(which, spent[which], attempt.admitted, now)
                {
                    (self.proven[which], self.lowered[which]) = (level, Some(now));
                }
            }
            _ => {}
        }
    }
}

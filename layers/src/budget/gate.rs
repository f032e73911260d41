use super::{
    Budget,
    account::Account,
    ledger::{Ledger, REQUESTS, SECONDS, Spend, sum},
    lore::{DOCUMENTED, LESSON_WINDOWS, RESERVE},
};
use crate::{
    Priority,
    admission::{Attempt, Closed, Cx, Fate, Gate, Reason, Report},
    classify::{ThrottleKind, Verdict},
    clock::smooth,
    pool::{Identity, IdentityId, PerIdentity},
};
use std::time::Duration;
use tokio::time::Instant;

pub(super) struct BudgetGate {
    window: Duration,
    /// What the user has set; infinite where nothing is.
    caps: Spend,
    accounts: PerIdentity<Account>,
    /// Smoothed latencies in seconds, of interactive calls and of the others.
    live_cost: Option<f64>,
    other_cost: Option<f64>,
    /// The best evidence of what one identity can spend in this environment.
    proven: Spend,
    /// When a refusal last set that.
    lowered: [Option<Instant>; 2],
    live: Option<LiveTraffic>,
    /// The identity that may go without a reserve, and when it last asked to.
    explorer: Option<(IdentityId, Instant)>,
}

struct LiveTraffic {
    since: Instant,
    latest: Instant,
    spent: Ledger,
}

/// An identity's spending in the window, and the expected cost of its calls in flight.
struct Standing {
    spent: Spend,
    reserved: Spend,
    /// Both of those, for calls that are not interactive.
    other: Spend,
}

impl BudgetGate {
    pub(super) fn new(budget: Budget) -> Self {
        let mut caps = [f64::INFINITY; 2];
        budget.requests.inspect(|&requests| caps[REQUESTS] = requests as f64);
        budget.execution_time.inspect(|time| caps[SECONDS] = time.as_secs_f64());
        Self {
            window: budget.window,
            caps,
            accounts: PerIdentity::new(),
            live_cost: None,
            other_cost: None,
            proven: DOCUMENTED,
            lowered: [None; 2],
            live: None,
            explorer: None,
        }
    }

    fn account(&mut self, id: IdentityId) -> &mut Account {
        self.accounts.get_or_insert_with(id, || Account::new(self.window))
    }

    fn standing(&mut self, id: IdentityId, now: Instant) -> Standing {
        let (live_cost, other_cost) = (self.live_cost, self.other_cost);
        let expected =
            |calls: usize, cost: Option<f64>| [calls as f64, calls as f64 * cost.unwrap_or(1.0)];
        let account = self.account(id);
        let (spent, reserved) =
            (account.other.total(now), expected(account.other_in_flight, other_cost));
        Standing {
            spent: sum(spent, account.live.total(now)),
            reserved: sum(reserved, expected(account.live_in_flight, live_cost)),
            other: sum(spent, reserved),
        }
    }

    fn admits(&mut self, id: IdentityId, priority: Priority, now: Instant) -> bool {
        let window = self.window;
        self.live.take_if(|live| live.latest + window <= now);
        if priority == Priority::Interactive {
            let new = || LiveTraffic { since: now, latest: now, spent: Ledger::new(window) };
            self.live.get_or_insert_with(new).latest = now;
        }
        let standing = self.standing(id, now);
        let Standing { spent, reserved, .. } = standing;
        if [REQUESTS, SECONDS]
            .iter()
            .any(|&which| spent[which] + reserved[which] >= self.caps[which])
        {
            return false;
        }
        if priority == Priority::Interactive {
            return true;
        }
        self.forget_old_lessons(id, now);
        let mut lessons = self.account(id).lessons.into_iter().enumerate();
        lessons.all(|(which, lesson)| {
            lesson.is_none_or(|l| l.allows(spent[which], reserved[which], window, now))
        }) && self.spares_reserve(id, &standing, now)
    }

    /// Work that is held just under a level never tests it, so a lesson must not last.
    fn forget_old_lessons(&mut self, id: IdentityId, now: Instant) {
        let memory = LESSON_WINDOWS * self.window;
        let is_old = |at: Instant| at + memory <= now;
        for which in [REQUESTS, SECONDS] {
            self.account(id).lessons[which].take_if(|lesson| is_old(lesson.at));
            if self.lowered[which].take_if(|at| is_old(*at)).is_some() {
                self.proven[which] = self.proven[which].max(DOCUMENTED[which]);
            }
        }
    }

    fn spares_reserve(&mut self, id: IdentityId, standing: &Standing, now: Instant) -> bool {
        let Some(live) = &mut self.live else { return true };
        // Live traffic may all land on the identities that are not exploring.
        let in_use = |(_, account): &(_, &Account)| {
            account.last_open.is_some_and(|at| now < at + self.window)
        };
        let keepers = self.accounts.iter().filter(in_use).count().saturating_sub(1).max(1) as f64;
        let seen_for = (now - live.since).div_duration_f64(self.window).clamp(0.1, 1.0);
        let demand = live.spent.total(now).map(|spent| 1.5 * spent / seen_for / keepers);
        let leaves_reserve = |which: usize, budget: f64| {
            let reserve = demand[which].clamp(budget * RESERVE.0, budget * RESERVE.1);
            budget.is_infinite() || standing.other[which] < budget - reserve
        };
        if ![REQUESTS, SECONDS].iter().all(|&which| leaves_reserve(which, self.caps[which])) {
            return false;
        }

        let (window, proven, caps) = (self.window, self.proven, self.caps);
        let account = self.account(id);
        let keeps = [REQUESTS, SECONDS].iter().all(|&which| {
            let assumed = if caps[which].is_finite() { caps[which] } else { proven[which] };
            let own = account.lessons[which];
            leaves_reserve(which, own.map_or(assumed, |lesson| lesson.level.min(assumed)))
        });
        let is_warned = account.next_trickle(window).is_some_and(|at| now < at);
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
        let (window, live) = (self.window, self.live.as_ref().map(|live| live.latest));
        let account = self.account(id);
        let rests = account.lessons.map(|lesson| lesson?.rests_until(window));
        let others = [
            account.live.next_expiry(),
            account.other.next_expiry(),
            account.next_trickle(window),
            live.map(|latest| latest + window),
        ];
        rests.into_iter().chain(others).flatten().filter(|&at| at > now).min()
    }
}

impl Gate for BudgetGate {
    fn poll(
        &mut self,
        identity: &mut Identity,
        priority: Priority,
        cx: &mut Cx,
    ) -> Result<(), Closed> {
        self.account(identity.id).last_open =
            identity.pause_end().is_none_or(|end| end <= cx.now).then_some(cx.now);
        if self.admits(identity.id, priority, cx.now) {
            return Ok(());
        }
        let Some(at) = self.next_change(identity.id, cx.now) else {
            return Err(Closed::because(Reason::OverBudget));
        };
        // Only a budget that was set, and is spent, is certain to stay closed.
        let spent = self.standing(identity.id, cx.now).spent;
        let is_spent = spent.iter().zip(self.caps).any(|(&spent, cap)| spent >= cap);
        let closed = Closed::until(Reason::OverBudget, at);
        Err(if is_spent { closed } else { closed.or_sooner() })
    }

    fn take(&mut self, identity: &Identity, attempt: &mut Attempt) {
        let account = self.account(identity.id);
        if attempt.priority == Priority::Interactive {
            account.live_in_flight += 1;
        } else {
            account.other_in_flight += 1;
            account.last_other = Some(attempt.admitted);
        }
    }

    fn settle(&mut self, identity: &mut Identity, attempt: &Attempt, fate: Fate, cx: &mut Cx) {
        let (id, now, is_live) = (identity.id, cx.now, attempt.priority == Priority::Interactive);
        let cost = if is_live { &mut self.live_cost } else { &mut self.other_cost };
        let mut seconds = fate.latency.as_secs_f64();
        match fate.verdict {
            Some(Verdict::Answered) => smooth(cost, seconds),
            // An abandoned call runs on.
            None => seconds = seconds.max(cost.unwrap_or(0.0)),
            Some(_) => {}
        }
        let spend = [1.0, seconds];
        if let Some(live) = self.live.as_mut().filter(|_| is_live && fate.may_have_run) {
            live.spent.add(spend, now);
        }
        let account = self.account(id);
        let (ledger, in_flight) = match is_live {
            true => (&mut account.live, &mut account.live_in_flight),
            false => (&mut account.other, &mut account.other_in_flight),
        };
        *in_flight -= 1;
        if fate.may_have_run {
            ledger.add(spend, now);
        }

        let spent = self.standing(id, now).spent;
        match fate.verdict {
            Some(Verdict::Answered) => {
                let proven = self.proven;
                let account = self.account(id);
                account.answered(spent, identity.signals);
                if spent.iter().zip(proven).any(|(&spent, proven)| spent > proven) {
                    // The server checks on arrival, so only what was spent by then is proven.
                    let later = sum(
                        account.live.since(attempt.admitted),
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

    fn report(&mut self, id: IdentityId, report: Report, _: &mut Cx) {
        if report == Report::Replaced {
            self.accounts.forget(id);
            self.explorer.take_if(|(explorer, _)| *explorer == id);
        }
    }
}

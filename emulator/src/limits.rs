//! The service protection model. It takes the time as an argument and does no I/O.

use crate::{BudgetHeaders, Profile};
use std::{collections::VecDeque, time::Duration};
use tokio::time::Instant;

const SECOND: Duration = Duration::from_secs(1);
const HEADER_LAG: Duration = Duration::from_secs(30);

/// One of the three service protection limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Requests per window: `0x80072322`.
    Requests,
    /// Execution time per window: `0x80072321`.
    ExecutionTime,
    /// Requests in flight: `0x80072326`.
    Concurrency,
}

/// What is left of one user's budgets on one server.
#[derive(Clone, Copy)]
pub(crate) struct Left {
    pub(crate) requests: u64,
    pub(crate) time: Duration,
}

/// One user's counters on one server.
#[derive(Default)]
pub(crate) struct Meter {
    requests: Window,
    micros: Window,
    in_flight: usize,
    reported: Option<(Instant, Left)>,
}

impl Meter {
    /// Counts a request in, or names the limit and the whole seconds to wait.
    pub(crate) fn admit(
        &mut self,
        profile: &Profile,
        now: Instant,
        rng: &mut fastrand::Rng,
    ) -> Result<(), (Limit, u64)> {
        let time_limit = micros(profile.execution_time);
        (self.requests.check(profile.requests as u64, profile, now))
            .map_err(|wait| (Limit::Requests, wait))?;
        self.micros.check(time_limit, profile, now).map_err(|wait| (Limit::ExecutionTime, wait))?;
        if self.in_flight >= profile.concurrent {
            return Err((Limit::Concurrency, rng.u64(360..=465)));
        }
        self.requests.add(now, 1);
        self.in_flight += 1;
        Ok(())
    }

    /// Counts a request out, and returns what the budget headers say.
    pub(crate) fn complete(
        &mut self,
        charge: Duration,
        profile: &Profile,
        now: Instant,
    ) -> Option<Left> {
        self.in_flight -= 1;
        self.micros.add(now, micros(charge));
        self.requests.expire(profile.window, now);
        self.micros.expire(profile.window, now);
        let left = |requests: u64, used: u64| Left {
            requests: (profile.requests as u64).saturating_sub(requests),
            time: profile.execution_time.saturating_sub(Duration::from_micros(used)),
        };
        let exact = left(self.requests.sum, self.micros.sum);
        match profile.headers {
            BudgetHeaders::Exact => Some(exact),
            BudgetHeaders::Full => Some(left(0, 0)),
            BudgetHeaders::Absent => None,
            BudgetHeaders::Lagging => {
                self.reported.take_if(|(at, _)| *at + HEADER_LAG <= now);
                Some(self.reported.get_or_insert((now, exact)).1)
            }
        }
    }
}

#[derive(Default)]
struct Window {
    entries: VecDeque<(Instant, u64)>,
    sum: u64,
    lock: Option<Lock>,
}

struct Lock {
    since: Instant,
    until: Instant,
    at_most: Instant,
}

impl Window {
    fn add(&mut self, now: Instant, amount: u64) {
        self.entries.push_back((now, amount));
        self.sum += amount;
    }

    fn expire(&mut self, window: Duration, now: Instant) {
        while let Some((_, amount)) = self.entries.pop_front_if(|(at, _)| *at + window <= now) {
            self.sum -= amount;
        }
    }

    fn check(&mut self, limit: u64, profile: &Profile, now: Instant) -> Result<(), u64> {
        if let Some(lock) = self.lock.as_mut().filter(|lock| now < lock.until) {
            if now > lock.since + SECOND {
                lock.until = lock.at_most.min(lock.until + SECOND);
            }
            return Err(whole_seconds(lock.until - now));
        }
        self.expire(profile.window, now);
        if self.sum < limit {
            return Ok(());
        }
        let mut sum = self.sum;
        let last_to_go = self.entries.iter().find(|(_, amount)| {
            sum -= amount;
            sum < limit
        });
        let wait = whole_seconds(last_to_go.map_or(now, |&(at, _)| at) + profile.window - now);
        if profile.penalty {
            let length = Duration::from_secs(wait);
            self.lock = Some(Lock { since: now, until: now + length, at_most: now + 2 * length });
        }
        Err(wait)
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs_f64().ceil() as u64
}

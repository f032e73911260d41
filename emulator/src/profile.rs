use crate::{
    Call,
    api::{self, QueryWork},
};
use http::Method;
use std::time::Duration;

/// The limits and capacity of an environment.
///
/// Each user has, on each web server, a 300 s sliding count of admitted requests, a 300 s sliding
/// sum of execution time charged at completion, and a count in flight. All are checked on arrival.
/// Admitted requests then queue for backend slots that everyone shares.
///
/// ```
/// # use dataverse_emulator::Profile;
/// let tight = Profile { requests: 100, ..Profile::sandbox() };
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// Web servers. A request without an affinity cookie lands on a random one.
    pub servers: usize,
    /// Requests per window, for each user on each server.
    pub requests: usize,
    /// Execution time per window, for each user on each server.
    pub execution_time: Duration,
    /// Requests in flight, for each user on each server.
    pub concurrent: usize,
    /// The length of the sliding window. Shorten it to see pauses end in real time.
    pub window: Duration,
    /// The value of `x-ms-dop-hint`.
    pub hint: usize,
    /// Requests that the backend runs at once.
    pub slots: usize,
    /// The round trip; a request takes half of it each way.
    pub rtt: Duration,
    /// Whether a window refusal locks its counter for its `Retry-After`. Each request that arrives
    /// more than 1 s into the lock adds 1 s, up to twice the first length. Microsoft documents the
    /// effect; the formula is an assumption.
    pub penalty: bool,
    /// Whether the time queued for a slot is charged as execution time.
    pub charge_queue: bool,
    /// Whether a refusal for execution time takes 28 to 75 s to come back, as in one of two live
    /// captures. It is decided on arrival and takes no slot, and its `Retry-After` is what is left of
    /// the wait when it leaves. Those are assumptions.
    pub slow_refusals: bool,
    /// How truthful the `x-ms-ratelimit-*` headers are.
    pub headers: BudgetHeaders,
}

impl Profile {
    /// One server, calibrated on published measurements of a sandbox environment.
    pub fn sandbox() -> Self {
        Self {
            servers: 1,
            requests: 8000,
            execution_time: Duration::from_secs(1200),
            concurrent: 100,
            window: Duration::from_secs(300),
            hint: 4,
            slots: 20,
            rtt: Duration::from_millis(45),
            penalty: false,
            charge_queue: false,
            slow_refusals: false,
            headers: BudgetHeaders::Exact,
        }
    }

    /// Four servers with the documented limits. Plausible, not measured.
    pub fn production() -> Self {
        Self {
            servers: 4,
            requests: 6000,
            concurrent: 52,
            hint: 48,
            slots: 80,
            penalty: true,
            headers: BudgetHeaders::Lagging,
            ..Self::sandbox()
        }
    }

    /// One server with the lowest limits reported, and no help. Plausible, not measured.
    pub fn harsh() -> Self {
        Self {
            requests: 6000,
            concurrent: 40,
            penalty: true,
            charge_queue: true,
            headers: BudgetHeaders::Absent,
            ..Self::sandbox()
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::sandbox()
    }
}

/// What the `x-ms-ratelimit-*` headers say about the server that answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BudgetHeaders {
    /// The truth.
    Exact,
    /// The truth as of up to 30 s ago, so that they move in jumps.
    Lagging,
    /// That nothing has been used.
    Full,
    /// They are not sent.
    Absent,
}

/// What a request costs the backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// The mean service time. Each request's is log-normal about it, with sigma 0.25.
    pub service: Duration,
    /// The share of it that counts as execution time.
    pub charged: f64,
}

impl Cost {
    /// A read by id. The default for a `GET` that is no query.
    pub const LOOKUP: Self = Self::millis(6);
    /// A write of one row. The default for other methods.
    pub const WRITE: Self = Self::millis(42);
    /// A heavy query, of which only part is charged.
    pub const REPORT: Self = Self { charged: 0.24, ..Self::millis(4600) };

    /// The default cost of a request, or of an operation in a batch.
    ///
    /// - A page of a query takes 6 ms, plus 0.1 ms a row for up to five columns, rising to 0.92 ms
    ///   for all of them. With `In`, it takes at least 0.12 ms × n + 0.06 µs × n² for n values.
    ///   0.24 of that is charged.
    /// - Any other `GET` is a [`LOOKUP`](Self::LOOKUP).
    /// - `CreateMultiple` and its kin take 1.3 s, plus 16 ms a target.
    /// - Anything else is a [`WRITE`](Self::WRITE).
    pub fn of(call: &Call) -> Self {
        if call.method == Method::GET {
            return call.query.map_or(Self::LOOKUP, Self::of_query);
        }
        api::count_targets(call).map_or(Self::WRITE, |rows| Self::millis(1300 + 16 * rows as u64))
    }

    fn of_query(QueryWork { rows, columns: (asked, all), listed }: QueryWork) -> Self {
        const NARROW: usize = 5;
        let width = asked.saturating_sub(NARROW) as f64 / all.saturating_sub(NARROW).max(1) as f64;
        let page = 6.0 + rows as f64 * (0.1 + 0.82 * width.min(1.0));
        let list = 0.12 * listed as f64 + 0.000_06 * (listed as f64).powi(2);
        Self { service: Duration::from_secs_f64(page.max(list) / 1000.0), ..Self::REPORT }
    }

    /// This many milliseconds, all of them charged.
    pub const fn millis(service: u64) -> Self {
        Self { service: Duration::from_millis(service), charged: 1.0 }
    }
}

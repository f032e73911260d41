//! The environments and the workloads.

use crate::support::profiles;
use dataverse_emulator::{BudgetHeaders, Cost, Profile};
use std::time::Duration;
use tower::BoxError;

/// The name, the number of calls, the cost of each, and whether they write.
const WORKLOADS: [(&str, usize, Cost, bool); 12] = [
    ("burst", 5_000, Cost::WRITE, true),
    ("writes", 100_000, Cost::WRITE, true),
    ("lookups", 100_000, Cost::LOOKUP, false),
    ("reports", 1_000, Cost::REPORT, false),
    ("bulk", 6_000, Cost::millis(2900), true),
    ("mixed", 6_000, Cost::millis(2900), true),
    ("workers", 6_000, Cost::millis(2900), true),
    ("rows", 1_800_000, Cost::millis(2900), true),
    ("resync", 600_000, Cost::millis(2900), true),
    // The cost of a scan is that of a full page. It only gives the ceiling.
    ("scan-narrow", 2_000_000, Cost { charged: 0.24, ..Cost::millis(506) }, false),
    ("scan-wide", 1_000_000, Cost { charged: 0.24, ..Cost::millis(4606) }, false),
    ("hot-reads", 20_000, Cost::LOOKUP, false),
];

/// Random cells are drawn from this many of those.
const RANDOM_WORKLOADS: usize = 6;

/// The rows in one of the peers' ready-made calls. Each peer is given the best of these.
const ROWS_A_CALL: [usize; 3] = [100, 250, 1000];

#[derive(Clone)]
pub(crate) struct Cell {
    pub(crate) profile_name: String,
    pub(crate) workload: &'static str,
    pub(crate) profile: Profile,
    pub(crate) identities: usize,
    /// Independent clients, each with an equal share of the calls.
    pub(crate) workers: usize,
    pub(crate) calls: usize,
    pub(crate) cost: Cost,
    pub(crate) writes: bool,
    pub(crate) seed: u64,
    /// The share of the first identity's budget that another client spends.
    pub(crate) outside: f64,
    /// What the service time is multiplied by, halfway through the calls.
    pub(crate) change: f64,
    /// Whether ours starts without `warm_up`.
    pub(crate) cold: bool,
    /// What a change of the store that workers share takes.
    pub(crate) store_latency: Duration,
    /// Whether the ids of a table to scan are uniform, and not as the server makes them.
    pub(crate) has_random_ids: bool,
    /// The overrides that have been applied.
    pub(crate) settings: Vec<String>,
}

impl Cell {
    pub(crate) fn table() -> Vec<Self> {
        let profiles = profiles();
        let cells = profiles.iter().flat_map(|(name, profile)| {
            WORKLOADS.map(|(workload, calls, cost, writes)| Self {
                profile_name: name.to_string(),
                workload,
                profile: profile.clone(),
                identities: 2,
                workers: if workload == "workers" { 4 } else { 1 },
                calls,
                cost,
                writes,
                seed: 1,
                outside: 0.0,
                change: 1.0,
                cold: false,
                store_latency: Duration::ZERO,
                has_random_ids: false,
                settings: Vec::new(),
            })
        });
        cells.collect()
    }

    pub(crate) fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cell = Self::table().swap_remove(rng.usize(..RANDOM_WORKLOADS));
        cell.profile_name = format!("random{seed}");
        let servers = rng.choice([1, 1, 2, 4, 8, 15]).unwrap();
        let service_ms = cell.cost.service.as_millis() as u64 * rng.u64(50..=200) / 100;
        let settings = [
            format!("identities={}", rng.choice([1, 2, 2, 3, 4, 8, 16]).unwrap()),
            format!("servers={servers}"),
            format!("slots={}", servers * rng.usize(10..=30)),
            format!("requests={}", rng.choice([6000, 8000]).unwrap()),
            format!("concurrent={}", rng.choice([40, 52, 100]).unwrap()),
            format!("hint={}", rng.choice([2, 4, 4, 12, 24, 48]).unwrap()),
            format!("rtt_ms={}", rng.choice([5, 45, 45, 150]).unwrap()),
            format!("service_ms={service_ms}"),
            format!("penalty={}", rng.bool()),
            format!("charge_queue={}", rng.bool()),
            format!("headers={}", rng.choice(["exact", "lagging", "full", "absent"]).unwrap()),
            format!("outside={}", rng.choice([0.0, 0.0, 0.0, 0.5]).unwrap()),
            format!("change={}", rng.choice([1.0, 1.0, 1.0, 0.25, 4.0]).unwrap()),
            format!("slow_refusals={}", rng.bool()),
        ];
        settings.iter().for_each(|setting| cell.set(setting).unwrap());
        cell
    }

    pub(crate) fn name(&self) -> String {
        format!("{}/{}", self.profile_name, self.workload)
    }

    pub(crate) fn has_live_reads(&self) -> bool {
        self.workload == "mixed"
    }

    pub(crate) fn counts_rows(&self) -> bool {
        self.workload == "rows" || self.resyncs()
    }

    pub(crate) fn resyncs(&self) -> bool {
        self.workload == "resync"
    }

    pub(crate) fn scans(&self) -> bool {
        self.workload.starts_with("scan")
    }

    /// Whether it reads rows that must be in a table first.
    pub(crate) fn needs_table(&self) -> bool {
        self.scans() || self.workload == "hot-reads"
    }

    /// The ways to do the same work in ready-made calls, and the rows in each call.
    pub(crate) fn as_ready_made_calls(&self) -> Vec<(Self, f64)> {
        if !self.counts_rows() {
            return vec![(self.clone(), 1.0)];
        }
        let in_calls_of = |rows: usize| {
            let service = self.cost.service.mul_f64((1.3 + 0.016 * rows as f64) / 2.9);
            let (cost, calls) = (Cost { service, ..self.cost }, self.calls.div_ceil(rows));
            (Self { workload: "bulk", calls, cost, ..self.clone() }, rows as f64)
        };
        ROWS_A_CALL.map(in_calls_of).into()
    }

    /// The cost of a call, when this many have been served.
    pub(crate) fn cost_after(&self, served: f64) -> Cost {
        let factor = if served * 2.0 < self.calls as f64 { 1.0 } else { self.change };
        Cost { service: self.cost.service.mul_f64(factor), ..self.cost }
    }

    pub(crate) fn set(&mut self, setting: &str) -> Result<(), BoxError> {
        let (key, value) = setting.split_once('=').ok_or("write a setting as KEY=VALUE")?;
        self.apply(key, value).map_err(|error| format!("{setting}: {error}"))?;
        self.settings.push(setting.to_owned());
        Ok(())
    }

    fn apply(&mut self, key: &str, value: &str) -> Result<(), BoxError> {
        let count = || value.parse().map(std::num::NonZeroUsize::get);
        let seconds = |unit: f64| {
            Ok::<_, BoxError>(Duration::try_from_secs_f64(value.parse::<f64>()? * unit)?)
        };
        let flag = || match value {
            "true" | "yes" | "1" => Ok(true),
            "false" | "no" | "0" => Ok(false),
            _ => Err("use true or false"),
        };
        let profile = &mut self.profile;
        match key {
            "identities" => self.identities = count()?,
            "workers" => self.workers = count()?,
            "calls" => self.calls = count()?,
            "seed" => self.seed = value.parse()?,
            "service_ms" => self.cost.service = seconds(0.001)?,
            "charged" => self.cost.charged = seconds(1.0)?.as_secs_f64(),
            "outside" => self.outside = seconds(1.0)?.as_secs_f64().min(1.0),
            "change" => self.change = seconds(1.0)?.as_secs_f64(),
            "store_ms" => self.store_latency = seconds(0.001)?,
            "rtt_ms" => profile.rtt = seconds(0.001)?,
            "servers" => profile.servers = count()?,
            "requests" => profile.requests = count()?,
            "seconds" => profile.execution_time = Duration::from_secs(count()? as u64),
            "concurrent" => profile.concurrent = count()?,
            "hint" => profile.hint = count()?,
            "slots" => profile.slots = count()?,
            "ids" if ["server", "random"].contains(&value) => {
                self.has_random_ids = value == "random"
            }
            "cold" => self.cold = flag()?,
            "penalty" => profile.penalty = flag()?,
            "slow_refusals" => profile.slow_refusals = flag()?,
            "charge_queue" => profile.charge_queue = flag()?,
            "headers" => {
                profile.headers = match value {
                    "exact" => BudgetHeaders::Exact,
                    "lagging" => BudgetHeaders::Lagging,
                    "full" => BudgetHeaders::Full,
                    "absent" => BudgetHeaders::Absent,
                    _ => return Err("use exact, lagging, full or absent".into()),
                }
            }
            _ => return Err("no such setting".into()),
        }
        Ok(())
    }
}

use super::{MetricsSnapshot, gauges};
use crate::{Pool, admission::Shared, snapshot::PoolSnapshot};
use opentelemetry::metrics::{Counter, Histogram, Meter};
use parking_lot::{Mutex, RwLock};
use std::sync::{Arc, Weak};

/// From a lookup to the longest `Retry-After`. The SDK's default bounds suit milliseconds.
const SECONDS: [f64; 17] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 120., 300., 1200.,
];

#[derive(Debug)]
pub(super) struct Recorder {
    pub(super) calls: Counter<u64>,
    pub(super) attempts: Counter<u64>,
    pub(super) retries: Counter<u64>,
    pub(super) throttles: Counter<u64>,
    pub(super) total_time: Histogram<f64>,
    pub(super) attempt_time: Histogram<f64>,
    pub(super) queue_wait: Histogram<f64>,
    pub(super) retry_after: Histogram<f64>,
    pub(super) totals: Mutex<MetricsSnapshot>,
    pools: RwLock<Vec<(Weak<Shared>, Arc<str>)>>,
}

impl Recorder {
    pub(super) fn new(meter: &Meter) -> Arc<Self> {
        let counter = |name, text| meter.u64_counter(name).with_description(text).build();
        let histogram = |name, text| {
            let histogram = meter.f64_histogram(name).with_description(text);
            histogram.with_unit("s").with_boundaries(SECONDS.into()).build()
        };
        let recorder = Arc::new(Self {
            calls: counter("dataverse.calls", "Calls that have ended"),
            attempts: counter("dataverse.attempts", "Attempts that have ended"),
            retries: counter("dataverse.retries", "Attempts after the first of a call"),
            throttles: counter("dataverse.throttles", "Attempts that were throttled"),
            total_time: histogram("dataverse.call.duration", "The time of a whole call"),
            attempt_time: histogram("dataverse.attempt.duration", "The time of one attempt"),
            queue_wait: histogram("dataverse.queue.duration", "The wait for admission"),
            retry_after: histogram("dataverse.retry_after", "The wait that the server asked for"),
            totals: Mutex::default(),
            pools: RwLock::default(),
        });
        gauges::register(meter, &Arc::downgrade(&recorder));
        recorder
    }

    pub(super) fn snapshot(&self) -> MetricsSnapshot {
        let totals = self.totals.lock().clone();
        MetricsSnapshot { pools: self.pools(), ..totals }
    }

    pub(super) fn pools(&self) -> Vec<PoolSnapshot> {
        let pools: Vec<_> =
            self.pools.read().iter().filter_map(|(pool, _)| pool.upgrade()).collect();
        pools.into_iter().map(|pool| pool.with(|state| state.snapshot())).collect()
    }

    /// The name of `pool`, whose gauges are reported from now on.
    pub(super) fn watch(&self, pool: &Pool) -> Arc<str> {
        let find = |pools: &[(Weak<Shared>, Arc<str>)]| {
            let known =
                pools.iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(pool.shared()));
            known.map(|(_, name)| name.clone())
        };
        if let Some(name) = find(&self.pools.read()) {
            return name;
        }
        let name = pool.with(|state| state.name.clone());
        let mut pools = self.pools.write();
        pools.retain(|(known, _)| known.strong_count() > 0);
        if find(&pools).is_none() {
            pools.push((Arc::downgrade(pool.shared()), name.clone()));
        }
        name
    }
}

use super::{MetricsSnapshot, gauges};
use crate::{
    Delivery, ErrorKind, Pool,
    classify::Verdict,
    observe::{Observation, Observe},
    pool::{PoolSnapshot, Shared},
};
use http::StatusCode;
use opentelemetry::{
    KeyValue, StringValue,
    metrics::{Counter, Histogram, Meter},
};
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

/// From a lookup to the longest `Retry-After`. The SDK's default bounds suit milliseconds.
const SECONDS: [f64; 17] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 120., 300., 1200.,
];

type Labels = SmallVec<[KeyValue; 4]>;

#[derive(Debug)]
pub(super) struct Recorder {
    calls: Counter<u64>,
    attempts: Counter<u64>,
    retries: Counter<u64>,
    throttles: Counter<u64>,
    total_time: Histogram<f64>,
    attempt_time: Histogram<f64>,
    queue_wait: Histogram<f64>,
    retry_after: Histogram<f64>,
    totals: Mutex<MetricsSnapshot>,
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
        pools.into_iter().map(|pool| Pool(pool).snapshot()).collect()
    }

    /// The name of `pool`, whose gauges are reported from now on.
    fn watch(&self, pool: &Pool) -> Arc<str> {
        let find = |pools: &[(Weak<Shared>, Arc<str>)]| {
            let known = pools.iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(&pool.0));
            known.map(|(_, name)| name.clone())
        };
        if let Some(name) = find(&self.pools.read()) {
            return name;
        }
        let name = pool.0.with(|state| state.name.clone());
        let mut pools = self.pools.write();
        pools.retain(|(known, _)| known.strong_count() > 0);
        if find(&pools).is_none() {
            pools.push((Arc::downgrade(&pool.0), name.clone()));
        }
        name
    }
}

/// How a call ended.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Response(StatusCode),
    Error(Delivery, ErrorKind),
    Cancelled,
}

impl Ending {
    pub(super) fn outcome(self) -> &'static str {
        match self {
            Self::Response(status) if status.as_u16() < 400 => "success",
            Self::Response(_) => "http_error",
            Self::Error(Delivery::NotSent, _) => "not_sent",
            Self::Error(Delivery::Unknown, _) => "unknown",
            Self::Cancelled => "cancelled",
        }
    }
}

/// Records one call.
pub(super) struct CallRecorder {
    recorder: Arc<Recorder>,
    operation: StringValue,
    pool: OnceLock<Arc<str>>,
    attempted: AtomicBool,
}

impl CallRecorder {
    pub(super) fn new(recorder: Arc<Recorder>, operation: StringValue) -> Arc<Self> {
        Arc::new(Self {
            recorder,
            operation,
            pool: OnceLock::new(),
            attempted: AtomicBool::new(false),
        })
    }

    pub(super) fn ended(&self, ending: Ending, took: Duration) {
        let mut labels =
            self.labels([self.operation(), KeyValue::new("outcome", ending.outcome())]);
        let mut totals = self.recorder.totals.lock();
        totals.calls += 1;
        totals.total_time.add(took);
        match ending {
            Ending::Response(status) if status.as_u16() < 400 => {}
            Ending::Response(status) => {
                totals.http_errors += 1;
                labels.push(KeyValue::new("error.type", status.as_str().to_owned()));
            }
            Ending::Error(delivery, kind) => {
                totals.not_sent += u64::from(delivery == Delivery::NotSent);
                totals.unknown += u64::from(delivery == Delivery::Unknown);
                labels.push(KeyValue::new("error.type", kind.as_str()));
            }
            Ending::Cancelled => totals.cancelled += 1,
        }
        drop(totals);
        self.recorder.calls.add(1, &labels);
        self.recorder.total_time.record(took.as_secs_f64(), &labels);
    }

    fn operation(&self) -> KeyValue {
        KeyValue::new("operation", self.operation.clone())
    }

    fn labels(&self, others: impl IntoIterator<Item = KeyValue>) -> Labels {
        let pool = self.pool.get().map(|name| KeyValue::new("pool", name.clone()));
        pool.into_iter().chain(others).collect()
    }
}

impl Observe for CallRecorder {
    fn entering(&self, pool: &Pool) {
        self.pool.get_or_init(|| self.recorder.watch(pool));
    }

    fn attempted(&self, Observation { identity, waited, attempt }: Observation<'_>) {
        let recorder = &*self.recorder;
        let by_operation = self.labels([self.operation()]);
        if let Some(waited) = waited {
            recorder.totals.lock().queue_wait.add(waited);
            recorder.queue_wait.record(waited.as_secs_f64(), &by_operation);
        }
        let Some((verdict, took)) = attempt else { return };
        let identity = || identity.map(|name| KeyValue::new("identity", name.to_owned()));

        let is_retry = self.attempted.swap(true, Ordering::Relaxed);
        let mut totals = recorder.totals.lock();
        totals.attempts += 1;
        totals.retries += u64::from(is_retry);
        totals.attempt_time.add(took);
        if let Verdict::Throttled(throttle) = verdict {
            *totals.throttles.entry(throttle.kind).or_default() += 1;
            throttle.retry_after.inspect(|&delay| totals.retry_after.add(delay));
        }
        drop(totals);

        if is_retry {
            recorder.retries.add(1, &by_operation);
        }
        let mut labels = by_operation;
        labels.extend(identity().into_iter().chain([KeyValue::new("outcome", verdict.as_str())]));
        recorder.attempts.add(1, &labels);
        recorder.attempt_time.record(took.as_secs_f64(), &labels);
        if let Verdict::Throttled(throttle) = verdict {
            let kind = KeyValue::new("kind", throttle.kind.as_str());
            let labels = self.labels(identity().into_iter().chain([kind]));
            recorder.throttles.add(1, &labels);
            if let Some(delay) = throttle.retry_after {
                recorder.retry_after.record(delay.as_secs_f64(), &labels);
            }
        }
    }
}

use super::recorder::Recorder;
use crate::pool::{IdentitySnapshot, PoolSnapshot};
use opentelemetry::{KeyValue, metrics::Meter};
use std::sync::Weak;

struct Gauge<T> {
    name: &'static str,
    unit: &'static str,
    description: &'static str,
    read: fn(&T) -> Option<f64>,
}

const OF_IDENTITY: [Gauge<IdentitySnapshot>; 6] = [
    Gauge {
        name: "dataverse.identity.in_flight",
        unit: "{request}",
        description: "Slots taken",
        read: |identity| Some(identity.in_flight as f64),
    },
    Gauge {
        name: "dataverse.identity.limit",
        unit: "{request}",
        description: "The concurrency limit",
        read: |identity| identity.limit.map(|limit| limit as f64),
    },
    Gauge {
        name: "dataverse.identity.hint",
        unit: "{request}",
        description: "The parallelism that the server recommends",
        read: |identity| identity.signals.hint.map(|hint| hint as f64),
    },
    Gauge {
        name: "dataverse.identity.pause",
        unit: "s",
        description: "What is left of the pause",
        read: |identity| Some(identity.paused_for.unwrap_or_default().as_secs_f64()),
    },
    Gauge {
        name: "dataverse.identity.breaker",
        unit: "",
        description: "The circuit breaker: 0 closed, 1 half open, 2 open",
        read: |identity| identity.breaker.map(|state| f64::from(state as u8)),
    },
    Gauge {
        name: "dataverse.identity.quarantined",
        unit: "",
        description: "1 while in quarantine",
        read: |identity| Some(f64::from(identity.quarantined)),
    },
];

const OF_POOL: [Gauge<PoolSnapshot>; 2] = [
    Gauge {
        name: "dataverse.queue.waiting",
        unit: "{request}",
        description: "Requests waiting for admission",
        read: |pool| Some(pool.waiting as f64),
    },
    Gauge {
        name: "dataverse.queue.oldest_wait",
        unit: "s",
        description: "How long the oldest waiting request has waited",
        read: |pool| Some(pool.oldest_wait.unwrap_or_default().as_secs_f64()),
    },
];

/// The meter keeps its callbacks for ever, so they must not keep the pools alive.
pub(super) fn register(meter: &Meter, recorder: &Weak<Recorder>) {
    for gauge in &OF_IDENTITY {
        gauge.register(meter, recorder, |pool| {
            let label =
                |identity: &IdentitySnapshot| KeyValue::new("identity", identity.name.clone());
            pool.identities.iter().map(|identity| (identity, Some(label(identity)))).collect()
        });
    }
    for gauge in &OF_POOL {
        gauge.register(meter, recorder, |pool| vec![(pool, None)]);
    }
}

type Subjects<T> = for<'a> fn(&'a PoolSnapshot) -> Vec<(&'a T, Option<KeyValue>)>;

impl<T: 'static> Gauge<T> {
    fn register(&self, meter: &Meter, recorder: &Weak<Recorder>, subjects: Subjects<T>) {
        let (recorder, read) = (recorder.clone(), self.read);
        let gauge = meter.f64_observable_gauge(self.name);
        (gauge.with_unit(self.unit).with_description(self.description))
            .with_callback(move |observer| {
                for pool in recorder.upgrade().iter().flat_map(|recorder| recorder.pools()) {
                    for (subject, label) in subjects(&pool) {
                        let mut labels = vec![KeyValue::new("pool", pool.name.clone())];
                        labels.extend(label);
                        if let Some(value) = read(subject) {
                            observer.observe(value, &labels);
                        }
                    }
                }
            })
            .build();
    }
}

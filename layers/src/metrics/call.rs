//! Records one call and its attempts.

use super::Recorder;
use crate::{
    Delivery, ErrorKind, Pool,
    classify::Verdict,
    observe::{Observation, Observe},
};
use http::StatusCode;
use opentelemetry::{KeyValue, StringValue};
use smallvec::SmallVec;
use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

type Labels = SmallVec<[KeyValue; 4]>;

/// How a call ended.
#[derive(Clone, Copy)]
pub(super) enum CallOutcome {
    Response(StatusCode),
    Error(Delivery, ErrorKind),
    Cancelled,
}

impl CallOutcome {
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

    pub(super) fn ended(&self, outcome: CallOutcome, took: Duration) {
        let mut labels =
            self.labels([self.operation(), KeyValue::new("outcome", outcome.outcome())]);
        let mut totals = self.recorder.totals.lock();
        totals.calls += 1;
        totals.total_time.add(took);
        match outcome {
            CallOutcome::Response(status) if status.as_u16() < 400 => {}
            CallOutcome::Response(status) => {
                totals.http_errors += 1;
                labels.push(KeyValue::new("error.type", status.as_str().to_owned()));
            }
            CallOutcome::Error(delivery, kind) => {
                totals.not_sent += u64::from(delivery == Delivery::NotSent);
                totals.unknown += u64::from(delivery == Delivery::Unknown);
                labels.push(KeyValue::new("error.type", kind.as_str()));
            }
            CallOutcome::Cancelled => totals.cancelled += 1,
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
            if let Some(delay) = throttle.retry_after {
                totals.retry_after.add(delay);
            }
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

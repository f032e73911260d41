//! The one lock around a pool's [`State`], and the only place where its decisions meet the
//! runtime.

use crate::{Environment, admission::State, environment::BoxFuture, retry::RetryBudget};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    mem,
    pin::pin,
    sync::{Arc, Weak},
    task::Waker,
};
use tokio::{runtime::Handle, sync::Notify, time::Instant};

pub(crate) struct Shared {
    pub(crate) environment: Option<Environment>,
    pub(crate) retry_budget: RetryBudget,
    locked: Aligned<Mutex<Locked>>,
    changed: Notify,
    alarm_moved: Arc<Notify>,
}

/// Aligned so that writing it does not contend with reading the rest of [`Shared`].
#[repr(align(128))]
struct Aligned<T>(T);

#[repr(C)]
struct Locked {
    state: State,
    /// The runtime that the timer task is on, while there is one.
    timer: Option<Handle>,
}

/// What the state asks to have done once the lock is free.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) wakers: SmallVec<[Waker; 2]>,
    pub(crate) jobs: Vec<BoxFuture<()>>,
    pub(crate) alarm_moved: bool,
    /// Something changed that [`Shared::until`] may be waiting for.
    pub(crate) changed: bool,
}

impl Shared {
    pub(crate) fn new(environment: Option<Environment>) -> Arc<Self> {
        Arc::new(Self {
            environment,
            retry_budget: RetryBudget::new(),
            locked: Aligned(Mutex::new(Locked { state: State::new(Instant::now()), timer: None })),
            changed: Notify::new(),
            alarm_moved: Arc::default(),
        })
    }

    /// Brings the state up to the present, runs `f` on it, and carries out what it asked for.
    #[inline]
    pub(crate) fn with<R>(self: &Arc<Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let now = Instant::now();
        let mut locked = self.locked.0.lock();
        locked.state.advance(now);
        let result = f(&mut locked.state);

        let needs_timer = locked.state.cx.alarm().is_some() && locked.timer.is_none();
        if !needs_timer && locked.state.cx.effects.is_empty() {
            return result;
        }
        let effects = mem::take(&mut locked.state.cx.effects);
        let runtime = match needs_timer || !effects.jobs.is_empty() {
            true => Handle::try_current().ok().or_else(|| locked.timer.clone()),
            false => None,
        };
        if needs_timer {
            locked.timer = runtime.clone();
        }
        drop(locked);

        if needs_timer && let Some(runtime) = &runtime {
            runtime.spawn(Timer { pool: Arc::downgrade(self) }.run(self.alarm_moved.clone()));
        }
        self.carry_out(effects, runtime);
        result
    }

    /// Waits until `f` has an answer. It is asked again whenever [`Effects::changed`] is set.
    pub(crate) async fn until<R>(self: &Arc<Self>, f: impl Fn(&State) -> Option<R>) -> R {
        loop {
            let changed = pin!(self.changed.notified());
            match self.with(|state| f(state)) {
                Some(answer) => return answer,
                None => changed.await,
            }
        }
    }

    fn carry_out(&self, effects: Effects, runtime: Option<Handle>) {
        effects.wakers.into_iter().for_each(Waker::wake);
        if effects.alarm_moved {
            self.alarm_moved.notify_one();
        }
        if effects.changed {
            self.changed.notify_waiters();
        }
        // Without a runtime the jobs are dropped, which each of them reports as its failure.
        if let Some(runtime) = runtime {
            effects.jobs.into_iter().for_each(|job| drop(runtime.spawn(job)));
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.alarm_moved.notify_one();
    }
}

impl Effects {
    #[inline]
    fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.jobs.is_empty() && !self.alarm_moved && !self.changed
    }
}

/// The task that advances the state when its alarm is due. It lives only while one is set.
struct Timer {
    pool: Weak<Shared>,
}

impl Timer {
    async fn run(mut self, alarm_moved: Arc<Notify>) {
        while let Some(alarm) = self.next_alarm() {
            let _ = tokio::time::timeout_at(alarm, alarm_moved.notified()).await;
        }
    }

    fn next_alarm(&mut self) -> Option<Instant> {
        let pool = self.pool.upgrade()?;
        pool.with(|_| ());
        let mut locked = pool.locked.0.lock();
        let alarm = locked.state.cx.alarm();
        if alarm.is_none() {
            locked.timer = None;
            self.pool = Weak::new();
        }
        alarm
    }
}

/// Reached with a live pool only when the runtime shuts down. Waiters on other runtimes start a
/// new timer when they are polled.
impl Drop for Timer {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut locked = pool.locked.0.lock();
        locked.timer = None;
        let waiters: Vec<Waker> = locked.state.wakers().cloned().collect();
        drop(locked);
        waiters.into_iter().for_each(Waker::wake);
    }
}

//! The one lock around a pool's [`State`], and the only place where its decisions meet the
//! runtime.

use super::{GateContext, State};
use crate::transport::BoxFuture;
use smallvec::SmallVec;
use std::{
    mem,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Wake, Waker},
};
use tokio::{
    runtime::{self, Handle},
    sync::{Notify, oneshot, watch},
    time::Instant,
};

/// Laid out so that the lock and what every request writes share few cache lines.
#[repr(C, align(128))]
pub(crate) struct Shared {
    /// The standard lock spins before it sleeps, which suits sections as short as these.
    locked: Mutex<Locked>,
    changed: Notify,
    alarm_moved: watch::Sender<()>,
}

#[repr(C)]
struct Locked {
    state: State,
    /// The runtimes that have a timer task. One is not enough, since it may stand idle.
    timers: Vec<Handle>,
}

/// What the state asks to have done once the lock is free.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Effects {
    pub(crate) wakers: SmallVec<[Waker; 1]>,
    pub(crate) alarm_moved: bool,
    /// A request waits for the alarm, so the current runtime must have a timer task.
    pub(crate) needs_timer: bool,
    /// Something changed that [`Shared::until`] may be waiting for.
    pub(crate) has_changed: bool,
    pub(crate) tasks: Vec<BoxFuture<()>>,
    /// Set by a gate as an attempt finishes, to hold the reply back until this ends.
    pub(crate) reply_delay: Option<oneshot::Receiver<()>>,
    discarded: Vec<Box<dyn Send>>,
}

impl Shared {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new_cyclic(|shared| {
            let state = State::new(GateContext::new(Instant::now(), shared.clone()));
            Self {
                locked: Mutex::new(Locked { state, timers: Vec::new() }),
                changed: Notify::new(),
                alarm_moved: watch::Sender::new(()),
            }
        })
    }

    /// Brings the state up to the present, runs `f` on it, and carries out what it asked for.
    #[inline]
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        let now = Instant::now();
        let mut locked = self.lock();
        locked.state.advance(now);
        let result = f(&mut locked.state);
        let has_no_timer = locked.timers.is_empty();
        let cx = &mut locked.state.cx;
        if has_no_timer && cx.alarm().is_some() {
            cx.effects.needs_timer = true;
        }
        if !cx.effects.is_only_wakers() {
            self.carry_out(locked);
        } else if !cx.effects.wakers.is_empty() {
            let wakers = mem::take(&mut cx.effects.wakers);
            drop(locked);
            wakers.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// Waits until `f` has an answer. It is asked again whenever [`Effects::has_changed`] is set.
    pub(crate) async fn until<R>(&self, f: impl Fn(&mut State) -> Option<R>) -> R {
        loop {
            let changed = pin!(self.changed.notified());
            match self.with(&f) {
                Some(answer) => return answer,
                None => changed.await,
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn carry_out(&self, mut locked: MutexGuard<'_, Locked>) {
        let effects = mem::take(&mut locked.state.cx.effects);
        let needs_runtime = effects.needs_timer || effects.alarm_moved || !effects.tasks.is_empty();
        let find_runtime = || Handle::try_current().ok().or_else(|| locked.timers.first().cloned());
        let runtime = needs_runtime.then(find_runtime).flatten();
        let lacks_timer =
            |runtime: &Handle| locked.timers.iter().all(|other| other.id() != runtime.id());
        let new_timer = runtime.clone().filter(lacks_timer);
        locked.timers.extend(new_timer.clone());
        let pool = new_timer.as_ref().map(|_| locked.state.cx.shared.clone());
        drop(locked);

        if let Some((runtime, pool)) = new_timer.zip(pool) {
            runtime.spawn(Timer { pool, runtime: runtime.id() }.run(self.alarm_moved.subscribe()));
        }
        effects.wakers.into_iter().for_each(Waker::wake);
        if effects.alarm_moved {
            self.alarm_moved.send_replace(());
        }
        if effects.has_changed {
            self.changed.notify_waiters();
        }
        // Without a runtime the tasks are dropped, which each of them reports as its failure.
        if let Some(runtime) = runtime {
            for task in effects.tasks {
                runtime.spawn(task);
            }
        }
    }
}

impl Effects {
    /// Drops `value` outside the lock, since a user's gate, strategy or credential may own a layer.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.discarded.push(Box::new(value));
    }

    fn is_only_wakers(&self) -> bool {
        let has_flag = self.alarm_moved || self.needs_timer || self.has_changed;
        !has_flag && self.tasks.is_empty() && self.discarded.is_empty()
    }
}

/// Has a pool look at its waiting requests again.
pub(super) struct PoolWaker {
    pool: Weak<Shared>,
    runtime: Option<Handle>,
}

impl PoolWaker {
    pub(super) fn for_pool(pool: Weak<Shared>) -> Waker {
        Arc::new(Self { pool, runtime: Handle::try_current().ok() }).into()
    }
}

impl Wake for PoolWaker {
    fn wake(self: Arc<Self>) {
        let Some(runtime) = Handle::try_current().ok().or(self.runtime.clone()) else { return };
        // In a task, since the gate may be waking it under the pool's lock, or under one of its own.
        runtime.spawn(async move {
            if let Some(pool) = self.pool.upgrade() {
                pool.with(State::reconsider);
            }
        });
    }
}

/// The task that advances the state when its alarm is due. It lives only while one is set.
struct Timer {
    pool: Weak<Shared>,
    runtime: runtime::Id,
}

impl Timer {
    async fn run(mut self, mut alarm_moved: watch::Receiver<()>) {
        while let Some(alarm) = self.next_alarm() {
            let _ = tokio::time::timeout_at(alarm, alarm_moved.changed()).await;
        }
    }

    fn next_alarm(&mut self) -> Option<Instant> {
        let pool = self.pool.upgrade()?;
        pool.with(|_| ());
        let mut locked = pool.lock();
        let alarm = locked.state.cx.alarm();
        if alarm.is_none() {
            locked.timers.retain(|runtime| runtime.id() != self.runtime);
            self.pool = Weak::new();
        }
        alarm
    }
}

/// The pool is still there only if the timer's runtime is shutting down. Requests on other runtimes
/// are woken, and start a new timer when they are polled.
impl Drop for Timer {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut locked = pool.lock();
        locked.timers.retain(|runtime| runtime.id() != self.runtime);
        let wakers: Vec<Waker> = locked.state.wakers().cloned().collect();
        drop(locked);
        wakers.into_iter().for_each(Waker::wake);
    }
}

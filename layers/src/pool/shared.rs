//! The one lock around a pool's [`State`], and the only place where its decisions meet the
//! runtime.

use crate::{Environment, admission::State, retry::RetryBudget, transport::BoxFuture};
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use std::{
    mem,
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
};
use tokio::{
    runtime::{self, Handle},
    sync::{Notify, watch},
    time::Instant,
};

/// Tells pools apart without keeping one alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PoolId(usize);

pub(crate) struct Shared {
    pub(crate) id: PoolId,
    pub(crate) environment: Option<Environment>,
    pub(crate) retry_budget: RetryBudget,
    locked: Aligned<Mutex<Locked>>,
    changed: Notify,
    alarm_moved: watch::Sender<()>,
    lost_timer: AtomicBool,
}

/// Aligned so that writing it does not contend with reading the rest of [`Shared`].
#[repr(align(128))]
struct Aligned<T>(T);

#[repr(C)]
struct Locked {
    state: State,
    /// The runtimes that have a timer task. One is not enough, since it may stand idle.
    timers: Vec<Handle>,
}

/// What the state asks to have done once the lock is free. What most requests write comes first.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Effects {
    pub(crate) wakers: SmallVec<[Waker; 1]>,
    pub(crate) alarm_moved: bool,
    /// A request waits for the alarm, so the current runtime must have a timer.
    pub(crate) depends_on_timer: bool,
    /// Something changed that [`Shared::until`] may be waiting for.
    pub(crate) changed: bool,
    pub(crate) jobs: Vec<BoxFuture<()>>,
    discarded: Vec<Box<dyn Send>>,
}

impl Shared {
    pub(crate) fn new(environment: Option<Environment>) -> Arc<Self> {
        static POOLS: AtomicUsize = AtomicUsize::new(0);
        Arc::new(Self {
            id: PoolId(POOLS.fetch_add(1, Relaxed)),
            environment,
            retry_budget: RetryBudget::new(),
            locked: Aligned(Mutex::new(Locked {
                state: State::new(Instant::now()),
                timers: Vec::new(),
            })),
            changed: Notify::new(),
            alarm_moved: watch::Sender::new(()),
            lost_timer: AtomicBool::new(false),
        })
    }

    /// Brings the state up to the present, runs `f` on it, and carries out what it asked for.
    #[inline]
    pub(crate) fn with<R>(self: &Arc<Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let now = Instant::now();
        let mut locked = self.locked.0.lock();
        locked.state.advance(now);
        let result = f(&mut locked.state);
        let has_no_timer = locked.timers.is_empty();
        let cx = &mut locked.state.cx;
        if has_no_timer && cx.alarm().is_some() {
            cx.effects.depends_on_timer = true;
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

    /// Whether the last timer has gone with its runtime. [`with`](Self::with) starts another.
    #[inline]
    pub(crate) fn has_lost_timer(&self) -> bool {
        self.lost_timer.load(Relaxed)
    }

    #[cold]
    fn carry_out(self: &Arc<Self>, mut locked: MutexGuard<'_, Locked>) {
        let effects = mem::take(&mut locked.state.cx.effects);
        let runtime = match effects.depends_on_timer || !effects.jobs.is_empty() {
            true => Handle::try_current().ok().or_else(|| locked.timers.first().cloned()),
            false => None,
        };
        let lacks_timer =
            |runtime: &Handle| locked.timers.iter().all(|other| other.id() != runtime.id());
        let new_timer = runtime.clone().filter(lacks_timer);
        locked.timers.extend(new_timer.clone());
        drop(locked);

        if let Some(runtime) = new_timer {
            self.lost_timer.store(false, Relaxed);
            let timer = Timer { pool: Arc::downgrade(self), runtime: runtime.id() };
            runtime.spawn(timer.run(self.alarm_moved.subscribe()));
        }
        effects.wakers.into_iter().for_each(Waker::wake);
        if effects.alarm_moved {
            self.alarm_moved.send_replace(());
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

impl Effects {
    /// Drops `value` outside the lock, since a user's strategy or credential may own a layer.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.discarded.push(Box::new(value));
    }

    #[inline]
    fn is_only_wakers(&self) -> bool {
        let has_flag = self.alarm_moved || self.depends_on_timer || self.changed;
        !has_flag && self.jobs.is_empty() && self.discarded.is_empty()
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
        let mut locked = pool.locked.0.lock();
        let alarm = locked.state.cx.alarm();
        if alarm.is_none() {
            locked.timers.retain(|runtime| runtime.id() != self.runtime);
            self.pool = Weak::new();
        }
        alarm
    }
}

/// Reached with a live pool only when the runtime shuts down. Calls on other runtimes start a new
/// timer when they are polled.
impl Drop for Timer {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut locked = pool.locked.0.lock();
        locked.timers.retain(|runtime| runtime.id() != self.runtime);
        pool.lost_timer.store(locked.timers.is_empty(), Relaxed);
        let calls: Vec<Waker> = locked.state.wakers().cloned().collect();
        drop(locked);
        calls.into_iter().for_each(Waker::wake);
    }
}

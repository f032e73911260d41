use super::{
    IdentityId, Serial, Shared,
    lock::{Effects, PoolWaker},
};
use crate::{Priority, clock::bring_forward};
use std::{fmt, sync::Weak, task::Waker, time::Duration};
use tokio::time::Instant;

/// For how long after a request more of its priority are expected.
pub(crate) const TRAFFIC_MEMORY: Duration = Duration::from_secs(3 * 60 * 60);

/// The present, and the means for a gate to ask for what needs a runtime.
#[repr(C)]
pub struct GateContext {
    pub(crate) now: Instant,
    next_serial: Serial,
    pub(crate) effects: Effects,
    pub(crate) shared: Weak<Shared>,
    pub(crate) is_shut_down: bool,
    /// The identities for which a probe has been asked, and has not yet been started.
    pub(crate) probes: Vec<IdentityId>,
    alarm: Option<Instant>,
    /// When the latest request of each priority came, to within a second.
    pub(crate) last_request: [Option<Instant>; Priority::ALL.len()],
}

impl GateContext {
    /// The present, on tokio's clock.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// The most urgent priority of the requests of the last three hours, but for
    /// [`Incidental`](crate::Incidental) ones. Less urgent work should leave room for more of them.
    pub fn most_urgent(&self) -> Priority {
        let is_expected = |priority: &Priority| {
            self.last_request[*priority as usize].is_some_and(|at| self.now < at + TRAFFIC_MEMORY)
        };
        Priority::ALL.into_iter().find(is_expected).unwrap_or(Priority::Background)
    }

    pub(super) fn note_request(&mut self, priority: Priority) {
        let last = &mut self.last_request[priority as usize];
        // Each write makes the other cores fetch it again.
        if last.is_none_or(|at| at + Duration::from_secs(1) <= self.now) {
            *last = Some(self.now);
        }
    }

    /// A waker that has the pool check its gates again, for a gate that opens on an outside event.
    ///
    /// It can be kept, and woken any number of times from anywhere.
    pub fn waker(&self) -> Waker {
        PoolWaker::for_pool(self.shared.clone())
    }

    /// Has the pool send a `WhoAmI` as an identity that [has a credential], outside all gates. The
    /// result comes to [`on_report`](super::Gate::on_report).
    ///
    /// [has a credential]: super::IdentityView::has_credential
    pub fn probe(&mut self, identity: IdentityId) {
        self.probes.push(identity);
        self.wake_at(self.now);
    }

    pub(crate) fn new(now: Instant, shared: Weak<Shared>) -> Self {
        Self {
            now,
            effects: Effects::default(),
            shared,
            is_shut_down: false,
            probes: Vec::new(),
            next_serial: Serial(1),
            alarm: None,
            last_request: [None; _],
        }
    }

    /// Every attempt admitted so far has a lower serial than this.
    pub(crate) fn next_serial(&self) -> Serial {
        self.next_serial
    }

    pub(crate) fn take_serial(&mut self) -> Serial {
        let serial = self.next_serial;
        self.next_serial.0 += 1;
        serial
    }

    /// Sets the pool's one alarm, unless it is set for an earlier time.
    pub(crate) fn wake_at(&mut self, at: Instant) {
        if bring_forward(&mut self.alarm, at) {
            self.effects.alarm_moved = true;
        }
    }

    pub(super) fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    pub(super) fn take_due_alarm(&mut self) -> bool {
        self.alarm.take_if(|alarm| *alarm <= self.now).is_some()
    }
}

impl fmt::Debug for GateContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateContext").field("now", &self.now).finish_non_exhaustive()
    }
}

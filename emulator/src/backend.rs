//! The slots that all requests queue for, first in, first out.

use crate::{Cost, Profile};
use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct Backend {
    busy_until: BinaryHeap<Reverse<Instant>>,
}

/// A request's time in a slot: one step, or one for each operation of a batch.
pub(crate) struct Booking {
    /// At the start and after each step: the time, and the charge so far.
    marks: Vec<(Instant, Duration)>,
}

impl Booking {
    /// When this many steps will be done.
    pub(crate) fn done_with(&self, steps: usize) -> Instant {
        self.marks[steps].0
    }

    /// When the request will be done, and what it will be charged.
    pub(crate) fn end(&self) -> (Instant, Duration) {
        self.marks[self.marks.len() - 1]
    }
}

impl Backend {
    /// Each step takes `overhead` on top of its cost.
    pub(crate) fn schedule(
        &mut self,
        steps: impl Iterator<Item = Cost>,
        overhead: Duration,
        profile: &Profile,
        now: Instant,
        rng: &mut fastrand::Rng,
    ) -> Booking {
        let mut at = now;
        while self.busy_until.len() >= profile.slots.max(1) {
            at = self.busy_until.pop().map_or(now, |Reverse(free)| free.max(now));
        }
        let mut charge = if profile.charge_queue { at - now } else { Duration::ZERO };
        let mut marks = vec![(at, charge)];
        for cost in steps {
            let service = cost.service.mul_f64(log_normal(rng));
            let charged = Duration::try_from_secs_f64(service.as_secs_f64() * cost.charged);
            at += service + overhead;
            charge += charged.unwrap_or_default() + overhead;
            marks.push((at, charge));
        }
        self.busy_until.push(Reverse(at));
        Booking { marks }
    }

    /// Ends a booking after `steps`. The slot is freed early too, unless a request has been
    /// scheduled to follow in it.
    pub(crate) fn cut_short(&mut self, booking: &mut Booking, steps: usize) {
        let mut slots = std::mem::take(&mut self.busy_until).into_vec();
        if let Some(slot) = slots.iter_mut().find(|slot| slot.0 == booking.end().0) {
            slot.0 = booking.done_with(steps);
        }
        self.busy_until = slots.into();
        booking.marks.truncate(steps + 1);
    }
}

/// A factor with a mean of 1, by the Box-Muller transform.
fn log_normal(rng: &mut fastrand::Rng) -> f64 {
    const SIGMA: f64 = 0.25;
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    (SIGMA * normal - SIGMA * SIGMA / 2.0).exp()
}

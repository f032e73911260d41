//! One exchange between a worker and a record.
//!
//! A worker states all that it holds each time, so an exchange can be repeated after an error, and
//! mends whatever the store has lost or taken back.

use super::{Answer, Draft, HEARTBEAT, Record, Settings, Slot, Worker, Write, rules::Obstacle};
use crate::{
    Priority,
    budget::{ByPriority, Charge, Millis, Outlook, millis},
    classify::{ThrottleKind, Verdict},
    limit::MIN_LIMIT,
};
use std::sync::Arc;
use tokio::time::Instant;

const MAX_ANSWERS: usize = 32;

pub(in crate::shared) struct Report {
    pub(in crate::shared) worker: u64,
    /// A `joined` of 0 stands for now.
    pub(in crate::shared) settings: Settings,
    pub(in crate::shared) held: Vec<Slot>,
    pub(in crate::shared) ended: Vec<End>,
    pub(in crate::shared) asks: Vec<Slot>,
    /// The priorities that have more requests waiting.
    pub(in crate::shared) wants: ByPriority<bool>,
    /// When the worker last had a request of each priority.
    pub(in crate::shared) last_request: ByPriority<Option<Instant>>,
    pub(in crate::shared) pause: Option<Instant>,
    pub(in crate::shared) outlook: Outlook,
    /// Its last exchange failed.
    pub(in crate::shared) was_cut_off: bool,
    /// The record as the worker last saw it, and when it asked for that.
    pub(in crate::shared) copy: Option<(Arc<Record>, Instant)>,
}

#[derive(Clone)]
pub(in crate::shared) struct End {
    pub(in crate::shared) slot: Slot,
    pub(in crate::shared) charge: Charge,
    pub(in crate::shared) parts: u16,
    pub(in crate::shared) weight: u16,
    /// The slots in use when it was admitted.
    pub(in crate::shared) in_use_before: usize,
}

pub(in crate::shared) struct View {
    pub(in crate::shared) room: ByPriority<(usize, Obstacle)>,
    pub(in crate::shared) next_look: ByPriority<Millis>,
    /// Requests had better go as another identity, if they can.
    pub(in crate::shared) is_exploring: ByPriority<bool>,
    /// The slots that are kept for waiting workers. `None` unless some wait for a slot.
    pub(in crate::shared) in_handover: Option<usize>,
    /// The least time until a budget that was set, and is spent, has room again.
    pub(in crate::shared) refills_in: Option<Millis>,
}

impl End {
    /// For a slot that the store may have granted without the worker hearing of it.
    pub(in crate::shared) fn unused(slot: Slot) -> Self {
        let charge = Charge { priority: slot.priority, ..Charge::default() };
        Self { slot, charge, parts: 1, weight: 1, in_use_before: 0 }
    }
}

impl Draft {
    /// `now` is the worker's own time.
    pub(in crate::shared) fn exchange(&mut self, report: &Report, now: Instant) -> View {
        if let Some((copy, asked)) = &report.copy {
            self.recover(report.worker, copy, millis(now - *asked));
        }
        self.allow_for_outage(report.was_cut_off);
        let record = &mut self.record;
        record.workers.iter_mut().filter(|w| w.id == report.worker).for_each(|own| {
            if own.seen + HEARTBEAT * 9 / 10 <= record.now {
                own.seen = record.now;
            }
        });
        record.expire();
        let index = record.enrol(report);
        report.ended.iter().for_each(|end| record.end(index, end));
        if let Some(until) = report.pause.filter(|&until| until > now) {
            record.paused_until = record.paused_until.max(record.now + millis(until - now));
        }
        record.workers[index].slots.clone_from(&report.held);
        record.resolve(|(worker, slot)| {
            worker == report.worker && report.held.iter().any(|s| s.id == slot)
        });

        for (known, own) in record.last_request.iter_mut().zip(report.last_request) {
            let own = own.map(|at| record.now.saturating_sub(millis(now - at)));
            // Each change costs a write.
            if own > known.map(|at| at + HEARTBEAT) {
                *known = own;
            }
        }
        let mut wants = report.wants;
        for ask in &report.asks {
            wants[ask.priority as usize] |= !record.grant(index, ask, report.outlook);
        }
        for (since, wants) in record.workers[index].waiting.iter_mut().zip(wants) {
            *since = wants.then(|| since.unwrap_or(record.now));
        }
        let room = Priority::ALL.map(|priority| record.room_for(index, priority, report.outlook));
        let is_exploring = |priority| {
            record
                .account
                .is_exploring(&record.demand(priority), &record.terms(), || report.outlook)
        };
        View {
            room,
            in_handover: record.in_handover(report.outlook),
            is_exploring: Priority::ALL.map(is_exploring),
            refills_in: record
                .account
                .refills_at(&record.terms())
                .map(|at| at.saturating_sub(record.now)),
            next_look: room.map(|(_, obstacle)| record.next_look(obstacle)),
        }
    }
}

impl Record {
    /// Returns the worker's index.
    fn enrol(&mut self, report: &Report) -> usize {
        let mut settings = report.settings.clone();
        if settings.joined == 0 {
            settings.joined = self.now;
        }
        match self.workers.iter().position(|worker| worker.id == report.worker) {
            Some(index) => {
                self.workers[index].settings = settings;
                index
            }
            None => {
                let (id, seen) = (report.worker, self.now);
                self.workers.push(Worker {
                    id,
                    settings,
                    seen,
                    slots: Vec::new(),
                    waiting: [None; _],
                });
                self.workers.len() - 1
            }
        }
    }

    fn grant(&mut self, index: usize, ask: &Slot, outlook: Outlook) -> bool {
        let has_room = self.room_for(index, ask.priority, outlook).0 > 0;
        if has_room {
            self.serial += 1;
            let mut slot = Slot { serial: self.serial, ..ask.clone() };
            slot.write.iter_mut().for_each(|write| write.sent = self.store_time);
            self.workers[index].slots.push(slot);
            self.workers[index].waiting[ask.priority as usize] = None;
        }
        has_room
    }

    /// A slot that is no longer the worker's has been accounted for, and frees no other.
    fn end(&mut self, index: usize, end: &End) {
        let (Charge { verdict, runs_on, took, .. }, worker) =
            (end.charge, &mut self.workers[index]);
        let id = (worker.id, end.slot.id);
        let is_unknown = runs_on || matches!(verdict, Some(Verdict::Failed | Verdict::Interrupted));
        let is_its_slot = |slot: &Slot| slot.id == end.slot.id && !slot.is_draining;
        let Some(at) = worker.slots.iter().position(is_its_slot) else {
            if !is_unknown {
                self.resolve(|slot| slot == id);
            }
            return;
        };
        let (slot, settings) = (worker.slots.swap_remove(at), worker.settings.clone());
        self.account.charge(&end.charge, &self.terms());
        if runs_on {
            self.abandon(id, &settings, self.now);
        }
        if is_unknown {
            self.doubt(
                id,
                slot.write.map(|write| Write { requests: end.parts, ..write }),
                &settings,
            );
        } else if let Some(write) =
            slot.write.filter(|w| w.request_id.is_some() && verdict == Some(Verdict::Answered))
        {
            // An idempotent write has been replayed.
            self.unconfirmed.retain(|entry| {
                entry.slot.0 != id.0
                    || entry.write.requests > 1
                    || entry.write.request_id != write.request_id
            });
        }

        let sent = self.now.saturating_sub(took);
        match verdict {
            Some(Verdict::Answered) => {
                self.answers.drain(..self.answers.len().saturating_sub(MAX_ANSWERS - 1));
                self.answers.push(Answer(end.slot.serial, end.slot.priority, took, end.weight));
            }
            Some(Verdict::Throttled(throttle))
                if throttle.kind == ThrottleKind::Concurrency
                    && end.in_use_before > MIN_LIMIT
                    && self.concurrency_refusal.is_none_or(|(_, at)| at < sent) =>
            {
                self.concurrency_refusal = Some((end.in_use_before, self.now));
            }
            _ => {}
        }
    }
}

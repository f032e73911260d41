//! One exchange between a worker and a record.
//!
//! A worker states all that it holds each time, so an exchange can be repeated after an error, and
//! mends whatever the store has lost or taken back.

use super::{
    Amounts, Answer, CLASSES, Class, Draft, HEARTBEAT, Millis, ObservedLimit, REQUESTS, Record,
    Settings, Slot, TIME, Worker, Write, millis,
    rules::{Obstacle, Outlook},
};
use crate::{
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
    /// The classes that have more requests waiting.
    pub(in crate::shared) wants: [bool; 2],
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
    pub(in crate::shared) verdict: Option<Verdict>,
    pub(in crate::shared) may_have_run: bool,
    /// The server may still be working on it.
    pub(in crate::shared) runs_on: bool,
    pub(in crate::shared) took: Millis,
    pub(in crate::shared) parts: u16,
    /// What had been spent, and the slots in use, when it was admitted.
    pub(in crate::shared) spent_before: Amounts,
    pub(in crate::shared) in_use_before: usize,
}

pub(in crate::shared) struct View {
    pub(in crate::shared) room: [(usize, Obstacle); 2],
    pub(in crate::shared) next_look: [Millis; 2],
    /// The least time until a budget that was set, and is spent, has room again.
    pub(in crate::shared) refills_in: Option<Millis>,
}

impl End {
    /// For a slot that the store may have granted without the worker hearing of it.
    pub(in crate::shared) fn unused(slot: Slot) -> Self {
        Self {
            slot,
            verdict: None,
            may_have_run: false,
            runs_on: false,
            took: 0,
            parts: 1,
            spent_before: [0; 2],
            in_use_before: 0,
        }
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

        let mut wants = report.wants;
        if wants[Class::Interactive as usize]
            || report.asks.iter().any(|ask| ask.class == Class::Interactive)
        {
            record.last_interactive = record
                .last_interactive
                .filter(|at| at + HEARTBEAT > record.now)
                .or(Some(record.now));
        }
        for ask in &report.asks {
            wants[ask.class as usize] |= !record.grant(index, ask, report.outlook);
        }
        for (since, wants) in record.workers[index].waiting.iter_mut().zip(wants) {
            *since = wants.then(|| since.unwrap_or(record.now));
        }
        let room = CLASSES.map(|class| record.room_for(index, class, report.outlook));
        View {
            room,
            refills_in: record.refills_in(),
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
                    waiting: [None; 2],
                });
                self.workers.len() - 1
            }
        }
    }

    fn grant(&mut self, index: usize, ask: &Slot, outlook: Outlook) -> bool {
        let has_room = self.room_for(index, ask.class, outlook).0 > 0;
        if has_room {
            self.serial += 1;
            let mut slot = Slot { serial: self.serial, ..ask.clone() };
            slot.write.iter_mut().for_each(|write| write.sent = self.store_time);
            self.workers[index].slots.push(slot);
            self.workers[index].waiting[ask.class as usize] = None;
        }
        has_room
    }

    /// A slot that is no longer the worker's has been accounted for, and frees no other.
    fn end(&mut self, index: usize, end: &End) {
        let (class, worker) = (end.slot.class, &mut self.workers[index]);
        let id = (worker.id, end.slot.id);
        let is_unknown =
            end.runs_on || matches!(end.verdict, Some(Verdict::Failed | Verdict::Interrupted));
        let is_its_slot = |slot: &Slot| slot.id == end.slot.id && !slot.is_draining;
        let Some(at) = worker.slots.iter().position(is_its_slot) else {
            if !is_unknown {
                self.resolve(|slot| slot == id);
            }
            return;
        };
        let (slot, settings) = (worker.slots.swap_remove(at), worker.settings.clone());
        if end.may_have_run {
            self.charge(
                class,
                if end.runs_on { end.took.max(self.cost_of(class)) } else { end.took },
            );
        }
        if end.runs_on {
            self.abandon(id, &settings, self.now);
        }
        if is_unknown {
            self.doubt(
                id,
                slot.write.map(|write| Write { requests: end.parts, ..write }),
                &settings,
            );
        } else if let Some(write) =
            slot.write.filter(|w| w.request_id.is_some() && end.verdict == Some(Verdict::Answered))
        {
            // An idempotent write has been replayed.
            self.unconfirmed.retain(|entry| {
                entry.slot.0 != id.0
                    || entry.write.requests > 1
                    || entry.write.request_id != write.request_id
            });
        }

        let sent = self.now.saturating_sub(end.took);
        match end.verdict {
            Some(Verdict::Answered) => {
                self.answers.drain(..self.answers.len().saturating_sub(MAX_ANSWERS - 1));
                self.answers.push(Answer {
                    serial: end.slot.serial,
                    class,
                    took: end.took,
                    parts: end.parts,
                });
                let cost = &mut self.cost[class as usize];
                *cost = Some(cost.map_or(end.took, |mean| (7 * mean + end.took + 4) / 8));
                self.proven = [REQUESTS, TIME].map(|which| match self.observed_limits[which] {
                    Some(observed) if sent <= observed.at => self.proven[which],
                    _ => self.proven[which].max(end.spent_before[which]),
                });
            }
            Some(Verdict::Throttled(throttle)) => match throttle.kind {
                ThrottleKind::Requests => self.learn(REQUESTS, sent),
                ThrottleKind::ExecutionTime => self.learn(TIME, sent),
                ThrottleKind::Concurrency
                    if end.in_use_before > MIN_LIMIT
                        && self.concurrency_refusal.is_none_or(|l| l.at < sent) =>
                {
                    let level = end.in_use_before as u64;
                    self.concurrency_refusal =
                        Some(ObservedLimit { level, at: self.now, confirmed: false });
                }
                _ => {}
            },
            _ => {}
        }
    }
}

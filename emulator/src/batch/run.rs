//! Runs the operations of a batch, each when its time comes.

use super::{Batch, Group, reply::Reply};
use crate::{
    Emulator, Switch,
    api::{Caller, Database, References, Written, preference},
    backend::Booking,
    emulator::World,
    fault::{Effect, Scope},
    service::{Visit, reach},
    wire,
};
use bytes::Bytes;
use http::{Response, StatusCode};

const CONTINUE_ON_ERROR: &str = "odata.continue-on-error";

impl Batch {
    /// Moves the visit's clock on, and cuts `booking` short if a failure stops the batch.
    pub(crate) async fn run(
        &self,
        emulator: &Emulator,
        visit: &mut Visit,
        app: usize,
        booking: &mut Booking,
    ) -> Response<Bytes> {
        let switches = emulator.world().database.switches;
        let is_asked = matches!(preference(&visit.call, CONTINUE_ON_ERROR), Some("" | "true"));
        let persists =
            is_asked && !switches.has(Switch::BatchesStop) || switches.has(Switch::BatchesContinue);
        let mut reply = Reply::new("batch", &mut emulator.world().rng);
        for group in &self.groups {
            visit.now = booking.done_with(group.parts.end);
            reach(visit.now).await;
            let mut world = emulator.world();
            if let Err(status) = self.run_group(&mut world, visit, app, group, &mut reply)
                && !persists
            {
                world.backend.cut_short(booking, group.parts.end);
                return reply.into_response(status);
            }
        }
        let mut response = reply.into_response(StatusCode::OK);
        if persists {
            wire::append(response.headers_mut(), "preference-applied", CONTINUE_ON_ERROR);
        }
        response
    }

    /// Adds one part to `reply`: the group's responses, or only the one that failed it.
    fn run_group(
        &self,
        world: &mut World,
        visit: &Visit,
        app: usize,
        group: &Group,
        reply: &mut Reply,
    ) -> Result<(), StatusCode> {
        let World { database, directory, script, calls, rng, .. } = world;
        let content_id = |index: usize| self.envelopes[index].content_id.as_deref();
        let mut change_set = group.is_change_set.then(|| Reply::new("changeset", rng));
        let mut references = References::new();
        let mut run = |database: &mut Database| {
            for index in group.parts.clone() {
                let (part, origin) = (&visit.call.parts[index], &visit.origin);
                let caller = Caller { directory, app, origin, references: Some(&references) };
                let fault = script.strike(part, Scope::Operation, visit.now);
                let executed = fault.as_ref().is_none_or(|fault| fault.after_commit);
                let mut response = match executed && !self.envelopes[index].url_too_long {
                    true => database.respond(part, &caller),
                    false => wire::empty(StatusCode::URI_TOO_LONG),
                };
                if let Some(Effect::Respond(scripted)) = fault.map(|fault| fault.effect) {
                    response = *scripted;
                }
                let status = response.status();
                calls.update(visit.number, |call| {
                    (call.parts[index].executed, call.parts[index].status) =
                        (executed, Some(status));
                });
                if status.as_u16() >= 400 {
                    return Err((index, Box::new(response)));
                }
                if let Some((id, Written(path))) =
                    content_id(index).zip(response.extensions_mut().remove())
                {
                    references.insert(id.to_owned(), path);
                }
                change_set.as_mut().unwrap_or(reply).add(content_id(index), &response);
            }
            Ok(())
        };
        let is_atomic = group.is_change_set && !database.switches.has(Switch::PartialChangeSets);
        let outcome = if is_atomic { database.atomically(run) } else { run(database) };
        if let Err((index, mut response)) = outcome {
            wire::append(response.headers_mut(), "req_id", wire::new_id(rng));
            reply.add(content_id(index), &response);
            return Err(response.status());
        }
        if let Some(change_set) = change_set {
            reply.nest(change_set);
        }
        Ok(())
    }
}

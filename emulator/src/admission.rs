//! What a web server does around a request: identifies it, counts it in and out, and records it.

use crate::{
    Call, Fault, Limit,
    api::Caller,
    backend::Booking,
    batch::Batch,
    emulator::World,
    entra,
    fault::{Effect, Foreign, Scope},
    record::Record,
    service::Visit,
    wire,
};
use bytes::Bytes;
use http::{Response, StatusCode};
use std::{io, ops::RangeInclusive, time::Duration};
use tokio::time::Instant;

/// What each operation of a batch takes on top of its cost.
const BATCH_OVERHEAD: Duration = Duration::from_millis(1);

const SLOW_REFUSAL_MS: RangeInclusive<u64> = 28_000..=75_000;

impl World {
    pub(crate) fn arrive(
        &mut self,
        mut call: Call,
        now: Instant,
    ) -> io::Result<(Visit, Option<Fault>)> {
        let for_token = entra::serves(call.uri.path());
        let origin = self.origin_of(&call);
        if !for_token && !self.origins.contains(&origin) {
            let message = format!("the emulator is not at {origin}");
            return Err(io::Error::new(io::ErrorKind::ConnectionRefused, message));
        }
        let app = match for_token {
            true => entra::applicant(&self.directory, &call),
            false => self.directory.authenticate(&call, &origin, now),
        };
        let servers = self.profile.servers.max(1);
        call.user = app.map(|app| self.directory.apps[app].name.clone());
        call.arrived = now - self.started;
        call.server = (wire::pinned_server(&call.headers).filter(|&server| server < servers))
            .unwrap_or_else(|| self.rng.usize(..servers));
        let batch = Batch::parse(&mut call, &origin, self.database.switches);

        let scope = if for_token { Scope::TokenRequest } else { Scope::Request };
        let fault = self.script.strike(&call, scope, now);
        if fault.as_ref().is_some_and(|fault| matches!(fault.effect, Effect::Refuse)) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        if let Some(app) = app.filter(|_| !for_token) {
            self.usage.received += 1;
            self.directory.apps[app].usage.received += 1;
        }
        let number = self.record(for_token).push(&call);
        Ok((Visit { call, batch, number, origin, app, for_token, now }, fault))
    }

    fn origin_of(&self, call: &Call) -> String {
        match call.uri.scheme().zip(call.uri.authority()) {
            Some((scheme, authority)) => {
                let origin = format!("{scheme}://{authority}").to_ascii_lowercase();
                origin.trim_end_matches(":443").to_owned()
            }
            None => self.origins[0].clone(),
        }
    }

    /// Returns the app and its time in a slot; or the request's immediate answer.
    pub(crate) fn admit(
        &mut self,
        visit: &mut Visit,
    ) -> Result<(usize, Booking), Box<Response<Bytes>>> {
        let Visit { call, now, .. } = visit;
        if visit.for_token {
            return Err(entra::respond(&mut self.directory, &self.origins, call, *now).into());
        }
        let Some(index) = visit.app else { return Err(self.challenge(&visit.origin).into()) };
        let app = &mut self.directory.apps[index];
        if let Some(rejection) = app.rejection() {
            return Err(rejection.into_response().into());
        }
        let meter = app.meters.entry(call.server).or_default();
        let refusal = meter.admit(&self.profile, *now, &mut self.rng).err();
        let limit = refusal.map(|(limit, _)| limit);
        app.usage.arrive(limit);
        self.usage.arrive(limit);
        if let Some((limit, mut retry_after)) = refusal {
            self.calls.update(visit.number, |call| call.refused = Some(limit));
            if self.profile.slow_refusals && limit == Limit::ExecutionTime {
                let delay = Duration::from_millis(self.rng.u64(SLOW_REFUSAL_MS));
                *now += delay;
                retry_after = retry_after.saturating_sub(delay.as_secs());
            }
            return Err(wire::throttle(limit, retry_after, &self.profile).into());
        }
        let (steps, overhead) = match call.parts.is_empty() {
            true => (std::slice::from_mut(call), Duration::ZERO),
            false => (&mut call.parts[..], BATCH_OVERHEAD),
        };
        let caller = Caller {
            directory: &self.directory,
            app: index,
            origin: &visit.origin,
            references: None,
        };
        for step in &mut *steps {
            step.query = self.database.measure(step, &caller);
        }
        let costs = steps.iter().map(&self.cost);
        Ok((index, self.backend.schedule(costs, overhead, &self.profile, *now, &mut self.rng)))
    }

    fn challenge(&self, origin: &str) -> Response<Bytes> {
        let authority = self.authority.as_deref().unwrap_or(origin);
        let tenant = &self.directory.tenant;
        let mut response = wire::empty(StatusCode::UNAUTHORIZED);
        wire::append(
            response.headers_mut(),
            "www-authenticate",
            format!(
                "Bearer authorization_uri={authority}/{tenant}/oauth2/authorize, resource_id={origin}/"
            ),
        );
        response
    }

    pub(crate) fn complete(
        &mut self,
        visit: &Visit,
        app: usize,
        charge: Duration,
        response: &mut Response<Bytes>,
    ) {
        let app = &mut self.directory.apps[app];
        let meter = app.meters.entry(visit.call.server).or_default();
        if let Some(left) = meter.complete(charge, &self.profile, visit.now) {
            wire::budget_headers(response.headers_mut(), left);
        }
        app.usage.complete(charge);
        self.usage.complete(charge);
        self.calls.update(visit.number, |call| call.executed = true);
    }

    pub(crate) fn depart(&mut self, visit: &Visit, response: &mut Response<Bytes>) {
        if !visit.for_token && response.extensions_mut().remove::<Foreign>().is_none() {
            let organization = self.database.seeds.organization;
            wire::dress(response, &visit.call, self.profile.hint, organization, &mut self.rng);
        }
        let status = response.status();
        self.record(visit.for_token).update(visit.number, |call| call.status = Some(status));
    }

    pub(crate) fn note_time_taken(&mut self, visit: &Visit, took: Duration) {
        self.record(visit.for_token).update(visit.number, |call| call.took = took);
    }

    fn record(&mut self, for_token: bool) -> &mut Record {
        if for_token { &mut self.token_requests } else { &mut self.calls }
    }
}

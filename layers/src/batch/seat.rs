//! What lets a waiting request be sent in a batch, by a task that is not its own.

use super::{
    carrier,
    costs::Costs,
    shape::{self, Group, Kind},
};
use crate::{
    Body, Error, OnAdmit, Priority, Transport, admission::Departure, affinity::CookieStoreBelow,
    observe::Observer, transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::oneshot;

pub(super) type Outcome = Result<Response<Body>, Error>;

/// The way from one batch service to the server.
#[derive(Debug)]
pub(super) struct Route {
    pub(super) transport: Transport,
    pub(super) costs: Arc<Mutex<Costs>>,
}

/// A request extension, in an `Arc`.
pub(crate) struct Seat {
    pub(super) route: Arc<Route>,
    pub(super) kind: Kind,
    group: Group,
    pub(super) request: Request<Bytes>,
    pub(super) observer: Option<Observer>,
    pub(super) on_admit: Option<OnAdmit>,
    caller: Mutex<Option<oneshot::Sender<Outcome>>>,
}

impl Seat {
    /// `None` for a request that must go alone.
    pub(super) fn new(
        original: &Request<Body>,
        route: &Arc<Route>,
    ) -> Option<(Arc<Self>, oneshot::Receiver<Outcome>)> {
        let (kind, group) = shape::examine(original)?;
        let mut request = Request::new(original.body().as_bytes()?.clone());
        *request.method_mut() = original.method().clone();
        *request.uri_mut() = original.uri().clone();
        *request.headers_mut() = original.headers().clone();
        if let Some(&store) = original.extensions().get::<CookieStoreBelow>() {
            request.extensions_mut().insert(store);
        }
        let (caller, outcome) = oneshot::channel();
        let seat = Self {
            route: route.clone(),
            kind,
            group,
            request,
            observer: original.extensions().get().cloned(),
            on_admit: original.extensions().get().cloned(),
            caller: Mutex::new(Some(caller)),
        };
        Some((Arc::new(seat), outcome))
    }

    /// Chooses up to `most` of the `waiting` requests to go with this one.
    pub(crate) fn choose<'a, K>(
        &self,
        waiting: impl Iterator<Item = (K, &'a Self)>,
        most: usize,
        priority: Priority,
    ) -> Vec<K> {
        let costs = self.route.costs.lock();
        let share = |seat: &Self| costs.share(seat.kind, seat.request.body().len(), priority);
        let Some(mut filled) = share(self) else { return Vec::new() };
        let may_share =
            |seat: &Self| Arc::ptr_eq(&seat.route, &self.route) && seat.group == self.group;
        (waiting.filter(|(_, seat)| may_share(seat)))
            .filter_map(|(key, seat)| Some((key, share(seat)?)))
            .map_while(|(key, share)| {
                filled += share;
                (filled <= 1.0).then_some(key)
            })
            .take(most.min(costs.most_parts - 1))
            .collect()
    }

    /// The task that sends a batch, and answers its callers.
    pub(crate) fn depart(&self, departure: Departure) -> BoxFuture<()> {
        Box::pin(carrier::carry(self.route.clone(), departure))
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.caller.lock().as_ref().is_none_or(oneshot::Sender::is_closed)
    }

    /// Only the first answer counts.
    pub(crate) fn answer(&self, outcome: impl FnOnce() -> Outcome) {
        let caller = self.caller.lock().take();
        caller.map(|caller| caller.send(outcome()));
    }
}

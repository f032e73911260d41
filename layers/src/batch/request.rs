//! What lets a waiting request be sent in a batch, by a task that is not its own.

use super::{
    costs::Costs,
    shape::{self, Group, Kind},
};
use crate::{
    Body, Error, OnAdmit, Priority,
    admission::{Batchable, Waiting},
    affinity::CookieStoreBelow,
    observe::Observer,
};
use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use std::{any::Any, sync::Arc};
use tokio::sync::oneshot;
use tower::util::BoxCloneService;

pub(super) type Outcome = Result<Response<Body>, Error>;

/// The way from one batch service to the server.
#[derive(Debug)]
pub(super) struct Route {
    /// The mutex spares the inner service from having to be `Sync`.
    pub(super) service: Mutex<BoxCloneService<Request<Body>, Response<Body>, Error>>,
    pub(super) costs: Arc<Mutex<Costs>>,
}

/// A copy of a request, and the way to its caller.
pub(super) struct BatchRequest {
    pub(super) route: Arc<Route>,
    pub(super) kind: Kind,
    group: Group,
    pub(super) request: Request<Bytes>,
    pub(super) observer: Option<Observer>,
    pub(super) on_admit: Option<OnAdmit>,
    caller: Mutex<Option<oneshot::Sender<Outcome>>>,
}

impl BatchRequest {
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
        let copy = Self {
            route: route.clone(),
            kind,
            group,
            request,
            observer: original.extensions().get().cloned(),
            on_admit: original.extensions().get().cloned(),
            caller: Mutex::new(Some(caller)),
        };
        Some((Arc::new(copy), outcome))
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.caller.lock().as_ref().is_none_or(oneshot::Sender::is_closed)
    }

    /// Only the first answer counts.
    pub(super) fn answer(&self, outcome: Outcome) {
        if let Some(caller) = self.caller.lock().take() {
            let _ = caller.send(outcome);
        }
    }
}

impl Batchable for BatchRequest {
    fn choose(&self, waiting: Waiting<'_, '_>, max: usize, priority: Priority) -> Vec<usize> {
        let costs = self.route.costs.lock();
        let share = |one: &Self| costs.share(one.kind, one.request.body().len(), priority);
        let Some(mut filled) = share(self) else { return Vec::new() };
        let mut chosen = Vec::new();
        for (number, other) in waiting {
            let other = (other as &dyn Any).downcast_ref::<Self>().filter(|other| {
                Arc::ptr_eq(&other.route, &self.route) && other.group == self.group
            });
            let Some(share) = other.and_then(share) else { continue };
            filled += share;
            if filled > 1.0 || chosen.len() == max.min(costs.max_parts - 1) {
                break;
            }
            chosen.push(number);
        }
        chosen
    }
}

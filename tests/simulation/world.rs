//! One seed's environment and workers.

use dataverse_emulator::{AppUser, Emulator, Profile};
use dataverse_tower::{
    BatchLayer, Body, Credential, Dataverse, Ticket, Transport,
    shared::{Change, MemoryStore, Scope, SharedBudget, Store, StoreFuture},
};
use fastrand::Rng;
use http::Request;
use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};
use tower::{ServiceExt, service_fn};

pub(crate) struct World {
    pub(crate) emulator: Emulator,
    /// The users that stay in every pool, under their names.
    pub(crate) users: Vec<(&'static str, AppUser)>,
    /// A user that comes and goes.
    pub(crate) visitor: AppUser,
    /// A person who changes rows between jobs.
    pub(crate) editor: AppUser,
    /// Several share a budget.
    pub(crate) workers: Vec<Dataverse>,
    pub(crate) store: Option<FlakyStore>,
    /// No resize goes above it. `None` is automatic.
    pub(crate) limit: Option<usize>,
    pub(crate) wire: Wire,
}

impl World {
    pub(crate) fn new(rng: &mut Rng) -> Self {
        let profiles = [Profile::sandbox(), Profile::production(), Profile::harsh()];
        let emulator = Emulator::seeded(rng.choice(profiles).unwrap(), rng.u64(..));
        emulator.set_token_lifetime(Duration::from_secs(rng.choice([20, 400, 3600]).unwrap()));
        let names = ["a", "b", "c"].into_iter().take(rng.usize(1..=3));
        let mut world = Self {
            users: names.map(|name| (name, emulator.add_user(name))).collect(),
            visitor: emulator.add_user("visitor"),
            editor: emulator.add_user("editor"),
            emulator,
            workers: Vec::new(),
            store: rng.bool().then(FlakyStore::default),
            limit: (rng.u8(..4) > 0).then(|| rng.usize(1..=6)),
            wire: Wire::default(),
        };
        let workers = if world.store.is_some() { rng.usize(2..=3) } else { 1 };
        world.workers = (0..workers).map(|_| world.worker(rng.bool())).collect();
        world
    }

    fn worker(&self, batches: bool) -> Dataverse {
        let url = self.emulator.url();
        let transport = self.wire.to(self.emulator.clone());
        let mut builder = Dataverse::builder().url(&url).authority_host(&url).transport(transport);
        for (name, user) in &self.users {
            let credential = Credential::client_secret(&user.client_id(), &user.secret());
            builder = builder.identity(name, credential);
        }
        if batches {
            builder = builder.batch(BatchLayer::new());
        }
        if let Some(store) = &self.store {
            builder = builder.shared_budget(SharedBudget::new(store.clone()));
        }
        let worker = builder.build().unwrap();
        worker.set_concurrency(self.limit);
        worker
    }

    pub(crate) fn mend(&self) {
        self.emulator.clear_faults();
        self.store.iter().for_each(|store| store.set(Health::Up));
    }
}

/// Counts each identity's open requests, over all workers.
#[derive(Clone, Default)]
pub(crate) struct Wire(Arc<Mutex<HashMap<String, Open>>>);

#[derive(Default)]
struct Open {
    /// Each open request holds a clone.
    requests: Arc<()>,
    peak: usize,
}

impl Wire {
    fn to(&self, emulator: Emulator) -> Transport {
        let wire = self.clone();
        Transport::new(service_fn(move |request: Request<Body>| {
            let open = wire.open(&request);
            let response = emulator.clone().oneshot(request);
            async move { response.await.inspect(|_| drop(open)) }
        }))
    }

    fn open(&self, request: &Request<Body>) -> Option<Arc<()>> {
        // A worker must ask who it is before it can join that user's budget.
        let is_limited = !request.uri().path().ends_with("/WhoAmI");
        let ticket = request.extensions().get::<Ticket>().filter(|_| is_limited)?;
        let mut identities = self.0.lock().unwrap();
        let open = identities.entry(ticket.identity().to_string()).or_default();
        open.peak = open.peak.max(Arc::strong_count(&open.requests));
        Some(open.requests.clone())
    }

    pub(crate) fn peak(&self, identity: &str) -> usize {
        self.0.lock().unwrap().get(identity).map_or(0, |open| open.peak)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Health {
    #[default]
    Up,
    Down,
    /// Changes take effect, and then report an error.
    LosingReplies,
}

#[derive(Clone, Default)]
pub(crate) struct FlakyStore {
    inner: MemoryStore,
    health: Arc<Mutex<Health>>,
    /// Every record that was written, end to end.
    pub(crate) written: Arc<Mutex<Vec<u8>>>,
}

impl FlakyStore {
    pub(crate) fn set(&self, health: Health) {
        *self.health.lock().unwrap() = health;
    }
}

impl Store for FlakyStore {
    fn update(&self, scope: Scope, mut change: Change) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            let (health, written) = (*self.health.lock().unwrap(), self.written.clone());
            if health != Health::Down {
                let change = move |old: Option<&[u8]>, now| {
                    change(old, now).inspect(|new| written.lock().unwrap().extend_from_slice(new))
                };
                self.inner.update(scope, Box::new(change)).await?;
            }
            if health == Health::Up { Ok(()) } else { Err("connection reset".into()) }
        })
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        self.inner.scopes()
    }

    fn is_volatile(&self) -> bool {
        self.inner.is_volatile()
    }
}

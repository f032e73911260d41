//! One seed's environment and workers.

use bytes::Bytes;
use dataverse_emulator::{AppUser, Emulator, Profile};
use dataverse_tower::{
    BatchLayer, Body, Credential, Dataverse, Ticket, Transport,
    shared::{Change, MemoryStore, Scope, SharedBudget, Store, StoreFuture},
};
use fastrand::Rng;
use futures_util::{TryFutureExt, stream};
use http::Request;
use http_body::Frame;
use http_body_util::StreamBody;
use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tower::service_fn;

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
        emulator.switch_on(dataverse_emulator::Switch::StrictBatches);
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
        self.wire.stall_bodies(0);
        self.store.iter().for_each(|store| store.set(Health::Up));
    }
}

/// The way to the emulator, on which the bodies of replies can stall.
#[derive(Clone, Default)]
pub(crate) struct Wire {
    /// How many of the next replies to the callers' own requests stall.
    stalls: Arc<AtomicUsize>,
}

impl Wire {
    pub(crate) fn stall_bodies(&self, count: usize) {
        self.stalls.store(count, Relaxed);
    }

    fn to(&self, emulator: Emulator) -> Transport {
        let (stalls, emulator) = (self.stalls.clone(), Transport::new(emulator));
        Transport::new(service_fn(move |request: Request<Body>| {
            let take_one = || stalls.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            let stalls = request.extensions().get::<Ticket>().is_some() && take_one().is_ok();
            let never =
                || Body::new(StreamBody::new(stream::pending::<io::Result<Frame<Bytes>>>()));
            emulator.send(request).map_ok(move |response| {
                // Only its body says whether a 429 pauses the identity, so that pause would be late.
                let stalls = stalls && response.status() != 429;
                response.map(|body| if stalls { never() } else { body })
            })
        }))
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

//! Workers that share a real store, in virtual time.

use crate::redis_server::RedisServer;
use dataverse_emulator::{AppUser, Call, Cost, Emulator, Profile};
use dataverse_tower::{
    Body, Builder, Credential, Dataverse, Error, Transport,
    shared::{
        BudgetStatus, Change, MemoryStore, Operator, Scope, SharedBudget, Store, StoreFuture,
    },
    store::{RedisStore, SqliteStore},
};
use http::{Request, Response};
use std::{
    any::Any,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, SystemTime},
};
use tokio::{runtime::Runtime, task::JoinHandle, time::Instant};

pub(crate) type Outcome = Result<Response<Body>, Error>;

pub(crate) struct Site {
    pub(crate) emulator: Emulator,
    pub(crate) user: AppUser,
    pub(crate) store: Wrapped,
    _server: Box<dyn Any>,
}

/// A store on the test's clock, that the test can break.
#[derive(Clone)]
pub(crate) struct Wrapped {
    inner: Arc<dyn Store>,
    started: Instant,
    state: Arc<Mutex<State>>,
    /// While set, this handle's operations hang, as those of a process that is stopped.
    pub(crate) is_cut_off: Arc<Mutex<bool>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) is_down: bool,
    /// Operations take effect, and then report an error.
    pub(crate) loses_replies: bool,
    /// Each new value is an empty store.
    pub(crate) generation: u128,
    pub(crate) clock_step: i64,
    pub(crate) latency: Duration,
    pub(crate) updates: usize,
    pub(crate) records: Vec<String>,
}

impl Site {
    pub(crate) fn on_memory() -> Self {
        Self::new(MemoryStore::new(), ())
    }

    pub(crate) fn on_sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::new(SqliteStore::new(folder.path().join("budget.db")).unwrap(), folder)
    }

    pub(crate) fn on_redis() -> Self {
        let server = RedisServer::start();
        Self::new(RedisStore::new(&server.url()).unwrap(), server)
    }

    fn new(store: impl Store, server: impl Any) -> Self {
        fastrand::seed(7);
        let emulator = Emulator::new(Profile { slots: 1000, ..Profile::sandbox() });
        let (state, is_cut_off) = Default::default();
        let store = Wrapped { inner: Arc::new(store), started: Instant::now(), state, is_cut_off };
        Self { user: emulator.add_user("a"), emulator, store, _server: Box::new(server) }
    }

    pub(crate) fn builder(&self, name: &str, user: &AppUser) -> Builder {
        let url = self.emulator.url();
        let builder = Dataverse::builder().transport(Transport::new(self.emulator.clone()));
        builder
            .url(&url)
            .authority_host(&url)
            .identity(name, Credential::client_secret(&user.client_id(), &user.secret()))
    }

    pub(crate) fn settings(&self) -> SharedBudget {
        SharedBudget::new(self.store.clone())
    }

    /// A worker that has joined. Each has another name for the same user.
    pub(crate) async fn worker(&self, settings: SharedBudget) -> Dataverse {
        let name = format!("label {}", self.emulator.calls().len());
        let worker = self.builder(&name, &self.user).shared_budget(settings).build().unwrap();
        let who_am_i = Request::get("/api/data/v9.2/WhoAmI").body(Body::empty()).unwrap();
        worker.send(who_am_i).await.unwrap();
        worker
    }

    pub(crate) async fn workers<const N: usize>(&self, limit: usize) -> [Dataverse; N] {
        let mut workers = Vec::new();
        for _ in 0..N {
            workers.push(self.worker(self.settings().concurrency(limit)).await);
        }
        workers.try_into().unwrap()
    }

    /// Makes every write take about this long.
    pub(crate) fn slow_down(&self, millis: u64) {
        let write = Cost { charged: 0.0, ..Cost::millis(millis) };
        self.emulator
            .set_cost(move |call| if call.method == "POST" { write } else { Cost::LOOKUP });
    }

    pub(crate) fn writes(&self) -> Vec<Call> {
        self.emulator.calls().into_iter().filter(|call| call.method == "POST").collect()
    }

    pub(crate) fn operator(&self) -> Operator {
        Operator::new(self.store.clone())
    }

    pub(crate) async fn status(&self) -> BudgetStatus {
        let mut budgets = self.operator().status().await.unwrap();
        budgets.retain(|budget| budget.scope.user.to_string() == self.user.user_id());
        budgets.pop().unwrap()
    }

    /// Seconds on the emulator's clock.
    pub(crate) fn now(&self) -> f64 {
        self.store.started.elapsed().as_secs_f64()
    }
}

impl Wrapped {
    pub(crate) fn set<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        change(&mut self.state.lock().unwrap())
    }

    /// The same store, with a line of its own to cut.
    pub(crate) fn own_line(&self) -> Self {
        Self { is_cut_off: Arc::default(), ..self.clone() }
    }

    /// Virtual time stands still during a blocking task, so real I/O takes none of it.
    async fn outside<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
        static REAL: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        tokio::task::spawn_blocking(|| REAL.block_on(work)).await.unwrap()
    }

    fn in_generation(&self, scope: Scope) -> Scope {
        let organization = scope.organization.as_u128() ^ self.set(|state| state.generation);
        Scope { organization: uuid::Uuid::from_u128(organization), ..scope }
    }
}

impl Store for Wrapped {
    fn update(&self, scope: Scope, mut change: Change) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            let latency = self.set(|state| state.latency);
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            if *self.is_cut_off.lock().unwrap() {
                std::future::pending::<()>().await;
            }
            self.set(|state| state.updates += 1);
            if self.set(|state| state.is_down) {
                return Err("connection refused".into());
            }
            let seconds = 1_800_000_000u64.strict_add_signed(self.set(|state| state.clock_step));
            let now =
                SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) + self.started.elapsed();
            let (this, scope) = (self.clone(), self.in_generation(scope));
            let state = self.state.clone();
            let change = move |old: Option<&[u8]>, _| {
                let keep = |new: &Vec<u8>| {
                    state.lock().unwrap().records.push(String::from_utf8_lossy(new).into())
                };
                change(old, now).inspect(keep)
            };
            Self::outside(async move { this.inner.update(scope, Box::new(change)).await }).await?;
            if self.set(|state| state.loses_replies) {
                Err("connection reset".into())
            } else {
                Ok(())
            }
        })
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        let inner = self.inner.clone();
        Box::pin(Self::outside(async move { inner.scopes().await }))
    }

    fn is_volatile(&self) -> bool {
        self.inner.is_volatile()
    }
}

pub(crate) fn create(tag: &str) -> Request<Body> {
    let request =
        Request::post("/api/data/v9.2/accounts").header("content-type", "application/json");
    request.header("x-tag", tag).body(Body::from(r#"{"name":"Contoso"}"#)).unwrap()
}

pub(crate) fn tagged(tag: &'static str) -> impl Fn(&Call) -> bool {
    move |call| call.header("x-tag") == Some(tag)
}

pub(crate) fn spawn(worker: &Dataverse, count: usize, tag: &str) -> Vec<JoinHandle<Outcome>> {
    (0..count).map(|_| tokio::spawn(worker.send(create(tag)))).collect()
}

pub(crate) async fn all_succeed(calls: impl IntoIterator<Item = Vec<JoinHandle<Outcome>>>) {
    for call in calls.into_iter().flatten().collect::<Vec<_>>() {
        assert_eq!(call.await.unwrap().unwrap().status(), 204);
    }
}

pub(crate) async fn pass(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

#[track_caller]
pub(crate) fn assert_arrives(call: &Call, least: f64, most: f64) {
    let at = call.arrived.as_secs_f64();
    assert!((least..=most).contains(&at), "{at} is not {least}..={most} s");
}

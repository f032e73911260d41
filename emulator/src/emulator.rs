use crate::{
    AppUser, Call, Cost, Fault, InvalidInput, Profile, Switch, Table, Usage, api::Database,
    backend::Backend, directory::Directory, fault::Script, record::Record,
};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde_json::Value;
use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::time::Instant;

/// One Dataverse environment and its Entra tenant. Clones refer to the same one.
///
/// It starts with `accounts`, `contacts`, `tasks` and a few other standard tables, and with no
/// application users.
#[derive(Clone)]
pub struct Emulator(Arc<Mutex<World>>);

pub(crate) struct World {
    pub(crate) profile: Profile,
    pub(crate) cost: Box<dyn Fn(&Call) -> Cost + Send>,
    /// The first is the in-process URL; the others are those of servers.
    pub(crate) origins: Vec<String>,
    pub(crate) authority: Option<String>,
    pub(crate) started: Instant,
    pub(crate) rng: fastrand::Rng,
    pub(crate) directory: Directory,
    pub(crate) database: Database,
    pub(crate) backend: Backend,
    pub(crate) script: Script,
    pub(crate) usage: Usage,
    pub(crate) calls: Record,
    pub(crate) token_requests: Record,
}

impl Emulator {
    /// An environment with these limits.
    pub fn new(profile: Profile) -> Self {
        Self::seeded(profile, 0)
    }

    /// The same, with another seed for its ids, secrets, service times and choice of server.
    pub fn seeded(profile: Profile, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(World {
            profile,
            cost: Box::new(Cost::of),
            origins: vec!["https://dataverse.test".to_owned()],
            authority: None,
            started: Instant::now(),
            directory: Directory::new(rng.fork()),
            database: Database::new(rng.fork()),
            rng,
            backend: Backend::default(),
            script: Script::default(),
            usage: Usage::default(),
            calls: Record::new(),
            token_requests: Record::new(),
        })))
    }

    /// The URL of the environment, and of its Entra authority, for calls made in process.
    pub fn url(&self) -> String {
        self.world().origins[0].clone()
    }

    /// Changes that URL. The default is `https://dataverse.test`.
    pub fn set_url(&self, url: &str) {
        url.trim_end_matches('/').clone_into(&mut self.world().origins[0]);
    }

    /// Sets the authority that the 401 challenge names. The default is the emulator itself.
    pub fn set_authority(&self, url: &str) {
        self.world().authority = Some(url.trim_end_matches('/').to_owned());
    }

    /// The id of the tenant. It is also the `IDENTITY_HEADER` of the managed identity endpoint,
    /// which is at `/msi/token`.
    pub fn tenant_id(&self) -> String {
        self.world().directory.tenant.clone()
    }

    /// Sets the lifetime of tokens issued from now on. The default is 3,599 seconds.
    pub fn set_token_lifetime(&self, lifetime: Duration) {
        self.world().directory.token_lifetime = lifetime;
    }

    /// Registers an application and makes it a user. `name` identifies it in the record.
    pub fn add_user(&self, name: &str) -> AppUser {
        let World { directory, database, .. } = &mut *self.world();
        let index = directory.add(name);
        let app = &directory.apps[index];
        database.add_user(app.user_id, name, &app.client_id, app.object_id());
        AppUser { emulator: self.clone(), index }
    }

    /// Adds an empty table, in place of any with the same logical name or entity set.
    pub fn add_table(&self, table: Table) {
        self.world().database.add(table);
    }

    /// Adds the tables of a file that `dvtower schema` has saved, as [`add_table`](Self::add_table)
    /// would. If the file has a mistake, none is added.
    pub fn add_schema(&self, json: &str) -> Result<(), InvalidInput> {
        self.world().database.add_schema(json)
    }

    /// Creates rows as `POST`s from the user `SYSTEM` would, but at once and off the record. It
    /// stops at the first that Dataverse would refuse.
    ///
    /// ```
    /// # use serde_json::json;
    /// # let emulator = dataverse_emulator::Emulator::default();
    /// emulator.add_rows("accounts", (0..1000).map(|n| json!({ "name": format!("Account {n}") })))?;
    /// # Ok::<(), dataverse_emulator::InvalidInput>(())
    /// ```
    pub fn add_rows(
        &self,
        entity_set: &str,
        rows: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<(), InvalidInput> {
        for (index, row) in rows.into_iter().enumerate() {
            let invalid =
                |cause: &str| InvalidInput(format!("row {index} of `{entity_set}`: {cause}"));
            let json = serde_json::to_string(&row).map_err(|error| invalid(&error.to_string()))?;
            let World { database, origins, started, .. } = &mut *self.world();
            let added = database.add_row(entity_set, &json, &origins[0], started.elapsed());
            added.map_err(|refusal| invalid(refusal.message()))?;
        }
        Ok(())
    }

    /// Sets the clock that dates rows and change tokens. It starts at the beginning of 2027, and
    /// runs with tokio's.
    pub fn set_time(&self, now: SystemTime) {
        let World { database, started, .. } = &mut *self.world();
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        database.set_time(since_1970, started.elapsed());
    }

    /// Changes one of the emulator's assumptions from now on.
    pub fn switch_on(&self, switch: Switch) {
        self.world().database.switch_on(switch);
    }

    /// Adds a custom action or function, in place of any with the same name.
    ///
    /// `handler` gets an object: the body of a `POST`, or the parameters of a `GET`. A call that is
    /// bound to a row, as `set(key)/Microsoft.Dynamics.CRM.<name>`, adds the row's id as `Target`.
    /// A null result is a 204, an object is the body, and anything else is the body's `value`.
    /// `handler` must not call the emulator.
    ///
    /// ```
    /// # use serde_json::json;
    /// # let emulator = dataverse_emulator::Emulator::default();
    /// // GET new_Echo(Text=@t)?@t='hello'
    /// emulator.add_operation("new_Echo", |input| json!({ "Echo": input["Text"] }));
    /// ```
    pub fn add_operation(&self, name: &str, handler: impl Fn(&Value) -> Value + Send + 'static) {
        self.world().database.operations.insert(name.to_owned(), Box::new(handler));
    }

    /// Decides what each request costs from now on; the default is [`Cost::of`]. It is asked
    /// about each operation of a `$batch`, in place of the batch. `cost` must not call the
    /// emulator.
    pub fn set_cost(&self, cost: impl Fn(&Call) -> Cost + Send + 'static) {
        self.world().cost = Box::new(cost);
    }

    /// Adds a fault to the script. A request is struck by the first one that matches it.
    pub fn inject(&self, fault: Fault) {
        self.world().script.0.push((fault, Instant::now()));
    }

    /// Empties the script.
    pub fn clear_faults(&self) {
        self.world().script.0.clear();
    }

    /// The rows of an entity set in order of id, as a `GET` would return them but without their
    /// null columns. A [`Value`] holds decimals as `f64`, so read over the wire to see all of their
    /// digits.
    pub fn rows(&self, entity_set: &str) -> Vec<Value> {
        self.world().database.rows(entity_set)
    }

    /// The latest requests to Dataverse, in order of arrival.
    pub fn calls(&self) -> Vec<Call> {
        self.world().calls.to_vec()
    }

    /// The latest requests for tokens, in order of arrival.
    pub fn token_requests(&self) -> Vec<Call> {
        self.world().token_requests.to_vec()
    }

    /// How many requests to Dataverse the record keeps. The default is 100,000.
    pub fn keep_calls(&self, calls: usize) {
        self.world().calls.capacity = calls;
    }

    /// The counts of all users' requests together.
    pub fn usage(&self) -> Usage {
        self.world().usage
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }
}

impl Default for Emulator {
    fn default() -> Self {
        Self::new(Profile::default())
    }
}

impl fmt::Debug for Emulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emulator").finish_non_exhaustive()
    }
}

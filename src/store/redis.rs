use crate::{
    ConfigError,
    shared::{Change, Scope, Store, StoreFuture},
};
use redis::{
    AsyncConnectionConfig, Client, Cmd, FromRedisValue, IntoConnectionInfo, RedisError,
    RedisResult, Script, TlsCertificates, aio::MultiplexedConnection, cluster::ClusterClient,
    cluster_async::ClusterConnection, io::tcp::TcpSettings,
};
use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};
use tokio::sync::Mutex;
use tower::BoxError;
use uuid::Uuid;

const SCOPES: &str = "dataverse-tower:scopes";
const PATIENCE: Duration = Duration::from_secs(2);

/// After this many conflicts a worker is given the next turn, so that a distant one does not starve.
const CONFLICTS_TO_CLAIM: u32 = 3;

static SWAP: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("swap.lua")));

/// A store in Redis 5 or later, for processes on any number of hosts. Clones share a connection,
/// which is made again after any error.
///
/// Each scope is one hash, `dataverse-tower:{<scope>}`, and `dataverse-tower:scopes` lists them. No
/// command touches two keys, so they suit Redis Cluster. Time is the server's.
#[derive(Clone)]
pub struct RedisStore {
    server: Arc<Server>,
    connection: Arc<Mutex<Option<Connection>>>,
}

enum Server {
    Single(Box<Client>),
    Cluster(Box<ClusterClient>),
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// A record's tag, the record, the server's time in milliseconds, and whether it is another's turn.
type Stored = (String, Option<Vec<u8>>, u64, bool);

impl RedisStore {
    /// The store at `redis://[[user]:password@]host[:port][/database]`.
    ///
    /// The scheme `rediss` uses TLS with the system's roots, or those in `SSL_CERT_FILE`. For a
    /// cluster, name any one node with `redis+cluster` or `rediss+cluster`.
    pub fn new(url: &str) -> Result<Self, ConfigError> {
        Self::build(url, None)
    }

    /// The same, with TLS that trusts only the root certificates in `pem`.
    pub fn trusting(url: &str, pem: impl Into<Vec<u8>>) -> Result<Self, ConfigError> {
        Self::build(url, Some(TlsCertificates { client_tls: None, root_cert: Some(pem.into()) }))
    }

    fn build(url: &str, certificates: Option<TlsCertificates>) -> Result<Self, ConfigError> {
        if certificates.is_some() || !(url.starts_with("redis:") || url.starts_with("redis+")) {
            // For TLS the redis crate uses the process's provider, and panics if rustls cannot choose.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        // A record can take two writes, and the second would wait 40 ms for an acknowledgement.
        let tcp = TcpSettings::default().set_nodelay(true);
        let server = match url.split_once("+cluster:").filter(|(scheme, _)| !scheme.contains(':')) {
            None => url.into_connection_info().and_then(|server| {
                let server = server.set_tcp_settings(tcp);
                let client = match certificates {
                    Some(certificates) => Client::build_with_tls(server, certificates),
                    None => Client::open(server),
                };
                Ok(Server::Single(Box::new(client?)))
            }),
            Some((scheme, rest)) => {
                let builder =
                    ClusterClient::builder([format!("{scheme}:{rest}")]).tcp_settings(tcp);
                let builder =
                    builder.connection_timeout(PATIENCE).response_timeout(PATIENCE).retries(2);
                let builder =
                    certificates.into_iter().fold(builder, |builder, own| builder.certs(own));
                builder.build().map(|client| Server::Cluster(Box::new(client)))
            }
        };
        // Only the kind is quoted, since the detail can hold the password.
        let invalid = |error: RedisError| {
            let kind = error.category();
            ConfigError::new(format!(
                "{kind}: a Redis URL must look like redis://:password@host:6379, percent-encoded"
            ))
        };
        Ok(Self { server: Arc::new(server.map_err(invalid)?), connection: Arc::default() })
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let mut current = self.connection.lock().await;
        let connection = match (&*current, &*self.server) {
            (Some(connection), _) => return Ok(connection.clone()),
            (None, Server::Cluster(client)) => {
                Connection::Cluster(client.get_async_connection().await?)
            }
            (None, Server::Single(client)) => {
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(Some(PATIENCE))
                    .set_response_timeout(Some(PATIENCE));
                Connection::Single(
                    client.get_multiplexed_async_connection_with_config(&config).await?,
                )
            }
        };
        Ok(current.insert(connection).clone())
    }

    /// An idle connection may have been closed, so one that is dropped gets a second try. That is
    /// safe: a swap that had worked meets its own tag, or else its change is repeated.
    async fn with<T, F>(&self, work: impl Fn(Connection) -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let mut may_repeat = true;
        loop {
            let error = match work(self.connect().await.map_err(without_detail)?).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            *self.connection.lock().await = None;
            if !(error.is_connection_dropped() && std::mem::take(&mut may_repeat)) {
                return Err(error);
            }
        }
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.with(|connection| async move {
            match connection {
                Connection::Single(mut connection) => command.query_async(&mut connection).await,
                Connection::Cluster(mut connection) => command.query_async(&mut connection).await,
            }
        })
        .await
    }

    /// Runs `swap.lua`, which explains the arguments. `None` if the record has been replaced.
    async fn swap(
        &self,
        key: &str,
        arguments: (&str, &str, &[u8], bool),
    ) -> RedisResult<Option<Stored>> {
        let mut script = SWAP.key(key);
        let script = &*script.arg(arguments);
        self.with(|connection| async move {
            match connection {
                Connection::Single(mut connection) => script.invoke_async(&mut connection).await,
                Connection::Cluster(mut connection) => script.invoke_async(&mut connection).await,
            }
        })
        .await
    }

    async fn change(&self, scope: Scope, mut change: Change) -> Result<(), BoxError> {
        let (key, own_tag) =
            (format!("dataverse-tower:{{{scope}}}"), Uuid::new_v4().simple().to_string());
        let read = ("", &*own_tag, &[][..], false);
        let mut stored = self.swap(&key, read).await?;
        for conflicts in 0.. {
            let Some((tag, record, now, _)) = stored.filter(|(tag, ..)| *tag != own_tag) else {
                break;
            };
            let now = SystemTime::UNIX_EPOCH + Duration::from_millis(now);
            let Some(new) = change(record.as_deref(), now) else {
                if conflicts > CONFLICTS_TO_CLAIM {
                    self.swap(&key, read).await?;
                }
                break;
            };
            if record.is_none() {
                self.query::<()>(redis::cmd("SADD").arg(SCOPES).arg(scope.to_string())).await?;
            }
            stored =
                self.swap(&key, (&tag, &own_tag, &new, conflicts >= CONFLICTS_TO_CLAIM)).await?;
            if conflicts > 2 * CONFLICTS_TO_CLAIM && matches!(stored, Some((.., true))) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    }
}

/// A server that does not know `AUTH` answers by quoting it, password and all.
fn without_detail(error: RedisError) -> RedisError {
    match error.detail().is_some_and(|detail| detail.contains("unknown command")) {
        true => (error.kind(), "the server does not know a command of the sign-in").into(),
        false => error,
    }
}

impl Store for RedisStore {
    fn update(&self, scope: Scope, change: Change) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            self.change(scope, change).await.map_err(|error| format!("Redis: {error}").into())
        })
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        Box::pin(async {
            let scopes: Vec<String> = self.query(redis::cmd("SMEMBERS").arg(SCOPES)).await?;
            scopes.iter().map(|scope| Ok(scope.parse()?)).collect()
        })
    }

    fn is_volatile(&self) -> bool {
        true
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}

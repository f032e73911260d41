use super::{Dataverse, Parts};
use crate::{
    BatchLayer, BearerAuthLayer, Body, BudgetLayer, CacheLayer, CircuitBreakerLayer,
    ConcurrencyLimitLayer, Config, ConfigError, ConnectionString, Environment, GateLayer, Https,
    IdentityBalancerLayer, MetricsLayer, Origin, Pool, RequestIdLayer, SharedBudgetLayer,
    StripAffinityLayer, ThrottleRetryLayer, Transport, WaitLimit,
    api::Client,
    auth::TokenSource,
    balance::{IdentityBalancerBuilder, LeastLoaded, Strategy},
    budget::Budget,
    gate::Gate,
    limit::{Auto, Sizing},
    shared::SharedBudget,
};
use http::{Request, Response};
use opentelemetry::metrics::Meter;
use std::{any::Any, fmt, sync::Arc};
use tower::{Layer, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;

type AddIdentity = Box<dyn FnOnce(&Pool) -> Result<(), ConfigError> + Send>;
type ChangeBreaker = Box<dyn FnOnce(CircuitBreakerLayer) -> CircuitBreakerLayer + Send>;

/// The settings of a [`Dataverse`]. Mistakes in them are reported by [`build`](Self::build).
#[must_use]
pub struct Builder {
    name: Option<String>,
    origin: Option<Origin>,
    authority: Option<Origin>,
    identities: Vec<AddIdentity>,
    https: Https,
    transport: Option<Transport>,
    meter: Option<Meter>,
    retry: ThrottleRetryLayer,
    balancer: IdentityBalancerBuilder,
    breaker: Vec<ChangeBreaker>,
    gates: Vec<Box<dyn Gate>>,
    limit: Option<Box<dyn Sizing>>,
    fixed_limit: Option<usize>,
    budget: Option<Budget>,
    shared: Option<SharedBudget>,
    batch: Option<BatchLayer>,
    cache: CacheLayer,
    keep_affinity: bool,
    first_mistake: Option<ConfigError>,
}

impl Builder {
    /// Applies `config`, and adds its identities.
    pub fn config(mut self, config: Config) -> Self {
        self.name = config.name.or(self.name);
        if let Some(url) = config.authority_host {
            self = self.authority_host(&url);
        }
        if let Some(url) = config.shared_budget.filter(|_| self.shared.is_none()) {
            let budget = crate::store::open(&url).map(SharedBudget::new);
            self = self.with("the shared budget", budget, Self::shared_budget);
        }
        if let Some(path) = config.ssl_cert_file {
            let subject = format!("the certificate file {}", path.display());
            self = self.with(&subject, std::fs::read(&path), Self::trust);
        }
        let identities = config.identities.into_iter();
        identities.fold(self, |builder, (name, identity)| builder.add(&name, &identity))
    }

    /// Adds an identity from a [`ConnectionString`].
    pub fn connection_string(self, name: &str, text: &str) -> Self {
        let subject = format!("identity `{name}`");
        self.with(&subject, text.parse(), |builder, identity| builder.add(name, &identity))
    }

    /// Sets the environment, which a connection string does too.
    pub fn url(self, url: &str) -> Self {
        self.with("the environment", url.parse(), Self::at)
    }

    /// Adds an identity with a [`Credential`](crate::Credential), or a closure that gets tokens.
    pub fn identity(mut self, name: &str, credential: impl TokenSource) -> Self {
        let name = name.to_owned();
        self.identities.push(Box::new(move |pool| pool.add_with_credential(&name, credential)));
        self
    }

    /// Names the pool in metrics and logs.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Signs in here, and not at `AZURE_AUTHORITY_HOST` or the authority of the environment's
    /// cloud.
    pub fn authority_host(self, url: &str) -> Self {
        self.with("the authority host", url.parse(), |builder, authority| Self {
            authority: Some(authority),
            ..builder
        })
    }

    /// Also trusts the root certificates in `pem`, for Entra and Dataverse alike.
    pub fn trust(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { https: self.https.trust(pem), ..self }
    }

    /// Reaches Entra and Dataverse through `transport`, and not through [`Https`].
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Records on `meter`. The default comes from the global provider as it is at `build`.
    pub fn meter(self, meter: Meter) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// Chooses among free identities with `strategy`. The default is [`LeastLoaded`].
    pub fn strategy(self, strategy: impl Strategy) -> Self {
        self.balancer(|balancer| balancer.strategy(strategy))
    }

    /// How long requests that carry no limit of their own may wait for admission.
    pub fn wait_limit(self, limit: WaitLimit) -> Self {
        self.balancer(|balancer| balancer.wait_limit(limit))
    }

    /// Changes the balancer's other settings.
    pub fn balancer(
        self,
        change: impl FnOnce(IdentityBalancerBuilder) -> IdentityBalancerBuilder,
    ) -> Self {
        Self { balancer: change(self.balancer), ..self }
    }

    /// Changes the circuit breaker's settings.
    pub fn breaker(
        mut self,
        change: impl FnOnce(CircuitBreakerLayer) -> CircuitBreakerLayer + Send + 'static,
    ) -> Self {
        self.breaker.push(Box::new(change));
        self
    }

    /// Adds a rule of your own for when an identity may send. See [`gate`](crate::gate).
    pub fn gate(mut self, gate: impl Gate) -> Self {
        self.gates.push(Box::new(gate));
        self
    }

    /// Replaces the retry layer.
    pub fn retry(self, retry: ThrottleRetryLayer) -> Self {
        Self { retry, ..self }
    }

    /// Limits each identity to a number of calls in flight, or as a strategy decides. The default
    /// is [`Auto`], and 0 holds every request back.
    ///
    /// With a shared budget, a number holds for all workers together, and a strategy for this one.
    pub fn concurrency(self, limit: impl Sizing) -> Self {
        let fixed_limit = (&limit as &dyn Any).downcast_ref().copied();
        Self { limit: Some(Box::new(limit)), fixed_limit, ..self }
    }

    /// Sets what each identity may spend in five minutes. By default that is learned.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Shares the limit, pauses and budgets with every process that uses the same store. It wins
    /// over a store that the [`config`](Self::config) names.
    pub fn shared_budget(self, shared: SharedBudget) -> Self {
        Self { shared: Some(shared), ..self }
    }

    /// Packs requests that are waiting anyway into `$batch` calls. It is off by default, since one
    /// lost reply then leaves several writes unknown.
    pub fn batch(self, batch: BatchLayer) -> Self {
        Self { batch: Some(batch), ..self }
    }

    /// Replaces the cache. The default one serves only reads with a [`MaxAge`](crate::MaxAge); with
    /// `CacheLayer::new()`, all identical reads that are waiting share one request.
    pub fn cache(self, cache: CacheLayer) -> Self {
        Self { cache, ..self }
    }

    /// Lets affinity cookies pass, for callers that keep cookies and need to stay on one server.
    pub fn keep_affinity(self) -> Self {
        Self { keep_affinity: true, ..self }
    }

    /// The stack. Nothing is sent until it is used.
    pub fn build(mut self) -> Result<Dataverse, ConfigError> {
        let (pool, environment) = self.pool()?;
        let meter = self.meter.unwrap_or_else(|| opentelemetry::global::meter("dataverse-tower"));
        let metrics = MetricsLayer::new(&meter);
        let shared = self.shared.map(|mut shared| {
            if let Some(limit) = self.fixed_limit {
                shared = shared.concurrency(limit);
            }
            if let Some(budget) = self.budget {
                shared = shared.budget(budget);
            }
            SharedBudgetLayer::new(&pool, shared)
        });
        let budget =
            shared.is_none().then(|| BudgetLayer::new(&pool, self.budget.unwrap_or_default()));
        let limit = match (self.limit, shared.is_some()) {
            // The store alone keeps a number or the automatic size, so that an operator can raise it.
            (limit, true) if limit.is_none() || self.fixed_limit.is_some() => {
                ConcurrencyLimitLayer::new(&pool, usize::MAX)
            }
            (Some(limit), _) => ConcurrencyLimitLayer::new(&pool, limit),
            (None, _) => ConcurrencyLimitLayer::new(&pool, Auto::new()),
        };
        let mut breaker = CircuitBreakerLayer::new(&pool);
        for change in self.breaker {
            breaker = change(breaker);
        }
        let gates: Vec<_> =
            self.gates.into_iter().map(|gate| GateLayer::new(&pool, gate)).collect();
        let own_gates = (!gates.is_empty()).then(|| {
            tower::layer::layer_fn(move |inner| {
                let add = |inner, gate: &GateLayer| Transport::new(gate.layer(inner));
                gates.iter().rfold(Transport::new(inner), add)
            })
        });
        let stack = ServiceBuilder::new()
            .layer(metrics.clone())
            .layer(RequestIdLayer::new())
            .layer(self.cache)
            .layer(self.retry)
            .map_request(add_standard_headers)
            .option_layer(self.batch)
            .layer(self.balancer.build(&pool))
            .layer(breaker)
            .layer(limit.clone())
            .option_layer(budget)
            .option_layer(shared.clone())
            .layer(BearerAuthLayer::new(&pool))
            // Last, since each gate that the balancer learns of admits the first request anew.
            .option_layer(own_gates)
            .option_layer((!self.keep_affinity).then(StripAffinityLayer::new))
            .map_response(|response: Response<_>| response.map(Body::new))
            .layer(DecompressionLayer::new());
        let stack = Transport::new(stack.service(environment.transport().clone()));
        let client = Client::new(environment.origin(), stack.clone());
        Ok(Dataverse(Arc::new(Parts {
            stack,
            client,
            origin: environment.origin().clone(),
            pool,
            limit,
            shared,
            metrics,
        })))
    }

    /// Only the pool, for a stack of your own.
    pub fn build_pool(mut self) -> Result<Pool, ConfigError> {
        self.pool().map(|(pool, _)| pool)
    }

    fn pool(&mut self) -> Result<(Pool, Environment), ConfigError> {
        self.first_mistake.take().map_or(Ok(()), Err)?;
        let origin = (self.origin.take())
            .ok_or_else(|| ConfigError::new("no environment: give a URL or a connection string"))?;
        let transport = self.transport.take().map_or_else(|| self.https.clone().build(), Ok)?;
        let mut environment = Environment::new(origin, transport);
        if let Some(authority) = self.authority.take() {
            environment = environment.with_authority(authority);
        }
        let mut pool = Pool::for_environment(environment.clone());
        if let Some(name) = &self.name {
            pool = pool.named(name);
        }
        self.identities.drain(..).try_for_each(|add| add(&pool))?;
        Ok((pool, environment))
    }

    fn add(self, name: &str, identity: &ConnectionString) -> Self {
        self.at(identity.origin().clone()).identity(name, identity.credential())
    }

    fn at(mut self, origin: Origin) -> Self {
        let first = self.origin.get_or_insert_with(|| origin.clone());
        if *first != origin {
            let message =
                format!("a pool serves one environment, but both {first} and {origin} are given");
            self.first_mistake.get_or_insert(ConfigError::new(message));
        }
        self
    }

    /// Applies a setting, or keeps its error for `build`.
    fn with<T>(
        mut self,
        subject: &str,
        setting: Result<T, impl fmt::Display>,
        apply: impl FnOnce(Self, T) -> Self,
    ) -> Self {
        match setting {
            Ok(setting) => apply(self, setting),
            Err(error) => {
                self.first_mistake.get_or_insert(ConfigError::new(format!("{subject}: {error}")));
                self
            }
        }
    }
}

fn add_standard_headers(mut request: Request<Body>) -> Request<Body> {
    crate::odata::add_standard_headers(request.headers_mut());
    request
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            name: None,
            origin: None,
            authority: None,
            identities: Vec::new(),
            https: Https::new(),
            transport: None,
            meter: None,
            retry: ThrottleRetryLayer::new(),
            balancer: IdentityBalancerLayer::builder(LeastLoaded),
            breaker: Vec::new(),
            gates: Vec::new(),
            limit: None,
            fixed_limit: None,
            budget: None,
            shared: None,
            batch: None,
            cache: CacheLayer::new().only_with_max_age(),
            keep_affinity: false,
            first_mistake: None,
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("origin", &self.origin).finish_non_exhaustive()
    }
}

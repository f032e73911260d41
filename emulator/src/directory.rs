//! The tenant: its applications, and the tokens issued to them.

use crate::{Call, Emulator, Usage, api::Refusal, limits::Meter, wire};
use http::StatusCode;
use std::{collections::HashMap, fmt, time::Duration};
use tokio::time::Instant;
use uuid::Uuid;

/// An app registration in Entra, with its application user in Dataverse.
#[derive(Clone)]
pub struct AppUser {
    pub(crate) emulator: Emulator,
    pub(crate) index: usize,
}

/// What Entra and Dataverse think of an [`AppUser`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// All is well.
    Enabled,
    /// Entra refuses the secret: `AADSTS7000222`.
    SecretExpired,
    /// Entra refuses the application: `AADSTS7000112`.
    AppDisabled,
    /// Entra issues tokens, and Dataverse answers 403 `0x80072560`.
    NotAMember,
    /// Entra issues tokens, and Dataverse answers 403 `0x80040225`.
    UserDisabled,
}

impl AppUser {
    /// The application (client) id.
    pub fn client_id(&self) -> String {
        self.with(|app| app.client_id.clone())
    }

    /// The client secret.
    pub fn secret(&self) -> String {
        self.with(|app| app.secret.clone())
    }

    /// The `UserId` that `WhoAmI` returns.
    pub fn user_id(&self) -> String {
        self.with(|app| app.user_id.to_string())
    }

    /// The Entra object id, by which `CallerObjectId` names a user to impersonate.
    pub fn object_id(&self) -> String {
        self.with(|app| app.object_id().to_string())
    }

    /// A connection string in Microsoft's format, for the emulator at `url`.
    pub fn connection_string(&self, url: &str) -> String {
        let (id, secret) = (self.client_id(), self.secret());
        format!("AuthType=ClientSecret;Url={url};ClientId={id};ClientSecret={secret}")
    }

    /// A new access token, without a request to the token endpoint.
    pub fn token(&self) -> String {
        self.emulator.world().directory.issue(self.index, None, Instant::now())
    }

    /// Makes Dataverse answer 401 to every token issued so far.
    pub fn revoke_tokens(&self) {
        self.emulator.world().directory.tokens.retain(|_, grant| grant.app != self.index);
    }

    /// Changes how the user is treated from now on.
    pub fn set_standing(&self, standing: Standing) {
        let user_id = self.with(|app| {
            app.standing = standing;
            app.user_id
        });
        self.emulator
            .world()
            .database
            .set_user_disabled(user_id, standing == Standing::UserDisabled);
    }

    /// Accepts this federated token in place of the secret, as for a workload identity.
    pub fn trust_assertion(&self, assertion: &str) {
        self.with(|app| app.assertion = Some(assertion.to_owned()));
    }

    /// Accepts assertions signed with the RSA key of this DER certificate.
    #[cfg(feature = "server")]
    pub fn trust_certificate(&self, der: &[u8]) {
        self.with(|app| app.certificate = Some(der.to_owned()));
    }

    /// The counts of this user's requests.
    pub fn usage(&self) -> Usage {
        self.with(|app| app.usage)
    }

    fn with<R>(&self, f: impl FnOnce(&mut App) -> R) -> R {
        f(&mut self.emulator.world().directory.apps[self.index])
    }
}

impl fmt::Debug for AppUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AppUser").field(&self.with(|app| app.name.clone())).finish()
    }
}

pub(crate) struct App {
    pub(crate) name: String,
    pub(crate) client_id: String,
    pub(crate) secret: String,
    pub(crate) assertion: Option<String>,
    pub(crate) certificate: Option<Vec<u8>>,
    pub(crate) user_id: Uuid,
    pub(crate) standing: Standing,
    pub(crate) usage: Usage,
    /// By server.
    pub(crate) meters: HashMap<usize, Meter>,
}

impl App {
    /// Derived, so that it takes no draw from a seeded run.
    pub(crate) fn object_id(&self) -> Uuid {
        uuid::Builder::from_random_bytes((!self.user_id.as_u128()).to_le_bytes()).into_uuid()
    }

    /// Dataverse's answer to a user that it does not serve.
    pub(crate) fn rejection(&self) -> Option<Refusal> {
        let (code, message) = match self.standing {
            Standing::NotAMember => {
                ("0x80072560", "The user is not a member of the organization.".into())
            }
            Standing::UserDisabled => {
                let id = self.user_id;
                (
                    "0x80040225",
                    format!(
                        "The specified user(Id = {id}) is disabled. Consider enabling this user."
                    ),
                )
            }
            _ => return None,
        };
        Some(Refusal::new(StatusCode::FORBIDDEN, code, message))
    }
}

/// Who a request acts as.
#[derive(Clone, Copy)]
pub(crate) struct Author {
    pub(crate) user: Uuid,
    /// The real caller, when it impersonates `user`.
    pub(crate) delegate: Option<Uuid>,
}

struct Grant {
    app: usize,
    /// `None` is good for any of the emulator's origins.
    audience: Option<String>,
    issued: Instant,
    lifetime: Duration,
}

pub(crate) struct Directory {
    pub(crate) tenant: String,
    pub(crate) apps: Vec<App>,
    pub(crate) token_lifetime: Duration,
    tokens: HashMap<String, Grant>,
    pub(crate) rng: fastrand::Rng,
}

impl Directory {
    pub(crate) fn new(mut rng: fastrand::Rng) -> Self {
        Self {
            tenant: wire::new_id(&mut rng).to_string(),
            apps: Vec::new(),
            token_lifetime: Duration::from_secs(3599),
            tokens: HashMap::new(),
            rng,
        }
    }

    pub(crate) fn add(&mut self, name: &str) -> usize {
        self.apps.push(App {
            name: name.to_owned(),
            client_id: wire::new_id(&mut self.rng).to_string(),
            secret: format!("Emu8Q~{:032x}", self.rng.u128(..)),
            assertion: None,
            certificate: None,
            user_id: wire::new_id(&mut self.rng),
            standing: Standing::Enabled,
            usage: Usage::default(),
            meters: HashMap::new(),
        });
        self.apps.len() - 1
    }

    pub(crate) fn by_client_id(&self, client_id: &str) -> Option<usize> {
        self.apps.iter().position(|app| app.client_id.eq_ignore_ascii_case(client_id))
    }

    pub(crate) fn issue(&mut self, app: usize, audience: Option<&str>, now: Instant) -> String {
        self.tokens.retain(|_, grant| now - grant.issued < grant.lifetime);
        let token = format!("emulated.{:032x}", self.rng.u128(..));
        let audience = audience.map(str::to_owned);
        self.tokens.insert(
            token.clone(),
            Grant { app, audience, issued: now, lifetime: self.token_lifetime },
        );
        token
    }

    /// The user that `call` impersonates, or else that of `app`.
    pub(crate) fn author(&self, app: usize, call: &Call) -> Result<Author, Refusal> {
        let caller = self.apps[app].user_id;
        let named = |header: &str| match call.header(header).map(Uuid::try_parse) {
            Some(Err(_)) => Err(Refusal::invalid_argument(format_args!("{header} is not a GUID."))),
            id => Ok(id.and_then(Result::ok).filter(|id| !id.is_nil())),
        };
        let (id, found) = match (named("CallerObjectId")?, named("MSCRMCallerID")?) {
            (Some(id), _) => (id, self.apps.iter().find(|app| app.object_id() == id)),
            (None, Some(id)) => (id, self.apps.iter().find(|app| app.user_id == id)),
            (None, None) => return Ok(Author { user: caller, delegate: None }),
        };
        let found = found.ok_or_else(|| Refusal::no_id("systemuser", id))?;
        let user = found.user_id;
        found
            .rejection()
            .map_or(Ok(Author { user, delegate: (user != caller).then_some(caller) }), Err)
    }

    /// The app whose live token for `origin` the call carries.
    pub(crate) fn authenticate(&self, call: &Call, origin: &str, now: Instant) -> Option<usize> {
        let (scheme, token) = call.header("authorization")?.split_once(' ')?;
        let grant = self.tokens.get(token).filter(|_| scheme.eq_ignore_ascii_case("bearer"))?;
        let for_here = grant.audience.as_ref().is_none_or(|audience| audience == origin);
        (for_here && now - grant.issued < grant.lifetime).then_some(grant.app)
    }
}

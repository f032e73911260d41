use crate::Environment;
use http::HeaderValue;
use std::{fmt, pin::Pin, sync::Arc, time::Duration};

/// Gets tokens for one identity.
///
/// Any closure that returns a future of `Result<Token, TokenError>` is one.
pub trait TokenSource: Send + Sync + 'static {
    /// Gets a token for `environment`.
    ///
    /// The layer caches tokens, and asks only when one is about to expire or was refused, so this
    /// should bypass any cache of its own. It is given up on after 30 seconds.
    fn fetch<'a>(&'a self, environment: &'a Environment) -> TokenFuture<'a>;

    /// The application (client) id, where it is known. A pool refuses the same one twice.
    fn application_id(&self) -> Option<&str> {
        None
    }
}

/// The future of [`TokenSource::fetch`].
pub type TokenFuture<'a> = Pin<Box<dyn Future<Output = Result<Token, TokenError>> + Send + 'a>>;

impl<F, Fut> TokenSource for F
where
    F: Fn() -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Token, TokenError>> + Send + 'static,
{
    fn fetch<'a>(&'a self, _: &'a Environment) -> TokenFuture<'a> {
        Box::pin(self())
    }
}

/// An access token. `Debug` does not show it.
#[derive(Clone, Debug)]
pub struct Token {
    pub(super) header: HeaderValue,
    pub(super) lifetime: Duration,
}

impl Token {
    /// A token that is valid for `lifetime` from now.
    pub fn new(secret: &str, lifetime: Duration) -> Result<Self, TokenError> {
        let secret = secret.trim();
        let mut header = (HeaderValue::try_from(format!("Bearer {secret}")).ok())
            .filter(|_| !secret.is_empty())
            .ok_or_else(|| TokenError::transient("the token is empty or has control characters"))?;
        header.set_sensitive(true);
        if lifetime.is_zero() {
            Err(TokenError::transient("the token has already expired"))
        } else {
            Ok(Self { header, lifetime })
        }
    }
}

/// Why no token could be had. The message is logged, so it must not hold a secret.
#[derive(Clone, Debug)]
pub struct TokenError {
    pub(super) message: Arc<str>,
    pub(super) permanent: bool,
}

impl TokenError {
    /// A failure that may pass. The fetch is repeated after 1 s, doubling to 30 s.
    pub fn transient(message: impl fmt::Display) -> Self {
        Self { message: message.to_string().into(), permanent: false }
    }

    /// A failure that needs a person, such as a wrong secret. The identity is quarantined.
    pub fn permanent(message: impl fmt::Display) -> Self {
        Self { permanent: true, ..Self::transient(message) }
    }
}

impl fmt::Display for TokenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for TokenError {}

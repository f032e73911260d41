use crate::{ConfigError, Credential, Origin};
use serde::Deserialize;
use std::{collections::HashMap, fmt, str::FromStr};

/// In Microsoft's order of precedence.
const URL: &[&str] = &["serviceuri", "service uri", "url", "server"];
const AUTH_TYPE: &[&str] = &["authtype", "authenticationtype"];
const CLIENT_ID: &[&str] = &["clientid", "appid", "applicationid"];
const SECRET: &[&str] = &["clientsecret", "secret"];

/// Keys that are common in connection strings and mean nothing here.
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    "certificatethumbprint", "thumbprint", "certificatestorename", "storename", "username",
    "user name", "userid", "user id", "redirecturi", "replyurl", "homerealmuri", "home realm uri",
    "password", "domain", "requirenewinstance", "tokencachestorepath", "loginprompt",
    "skipdiscovery", "integrated security", "tenantid", "timeout",
];

/// One identity, in the format of Microsoft's `ServiceClient`.
///
/// Keys ignore case, and Microsoft's aliases work. Quote a value with `'` or `"` to keep a `;` in
/// it, and double the quote to keep that. The tenant is read from the environment's 401 challenge.
/// No error shows any part of the text, and `Debug` shows no secret.
///
/// ```
/// # use dataverse_tower::ConnectionString;
/// let text = "AuthType=ClientSecret;Url=https://contoso.crm.dynamics.com;ClientId=1;Secret='a;b'";
/// let identity: ConnectionString = text.parse()?;
/// assert_eq!(identity.origin().host(), "contoso.crm.dynamics.com");
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ConnectionString {
    origin: Origin,
    client_id: String,
    secret: String,
}

impl ConnectionString {
    /// The same from its parts.
    pub fn new(origin: Origin, client_id: &str, secret: &str) -> Self {
        Self { origin, client_id: client_id.to_owned(), secret: secret.to_owned() }
    }

    /// The environment.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The credential, for example to add to a running pool.
    pub fn credential(&self) -> Credential {
        Credential::client_secret(&self.client_id, &self.secret)
    }
}

impl FromStr for ConnectionString {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let settings = settings(text.trim_start_matches('\u{feff}')).map_err(ConfigError::new)?;
        let get = |aliases: &[&str]| {
            aliases.iter().find_map(|&alias| settings.get(alias).filter(|value| !value.is_empty()))
        };
        let required = |aliases, name| {
            get(aliases)
                .ok_or_else(|| ConfigError::new(format!("the connection string has no {name}")))
        };
        if get(AUTH_TYPE)
            .is_some_and(|kind| !kind.eq_ignore_ascii_case("ClientSecret") && kind != "7")
        {
            return Err(ConfigError::new(
                "a connection string must have AuthType=ClientSecret; for a certificate, or a \
                 managed or workload identity, give the builder a Credential",
            ));
        }
        Ok(Self {
            origin: required(URL, "Url")?.parse()?,
            client_id: required(CLIENT_ID, "ClientId")?.clone(),
            secret: required(SECRET, "ClientSecret")?.clone(),
        })
    }
}

impl TryFrom<String> for ConnectionString {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        text.parse()
    }
}

impl fmt::Debug for ConnectionString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionString").field("origin", &self.origin).finish_non_exhaustive()
    }
}

/// The value of each key, which is in lower case. The last of a repeated key wins.
fn settings(mut rest: &str) -> Result<HashMap<String, String>, &'static str> {
    let mut settings = HashMap::new();
    let mut follows_bare_secret = false;
    loop {
        rest = rest.trim_start_matches(|c: char| c == ';' || c.is_whitespace());
        if rest.is_empty() {
            return Ok(settings);
        }
        let pair = rest.split_once('=').filter(|(key, _)| !key.contains([';', '\'', '"']));
        let key = pair.map(|(key, _)| key.trim().to_ascii_lowercase()).unwrap_or_default();
        // Microsoft's parser would drop the rest of the secret without a word.
        if follows_bare_secret
            && ![URL, AUTH_TYPE, CLIENT_ID, SECRET, IGNORED].concat().contains(&&*key)
        {
            return Err(
                "the text after ClientSecret is not a known setting; if the secret holds a \
                        `;`, put it in quotes: ClientSecret='...'",
            );
        }
        let (_, text) = pair.ok_or(
            "the connection string must be key=value pairs split by `;`, with no quotes around \
             the whole",
        )?;

        let text = text.trim_start();
        let quote = text.chars().next().filter(|c| ['\'', '"'].contains(c));
        let value;
        (value, rest) = match quote {
            Some(quote) => unquote(&text[1..], quote)?,
            None => {
                let (value, rest) = text.split_once(';').unwrap_or((text, ""));
                (value.trim_end().to_owned(), rest)
            }
        };
        follows_bare_secret = quote.is_none() && SECRET.contains(&&*key);
        settings.insert(key, value);
    }
}

/// Reads a value from just after its opening quote, and returns it with what follows.
fn unquote(mut text: &str, quote: char) -> Result<(String, &str), &'static str> {
    let mut value = String::new();
    loop {
        let (piece, rest) =
            text.split_once(quote).ok_or("a quote in the connection string is never closed")?;
        value.push_str(piece);
        match rest.strip_prefix(quote) {
            Some(more) => text = more,
            None if rest.trim_start().chars().next().is_none_or(|c| c == ';') => {
                return Ok((value, rest));
            }
            None => {
                return Err(
                    "text follows a closing quote in the connection string; write a quote \
                            inside a quoted value twice",
                );
            }
        }
        value.push(quote);
    }
}

//! Reads a [`Config`] from a TOML file.

use super::Config;
use crate::{ConfigError, ConnectionString, Origin, store};
use serde::Deserialize;
use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};
use toml::Spanned;

const LARGEST_FILE: u64 = 1024 * 1024;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    name: Option<String>,
    url: Option<Spanned<String>>,
    authority_host: Option<String>,
    ssl_cert_file: Option<PathBuf>,
    shared_budget: Option<Spanned<Setting>>,
    #[serde(default)]
    identities: BTreeMap<String, Spanned<Identity>>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with client_id and client_secret, or connection_string"
)]
struct Identity {
    client_id: Option<String>,
    client_secret: Option<Spanned<Reference>>,
    connection_string: Option<Spanned<Reference>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected text, { env = "VARIABLE" } or { file = "PATH" }"#)]
enum Setting {
    Text(String),
    Reference(Reference),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"{ env = "VARIABLE" } or { file = "PATH" }"#)]
struct Reference {
    env: Option<String>,
    file: Option<PathBuf>,
}

/// What is wrong, and at which byte of the file.
type Mistake = (Option<usize>, String);

impl Config {
    /// Reads a TOML file. Secrets are given by reference, and relative paths start at the file.
    /// What it leaves out, other than identities, comes from the usual variables.
    ///
    /// ```toml
    /// url = "https://contoso.crm.dynamics.com"
    /// shared_budget = "sqlite:budget.db"
    ///
    /// [identities.a]
    /// client_id = "11111111-2222-3333-4444-555555555555"
    /// client_secret = { file = "/run/secrets/a" }
    ///
    /// [identities.b]
    /// connection_string = { env = "IMPORTER_B" }
    /// ```
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let text =
            read(path).map_err(|error| ConfigError::new(format!("{}: {error}", path.display())))?;
        parse(&text, path.parent().unwrap_or(path)).map_err(|(at, cause)| {
            let line =
                at.and_then(|at| text.get(..at)).map(|before| before.matches('\n').count() + 1);
            let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
            ConfigError::new(format!("{}{line}: {cause}", path.display()))
        })
    }
}

fn parse(text: &str, folder: &Path) -> Result<Config, Mistake> {
    let settings: Settings = toml::from_str(text).map_err(|error| {
        // The value that was found may be a secret.
        let message = error.message();
        let wanted = message.rfind(", expected ").filter(|_| message.starts_with("invalid "));
        (
            error.span().map(|span| span.start),
            wanted.map_or(message, |at| &message[at + 2..]).to_owned(),
        )
    })?;
    if settings.identities.is_empty() {
        return Err((None, "it has no identity; add a table such as [identities.a]".into()));
    }
    let origin = settings.url.map(|url| {
        url.get_ref()
            .parse()
            .map_err(|error: ConfigError| (Some(url.span().start), error.to_string()))
    });
    let origin: Option<Origin> = origin.transpose()?;
    let mut config = Config::of_process().map_err(|error| (None, error.to_string()))?;
    for (name, identity) in settings.identities {
        let at = Some(identity.span().start);
        let identity = match identity.into_inner() {
            Identity { client_id: None, client_secret: None, connection_string: Some(text) } => {
                resolve(&text, folder)?
                    .parse()
                    .map_err(|error: ConfigError| (at, error.to_string()))?
            }
            Identity {
                client_id: Some(id),
                client_secret: Some(secret),
                connection_string: None,
            } => {
                let origin = origin
                    .clone()
                    .ok_or((at, "a client_id needs `url` at the top of the file".into()))?;
                ConnectionString::new(origin, id.trim(), &resolve(&secret, folder)?)
            }
            _ => {
                return Err((
                    at,
                    "an identity needs client_id and client_secret, or else connection_string"
                        .into(),
                ));
            }
        };
        if origin.as_ref().is_some_and(|origin| origin != identity.origin()) {
            return Err((at, format!("it is for {}, not for the file's `url`", identity.origin())));
        }
        config.identities.insert(name, identity);
    }
    if let Some(setting) = settings.shared_budget {
        let url = match (setting.span(), setting.into_inner()) {
            (_, Setting::Text(url)) => url,
            (span, Setting::Reference(reference)) => {
                resolve(&Spanned::new(span, reference), folder)?
            }
        };
        // What is no file's name is left for the store to refuse.
        let path =
            store::sqlite_path(&url).filter(|path| !matches!(path.to_str(), Some("" | ":memory:")));
        config.shared_budget =
            Some(path.map(|path| format!("sqlite:{}", folder.join(path).display())).unwrap_or(url));
    }
    config.name = settings.name.or(config.name);
    config.authority_host = settings.authority_host.or(config.authority_host);
    config.ssl_cert_file =
        settings.ssl_cert_file.map(|path| folder.join(path)).or(config.ssl_cert_file);
    Ok(config)
}

/// An error does not repeat the reference, where a template may have put the secret itself.
fn resolve(reference: &Spanned<Reference>, folder: &Path) -> Result<String, Mistake> {
    let value = match reference.get_ref() {
        Reference { env: Some(name), file: None } => {
            env::var(name).map_err(|_| "the variable is not set".to_owned())
        }
        Reference { env: None, file: Some(path) } => {
            read(&folder.join(path)).map_err(|error| format!("the file cannot be read: {error}"))
        }
        _ => Err("give one of `env` and `file`".to_owned()),
    };
    let value = value.and_then(|value| match value.trim() {
        "" => Err("what it refers to is empty".to_owned()),
        value => Ok(value.to_owned()),
    });
    value.map_err(|cause| (Some(reference.span().start), cause))
}

fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    match File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64 {
        ..=LARGEST_FILE => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
        _ => Err(io::Error::other("it is over the limit of 1 MiB")),
    }
}

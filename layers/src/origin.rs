use crate::ConfigError;
use http::{
    Uri,
    uri::{Authority, Scheme},
};
use std::{fmt, net::IpAddr};

/// The scheme, host and port of a URL that is safe to send secrets to: HTTPS, or HTTP on loopback.
///
/// ```
/// # use dataverse_tower_layers::Origin;
/// let origin: Origin = "https://Contoso.crm.dynamics.com:443/api/data/v9.2/".parse()?;
/// assert_eq!(origin.to_string(), "https://contoso.crm.dynamics.com");
/// assert!("http://contoso.crm.dynamics.com".parse::<Origin>().is_err());
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Origin {
    scheme: Scheme,
    /// In lower case, and without a default port.
    authority: Authority,
}

impl Origin {
    /// The host name or address.
    pub fn host(&self) -> &str {
        self.authority.host()
    }

    /// Whether `uri` is absolute and of this origin.
    #[inline]
    pub fn contains(&self, uri: &Uri) -> bool {
        let Some(authority) = uri.authority() else {
            return false;
        };
        uri.scheme() == Some(&self.scheme)
            && (authority.as_str() == self.authority.as_str()
                || normalize(&self.scheme, authority).as_ref() == Some(&self.authority))
    }

    /// The path and query of `uri` at this origin.
    pub(crate) fn resolve(&self, uri: &Uri) -> Uri {
        let mut parts = uri.clone().into_parts();
        parts.scheme = Some(self.scheme.clone());
        parts.authority = Some(self.authority.clone());
        Uri::from_parts(parts).unwrap_or_default()
    }
}

/// `None` for an authority with a user name or a malformed port.
fn normalize(scheme: &Scheme, authority: &Authority) -> Option<Authority> {
    let default_port = if *scheme == Scheme::HTTP { 80 } else { 443 };
    let host = authority.host();
    let port = match authority.as_str().strip_prefix(host)? {
        "" => default_port,
        port => port.strip_prefix(':')?.parse::<u16>().ok()?,
    };
    let host = host.to_ascii_lowercase();
    if port == default_port { host.parse().ok() } else { format!("{host}:{port}").parse().ok() }
}

impl std::str::FromStr for Origin {
    type Err = ConfigError;

    fn from_str(url: &str) -> Result<Self, ConfigError> {
        // The text is not echoed: a malformed connection string can put a secret in it.
        let malformed =
            || ConfigError::new("the URL must look like https://contoso.crm.dynamics.com");
        let uri: Uri = url.trim().parse().map_err(|_| malformed())?;
        let (scheme, authority) = uri.scheme().zip(uri.authority()).ok_or_else(malformed)?;
        let authority = normalize(scheme, authority).ok_or_else(malformed)?;
        let host = authority.host().trim_matches(['[', ']']);
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if *scheme != Scheme::HTTPS && !(*scheme == Scheme::HTTP && loopback) {
            return Err(ConfigError::new(
                "the URL must start with https://; plain HTTP is for loopback addresses only",
            ));
        }
        Ok(Self { scheme: scheme.clone(), authority })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority)
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

use super::{
    Error, Literal,
    literal::Value,
    members::{BIND, Member, binding, text_of},
    url,
};
use percent_encoding::percent_decode_str;
use std::fmt::{self, Write};
use time::{OffsetDateTime, UtcOffset, format_description::well_known::Rfc3339};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};
use uuid::Uuid;

/// A URL cannot address a row whose key holds one of these.
const UNSUPPORTED: [char; 10] = ['/', '<', '>', '*', '%', '&', ':', '\\', '?', '+'];

/// Equal for keys that Dataverse may take for the same. Workers split their input by it, so it is
/// the same in every process.
pub(crate) type Fingerprint = Uuid;

/// Identifies a row: by its id, which converts into one, or by the columns of an alternate key.
///
/// Dataverse's URLs cannot hold a key with a control character or any of `/ < > * % & : \ ? +`, so
/// the client finds such a row by a query first. A key that is empty or null is refused.
///
/// ```
/// # use dataverse_tower::api::Key;
/// let line = Key::new("new_invoice", "O'Neil #1").and("new_line", 2);
/// assert_eq!(line.reference("new_lines")?, "new_lines(new_invoice='O''Neil%20%231',new_line=2)");
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Key {
    id: Option<Uuid>,
    columns: Vec<(String, Literal)>,
}

impl Key {
    /// An alternate key of one column. A lookup column is named `_<name>_value`.
    pub fn new(column: &str, value: impl Into<Literal>) -> Self {
        Self { id: None, columns: Vec::new() }.and(column, value)
    }

    /// Adds a column. A row in a partition of an elastic table is named by its id column and
    /// `partitionid`.
    #[must_use]
    pub fn and(mut self, column: &str, value: impl Into<Literal>) -> Self {
        self.columns.push((column.to_owned(), value.into()));
        self
    }

    /// The row as the value of a lookup's `@odata.bind`. It fails for a key that no URL can hold;
    /// [`Client::reference`](super::Client::reference) takes those too.
    pub fn reference(&self, table: &str) -> Result<String, Error> {
        url::Target::table(table).then(self.to_path()).finish()
    }

    pub(crate) fn id(&self) -> Option<Uuid> {
        self.id.filter(|_| self.columns.is_empty())
    }

    /// The entity set and the key in the value of an `@odata.bind`.
    pub(crate) fn parse_reference(url: &str) -> Option<(String, Self)> {
        let url = percent_decode_str(url).decode_utf8().ok()?;
        let (path, text) = url.strip_suffix(')')?.split_once('(')?;
        let entity_set = path.rsplit('/').next()?.to_owned();
        if let Ok(id) = Uuid::try_parse(text) {
            return Some((entity_set, id.into()));
        }
        let mut is_quoted = false;
        let pairs = text.split(|c| {
            is_quoted ^= c == '\'';
            c == ',' && !is_quoted
        });
        let columns = pairs.map(|pair| {
            let (column, value) = pair.split_once('=')?;
            let is_token = value.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.:+".contains(&b));
            let value = match value.strip_prefix('\'').and_then(|text| text.strip_suffix('\'')) {
                Some(text) => Value::Text(text.replace("''", "'")),
                None => is_token.then(|| Value::Bare(value.to_owned()))?,
            };
            Some((column.trim().to_owned(), Literal(value)))
        });
        Some((entity_set, Self { id: None, columns: columns.collect::<Option<_>>()? }))
    }

    /// Fails for a key that can name no row.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.id.is_some() && !self.columns.is_empty() {
            return Err(Error::invalid("a key is an id or columns, not both"));
        }
        for (column, value) in &self.columns {
            url::name("a key's column", column)?;
            let text = value.to_plain()?;
            let fault = match &value.0 {
                Value::Null => "is null",
                _ if text.is_empty() => "is empty",
                Value::Bare(_) if text.starts_with(['"', '[', '{']) => "is JSON",
                _ => continue,
            };
            return Err(Error::invalid(format!("a key's `{column}` {fault}, so it names no row")));
        }
        Ok(())
    }

    /// Whether a URL can hold the key.
    pub(crate) fn fits_url(&self) -> bool {
        self.columns.iter().all(|(_, value)| match &value.0 {
            Value::Text(text) | Value::Pattern(text) => {
                !text.contains(|c: char| UNSUPPORTED.contains(&c) || c.is_control())
            }
            _ => true,
        })
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.id().unwrap_or_else(|| {
            fingerprint(self.columns.iter().map(|(column, value)| {
                let text = value.to_plain().unwrap_or_default();
                (&**column, if matches!(value.0, Value::Bare(_)) { unpadded(text) } else { text })
            }))
        })
    }

    /// Whether `text`, as the JSON of a row has it, is the key's value for `column`.
    pub(crate) fn agrees(&self, column: &str, text: &str) -> bool {
        self.columns.iter().filter(|(name, _)| name == column).all(|(_, value)| match &value.0 {
            Value::Bare(bare) => unpadded(bare).eq_ignore_ascii_case(unpadded(text)),
            _ => value.to_plain().is_ok_and(|own| own == text),
        })
    }

    /// Whether the member of a row with this name sets one of the key's columns.
    pub(crate) fn is_set_by(&self, member: &str) -> bool {
        self.columns.iter().any(|(column, _)| sets(member, column))
    }

    /// A column of the key to which `values` give another value. Null counts as no value.
    pub(crate) fn contradicted_by(&self, values: &[Member<'_>]) -> Option<&str> {
        let is_contradicted = |column: &&str| {
            let mut urls = (values.iter().filter(|(name, _)| sets(name, column)))
                .filter_map(|member| Some(binding(member)?.1));
            let leads_elsewhere = |url: String| {
                let id = Self::parse_reference(&url).and_then(|(_, key)| key.id());
                id.is_none_or(|id| !self.agrees(column, &id.to_string()))
            };
            text_of(values, column).is_some_and(|text| !self.agrees(column, &text))
                || urls.any(leads_elsewhere)
        };
        self.columns.iter().map(|(column, _)| &**column).find(is_contradicted)
    }

    pub(crate) fn columns(&self) -> &[(String, Literal)] {
        &self.columns
    }

    /// In its parentheses, percent-encoded.
    pub(crate) fn to_path(&self) -> Result<String, Error> {
        self.write(|out, value| _ = write!(out, "{}", url::escape(value)))
    }

    /// In its parentheses, as Microsoft's own clients write it inside `@odata.id`.
    pub(crate) fn to_text(&self) -> Result<String, Error> {
        self.write(String::push_str)
    }

    fn write(&self, put: impl Fn(&mut String, &str)) -> Result<String, Error> {
        self.check()?;
        if !self.fits_url() {
            return Err(Error::invalid(
                "no URL can hold a key with a control character or one of / < > * % & : \\ ? +; \
                 for a lookup, use Client::reference",
            ));
        }
        if let Some(id) = self.id {
            return Ok(format!("({id})"));
        }
        let mut out = String::new();
        for (column, value) in &self.columns {
            out.extend([if out.is_empty() { "(" } else { "," }, column, "="]);
            put(&mut out, &value.to_odata()?);
        }
        Ok(out + ")")
    }
}

/// A key names a lookup column as `_<logical name>_value`.
pub(super) fn logical_name(column: &str) -> &str {
    column.strip_prefix('_').and_then(|name| name.strip_suffix("_value")).unwrap_or(column)
}

/// A lookup column is set through its navigation property, which has the column's schema name.
fn sets(member: &str, column: &str) -> bool {
    let navigation = member.strip_suffix(BIND);
    member == column || navigation.is_some_and(|n| n.eq_ignore_ascii_case(logical_name(column)))
}

/// Of the columns of an alternate key, each with its value.
pub(super) fn fingerprint<'a>(values: impl Iterator<Item = (&'a str, &'a str)>) -> Fingerprint {
    let mut parts: Vec<_> =
        values.map(|(column, value)| format!("{column}={}\n", collate(value))).collect();
    parts.sort();
    Uuid::new_v5(&Uuid::nil(), parts.concat().as_bytes())
}

/// The database ignores case and trailing spaces, and in most languages accents and width. It
/// keeps a time in UTC, to the second.
fn collate(text: &str) -> String {
    let time = OffsetDateTime::parse(text, &Rfc3339).ok().and_then(|time| {
        time.checked_to_offset(UtcOffset::UTC)?.replace_nanosecond(0).ok()?.format(&Rfc3339).ok()
    });
    let text = time.as_deref().unwrap_or(text);
    let letters = text.trim_end().nfkd().filter(|&c| !is_combining_mark(c));
    letters.flat_map(char::to_uppercase).collect()
}

/// A number without the zeros at the end of its fraction. Any other text stays as it is.
pub(super) fn unpadded(text: &str) -> &str {
    if text.contains('.') && text.bytes().all(|b| b.is_ascii_digit() || b"-.".contains(&b)) {
        text.trim_end_matches('0').trim_end_matches('.')
    } else {
        text
    }
}

impl From<Uuid> for Key {
    fn from(id: Uuid) -> Self {
        Self { id: Some(id), columns: Vec::new() }
    }
}

impl From<&Self> for Key {
    fn from(key: &Self) -> Self {
        key.clone()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

use super::{Error, Literal, literal::Value, url};
use std::fmt::{self, Write};
use uuid::Uuid;

/// Dataverse cannot address a row whose key holds one of these.
const UNSUPPORTED: [char; 10] = ['/', '<', '>', '*', '%', '&', ':', '\\', '?', '+'];

/// Identifies a row: by its id, which converts into one, or by the columns of an alternate key.
///
/// A key that Dataverse cannot address is refused before anything is sent: one that is empty or
/// null, or that holds a control character or any of `/ < > * % & : \ ? +`.
///
/// ```
/// # use dataverse_tower::api::Key;
/// let line = Key::new("new_invoice", "O'Neil #1").and("new_line", 2);
/// assert_eq!(line.reference("new_lines")?, "new_lines(new_invoice='O''Neil%20%231',new_line=2)");
/// assert!(Key::new("new_invoice", "INV/24/7").reference("new_invoices").is_err());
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

    /// The row as the value of a lookup's `@odata.bind`.
    pub fn reference(&self, table: &str) -> Result<String, Error> {
        url::Target::table(table).then(self.to_path()).finish()
    }

    pub(crate) fn id(&self) -> Option<Uuid> {
        self.id.filter(|_| self.columns.is_empty())
    }

    pub(super) fn has(&self, id: Uuid) -> bool {
        let is_id =
            |(_, value): &(_, Literal)| value.to_plain().is_ok_and(|text| text.parse() == Ok(id));
        self.id == Some(id) || self.columns.iter().any(is_id)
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
        match (self.id, self.columns.is_empty()) {
            (Some(id), true) => return Ok(format!("({id})")),
            (Some(_), false) => return Err(Error::invalid("a key is an id or columns, not both")),
            (None, _) => {}
        }
        let mut out = String::new();
        for (column, value) in &self.columns {
            let column = url::name("a key's column", column)?;
            check(column, value)?;
            out.extend([if out.is_empty() { "(" } else { "," }, column, "="]);
            put(&mut out, &value.to_odata()?);
        }
        Ok(out + ")")
    }
}

fn check(column: &str, value: &Literal) -> Result<(), Error> {
    let text = value.to_plain()?;
    let fault = match &value.0 {
        Value::Null => "is null",
        _ if text.is_empty() => "is empty",
        Value::Text(_) if text.contains(UNSUPPORTED) => r"holds one of / < > * % & : \ ? +",
        Value::Bare(_) if text.starts_with(['"', '[', '{']) => "is JSON",
        _ if text.contains(char::is_control) => "holds a control character",
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("Dataverse cannot address a row whose key `{column}` {fault}")))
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

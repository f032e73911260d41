use super::Refusal;
use serde_json::Value;
use uuid::Uuid;

/// Set by the server; a value sent for it is ignored.
pub(super) const CREATED_BY: &str = "_createdby_value";

/// The definition of a table. Writes and queries that name any other column are refused.
///
/// ```
/// # use dataverse_emulator::{Column, Emulator, Table};
/// let invoices = Table::new("new_invoice", "new_invoices")
///     .column("new_number", Column::Text(20))
///     .column("new_total", Column::Decimal)
///     .alternate_key(["new_number"]);
/// Emulator::default().add_table(invoices);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    pub(super) logical_name: String,
    pub(super) entity_set: String,
    pub(super) primary_id: String,
    pub(super) columns: Vec<(String, Column)>,
    pub(super) keys: Vec<Vec<String>>,
}

/// The type of a column. Any of them may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Column {
    /// Text of at most this many UTF-16 units.
    Text(usize),
    /// A 32-bit whole number, or a choice.
    Integer,
    /// A decimal number, or money.
    Decimal,
    /// Yes or no.
    Boolean,
    /// A GUID.
    Guid,
}

impl Table {
    /// A table whose only column is its primary id, named `{logical_name}id`.
    pub fn new(logical_name: &str, entity_set: &str) -> Self {
        Self {
            logical_name: logical_name.to_owned(),
            entity_set: entity_set.to_owned(),
            primary_id: format!("{logical_name}id"),
            columns: Vec::new(),
            keys: Vec::new(),
        }
    }

    /// Adds a column.
    pub fn column(mut self, name: &str, column: Column) -> Self {
        self.columns.push((name.to_owned(), column));
        self
    }

    /// Makes these columns unique together, and usable in place of the id.
    pub fn alternate_key<'a>(mut self, columns: impl IntoIterator<Item = &'a str>) -> Self {
        self.keys.push(columns.into_iter().map(str::to_owned).collect());
        self
    }

    pub(super) fn type_of(&self, name: &str) -> Result<Column, Refusal> {
        let declared =
            self.columns.iter().find(|(column, _)| column == name).map(|&(_, kind)| kind);
        declared
            .or((name == self.primary_id || name == CREATED_BY).then_some(Column::Guid))
            .ok_or_else(|| Refusal::no_column(self, name))
    }

    pub(super) fn check(&self, name: &str, value: &Value) -> Result<(), Refusal> {
        let column = self.type_of(name)?;
        match (column, value) {
            (Column::Text(most), Value::String(text)) if text.encode_utf16().count() > most => {
                Err(Refusal::too_long(self, name, most))
            }
            _ if column.accepts(value) => Ok(()),
            _ => Err(Refusal::payload(format_args!(
                "Cannot convert the value of '{name}' to {column:?}."
            ))),
        }
    }
}

impl Column {
    pub(super) fn accepts(self, value: &Value) -> bool {
        match (self, value) {
            (_, Value::Null)
            | (Self::Text(_), Value::String(_))
            | (Self::Decimal, Value::Number(_))
            | (Self::Boolean, Value::Bool(_)) => true,
            (Self::Integer, Value::Number(n)) => {
                n.as_i64().is_some_and(|n| i32::try_from(n).is_ok())
            }
            (Self::Guid, Value::String(text)) => Uuid::try_parse(text).is_ok(),
            _ => false,
        }
    }
}

pub(super) fn standard_tables() -> [Table; 3] {
    let accounts = Table::new("account", "accounts")
        .column("name", Column::Text(160))
        .column("accountnumber", Column::Text(20))
        .column("description", Column::Text(2000))
        .column("numberofemployees", Column::Integer)
        .column("revenue", Column::Decimal)
        .column("creditonhold", Column::Boolean)
        .alternate_key(["accountnumber"]);
    let contacts = Table::new("contact", "contacts")
        .column("firstname", Column::Text(50))
        .column("lastname", Column::Text(50))
        .column("emailaddress1", Column::Text(100));
    let tasks = Table { primary_id: "activityid".into(), ..Table::new("task", "tasks") }
        .column("subject", Column::Text(200))
        .column("description", Column::Text(2000));
    [accounts, contacts, tasks]
}

//! The tables that every emulator starts with, and those of Microsoft's that it lacks.

use super::{Table, file};
use std::sync::{Arc, LazyLock};

const FILES: [&str; 4] = [
    include_str!("../../../schema/account.json"),
    include_str!("../../../schema/contact.json"),
    include_str!("../../../schema/activities.json"),
    include_str!("../../../schema/system.json"),
];

/// The logical names of well-known tables that are not built in.
const ABSENT: &str = include_str!("../../../schema/absent-tables.txt");

/// The publisher prefixes of Microsoft's own solutions.
const PREFIXES: [&str; 6] = ["msdyn_", "msdynmkt_", "msfp_", "mspp_", "mspcat_", "adx_"];

pub(crate) fn tables() -> &'static [Arc<Table>] {
    static TABLES: LazyLock<Vec<Arc<Table>>> = LazyLock::new(|| {
        let read = |json| file::read(json).expect("the built-in schema is valid");
        FILES.into_iter().flat_map(read).map(Arc::new).collect()
    });
    &TABLES
}

/// Whether a real environment may have a table with this logical name.
pub(crate) fn is_absent_table(logical_name: &str) -> bool {
    has_prefix(logical_name) || ABSENT.split_whitespace().any(|name| name == logical_name)
}

/// The same, by its entity set.
pub(crate) fn is_absent_set(name: &str) -> bool {
    let is_set_of = |table: &str| match name.strip_prefix(table) {
        Some("set" | "collection") => true,
        _ => name == plural(table),
    };
    has_prefix(name) || ABSENT.split_whitespace().any(is_set_of)
}

/// The entity set that Dataverse makes of a logical name.
pub(crate) fn plural(name: &str) -> String {
    match name.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if name.ends_with(['s', 'x']) => format!("{name}es"),
        None => format!("{name}s"),
    }
}

fn has_prefix(name: &str) -> bool {
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

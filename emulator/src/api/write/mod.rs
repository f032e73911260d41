//! Requests that change rows.

mod bulk;
mod bulk_delete;
mod delete;
mod files;
pub(super) mod payload;
mod properties;
mod references;
mod rows;
mod save;
mod system_columns;

pub(crate) use bulk::count_targets;
pub(super) use {bulk::Message, files::Upload, save::Conditions, system_columns::SystemColumns};

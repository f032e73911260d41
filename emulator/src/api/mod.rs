//! The Web API: routes a request to a table, and shapes the answer.

mod attributes;
mod bulk;
mod bulk_delete;
mod cell;
mod database;
mod decimal;
mod key;
mod links;
mod metadata;
mod operations;
mod payload;
mod query;
mod refusal;
mod request;
mod route;
mod row;
mod rows;
mod schema;
mod standard;
mod store;
mod system_columns;
mod url;

pub use schema::{Column, Table};

pub(crate) use bulk::count_targets;
pub(crate) use database::Database;
pub(crate) use refusal::Refusal;
pub(crate) use request::{Caller, References, Written, preference};
pub(crate) use url::{split_root, strip_origin};

/// Qualifies the names of types and of bound operations.
const NAMESPACE: &str = "Microsoft.Dynamics.CRM.";

type Answer = Result<http::Response<bytes::Bytes>, Refusal>;

//! The Web API: routes a request to a table, and shapes the answer.

mod database;
mod functions;
mod json;
mod metadata;
mod navigation;
mod operations;
mod query;
mod refusal;
mod request;
mod route;
mod schema;
mod seed;
mod store;
mod url;
mod value;
mod write;

pub use schema::{Column, Table};

pub(crate) use database::Database;
pub(crate) use query::QueryWork;
pub(crate) use refusal::Refusal;
pub(crate) use request::{Caller, References, Written, preference};
pub(crate) use url::{split_root, strip_origin};
pub(crate) use write::count_targets;

/// Qualifies the names of types and of bound operations.
const NAMESPACE: &str = "Microsoft.Dynamics.CRM.";

type Answer = Result<http::Response<bytes::Bytes>, Refusal>;

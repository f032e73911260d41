//! Reads of rows: OData's query options and FetchXML, and the pages that they come to.

mod aggregate;
mod bind;
mod changes;
mod conditions;
mod cookie;
mod dates;
pub(super) mod expression;
mod fetch;
mod fetch_rows;
mod filter;
mod like;
mod options;
mod read;
mod render;
mod selection;
mod xml;

pub(crate) use render::QueryWork;
pub(super) use {changes::CHANGE_TOKEN_LIFETIME, filter::Operator, options::Query};

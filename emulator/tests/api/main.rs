//! The Web API and the token endpoint, on the wire.

mod batch;
mod batch_faults;
mod bulk;
mod changes;
mod entra;
mod fetch;
mod files;
mod impersonation;
mod lookups;
mod metadata;
mod multipart;
mod operations;
mod queries;
mod related;
mod rows;
mod schema;
mod support;

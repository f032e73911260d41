//! The Web API and the token endpoint, on the wire.

mod batch;
mod batch_faults;
mod bulk;
mod entra;
mod fetch;
mod impersonation;
mod lookups;
mod metadata;
mod multipart;
mod operations;
mod queries;
mod rows;
mod support;

//! The Web API and the token endpoint, on the wire.

mod batch;
mod batch_faults;
mod bulk;
mod entra;
mod metadata;
mod multipart;
mod queries;
mod rows;
mod support;

//! The recommended stack, credentials and adapters against the emulator.

mod api;
mod bulk;
mod config;
mod credentials;
mod environment;
mod explicit_batch;
mod reqwest_adapter;
mod sockets;
mod stack;
mod support;

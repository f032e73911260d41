//! The recommended stack, credentials and adapters against the emulator.

mod api;
mod bulk;
mod cache;
mod config;
mod config_file;
mod credentials;
mod environment;
mod explicit_batch;
mod links;
mod mixed;
mod proxy;
mod reqwest_adapter;
mod sockets;
mod stack;
mod stalls;
mod support;

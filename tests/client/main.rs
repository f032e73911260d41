//! The recommended stack, credentials and adapters against the emulator.

mod config;
mod credentials;
mod environment;
mod reqwest_adapter;
mod sockets;
mod stack;
mod support;

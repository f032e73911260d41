//! The tokens of a pool's identities: their cache, their renewal, and the `WhoAmI` calls that the
//! pool makes on its own behalf.
//!
//! They live in a gate that every pool has, and that the auth layer adds to its queue.

mod gate;
mod renewal;
mod source;
mod tokens;
mod who_am_i;

pub(crate) use gate::Credentials;
pub use source::{Token, TokenError, TokenFuture, TokenSource};
pub(crate) use tokens::Tokens;
pub(crate) use who_am_i::ask_as;

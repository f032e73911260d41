//! What the environment says about its tables.

mod attribute;
mod browse;
mod csdl;
mod edit;
mod item;
mod options;

use std::hash::{DefaultHasher, Hash, Hasher};
use uuid::Uuid;

/// An id for a definition that was given none. It stays the same from one request to the next,
/// without a draw from a seeded generator.
fn derived_id(source: impl Hash) -> Uuid {
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    crate::wire::new_id(&mut fastrand::Rng::with_seed(hasher.finish()))
}

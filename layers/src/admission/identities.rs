//! A pool's identities, by position and by name.

use super::{Closed, Identity, IdentityId, Severity, identity::QUARANTINED};
use crate::ConfigError;
use std::ops::{Index, IndexMut};
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct Identities {
    all: Vec<Identity>,
    /// Those that have not been removed, in order.
    members: Vec<IdentityId>,
}

impl Identities {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Identity> + Clone {
        self.all.iter().filter(|identity| !identity.retired)
    }

    pub(crate) fn named(&self, name: &str) -> Result<IdentityId, ConfigError> {
        let identity = self.iter().find(|identity| &*identity.name == name);
        (identity.map(|identity| identity.id))
            .ok_or_else(|| ConfigError::new(format!("the pool has no identity named `{name}`")))
    }

    pub(crate) fn members(&self) -> &[IdentityId] {
        &self.members
    }

    pub(crate) fn retire(&mut self, id: IdentityId) {
        self[id].retired = true;
        self.members.retain(|&member| member != id);
    }

    /// Includes identities that were removed.
    pub(crate) fn ids(&self) -> impl Iterator<Item = IdentityId> + use<> {
        (0..self.all.len()).map(IdentityId)
    }

    /// Whether the identity is neither removed nor in quarantine, or is due a probe.
    #[inline]
    pub(crate) fn check_in_service(&self, id: IdentityId, now: Instant) -> Result<(), Closed> {
        if self[id].retired {
            return Err(Closed::new(Severity::Quarantined, QUARANTINED));
        }
        let all_quarantined =
            || self.iter().all(|identity| identity.quarantine_cause(now).is_some());
        self[id].check_quarantine(all_quarantined, now)
    }

    /// Returns the identity's id, and whether what the gates know under that id is another's.
    ///
    /// A name that comes back keeps its pause and its calls in flight, as it does at the server.
    pub(crate) fn add(
        &mut self,
        name: &str,
        now: Instant,
    ) -> Result<(IdentityId, bool), ConfigError> {
        if name.is_empty() {
            return Err(ConfigError::new("an identity needs a name"));
        }
        if self.named(name).is_ok() {
            return Err(ConfigError::new(format!("two identities are named `{name}`")));
        }
        let is_spent = |old: &Identity| {
            old.retired && old.in_flight == 0 && old.pause_end().is_none_or(|end| end <= now)
        };
        let returning = self.all.iter().position(|old| &*old.name == name);
        let index =
            returning.or_else(|| self.all.iter().position(is_spent)).unwrap_or(self.all.len());
        let id = IdentityId(index);
        if index == self.all.len() {
            self.all.push(Identity::new(id, name));
        } else if returning.is_none() {
            self[id] = Identity::new(id, name);
        }
        self[id].retired = false;
        self.members = self.iter().map(|identity| identity.id).collect();

        Ok((id, returning.is_none()))
    }
}

impl Index<IdentityId> for Identities {
    type Output = Identity;

    fn index(&self, id: IdentityId) -> &Identity {
        &self.all[id.0]
    }
}

impl IndexMut<IdentityId> for Identities {
    fn index_mut(&mut self, id: IdentityId) -> &mut Identity {
        &mut self.all[id.0]
    }
}

/// A gate's state for each identity, made on first use.
#[derive(Clone, Debug)]
pub(crate) struct PerIdentity<T>(Vec<Option<T>>);

impl<T> PerIdentity<T> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    #[inline]
    pub(crate) fn get(&self, id: IdentityId) -> Option<&T> {
        self.0.get(id.0)?.as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: IdentityId) -> Option<&mut T> {
        self.0.get_mut(id.0)?.as_mut()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (IdentityId, &T)> {
        self.0
            .iter()
            .enumerate()
            .filter_map(|(index, value)| Some((IdentityId(index), value.as_ref()?)))
    }

    pub(crate) fn remove(&mut self, id: IdentityId) -> Option<T> {
        self.0.get_mut(id.0)?.take()
    }

    pub(crate) fn get_or_insert_with(
        &mut self,
        id: IdentityId,
        make: impl FnOnce() -> T,
    ) -> &mut T {
        if self.0.len() <= id.0 {
            self.0.resize_with(id.0 + 1, || None);
        }
        self.0[id.0].get_or_insert_with(make)
    }
}

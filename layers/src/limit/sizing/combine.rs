use super::{Load, Sample, Sizing};

/// Passes what happens on to the strategies in these fields.
macro_rules! forward_events {
    ($self:ident => $($inner:expr),+) => {
        fn sent(&mut $self, load: &Load, attempt: u64) {
            $($inner.sent(load, attempt);)+
        }

        fn ended(&mut $self, load: &Load, sample: &Sample) {
            $($inner.ended(load, sample);)+
        }

        fn forget(&mut $self, identity: usize) {
            $($inner.forget(identity);)+
        }
    };
}

/// The smaller of two limits. See [`Sizing::and`].
#[derive(Clone, Debug)]
pub struct Smallest<A, B>(pub(super) A, pub(super) B);

impl<A: Sizing, B: Sizing> Sizing for Smallest<A, B> {
    fn limit(&self, load: &Load) -> usize {
        self.0.limit(load).min(self.1.limit(load))
    }

    forward_events!(self => self.0, self.1);
}

/// A limit with a floor and a ceiling. See [`Sizing::bounded`].
#[derive(Clone, Debug)]
pub struct Bounded<S> {
    pub(super) inner: S,
    pub(super) floor: usize,
    pub(super) ceiling: usize,
}

impl<S: Sizing> Sizing for Bounded<S> {
    fn limit(&self, load: &Load) -> usize {
        self.inner.limit(load).max(self.floor).min(self.ceiling)
    }

    forward_events!(self => self.inner);
}

impl<S: Sizing + ?Sized> Sizing for Box<S> {
    fn limit(&self, load: &Load) -> usize {
        (**self).limit(load)
    }

    forward_events!(self => (**self));
}

use std::{mem, ops::Deref, sync::Arc};

/// An `Arc` for services that are cloned on every call.
///
/// Tasks on different cores would fight over one reference count, which costs more than the rest
/// of a request. A service in steady use is a clone of a clone of a clone, so a handle that has
/// come down that far moves to a count of its own.
#[derive(Debug)]
pub(crate) struct Handle<T> {
    #[expect(clippy::redundant_allocation, reason = "the outer count is the point")]
    counted: Arc<Arc<T>>,
    generation: u8,
}

impl<T> Handle<T> {
    /// Deeper than the clones of one call through a stack, and comes round again every 256.
    const DETACHES_AT: u8 = 16;

    pub(crate) fn new(value: impl Into<Arc<T>>) -> Self {
        Self { counted: Arc::new(value.into()), generation: 0 }
    }

    /// Gives a call this handle, and keeps its clone.
    #[inline]
    pub(crate) fn hand_down(&mut self) -> Self {
        mem::replace(self, self.clone())
    }
}

impl<T> Clone for Handle<T> {
    #[inline]
    fn clone(&self) -> Self {
        let generation = self.generation.wrapping_add(1);
        let counted = if generation == Self::DETACHES_AT {
            Arc::new(Arc::clone(&*self.counted))
        } else {
            self.counted.clone()
        };
        Self { counted, generation }
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.counted
    }
}

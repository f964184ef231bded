//! Small integers that name things across the transport boundary, and a table indexed by them.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

pub trait Id: Copy {
    fn from_index(index: usize) -> Self;
    fn index(self) -> usize;
}

/// Declares id types.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl $crate::transport::id::Id for $name {
            #[inline(always)]
            fn from_index(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline(always)]
            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}
pub(crate) use ids;

ids! {
    ZoneId,
    WindowId,
    /// A completion queue.
    QueueId,
    /// A receive queue that endpoints share.
    SharedQueueId,
    EndpointId,
    ListenerId,
    /// A caller that awaits our answer. The only id that the transport chooses.
    OfferId,
}

/// Values under ids that someone else chose, and keeps small.
#[derive(Debug)]
pub struct IdMap<I, T> {
    /// Boxed, so that a lookup needs no multiplication and no tag.
    entries: Vec<Option<Box<T>>>,
    id: PhantomData<I>,
}

impl<I, T> Default for IdMap<I, T> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            id: PhantomData,
        }
    }
}

impl<I: Id, T> IdMap<I, T> {
    pub fn insert(&mut self, id: I, value: T) {
        if self.entries.len() <= id.index() {
            self.entries.resize_with(id.index() + 1, || None);
        }
        self.entries[id.index()] = Some(Box::new(value));
    }

    pub fn remove(&mut self, id: I) -> Option<T> {
        self.entries.get_mut(id.index())?.take().map(|value| *value)
    }

    #[inline(always)]
    pub fn get(&self, id: I) -> Option<&T> {
        self.entries.get(id.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        self.entries.get_mut(id.index())?.as_deref_mut()
    }

    /// For the shortcuts, where the two checks of `get_mut` are a measurable share.
    ///
    /// # Safety
    /// There is a value under `id`.
    #[inline(always)]
    pub unsafe fn known(&mut self, id: I) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { self.get_mut(id).unwrap_unchecked() }
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        let entries = self.entries.iter().enumerate();
        entries.filter_map(|(index, entry)| Some((I::from_index(index), entry.as_deref()?)))
    }
}

impl<I: Id, T> Index<I> for IdMap<I, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: I) -> &T {
        self.get(id).expect("an id outlived its object")
    }
}

impl<I: Id, T> IndexMut<I> for IdMap<I, T> {
    #[inline(always)]
    fn index_mut(&mut self, id: I) -> &mut T {
        self.get_mut(id).expect("an id outlived its object")
    }
}

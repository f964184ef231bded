//! A growing queue for the data path.
//!
//! `VecDeque::push_back` is not inlined, which costs a call and a copy through the stack for each
//! message; and each access has to work out an address from an index.

use std::hint::select_unpredictable;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, slice_from_raw_parts_mut};

pub struct Fifo<T> {
    /// The `len` slots from here on hold values. They wrap from `end` to `start`.
    head: NonNull<T>,
    /// The slot after those.
    tail: NonNull<T>,
    len: usize,
    /// A box of `capacity` slots.
    start: NonNull<T>,
    end: NonNull<T>,
    capacity: usize,
}

// SAFETY: it owns its values, as a box would.
unsafe impl<T: Send> Send for Fifo<T> {}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl<T> Fifo<T> {
    fn with_capacity(capacity: usize) -> Self {
        const { assert!(size_of::<T>() != 0) };
        let start = NonNull::from(Box::leak(Box::<[T]>::new_uninit_slice(capacity))).cast::<T>();
        Self {
            head: start,
            tail: start,
            len: 0,
            start,
            // SAFETY: it is the end of the allocation.
            end: unsafe { start.add(capacity) },
            capacity,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// # Safety
    /// It is one of the slots.
    #[inline(always)]
    unsafe fn after(&self, slot: NonNull<T>) -> NonNull<T> {
        // SAFETY: the caller's promise.
        let next = unsafe { slot.add(1) };
        select_unpredictable(next == self.end, self.start, next)
    }

    /// That of the value which has `index` before it, if there is one.
    #[inline(always)]
    fn slot(&self, index: usize) -> Option<NonNull<T>> {
        // SAFETY: the head lies among the slots, and there are more of those than `index`.
        (index < self.len).then(|| unsafe {
            match index.checked_sub(self.end.offset_from_unsigned(self.head)) {
                Some(wrapped) => self.start.add(wrapped),
                None => self.head.add(index),
            }
        })
    }

    #[inline(always)]
    fn first_slot(&self) -> Option<NonNull<T>> {
        if self.is_empty() {
            None
        } else {
            Some(self.head)
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        // SAFETY: the slot holds a value.
        self.slot(index).map(|mut slot| unsafe { slot.as_mut() })
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        // SAFETY: the slot holds a value.
        self.first_slot().map(|slot| unsafe { slot.as_ref() })
    }

    #[inline(always)]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        // SAFETY: the slot holds a value.
        self.first_slot().map(|mut slot| unsafe { slot.as_mut() })
    }

    #[inline(always)]
    pub fn push_back(&mut self, value: T) {
        self.push_back_with(|| value);
    }

    /// Makes room first, so that the value can be made in its place.
    #[inline(always)]
    pub fn push_back_with(&mut self, make: impl FnOnce() -> T) -> &mut T {
        if self.len == self.capacity {
            self.grow();
        }
        let (mut slot, value) = (self.tail, make());
        // SAFETY: there is a free slot, and so the tail is one.
        unsafe {
            (self.tail, self.len) = (self.after(slot), self.len + 1);
            slot.write(value);
            slot.as_mut()
        }
    }

    /// Gives the first value's slot. That still holds the value, which is the caller's from now on.
    #[inline(always)]
    fn leave_front(&mut self) -> Option<NonNull<T>> {
        let slot = self.first_slot()?;
        // SAFETY: the head holds a value.
        (self.head, self.len) = (unsafe { self.after(slot) }, self.len - 1);
        Some(slot)
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        // SAFETY: the value is ours.
        self.leave_front().map(|slot| unsafe { slot.read() })
    }

    /// Drops the first value after `look` has seen it where it lies.
    #[inline(always)]
    pub fn pop_front_with<R>(&mut self, look: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut slot = self.leave_front()?;
        // SAFETY: the value is ours, and nothing can be pushed meanwhile. A panic only leaks it.
        unsafe {
            let seen = look(slot.as_mut());
            slot.drop_in_place();
            Some(seen)
        }
    }

    /// Takes back the last `push_back`.
    pub fn pop_back(&mut self) -> Option<T> {
        self.tail = self.slot(self.len.checked_sub(1)?)?;
        self.len -= 1;
        // SAFETY: the slot held the last value, which has just left the queue.
        Some(unsafe { self.tail.read() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        // SAFETY: each slot holds a value.
        (self.slots()).map(|slot| unsafe { slot.as_ref() })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        // SAFETY: each slot holds a value, and comes once.
        (self.slots()).map(|mut slot| unsafe { slot.as_mut() })
    }

    fn slots(&self) -> impl Iterator<Item = NonNull<T>> {
        (0..self.len).filter_map(|index| self.slot(index))
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let mut old = std::mem::replace(self, Self::with_capacity((2 * self.capacity).max(4)));
        while let Some(value) = old.pop_front() {
            self.push_back(value);
        }
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
        let slots = self.start.cast::<MaybeUninit<T>>().as_ptr();
        // SAFETY: it is the box that `with_capacity` made.
        drop(unsafe { Box::from_raw(slice_from_raw_parts_mut(slots, self.capacity)) });
    }
}

#[cfg(test)]
#[path = "../../tests/unit/transport/fifo.rs"]
mod tests;

//! A growing queue for the data path.
//!
//! `VecDeque::push_back` is not inlined, which costs a call and a copy through the stack for each
//! message; and its capacity is not a power of two, so each access has to compare and subtract.

#[derive(Debug)]
pub struct Fifo<T> {
    /// None, or a power of two. Those that are not in the queue are `None`.
    slots: Box<[Option<T>]>,
    /// Both count up for ever, and are masked when used.
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self {
            slots: Box::default(),
            head: 0,
            tail: 0,
        }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    /// Whether `push_back` will not have to allocate.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len() != self.slots.len()
    }

    #[inline(always)]
    fn place(&self, position: usize) -> usize {
        position & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.place(self.head))?.as_ref()
    }

    #[inline(always)]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.slots.get_mut(self.place(self.head))?.as_mut()
    }

    #[inline(always)]
    pub fn back_mut(&mut self) -> Option<&mut T> {
        self.slots
            .get_mut(self.place(self.tail.wrapping_sub(1)))?
            .as_mut()
    }

    #[inline(always)]
    pub fn make_room(&mut self) {
        if !self.has_room() {
            self.grow();
        }
    }

    #[inline(always)]
    pub fn push_back(&mut self, value: T) {
        self.make_room();
        // The slot is `None`, which the compiler cannot know.
        std::mem::forget(self.slots[self.place(self.tail)].replace(value));
        self.tail = self.tail.wrapping_add(1);
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        let value = self.slots.get_mut(self.place(self.head))?.take()?;
        self.head = self.head.wrapping_add(1);
        Some(value)
    }

    /// Drops values from the front for as long as `is_done` says so.
    #[inline(always)]
    pub fn discard_while(&mut self, is_done: impl Fn(&T) -> bool) {
        let (mut head, mask) = (self.head, self.slots.len().wrapping_sub(1));
        while let Some(slot) = self.slots.get_mut(head & mask)
            && slot.as_ref().is_some_and(&is_done)
        {
            *slot = None;
            head = head.wrapping_add(1);
        }
        self.head = head;
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let (wrapped, first) = self
            .slots
            .split_at(self.place(self.head).min(self.slots.len()));
        first.iter().chain(wrapped).map_while(Option::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let head = self.place(self.head).min(self.slots.len());
        let (wrapped, first) = self.slots.split_at_mut(head);
        first.iter_mut().chain(wrapped).map_while(Option::as_mut)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let (length, capacity) = (self.len(), (2 * self.slots.len()).max(4));
        let slots = (0..capacity).map(|_| self.pop_front()).collect();
        *self = Self {
            slots,
            head: 0,
            tail: length,
        };
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_behaves_as_a_deque(pushes in prop::collection::vec(prop::bool::weighted(0.6), 0..200)) {
            let (mut fifo, mut model) = (Fifo::default(), VecDeque::new());
            for (value, is_push) in pushes.into_iter().enumerate() {
                if is_push {
                    fifo.push_back(value);
                    model.push_back(value);
                } else if value % 5 == 0 {
                    let is_done = |it: &usize| !it.is_multiple_of(4);
                    fifo.discard_while(is_done);
                    model.drain(..model.iter().take_while(|it| is_done(it)).count());
                } else {
                    prop_assert_eq!(fifo.pop_front(), model.pop_front());
                }
                prop_assert_eq!((fifo.len(), fifo.front()), (model.len(), model.front()));
                prop_assert_eq!(fifo.back_mut(), model.back_mut());
                prop_assert!(fifo.iter().eq(&model) && fifo.iter_mut().eq(&mut model));
            }
        }
    }
}

//! A QP's counts of operations and bytes.

use super::work::Operation;

/// The place after those of the operations.
const POSTED_RECEIVES: usize = Operation::COUNT;

#[derive(Clone, Copy, Debug)]
pub struct Tally {
    pub operations: u64,
    pub bytes: u64,
}

/// Requests count when they are posted, and receives when they succeed.
///
/// Two numbers side by side would be added as one vector, which takes three times the instructions.
#[derive(Default)]
pub struct Tallies {
    operations: [u64; POSTED_RECEIVES + 1],
    bytes: [u64; POSTED_RECEIVES + 1],
}

impl Tallies {
    #[inline(always)]
    pub fn add(&mut self, operation: Operation, bytes: u32) {
        self.add_at(operation as usize, bytes.into());
    }

    #[inline(always)]
    pub fn add_posted_receive(&mut self, capacity: u64) {
        self.add_at(POSTED_RECEIVES, capacity);
    }

    pub fn of(&self, operation: Operation) -> Tally {
        self.at(operation as usize)
    }

    pub fn posted_receives(&self) -> Tally {
        self.at(POSTED_RECEIVES)
    }

    #[inline(always)]
    fn add_at(&mut self, place: usize, bytes: u64) {
        self.operations[place] = self.operations[place].wrapping_add(1);
        self.bytes[place] = self.bytes[place].wrapping_add(bytes);
    }

    fn at(&self, place: usize) -> Tally {
        let (operations, bytes) = (self.operations[place], self.bytes[place]);
        Tally { operations, bytes }
    }
}

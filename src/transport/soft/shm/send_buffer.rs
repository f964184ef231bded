//! The sending end of a lane: a ring of slots, and the bulk area for payloads that outgrow them.

use super::region::{Lane, Region};
use super::ring::{Header, INLINE_BYTES, Producer, Slot};
use super::trials::{SHORTEST_UNCACHED, Trials, UNCACHED};
use crate::transport::fifo::Fifo;
use crate::transport::soft::memory::{Gather, Target, prefetch_for_writing};

pub const LINE_BYTES: usize = 64;
/// In a stream, the slot this far ahead is prefetched, so that using it does not wait.
pub const PREFETCH_SLOTS: usize = 12;
/// The same in the bulk area, for short payloads.
const PREFETCH_BYTES: usize = 2048;

#[derive(Default)]
pub struct SendBuffer<const SLOTS: usize> {
    pub ring: Producer<SLOTS>,
    /// The position and the offset of each payload that may still be in the bulk area.
    payloads: Fifo<(u64, usize)>,
    /// Where the newest of them ends.
    head: usize,
    /// How much of the bulk area has been touched since it was last given back.
    touched: usize,
    pub trials: Trials,
}

impl<const SLOTS: usize> SendBuffer<SLOTS> {
    /// The last few slots stay free, so that the one to prefetch is never one that the peer has yet to read.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.ring.in_flight() < SLOTS - PREFETCH_SLOTS
    }

    /// Sends `header` with its payload, if there is room for both.
    #[inline(always)]
    pub fn push(
        &mut self,
        (region, lane, slots): (&Region, Lane, &[Slot; SLOTS]),
        mut header: Header,
        payload: Gather<'_>,
    ) -> bool {
        let length = payload.length();
        if !self.has_room() {
            return false;
        }
        if length <= INLINE_BYTES {
            self.push_inline(slots, &header, payload);
        } else if let skew = payload.skew()
            && let Some(start) = self.find_room(skew + length, region.bulk_bytes())
        {
            let target = region.our_bulk(lane, start + skew, length);
            let target_start = target.as_ptr();
            match length {
                SHORTEST_UNCACHED.. => {
                    header.flags |= self.copy_long(region, payload.spilled(), target)
                }
                _ => payload.copy_to(target),
            }
            header.offset = (start + skew) as u32;
            self.ring.publish(slots, &header);
            self.occupy(start, skew + length);
            if self.ring.in_flight() >= PREFETCH_SLOTS && length <= PREFETCH_BYTES / 2 {
                for line in (0..length).step_by(LINE_BYTES) {
                    prefetch_for_writing(target_start.wrapping_add(PREFETCH_BYTES + line));
                }
            }
            self.prefetch_slot(slots);
        } else {
            return false;
        }
        true
    }

    /// There is room, and the payload fits in the slot.
    #[inline(always)]
    pub fn push_inline(&mut self, slots: &[Slot; SLOTS], header: &Header, payload: Gather<'_>) {
        payload.copy_to(self.ring.slot(slots, 0).inline_target());
        self.ring.publish(slots, header);
        self.prefetch_slot(slots);
    }

    /// In a ping-pong this would only take the line away from a consumer that will poll it.
    #[inline(always)]
    fn prefetch_slot(&self, slots: &[Slot; SLOTS]) {
        if self.ring.in_flight() >= PREFETCH_SLOTS {
            prefetch_for_writing(self.ring.slot(slots, PREFETCH_SLOTS));
        }
    }

    /// Gives the flags that say how it has been copied.
    #[inline(never)]
    fn copy_long(&mut self, region: &Region, payload: Gather<'_>, target: Target<'_>) -> u8 {
        let flags = self.trials.next_flags(&region.theirs().copy_times);
        (self.trials.times).time(flags, payload.length(), || match flags & UNCACHED {
            0 => payload.copy_to(target),
            _ => payload.copy_uncached_to(target),
        });
        flags
    }

    /// Starts again from the front whenever the area is empty, so that light use stays in cache.
    #[inline(always)]
    fn find_room(&mut self, length: usize, capacity: usize) -> Option<usize> {
        if self.ring.in_flight() == 0 {
            return Some(0);
        }
        self.find_room_among_others(length, capacity)
    }

    #[inline(never)]
    fn find_room_among_others(&mut self, length: usize, capacity: usize) -> Option<usize> {
        self.forget_consumed();
        let length = length.next_multiple_of(LINE_BYTES);
        match self.payloads.front() {
            None => Some(0),
            Some(&(_, tail)) if self.head <= tail => {
                (self.head + length <= tail).then_some(self.head)
            }
            Some(_) if self.head + length <= capacity => Some(self.head),
            Some(&(_, tail)) => (length <= tail).then_some(0),
        }
    }

    /// Records the payload of the slot that has just been published, while it is on its way.
    #[inline(never)]
    fn occupy(&mut self, offset: usize, length: usize) {
        self.forget_consumed();
        self.payloads.push_back((self.ring.position() - 1, offset));
        self.head = offset + length.next_multiple_of(LINE_BYTES);
        self.touched = self.touched.max(self.head);
    }

    #[inline(always)]
    fn forget_consumed(&mut self) {
        let consumed = self.ring.consumed();
        let is_consumed = |(position, _): &(u64, usize)| *position < consumed;
        while self.payloads.front().is_some_and(is_consumed) {
            self.payloads.pop_front();
        }
    }

    /// One page is kept, so that occasional short messages do not fault each time.
    pub fn holds_memory(&self) -> bool {
        self.touched > 4096
    }

    pub fn release_memory(&mut self, region: &Region, lane: Lane) {
        if self.holds_memory() && self.ring.in_flight() == 0 {
            region.release_bulk(lane);
            self.payloads = Fifo::default();
            self.touched = 0;
        }
    }
}

#[cfg(all(test, not(loom)))]
#[path = "../../../../tests/unit/transport/soft/shm/send_buffer.rs"]
mod tests;

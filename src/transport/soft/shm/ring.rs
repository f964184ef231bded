//! A ring of one-line slots, with one producer and one consumer in different processes.
//!
//! A slot announces itself by its stamp, so no counter is shared per message. The consumer
//! acknowledges its position when it sees fit, and the producer reuses slots up to there.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomics::{AtomicU32, AtomicU64};
use crate::transport::soft::memory::{Source, Target};

pub const INLINE_BYTES: usize = 32;
/// A flag: the payload goes by a split copy, and only its end is inline.
pub const SPLIT: u8 = 8;

#[derive(Default)]
#[repr(C, align(64))]
pub struct Slot {
    /// The first holds the stamp, and is written last.
    words: [AtomicU64; 4],
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

// SAFETY: the inline bytes are only ever copied through raw pointers, and never interpreted in place.
unsafe impl Sync for Slot {}

/// What a slot says. From a peer, any bits may be in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Four bits.
    pub kind: u8,
    pub flags: u8,
    /// Where in the bulk area the payload starts, if it is too long to be inline. Twenty bits.
    pub offset: u32,
    /// How far the sender had consumed our requests.
    pub acknowledged: u32,
    /// The payload of this slot.
    pub length: u32,
    pub address: u64,
    pub key: u32,
    /// What is left of the whole message, this slot's payload included.
    pub remaining: u32,
}

impl Header {
    /// See `WorkRequest::spilled`.
    #[inline(always)]
    pub fn spilled(&self) -> Self {
        let key = std::hint::black_box(self.key);
        Self { key, ..*self }
    }
}

#[inline(always)]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// Never what the slot held one lap earlier, nor the zero of a new region.
#[inline(always)]
fn stamp(position: u64) -> u32 {
    (position as u32).wrapping_add(1)
}

impl Slot {
    #[inline(always)]
    pub fn inline_target(&self) -> Target<'_> {
        // SAFETY: the bytes are in an `UnsafeCell` that is never borrowed.
        unsafe { Target::new(self.inline.get().cast(), INLINE_BYTES) }
    }

    #[inline(always)]
    pub fn inline_source(&self) -> Source<'_> {
        // SAFETY: as above.
        unsafe { Source::new(self.inline.get().cast(), INLINE_BYTES) }
    }
}

/// A word by which one side reports how far it has got. Whoever reads a value sees all that was done
/// before it was published, and may reuse the slots that it covers.
#[derive(Default)]
#[repr(C)]
pub struct Report(AtomicU32);

impl Report {
    #[inline(always)]
    pub fn publish(&self, value: u32) {
        self.0.store(value, Release);
    }

    #[inline(always)]
    pub fn read(&self) -> u32 {
        self.0.load(Acquire)
    }
}

/// The peer claims to have consumed slots that were never produced.
#[derive(Debug)]
pub struct Overrun;

/// `SLOTS` is a power of two.
#[derive(Debug, Default)]
pub struct Producer<const SLOTS: usize> {
    position: u64,
    consumed: u64,
}

impl<const SLOTS: usize> Producer<SLOTS> {
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// As far as it has been acknowledged.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    #[inline(always)]
    pub fn in_flight(&self) -> usize {
        (self.position - self.consumed) as usize
    }

    /// The slot that is `ahead` places past the next to be published.
    #[inline(always)]
    pub fn slot<'a>(&self, slots: &'a [Slot; SLOTS], ahead: usize) -> &'a Slot {
        &slots[(self.position as usize).wrapping_add(ahead) % SLOTS]
    }

    /// There is room, and the payload is in place.
    #[inline(always)]
    pub fn publish(&mut self, slots: &[Slot; SLOTS], header: &Header) {
        let ([first, second, third, fourth], position) =
            (&self.slot(slots, 0).words, self.position);
        second.store(join(header.acknowledged, header.length), Relaxed);
        third.store(header.address, Relaxed);
        fourth.store(join(header.key, header.remaining), Relaxed);
        let label = u32::from(header.kind) | u32::from(header.flags) << 4 | header.offset << 12;
        first.store(join(stamp(position), label), Release);
        self.position = position + 1;
    }

    /// Makes the slots in flight look as if they had never been published. The consumer may still
    /// finish the one that it has begun.
    pub fn retract(&self, slots: &[Slot; SLOTS]) {
        for position in self.consumed..self.position {
            let stale = stamp(position).wrapping_sub(SLOTS as u32);
            slots[position as usize % SLOTS].words[0].store(stale.into(), Relaxed);
        }
    }

    /// Takes in the consumer's position, and says whether it is new. It comes in a `Report` or in a
    /// slot, so an old one is no fault.
    #[inline(always)]
    pub fn take_ack(&mut self, position: u32) -> Result<bool, Overrun> {
        match usize::try_from(position.wrapping_sub(self.consumed as u32).cast_signed()) {
            Err(_) | Ok(0) => Ok(false),
            Ok(gain) if gain > self.in_flight() => Err(Overrun),
            Ok(gain) => {
                self.consumed += gain as u64;
                Ok(true)
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Consumer<const SLOTS: usize> {
    position: u64,
}

impl<const SLOTS: usize> Consumer<SLOTS> {
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.position as u32
    }

    /// The position, which here does not wrap.
    pub fn count(&self) -> u64 {
        self.position
    }

    /// The slot that is `ahead` places past the next to be consumed.
    #[inline(always)]
    pub fn slot<'a>(&self, slots: &'a [Slot; SLOTS], ahead: usize) -> &'a Slot {
        &slots[(self.position as usize).wrapping_add(ahead) % SLOTS]
    }

    #[inline(always)]
    pub fn is_ready(&self, slots: &[Slot; SLOTS]) -> bool {
        self.slot(slots, 0).words[0].load(Relaxed) as u32 == stamp(self.position)
    }

    /// The word that will announce the next slot, and the stamp that it will then hold.
    #[inline(always)]
    pub fn next_stamp(&self, slots: &[Slot; SLOTS]) -> (*const std::sync::atomic::AtomicU64, u32) {
        let word = std::ptr::from_ref(&self.slot(slots, 0).words[0]);
        // The cast is for loom's atomics, with which no watch is read.
        (word.cast(), stamp(self.position))
    }

    /// A private copy of the next header, which the peer cannot change after it has been checked.
    #[inline(always)]
    pub fn peek(&self, slots: &[Slot; SLOTS]) -> Option<Header> {
        let [first, second, third, fourth] = &self.slot(slots, 0).words;
        let first = first.load(Acquire);
        if first as u32 != stamp(self.position) {
            return None;
        }
        let (second, fourth) = (second.load(Relaxed), fourth.load(Relaxed));
        Some(Header {
            kind: (first >> 32) as u8 & 15,
            flags: (first >> 36) as u8,
            offset: (first >> 44) as u32,
            acknowledged: second as u32,
            length: (second >> 32) as u32,
            address: third.load(Relaxed),
            key: fourth as u32,
            remaining: (fourth >> 32) as u32,
        })
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.position += 1;
    }
}

#[cfg(all(test, not(loom)))]
#[path = "../../../../tests/unit/transport/soft/shm/ring.rs"]
mod tests;

//! Slots that wait for room in the ring of requests.
//!
//! A request that waits in its QP's queue costs its sender 40% more instructions. One that fits in a
//! slot waits here instead, and counts as sent. These follow each acknowledgement into the ring, which
//! is therefore full for as long as there are any: no other request can overtake them.

use super::Channel;
use super::initiator::data_header;
use crate::transport::soft::memory::{Gather, Target};
use crate::transport::soft::shm::ring::{Header, INLINE_BYTES};
use crate::transport::soft::shm::sleep::WakeReason;
use crate::transport::work::WorkRequest;

pub struct WaitingSlot {
    header: Header,
    inline: [u8; INLINE_BYTES],
}

impl Channel {
    /// The ring is full, and the payload fits in a slot. Gives the request's mark.
    #[inline(always)]
    pub(super) fn add_to_overflow(&mut self, work: &WorkRequest, payload: Gather<'_>) -> u64 {
        let slot = self.overflow.push_back_with(|| WaitingSlot {
            header: data_header(work, 0, payload.length(), payload.length() as u32),
            inline: [0; INLINE_BYTES],
        });
        payload.copy_to(Target::from(&mut slot.inline[..]));
        self.watch.set_due(true);
        self.requests_out.ring.position() + self.overflow.len() as u64
    }

    #[inline(never)]
    pub(super) fn refill_from_overflow(&mut self) {
        let (lane, slots) = (&mut self.requests_out, &self.region.ours().requests);
        while lane.has_room()
            && let Some(()) = (self.overflow)
                .pop_front_with(|it| lane.push_inline(slots, &it.header, it.inline[..].into()))
        {
        }
        self.wake_reason = Some(WakeReason::Message);
    }
}

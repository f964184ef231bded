//! Sends that the initiator *places* in the target's receive itself. The slot then only completes it.
//!
//! Some programs spin on a receive's last byte, and call us only once it has changed. Waking their
//! progress thread for each message takes ten times as long as a CMA copy. So a target whose sends
//! come by doorbell offers its next receives, until its program is seen to poll or wait for them.

use std::ops::Range;

use super::initiator::data_header;
use super::{Channel, Outcome, PLACED, garbled};
use crate::transport::soft::link::LinkResult;
use crate::transport::soft::memory::Gather;
use crate::transport::soft::shm::cma::offers::OFFERS;
use crate::transport::soft::shm::cma::process::reachable;
use crate::transport::soft::shm::cma::write::{MAX_WRITE_BYTES, write_in_order};
use crate::transport::soft::shm::region::Lane;
use crate::transport::soft::shm::ring::Header;
use crate::transport::soft::shm::sleep::WakeReason;
use crate::transport::soft::view::QpView;
use crate::transport::work::{Sge, WorkRequest};

/// A program that looks this often for one message is not spinning on its buffer.
const MOST_EMPTY_POLLS: u32 = 32;

/// The target's own copy of what it has offered, which the peer cannot spoil.
#[derive(Debug, Default)]
pub struct Offers {
    pub(super) is_on: bool,
    empty_polls: u32,
    base: u64,
    /// The positions that have an offer. If the next slot is not at the first, none holds.
    positions: Range<u64>,
    rooms: [Sge; OFFERS],
}

/// The initiator's part.
impl Channel {
    /// `Some` if the send is now in the peer's receive, and its slot in the ring.
    pub fn place(
        &mut self,
        work: &WorkRequest,
        payload: Gather<'_>,
        qp: &mut QpView<'_>,
    ) -> Option<()> {
        // The next position is otherwise not this send's.
        self.overflow.is_empty().then_some(())?;
        let (position, length) = (self.requests_out.ring.position(), payload.length());
        let run = &self.initiator.placed;
        let run_start = if run.end == position {
            run.start
        } else {
            position
        };
        let offer = self.region.theirs().offers.at(position);
        let (base, room) = offer.take(position, run_start)?;
        // The next poll meets any error here again.
        if base > self.requests_out.ring.consumed() {
            self.take_ack(base as u32, qp).ok()?;
        }
        let (theirs, most) = (
            self.region.theirs(),
            MAX_WRITE_BYTES.min(room.length as usize),
        );
        let fits =
            (1..=most).contains(&length) && room.address.checked_add(length as u64).is_some();
        let is_possible = fits && self.requests_out.has_room() && !theirs.gate.is_shut();
        let target = reachable(&mut self.process).filter(|_| is_possible)?;
        // It lasts until the slot is there, so that a target that closes meanwhile waits for both.
        let entry = theirs.gate.enter(room.key);
        if !(theirs.offers.at(position).is_for(position)
            && write_in_order(target, &entry, payload, room.address))
        {
            return None;
        }
        let mut header = data_header(work, 0, 0, length as u32);
        header.flags |= PLACED;
        let lane = (&self.region, Lane::Requests, &self.region.ours().requests);
        self.requests_out.push(lane, header, payload.range(0, 0));
        // An earlier run is forgotten only now, when the offer's base has acknowledged it.
        self.initiator.placed = run_start..position + 1;
        self.wake_reason = Some(WakeReason::Message);
        Some(())
    }

    /// Whether all that is in the ring has taken effect.
    pub fn has_placed_all(&self) -> bool {
        let ring = &self.requests_out.ring;
        let placed = &self.initiator.placed;
        ring.in_flight() == 0 || (placed.end == ring.position() && !placed.is_empty())
    }

    /// As we close. A peer that has not closed has the bytes, and can still take the slots.
    pub(super) fn acknowledge_placed(&mut self, qp: &mut QpView<'_>) -> LinkResult<()> {
        let placed = self.initiator.placed.clone();
        if !placed.is_empty()
            && placed.end > self.requests_out.ring.consumed()
            && self.is_peer_open()
        {
            self.take_ack(placed.end as u32, qp)?;
        }
        Ok(())
    }
}

/// The target's part.
impl Channel {
    /// A send has come while the program was not polling.
    pub fn consider_offering(&mut self, qp: &mut QpView<'_>) {
        let is_useful = reachable(&mut self.process).is_some() && qp.may_spin_on_receives();
        if is_useful != self.responder.offers.is_on {
            self.set_offering(is_useful);
        }
        if is_useful {
            self.renew_offers(qp);
        }
    }

    fn set_offering(&mut self, is_on: bool) {
        (
            self.responder.offers.is_on,
            self.responder.offers.empty_polls,
        ) = (is_on, 0);
        self.region.ours().sleep.set_offering(is_on);
    }

    /// Follows each `progress` while we are offering.
    #[cold]
    #[inline(never)]
    pub(super) fn review_offers(&mut self, qp: &mut QpView<'_>) {
        let offers = &mut self.responder.offers;
        offers.empty_polls += u32::from(qp.is_being_polled());
        let has_taken_others = offers.positions.start != self.requests_in.count();
        let is_in_vain = has_taken_others && (qp.is_being_polled() || qp.is_far_behind());
        match offers.empty_polls > MOST_EMPTY_POLLS || is_in_vain {
            true => self.set_offering(false),
            false => self.renew_offers(qp),
        }
    }

    fn renew_offers(&mut self, qp: &mut QpView<'_>) {
        // A dequeue that finds an older completion polls nothing, so the posts have to keep offers coming.
        qp.await_receive();
        let (offers, next) = (&mut self.responder.offers, self.requests_in.count());
        if offers.positions.start != next {
            (offers.base, offers.positions) = (next, next..next);
        }
        for position in offers.positions.end..next + OFFERS as u64 {
            let Some(room) = qp.lend_receive((position - next) as usize) else {
                return;
            };
            offers.rooms[position as usize % OFFERS] = room;
            offers.positions.end += 1;
            (self.region.ours().offers.at(position)).publish(position, offers.base, room);
        }
    }

    /// Gives the length of the send. Its LMR may have been freed since it landed.
    pub(super) fn take_placed(&mut self, header: &Header) -> LinkResult<u32> {
        let (offers, position) = (&mut self.responder.offers, self.requests_in.count());
        let is_offered = offers.positions.start == position && offers.positions.next().is_some();
        if !is_offered || header.remaining > offers.rooms[position as usize % OFFERS].length {
            return Err(garbled("a send fills a receive that was not offered"));
        }
        offers.empty_polls = 0;
        Ok(header.remaining)
    }

    pub(super) fn withdraw_offers(&self, is_revoked: impl Fn(u32) -> bool) {
        for (position, room) in (0..).zip(&self.responder.offers.rooms) {
            if is_revoked(room.key) {
                self.region.ours().offers.at(position).withdraw();
            }
        }
    }

    /// As we close, once no copy is under way. The peer may have reported these as successes.
    pub(super) fn take_last_placed(&mut self, qp: &mut QpView<'_>) {
        while let Some(header) = self.requests_in.peek(&self.region.theirs().requests)
            && header.flags & PLACED != 0
            && !self.responder.offers.positions.is_empty()
            && self
                .take_request(&header, qp)
                .is_ok_and(|it| it == Outcome::Done)
        {}
    }
}

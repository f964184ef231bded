//! Sending our requests, and taking in their responses.

use super::{
    ACKNOWLEDGES, BUDGET, COMPARE_SWAP, CONTINUES, Channel, FETCH_ADD, IMMEDIATE, INVALIDATES,
    Outcome, POSTS_PER_LOOK, READ, RESPONSE, SEND, SLOT_COST, SMALLEST_CHUNK, SOLICITED, WRITE,
    chunk_size, garbled,
};
use crate::os::seldom;
use crate::transport::soft::link::LinkResult;
use crate::transport::soft::memory::Gather;
use crate::transport::soft::shm::region::Lane;
use crate::transport::soft::shm::ring::{Header, INLINE_BYTES, SPLIT};
use crate::transport::soft::shm::sleep::WakeReason;
use crate::transport::soft::view::{Outgoing, QpView};
use crate::transport::work::{Operation, SendFlags, Status, WorkRequest};

/// For `part` bytes of a send or a write, which start `offset` bytes into its `length`.
#[inline(always)]
pub(super) fn data_header(work: &WorkRequest, offset: u32, part: usize, length: u32) -> Header {
    let is_solicited = work.flags.contains(SendFlags::SOLICIT);
    let solicited = if is_solicited { SOLICITED } else { 0 };
    let (kind, flags) = match work.operation {
        Operation::Send => (SEND, solicited),
        Operation::SendInvalidate => (SEND, solicited | INVALIDATES),
        _ if offset == 0 => (WRITE, solicited),
        _ => (WRITE, solicited | CONTINUES),
    };
    Header {
        kind,
        flags,
        length: part as u32,
        address: work.remote_address.wrapping_add(offset.into()),
        key: work.remote_key,
        remaining: length - offset,
        ..Header::default()
    }
}

/// Whether it is a plain send or write, and its payload is short enough to be inline.
#[inline(always)]
fn fits_in_slot(work: &WorkRequest, payload: &Gather<'_>) -> bool {
    matches!(work.operation, Operation::Send | Operation::Write) && payload.length() <= INLINE_BYTES
}

impl Channel {
    /// Sends a send or a write that takes one slot, if there is room, and gives its mark.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        work: &WorkRequest,
        payload: Gather<'_>,
        qp: &mut QpView<'_>,
    ) -> Option<u64> {
        if fits_in_slot(work, &payload) {
            if self.requests_out.has_room() {
                return self.push_message(work, payload);
            }
            seldom();
            if !self.overflow.len().is_multiple_of(POSTS_PER_LOOK as usize) {
                return Some(self.add_to_overflow(work, payload));
            }
        }
        self.find_room_and_push(&work.spilled(), payload.spilled(), &mut qp.reborrow())
    }

    /// Out of line, so that a message that fits in its slot needs few registers.
    #[inline(never)]
    fn find_room_and_push(
        &mut self,
        work: &WorkRequest,
        payload: Gather<'_>,
        qp: &mut QpView<'_>,
    ) -> Option<u64> {
        if payload.length() > SMALLEST_CHUNK || work.operation == Operation::WriteImmediate {
            return None;
        }
        if !self.requests_out.has_room() {
            // The request is then queued, and `transmit` meets the same error.
            self.read_ack(qp).ok()?;
        }
        let mark = self.push_message(work, payload);
        mark.or_else(|| fits_in_slot(work, &payload).then(|| self.add_to_overflow(work, payload)))
    }

    #[inline(always)]
    fn push_message(&mut self, work: &WorkRequest, payload: Gather<'_>) -> Option<u64> {
        let header = data_header(work, 0, payload.length(), payload.length() as u32);
        self.push_request(header, payload)
            .then(|| self.requests_out.ring.position())
    }

    /// Says whether there was room.
    #[inline(always)]
    pub(super) fn push_request(&mut self, mut header: Header, payload: Gather<'_>) -> bool {
        header.acknowledged = self.requests_in.position();
        // The peer reads the first slot in line promptly, even if it cannot consume it. A later one
        // may wait so long that the positions wrap, and its acknowledgement would then look new.
        let acknowledges = self.requests_out.ring.in_flight() == 0;
        header.flags |= if acknowledges { ACKNOWLEDGES } else { 0 };
        let lane = (&self.region, Lane::Requests, &self.region.ours().requests);
        let is_sent = self.requests_out.push(lane, header, payload);
        if is_sent {
            self.wake_reason = Some(WakeReason::Message);
            if acknowledges {
                self.responder.unacked = 0;
            }
        }
        is_sent
    }

    /// Sends what is queued until the lane is full, and says whether anything moved.
    #[inline(never)]
    pub fn transmit(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let moved = self.settle_piece(qp);
        if self.awaits_piece(Lane::Requests) {
            let offset = self.initiator.sent_bytes as usize;
            // A freed LMR fails nothing yet: the peer may have the bytes already.
            let request = qp.next_request().ok().flatten();
            let rest = request.map(|it| it.payload.range(offset, usize::MAX));
            return Ok(rest.is_some_and(|it| self.write_back_half(Lane::Requests, it)));
        }
        let start = self.requests_out.ring.position();
        while let Some(Outgoing { work, payload, .. }) = qp.next_request()? {
            if fits_in_slot(work, &payload) {
                match self.push_message(work, payload) {
                    Some(mark) => qp.sent(mark),
                    None => break,
                }
            } else if !self.transmit_part(&mut qp.reborrow())? {
                break;
            }
        }
        Ok(moved || self.requests_out.ring.position() != start)
    }

    /// Sends the next slot of any request if there is room, and says whether another may follow.
    #[inline(never)]
    fn transmit_part(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let before = self.requests_out.ring.position();
        if qp.next_request()?.is_some_and(|it| self.push_part(it)) {
            self.finish_request(qp);
        }
        Ok(self.requests_out.ring.position() != before && !self.awaits_piece(Lane::Requests))
    }

    /// Sends one slot of a request if there is room, and says whether that was its last.
    fn push_part(&mut self, request: Outgoing<'_>) -> bool {
        let (work, length, payload) = (request.work, request.length, request.payload);
        let operands = [work.operand.to_ne_bytes(), work.swap.to_ne_bytes()];
        let operands = Gather::from(operands.as_flattened());
        let (kind, key, payload) = match work.operation {
            Operation::Read => (READ, work.remote_key, payload),
            Operation::FetchAdd => (FETCH_ADD, work.remote_key, operands),
            Operation::CompareSwap => (COMPARE_SWAP, work.remote_key, operands),
            _ if self.initiator.owes_immediate => {
                (IMMEDIATE, work.operand as u32, payload.range(0, 0))
            }
            _ => {
                self.initiator.has_immediate = work.operation == Operation::WriteImmediate;
                self.initiator.request_bytes = length;
                let offset = self.initiator.sent_bytes;
                if self.requests_out.has_room()
                    && let rest = payload.range(offset as usize, usize::MAX)
                    && let Some((piece, end)) = self.expose_piece(Lane::Requests, rest)
                {
                    let mut header = data_header(work, offset, piece, length);
                    header.flags |= SPLIT;
                    self.push_request(header, end);
                    return false;
                }
                let most = chunk_size(length, &self.requests_out, &self.region);
                let chunk = payload.range(offset as usize, most);
                let header = data_header(work, offset, chunk.length(), length);
                return self.push_request(header, chunk) && self.count_sent(header.length);
            }
        };
        let mut header = data_header(work, 0, payload.length(), length);
        (header.kind, header.key) = (kind, key);
        self.push_request(header, payload)
    }

    /// Says whether the request has now wholly left.
    fn count_sent(&mut self, bytes: u32) -> bool {
        let it = &mut self.initiator;
        it.sent_bytes += bytes;
        let is_last = it.sent_bytes == it.request_bytes;
        it.owes_immediate = is_last && it.has_immediate;
        is_last && !it.owes_immediate
    }

    fn finish_request(&mut self, qp: &mut QpView<'_>) {
        let it = &mut self.initiator;
        (it.sent_bytes, it.owes_immediate) = (0, false);
        self.splits[Lane::Requests as usize].outgoing.is_declined = false;
        qp.sent(self.requests_out.ring.position());
    }

    /// Takes in the result of a split copy, and says whether there was one.
    pub(super) fn settle_piece(&mut self, qp: &mut QpView<'_>) -> bool {
        let Some(bytes) = self.result_of_piece(Lane::Requests) else {
            return false;
        };
        let is_last = self.count_sent(bytes);
        self.busy_poll.extend(!is_last);
        if is_last {
            self.finish_request(qp);
        }
        true
    }

    #[inline(never)]
    pub(super) fn take_responses(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let mut spent = 0;
        while spent < BUDGET
            && let Some(awaited) = qp.awaited_response()
            && let Some(header) = self.responses_in.peek(&self.region.theirs().responses)
        {
            let landed = self.initiator.landed_bytes;
            if header.kind != RESPONSE || header.remaining != awaited - landed {
                return Err(garbled("a response does not match its request")
                    .failing_request(Status::BadResponse));
            }
            self.take_ack(header.acknowledged, qp)?;
            let mut length = header.length;
            if header.flags & SPLIT == 0 {
                self.land_chunk(Lane::Responses, &header, qp.response_room(landed, length)?)?;
            } else {
                // A close collects responses after it has taken all memory back.
                let may_expose = self.close_due.is_none();
                let room = qp.response_room(landed, length)?.next();
                match self.take_piece(Lane::Responses, &header, room, may_expose)? {
                    Outcome::Done => {}
                    Outcome::Declined => length = 0,
                    Outcome::Advanced => return Ok(true),
                    Outcome::Blocked => break,
                }
            }
            self.responses_in.advance();
            self.initiator.owes_response_ack = true;
            spent += SLOT_COST + header.length as usize;
            let is_last = length == header.remaining;
            self.initiator.landed_bytes = if is_last { 0 } else { landed + length };
            if is_last {
                qp.responded();
            }
            if header.length as usize >= SMALLEST_CHUNK {
                self.busy_poll.extend(!is_last);
                self.send_ack();
            }
        }
        Ok(spent != 0)
    }
}

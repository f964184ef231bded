//! Carrying out the peer's requests.

use std::ops::RangeInclusive;

use super::{
    ACKNOWLEDGES, BUDGET, COMPARE_SWAP, CONTINUES, Channel, FETCH_ADD, IMMEDIATE, INVALIDATES,
    Outcome, PLACED, READ, RESPONSE, SEND, SLOT_COST, SMALLEST_CHUNK, SOLICITED, WRITE, chunk_size,
    garbled, payload,
};
use crate::os::seldom;
use crate::transport::keys::AccessError;
use crate::transport::soft::LIMITS;
use crate::transport::soft::link::{Disconnect, LinkResult};
use crate::transport::soft::memory::{Gather, Source, Target, prefetch_for_reading};
use crate::transport::soft::shm::region::Lane;
use crate::transport::soft::shm::ring::{Header, INLINE_BYTES, SPLIT};
use crate::transport::soft::shm::send_buffer::{LINE_BYTES, PREFETCH_SLOTS};
use crate::transport::soft::shm::sleep::WakeReason;
use crate::transport::soft::shm::trials::TIMED;
use crate::transport::soft::view::{Arrival, Atomic, QpView};
use crate::transport::work::{Operation, Sge};

/// This much is consumed at most before it is acknowledged, in the units of `BUDGET`.
const ACK_AFTER: usize = 64 * SLOT_COST;
/// A batch as large as this is part of a stream.
const STREAM_COST: usize = 8 * SLOT_COST;
/// Payloads that are outside their slots, and short enough to be prefetched while they are awaited.
const SHORT_PAYLOAD: RangeInclusive<usize> = INLINE_BYTES + 1..=256;

/// A write or a read is checked whole, so that no byte of a bad one moves. A write's later slots are
/// checked alone, because a check can take a system call for each page.
#[inline(always)]
fn remote_range(header: &Header) -> Sge {
    Sge {
        address: header.address,
        length: match header.kind == WRITE && header.flags & CONTINUES != 0 {
            true => header.length,
            false => header.remaining,
        },
        key: header.key,
    }
}

#[inline(always)]
fn arrival(header: &Header, operation: Operation, length: u32) -> Arrival {
    let is_plain = operation == Operation::Receive;
    Arrival {
        operation,
        length,
        immediate: if is_plain { 0 } else { header.key },
        solicited: header.flags & SOLICITED != 0,
    }
}

/// The path of every request. What a message in one slot does not need is out of line.
impl Channel {
    /// Carries out a bounded batch, and says whether anything moved.
    #[inline(always)]
    pub(super) fn take_requests(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        if self.responder.is_busy {
            seldom();
            return self.take_batch(&mut qp.reborrow());
        }
        let Some(header) = self.requests_in.peek(&self.region.theirs().requests) else {
            return Ok(false);
        };
        match self.take_request(&header, qp)? {
            Outcome::Done if header.length == header.remaining => self.end_wait(&header, qp),
            Outcome::Blocked => return Ok(false),
            _ => self.responder.is_busy = true,
        }
        Ok(true)
    }

    #[inline(never)]
    fn take_batch(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let (mut spent, mut has_advanced) = (0, false);
        while spent < BUDGET
            && let Some(header) = self.requests_in.peek(&self.region.theirs().requests)
        {
            let outcome = self.take_request(&header, qp)?;
            if matches!(outcome, Outcome::Advanced | Outcome::Blocked) {
                seldom();
                has_advanced = outcome == Outcome::Advanced;
                break;
            }
            spent += SLOT_COST + header.length as usize;
            let slots = &self.region.theirs().requests;
            prefetch_for_reading(self.requests_in.slot(slots, PREFETCH_SLOTS));
        }
        if spent >= STREAM_COST {
            self.busy_poll.extend(self.busy_poll.is_mid_message);
        }
        self.responder.is_busy = spent != 0 || has_advanced;
        Ok(self.responder.is_busy)
    }

    #[inline(always)]
    pub(super) fn take_request(
        &mut self,
        header: &Header,
        qp: &mut QpView<'_>,
    ) -> LinkResult<Outcome> {
        // A slot that has waited for a receive may hold an acknowledgement from long ago.
        let has_ack = header.flags & ACKNOWLEDGES != 0 && !self.responder.is_rnr;
        let is_acked = has_ack && self.take_ack(header.acknowledged, qp)?;
        if self.is_whole_send(header) && self.claim_receive(qp) {
            qp.fill_receive(self.request_payload(header)?)?;
            qp.received(arrival(header, Operation::Receive, header.length));
        } else if header.kind == WRITE && header.flags & (SPLIT | TIMED) == 0 {
            (self.write_target(header, qp)?).land_from(self.request_payload(header)?);
            self.export(header.key, qp);
        } else {
            seldom();
            return match self.take_other(header.spilled(), &mut qp.reborrow())? {
                Outcome::Blocked if is_acked => Ok(Outcome::Advanced),
                outcome => Ok(outcome),
            };
        }
        self.count_chunk(header);
        self.consume(header);
        Ok(Outcome::Done)
    }

    /// Moves past a slot that has been carried out.
    #[inline(always)]
    fn consume(&mut self, header: &Header) {
        self.requests_in.advance();
        let taken = &self.region.ours().taken;
        // Stored at once, since the program may exit as soon as it sees the message.
        taken.publish(self.requests_in.position());
        self.responder.unacked += SLOT_COST + header.length as usize;
        if self.responder.unacked >= ACK_AFTER || header.length as usize >= SMALLEST_CHUNK {
            seldom();
            self.send_ack();
        }
    }

    /// Follows the first message after a pause. The program is likely waiting for it, so it gets it
    /// before we look at the next slot, which is in no cache of ours.
    #[inline(always)]
    fn end_wait(&mut self, header: &Header, qp: &QpView<'_>) {
        let length = header.length as usize;
        let is_short = header.offset == 0 && SHORT_PAYLOAD.contains(&length);
        let lines = length.div_ceil(LINE_BYTES) as u8;
        self.responder.expected_lines = if is_short { lines } else { 0 };
        self.responder.is_busy = true;
        // A write has no completion, so the program goes on polling before it sees the data and
        // answers. Acknowledging now leaves those polls nothing to do.
        if header.kind == WRITE && !self.awaits_peer(qp) {
            self.send_ack();
            self.responder.is_busy = self.requests_in.is_ready(&self.region.theirs().requests);
        }
    }

    #[inline(always)]
    fn is_whole_send(&self, header: &Header) -> bool {
        header.kind == SEND
            && header.flags & (INVALIDATES | SPLIT | PLACED | TIMED) == 0
            && (header.length ^ header.remaining) | self.responder.received_bytes == 0
    }

    /// The peer will likely write this MR again, and can then do so without us.
    #[inline(always)]
    fn export(&mut self, key: u32, qp: &mut QpView<'_>) {
        let exported = &mut self.responder.exported;
        if !exported.contains(key) && self.process.is_some() {
            exported.export(key, &self.region.ours().mrs, &mut qp.reborrow());
        }
    }

    #[inline(always)]
    fn claim_receive(&mut self, qp: &mut QpView<'_>) -> bool {
        self.responder.is_rnr = false;
        qp.claim_receive() || {
            self.responder.is_rnr = true;
            false
        }
    }

    #[inline(always)]
    fn write_target<'a>(&mut self, header: &Header, qp: &'a mut QpView) -> LinkResult<Target<'a>> {
        qp.writable(remote_range(header))
            .map_err(|error| self.deny("write", header.spilled(), error))
    }

    #[inline(always)]
    fn request_payload(&self, header: &Header) -> LinkResult<Source<'_>> {
        payload(
            &self.region,
            Lane::Requests,
            self.next_slot(Lane::Requests),
            header,
        )
    }

    /// Keeps the link awake from one chunk of a message to the next.
    #[inline(always)]
    fn count_chunk(&mut self, header: &Header) {
        let is_mid_message = header.length < header.remaining;
        if is_mid_message || self.busy_poll.is_mid_message {
            seldom();
            self.busy_poll.extend(is_mid_message);
        }
    }
}

/// Long messages, sends that lack a receive, invalidation, immediate data, reads and atomics.
impl Channel {
    #[cold]
    fn deny(&mut self, what: &str, header: Header, error: AccessError) -> Box<Disconnect> {
        self.responder.has_denied_access = true;
        let (Header { address, key, .. }, length) = (header, remote_range(&header).length);
        let request = format!("{what} ({length} bytes at {address:#x}, context {key:#x})");
        Disconnect::broken(format!("refused the peer's {request}: {}", error.reason()))
    }

    #[inline(never)]
    fn take_other(&mut self, header: Header, qp: &mut QpView<'_>) -> LinkResult<Outcome> {
        let outcome = match header.kind {
            SEND => self.take_send_part(header, qp),
            WRITE => (self.take_write_part(header, qp)).inspect(|_| self.export(header.key, qp)),
            IMMEDIATE if self.responder.received_bytes == 0 => Ok(self.take_immediate(header, qp)),
            READ => self.serve_read(header, qp),
            FETCH_ADD | COMPARE_SWAP => self.serve_atomic(header, qp),
            _ => Err(garbled("a request is of no known kind")),
        }?;
        if matches!(outcome, Outcome::Done | Outcome::Declined) {
            self.consume(&header);
        }
        Ok(outcome)
    }

    fn take_send_part(&mut self, header: Header, qp: &mut QpView<'_>) -> LinkResult<Outcome> {
        if !self.claim_receive(qp) {
            return Ok(Outcome::Blocked);
        }
        if header.flags & PLACED != 0 {
            let length = self.take_placed(&header)?;
            qp.received(arrival(&header, Operation::Receive, length));
            return Ok(Outcome::Done);
        }
        let offset = self.responder.received_bytes;
        let total = u64::from(offset) + u64::from(header.remaining);
        if header.length > header.remaining || total > LIMITS.message_size.into() {
            return Err(garbled("a send has an impossible length"));
        }
        if header.flags & SPLIT == 0 {
            let room = qp.receive_room(offset, header.length, total)?;
            self.land_chunk(Lane::Requests, &header, room)?;
            self.count_chunk(&header);
        } else {
            let room = qp.receive_room(offset, header.length, total)?.next();
            match self.take_piece(Lane::Requests, &header, room, true)? {
                Outcome::Done => {}
                other => return Ok(other),
            }
        }
        if header.length < header.remaining {
            self.responder.received_bytes += header.length;
            return Ok(Outcome::Done);
        }
        let mut operation = Operation::Receive;
        if header.flags & INVALIDATES != 0 {
            qp.invalidate(header.key)
                .map_err(|error| self.deny("invalidation", header, error))?;
            operation = Operation::ReceiveInvalidate;
        }
        self.responder.received_bytes = 0;
        qp.received(arrival(&header, operation, total as u32));
        Ok(Outcome::Done)
    }

    fn take_write_part(&mut self, header: Header, qp: &mut QpView<'_>) -> LinkResult<Outcome> {
        let may_expose = qp.lend(header.key).is_some();
        let room = self.write_target(&header, qp)?;
        if header.flags & SPLIT != 0 {
            return self.take_piece(Lane::Requests, &header, Some(room), may_expose);
        }
        self.land_chunk(Lane::Requests, &header, room.into())?;
        self.count_chunk(&header);
        Ok(Outcome::Done)
    }

    fn take_immediate(&mut self, header: Header, qp: &mut QpView<'_>) -> Outcome {
        if !self.claim_receive(qp) {
            return Outcome::Blocked;
        }
        let length = header.remaining;
        qp.received(arrival(&header, Operation::ReceiveImmediate, length));
        Outcome::Done
    }

    fn response_header(&self, length: usize, remaining: u32) -> Header {
        Header {
            kind: RESPONSE,
            acknowledged: self.requests_in.position(),
            length: length as u32,
            remaining,
            ..Header::default()
        }
    }

    /// Says whether there was room.
    fn push_response(&mut self, header: Header, data: Gather<'_>) -> LinkResult<bool> {
        loop {
            let lane = (&self.region, Lane::Responses, &self.region.ours().responses);
            let is_sent = self.responses_out.push(lane, header, data);
            self.responder.is_response_blocked = !is_sent;
            if is_sent {
                self.wake_reason = Some(WakeReason::Message);
            }
            if is_sent || !self.read_response_ack()? {
                return Ok(is_sent);
            }
        }
    }

    fn serve_read(&mut self, header: Header, qp: &mut QpView<'_>) -> LinkResult<Outcome> {
        if self.awaits_piece(Lane::Responses) && !self.responder.has_abandoned_piece {
            return self.follow_piece(header, qp);
        }
        // The source of a split copy is lent, which an MW never is.
        let may_split =
            header.remaining as usize > INLINE_BYTES && qp.remote_mr(header.key).is_some();
        let memory = qp.readable(remote_range(&header));
        let memory = memory.map_err(|error| self.deny("read", header, error))?;
        if self.has_peer_left {
            // No one would take the response, and the requests behind it would wait for ever.
            return Ok(self.finish_read());
        }
        if memory.length() > INLINE_BYTES {
            // A bulk area that is known to be empty is used from its front, which is in the cache.
            self.read_response_ack()?;
        }
        let most = chunk_size(header.remaining, &self.responses_out, &self.region);
        let mut spent = 0;
        while spent < BUDGET {
            let served = self.responder.served_bytes;
            let left = self.left_to_serve(&header)?;
            let rest = Gather::from(memory).range(served as usize, usize::MAX);
            if may_split
                && self.responses_out.has_room()
                && let Some((piece, end)) = self.expose_piece(Lane::Responses, rest)
            {
                let mut response = self.response_header(piece, left);
                response.flags |= SPLIT;
                self.push_response(response, end)?;
                self.responder.is_response_blocked = true;
                self.busy_poll.extend(true);
                return Ok(Outcome::Advanced);
            }
            let chunk = rest.range(0, most);
            if !self.push_response(self.response_header(chunk.length(), left), chunk)? {
                break;
            }
            if chunk.length() == left as usize {
                return Ok(self.finish_read());
            }
            self.responder.served_bytes += chunk.length() as u32;
            self.busy_poll.extend(true);
            spent += chunk.length();
        }
        match spent {
            0 => Ok(Outcome::Blocked),
            _ => Ok(Outcome::Advanced),
        }
    }

    fn left_to_serve(&self, read: &Header) -> LinkResult<u32> {
        let left = read.remaining.checked_sub(self.responder.served_bytes);
        left.ok_or_else(|| garbled("a read has changed while it was served"))
    }

    fn finish_read(&mut self) -> Outcome {
        if std::mem::take(&mut self.responder.served_bytes) != 0 {
            self.busy_poll.extend(false);
        }
        self.splits[Lane::Responses as usize].outgoing.is_declined = false;
        Outcome::Done
    }

    /// It refuses no key: the peer may have the bytes already, and their LMR have gone since.
    fn follow_piece(&mut self, read: Header, qp: &mut QpView<'_>) -> LinkResult<Outcome> {
        if self.has_peer_left {
            self.responder.has_abandoned_piece = true;
            return Ok(self.finish_read());
        }
        self.read_response_ack()?;
        let Some(bytes) = self.result_of_piece(Lane::Responses) else {
            let served = self.responder.served_bytes as usize;
            let has_written = qp.readable(remote_range(&read)).is_ok_and(|memory| {
                self.write_back_half(
                    Lane::Responses,
                    Gather::from(memory).range(served, usize::MAX),
                )
            });
            return Ok(if has_written {
                Outcome::Advanced
            } else {
                Outcome::Blocked
            });
        };
        self.responder.is_response_blocked = false;
        self.responder.served_bytes += bytes;
        Ok(match self.left_to_serve(&read)? {
            0 => self.finish_read(),
            _ => Outcome::Advanced,
        })
    }

    fn serve_atomic(&mut self, header: Header, qp: &mut QpView<'_>) -> LinkResult<Outcome> {
        // An atomic cannot be undone, so a response that anyone will take must have room first.
        if !self.has_peer_left && !self.responses_out.has_room() && !self.read_response_ack()? {
            self.responder.is_response_blocked = true;
            return Ok(Outcome::Blocked);
        }
        let mut operands = [[0; 8]; 2];
        Target::from(operands.as_flattened_mut()).copy_from(self.request_payload(&header)?);
        let [compare, swap] = operands.map(u64::from_ne_bytes);
        let atomic = match header.kind {
            COMPARE_SWAP => Atomic::CompareSwap { compare, swap },
            _ => Atomic::FetchAdd(u64::from_ne_bytes(operands[0])),
        };
        let old = qp.atomic(header.key, header.address, atomic);
        let old = old.map_err(|error| self.deny("atomic", header, error))?;
        self.push_response(
            self.response_header(8, 8),
            old.to_ne_bytes().as_slice().into(),
        )?;
        Ok(Outcome::Done)
    }
}

//! The protocol of an open connection: what goes into the slots, and what is done about them.
//!
//! Each side has a lane for its requests and one for its responses. The target carries out requests
//! strictly in order, and a request completes when its slots are known to be consumed. Responses can
//! always be consumed, so a send that waits for a receive holds up no read, and nothing deadlocks.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::attention::News;
use super::direct::Lender;
use super::outbox::{LINE_BYTES, Outbox, prefetch_for_reading};
use super::region::{Lane, REQUEST_SLOTS, RESPONSE_SLOTS, Region};
use super::ring::{Consumer, Header, INLINE_BYTES, Overrun, Slot};
use crate::transport::Ending;
use crate::transport::keys::Denial;
use crate::transport::soft::LIMITS;
use crate::transport::soft::link::{End, Flow};
use crate::transport::soft::memory::{Gather, Source, Target};
use crate::transport::soft::port::{Arrival, Atomic, Port};
use crate::transport::work::{Operation, Segment, Status, Work, WorkFlags};

const SEND: u8 = 1;
const WRITE: u8 = 2;
/// Follows the slots of a write. `key` is the data, and `remaining` the write's length.
const IMMEDIATE: u8 = 3;
/// `remaining` is the length to read.
const READ: u8 = 4;
/// The two atomics have their operands as payload.
const FETCH_ADD: u8 = 5;
const COMPARE_SWAP: u8 = 6;
const RESPONSE: u8 = 7;

const SOLICITED: u8 = 1;
/// The send invalidates `key`.
const INVALIDATES: u8 = 2;
/// A request's `acknowledged` counts. A response's always does.
const ACKNOWLEDGES: u8 = 4;

/// A long message goes in chunks, so that one core copies out while the other copies in.
pub const SMALLEST_CHUNK: usize = 8 << 10;
const LARGEST_CHUNK: usize = 64 << 10;
/// What one call consumes at most, a slot counting as `SLOT_COST` bytes more than its payload.
const BUDGET: usize = 256 << 10;
const SLOT_COST: usize = BUDGET / 64;
/// This much is consumed at most before the producer is told, measured in the same way.
const TELL_AFTER: usize = 32 * SLOT_COST;
/// A batch as large as this is part of a stream.
const STREAM_COST: usize = 8 * SLOT_COST;

#[inline(always)]
fn chunk_size(total: u32) -> usize {
    (total as usize / 8)
        .next_multiple_of(4096)
        .clamp(SMALLEST_CHUNK, LARGEST_CHUNK)
}

fn starved_at(position: u32) -> u64 {
    1 << 32 | u64::from(position)
}

/// Why a side closed, as it tells the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Closure {
    Disconnected = 1,
    Broken,
    /// The next request asked for memory that it may not have.
    AccessDenied,
    /// The next request did not suit the receive that it met.
    ReceiveFailed,
}

#[cold]
fn garbled(what: &str) -> Box<End> {
    End::broken(format!("the peer has spoiled the shared region: {what}"))
}

impl From<Overrun> for Box<End> {
    #[cold]
    fn from(_: Overrun) -> Self {
        garbled("it acknowledges what was never sent")
    }
}

pub struct Channel {
    pub region: Region,
    pub requests_out: Outbox<REQUEST_SLOTS>,
    requests_in: Consumer<REQUEST_SLOTS>,
    responses_in: Consumer<RESPONSE_SLOTS>,
    /// What has been consumed that the peer may not know of, in the units of `BUDGET`.
    untold: usize,
    has_untold_responses: bool,
    /// What the peer may have to be woken for.
    pub news: Option<News>,
    /// The last look found nothing.
    was_idle: bool,
    /// The peer's next request waits for a receive, or for room for its response.
    is_starved: bool,
    has_told_starved: bool,
    is_response_blocked: bool,
    /// Much has come in at once, so more is likely.
    pub is_streaming: bool,
    /// Bytes done of our oldest unsent request, of the peer's send, of the peer's read, and of ours.
    sent_bytes: u32,
    received_bytes: u32,
    served_bytes: u32,
    landed_bytes: u32,
    /// A write's data has gone, and its immediate data has not.
    owes_immediate: bool,
    fault: Closure,
    pub responses_out: Outbox<RESPONSE_SLOTS>,
    pub lender: Option<Lender>,
}

impl Channel {
    pub fn new(region: Region, lends_keys: bool) -> Self {
        Self {
            region,
            requests_out: Outbox::default(),
            requests_in: Consumer::default(),
            responses_in: Consumer::default(),
            untold: 0,
            has_untold_responses: false,
            news: None,
            was_idle: true,
            is_starved: false,
            has_told_starved: false,
            is_response_blocked: false,
            is_streaming: false,
            sent_bytes: 0,
            received_bytes: 0,
            served_bytes: 0,
            landed_bytes: 0,
            owes_immediate: false,
            fault: Closure::Broken,
            responses_out: Outbox::default(),
            lender: lends_keys.then(Lender::default),
        }
    }

    /// Whether `progress` would do nothing. This is all that polling an idle connection costs.
    #[inline(always)]
    pub fn is_idle(&self, port: &Port<'_>) -> bool {
        self.was_idle
            && !self.requests_in.is_ready(&self.region.theirs().requests)
            && !self.awaits_peer(port)
    }

    /// Whether anything here goes on when the peer consumes our slots.
    #[inline(always)]
    pub fn awaits_peer(&self, port: &Port<'_>) -> bool {
        port.has_signalled()
            || port.has_unsent()
            || port.responses_awaited() != 0
            || self.is_response_blocked
    }

    /// Does a bounded batch of work, and says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, port: &mut Port<'_>) -> Flow<bool> {
        let mut moved = port.responses_awaited() != 0 && self.take_responses(port)?;
        let took_requests = self.take_requests(port)?;
        // A message that ends a wait carries its own acknowledgement, and must not wait for this.
        if !(took_requests && self.was_idle) && (port.has_signalled() || port.has_unsent()) {
            moved |= self.hear_consumed(port)?;
        }
        if port.has_unsent() {
            moved |= self.transmit(port)?;
        }
        if !took_requests {
            self.tell_consumed();
        }
        self.was_idle = !took_requests;
        Ok(moved || took_requests)
    }
}

/// Acknowledgements.
impl Channel {
    #[inline(always)]
    fn hear(&mut self, position: u32, port: &mut Port<'_>) -> Flow<bool> {
        let is_news = self.requests_out.ring.hear(position)?;
        if is_news {
            port.acknowledge(self.requests_out.ring.consumed());
        }
        Ok(is_news)
    }

    pub fn hear_consumed(&mut self, port: &mut Port<'_>) -> Flow<bool> {
        self.hear(self.region.theirs().consumed.0.requests.load(Acquire), port)
    }

    pub fn hear_responses_consumed(&mut self) -> Flow<bool> {
        let position = self.region.theirs().consumed.0.responses.load(Acquire);
        Ok(self.responses_out.ring.hear(position)?)
    }

    /// Left until there is nothing else to do, since a reply often carries the news for free.
    #[inline(always)]
    pub fn tell_consumed(&mut self) {
        if self.untold != 0 || self.has_untold_responses || self.is_starved != self.has_told_starved
        {
            self.tell_now();
        }
    }

    #[inline(never)]
    fn tell_now(&mut self) {
        let consumed = &self.region.ours().consumed.0;
        let position = self.requests_in.position();
        consumed.starved_at.store(
            if self.is_starved {
                starved_at(position)
            } else {
                0
            },
            Relaxed,
        );
        consumed.requests.store(position, Release);
        consumed
            .responses
            .store(self.responses_in.position(), Release);
        self.has_told_starved = self.is_starved;
        self.has_untold_responses = false;
        self.untold = 0;
        self.news.get_or_insert(News::Credit);
    }

    /// Whether our oldest request in flight waits for the peer to post a receive.
    pub fn is_peer_starved(&self) -> bool {
        self.region.theirs().consumed.0.starved_at.load(Relaxed)
            == starved_at(self.requests_out.ring.consumed() as u32)
    }
}

/// Our requests.
impl Channel {
    #[inline(always)]
    fn push_request(&mut self, mut header: Header, payload: Gather<'_>) -> bool {
        header.acknowledged = self.requests_in.position();
        // The peer reads the first slot in line promptly, even if it cannot consume it. A later one
        // may wait for ever, and be mistaken for news when the positions have wrapped.
        let will_be_read = self.requests_out.ring.in_flight() == 0;
        header.flags |= if will_be_read { ACKNOWLEDGES } else { 0 };
        let lane = (&self.region, Lane::Requests, &self.region.ours().requests);
        let is_sent = self.requests_out.push(lane, header, payload);
        if is_sent {
            self.news = Some(News::Message);
            if will_be_read {
                self.untold = 0;
            }
        }
        is_sent
    }

    /// Sends a part of a send or a write, `offset` bytes into its `length`.
    #[inline(always)]
    pub fn push_data(&mut self, work: &Work, offset: u32, length: u32, chunk: Gather<'_>) -> bool {
        let solicited = if work.flags.contains(WorkFlags::SOLICIT) {
            SOLICITED
        } else {
            0
        };
        let (kind, flags) = match work.operation {
            Operation::Send => (SEND, solicited),
            Operation::SendInvalidate => (SEND, solicited | INVALIDATES),
            _ => (WRITE, 0),
        };
        let header = Header {
            kind,
            flags,
            address: work.remote_address.wrapping_add(offset.into()),
            key: work.remote_key,
            remaining: length - offset,
            ..Header::default()
        };
        self.push_request(header, chunk)
    }

    /// Sends what is queued until the lane is full, and says whether anything went.
    #[inline(never)]
    pub fn transmit(&mut self, port: &mut Port<'_>) -> Flow<bool> {
        let before = self.requests_out.ring.position();
        while let Some(request) = port.next_request()? {
            let (work, length) = (request.work, request.length);
            let header = Header {
                address: work.remote_address,
                key: work.remote_key,
                remaining: length,
                ..Header::default()
            };
            let is_whole = match work.operation {
                Operation::Read => self.push_request(
                    Header {
                        kind: READ,
                        ..header
                    },
                    [].as_slice().into(),
                ),
                Operation::FetchAdd | Operation::CompareSwap => {
                    let kind = if work.operation == Operation::FetchAdd {
                        FETCH_ADD
                    } else {
                        COMPARE_SWAP
                    };
                    let operands = [work.operand.to_ne_bytes(), work.swap.to_ne_bytes()];
                    self.push_request(Header { kind, ..header }, operands.as_flattened().into())
                }
                _ if self.owes_immediate => {
                    let flags = if work.flags.contains(WorkFlags::SOLICIT) {
                        SOLICITED
                    } else {
                        0
                    };
                    let header = Header {
                        kind: IMMEDIATE,
                        flags,
                        key: work.operand as u32,
                        ..header
                    };
                    self.push_request(header, [].as_slice().into())
                }
                _ => {
                    let chunk = request
                        .payload
                        .range(self.sent_bytes as usize, chunk_size(length));
                    if !self.push_data(work, self.sent_bytes, length, chunk) {
                        break;
                    }
                    self.sent_bytes += chunk.length() as u32;
                    let is_last = self.sent_bytes == length;
                    self.owes_immediate = is_last && work.operation == Operation::WriteImmediate;
                    if !is_last || self.owes_immediate {
                        continue;
                    }
                    true
                }
            };
            if !is_whole {
                break;
            }
            (self.sent_bytes, self.owes_immediate) = (0, false);
            port.sent(self.requests_out.ring.position());
        }
        Ok(self.requests_out.ring.position() != before)
    }

    #[inline(never)]
    fn take_responses(&mut self, port: &mut Port<'_>) -> Flow<bool> {
        let mut spent = 0;
        while spent < BUDGET
            && let Some(awaited) = port.awaited_response()
            && let Some(header) = self.responses_in.peek(&self.region.theirs().responses)
        {
            if header.kind != RESPONSE || header.remaining != awaited - self.landed_bytes {
                return Err(garbled("a response does not match its request")
                    .failing_request(Status::BadResponse));
            }
            self.hear(header.acknowledged, port)?;
            let slot = self.responses_in.slot(&self.region.theirs().responses, 0);
            let data = payload(&self.region, Lane::Responses, slot, &header)?;
            port.response_room(self.landed_bytes, header.length)?
                .land_from(data);
            self.landed_bytes += header.length;
            self.responses_in.advance();
            self.has_untold_responses = true;
            spent += SLOT_COST + header.length as usize;
            if self.landed_bytes == awaited {
                self.landed_bytes = 0;
                port.responded();
            }
            if header.length as usize >= SMALLEST_CHUNK {
                self.is_streaming = true;
                self.tell_now();
            }
        }
        Ok(spent != 0)
    }
}

#[inline(always)]
fn payload<'a>(
    region: &'a Region,
    lane: Lane,
    slot: &'a Slot,
    header: &Header,
) -> Flow<Source<'a>> {
    let length = header.length as usize;
    if length <= INLINE_BYTES {
        return Ok(slot.inline_source().take(length));
    }
    let data = region.their_bulk(lane, usize::from(header.line) * LINE_BYTES, length);
    data.ok_or_else(|| garbled("a payload lies outside its area"))
}

/// The peer's requests.
impl Channel {
    #[inline(always)]
    fn take_requests(&mut self, port: &mut Port<'_>) -> Flow<bool> {
        let (mut spent, mut moved) = (0, false);
        while let Some(header) = self.requests_in.peek(&self.region.theirs().requests) {
            if header.flags & ACKNOWLEDGES != 0 && !self.is_starved {
                moved |= self.hear(header.acknowledged, port)?;
            }
            let is_done = match header.kind {
                SEND => self.take_send(&header, port)?,
                WRITE => self.take_write(&header, port)?,
                _ => self.take_other(&header, port, &mut moved)?,
            };
            if !is_done {
                break;
            }
            self.requests_in.advance();
            let cost = SLOT_COST + header.length as usize;
            spent += cost;
            self.untold += cost;
            if self.untold >= TELL_AFTER || header.length as usize >= SMALLEST_CHUNK {
                self.tell_now();
            }
            // Someone has been waiting for this message, and the next slot is not yet in our cache.
            if (self.was_idle && header.length == header.remaining) || spent >= BUDGET {
                break;
            }
            prefetch_for_reading(self.requests_in.slot(&self.region.theirs().requests, 4));
        }
        self.is_streaming |= spent >= STREAM_COST || (spent != 0 && self.received_bytes != 0);
        Ok(moved || spent != 0)
    }

    #[inline(always)]
    fn request_payload(&self, header: &Header) -> Flow<Source<'_>> {
        let slot = self.requests_in.slot(&self.region.theirs().requests, 0);
        payload(&self.region, Lane::Requests, slot, header)
    }

    #[cold]
    fn deny(&mut self, what: &str, header: &Header, denial: Denial) -> Box<End> {
        self.fault = Closure::AccessDenied;
        let Header {
            remaining,
            address,
            key,
            ..
        } = header;
        End::broken(format!(
            "refused the peer's {what} ({remaining} bytes at {address:#x}, context {key:#x}): {}",
            denial.reason()
        ))
    }

    #[inline(always)]
    fn take_send(&mut self, header: &Header, port: &mut Port<'_>) -> Flow<bool> {
        self.is_starved = !port.claim_receive();
        if self.is_starved {
            return Ok(false);
        }
        let total = u64::from(self.received_bytes) + u64::from(header.remaining);
        if header.length > header.remaining || total > LIMITS.message_size.into() {
            return Err(garbled("a send has an impossible length"));
        }
        match port.receive_room(self.received_bytes, header.length, total) {
            Ok(room) => room.land_from(self.request_payload(header)?),
            Err(end) => {
                self.fault = Closure::ReceiveFailed;
                return Err(end);
            }
        }
        if header.length < header.remaining {
            self.received_bytes += header.length;
            return Ok(true);
        }
        let mut arrival = Arrival {
            operation: Operation::Receive,
            length: total as u32,
            immediate: 0,
            solicited: header.flags & SOLICITED != 0,
        };
        if header.flags & INVALIDATES != 0 {
            port.invalidate(header.key)
                .map_err(|denial| self.deny("invalidation", header, denial))?;
            (arrival.operation, arrival.immediate) = (Operation::ReceiveInvalidate, header.key);
        }
        self.received_bytes = 0;
        port.received(arrival);
        Ok(true)
    }

    #[inline(always)]
    fn take_write(&mut self, header: &Header, port: &mut Port<'_>) -> Flow<bool> {
        // All that is left of the write is checked, so that no byte of a bad one moves.
        let range = Segment {
            address: header.address,
            length: header.remaining,
            key: header.key,
        };
        match port.writable(range) {
            Ok(target) => target.land_from(self.request_payload(header)?),
            Err(denial) => return Err(self.deny("write", header, denial)),
        }
        self.is_streaming |= header.length < header.remaining;
        if let Some(lender) = &mut self.lender {
            lender.offer(header.key, &self.region, port);
        }
        Ok(true)
    }

    #[inline(never)]
    fn take_other(&mut self, header: &Header, port: &mut Port<'_>, moved: &mut bool) -> Flow<bool> {
        match header.kind {
            IMMEDIATE if self.received_bytes == 0 => {
                self.is_starved = !port.claim_receive();
                if !self.is_starved {
                    port.received(Arrival {
                        operation: Operation::ReceiveImmediate,
                        length: header.remaining,
                        immediate: header.key,
                        solicited: header.flags & SOLICITED != 0,
                    });
                }
                Ok(!self.is_starved)
            }
            READ => self.serve_read(header, port, moved),
            FETCH_ADD | COMPARE_SWAP => self.serve_atomic(header, port),
            _ => Err(garbled("a request is of no known kind")),
        }
    }

    fn push_response(&mut self, remaining: u32, data: Gather<'_>) -> Flow<bool> {
        let acknowledged = self.requests_in.position();
        let header = Header {
            kind: RESPONSE,
            acknowledged,
            remaining,
            ..Header::default()
        };
        loop {
            let lane = (&self.region, Lane::Responses, &self.region.ours().responses);
            self.is_response_blocked = !self.responses_out.push(lane, header, data);
            if !self.is_response_blocked {
                self.news = Some(News::Message);
                return Ok(true);
            }
            if !self.hear_responses_consumed()? {
                return Ok(false);
            }
        }
    }

    fn serve_read(&mut self, header: &Header, port: &mut Port<'_>, moved: &mut bool) -> Flow<bool> {
        let range = Segment {
            address: header.address,
            length: header.remaining,
            key: header.key,
        };
        let memory = port
            .readable(range)
            .map_err(|denial| self.deny("read", header, denial))?;
        if memory.length() > INLINE_BYTES {
            // So that an empty bulk area is known to be empty, and is used from its warm front.
            self.hear_responses_consumed()?;
        }
        let mut spent = 0;
        while spent < BUDGET {
            let left = range.length.checked_sub(self.served_bytes);
            let left = left.ok_or_else(|| garbled("a read has changed while it was served"))?;
            let chunk =
                Gather::from(memory).range(self.served_bytes as usize, chunk_size(range.length));
            if !self.push_response(left, chunk)? {
                break;
            }
            *moved = true;
            if chunk.length() == left as usize {
                self.served_bytes = 0;
                return Ok(true);
            }
            self.served_bytes += chunk.length() as u32;
            self.is_streaming = true;
            spent += chunk.length();
        }
        Ok(false)
    }

    fn serve_atomic(&mut self, header: &Header, port: &mut Port<'_>) -> Flow<bool> {
        // It cannot be undone, so its response must have room first.
        self.is_response_blocked =
            !self.responses_out.ring.has_room() && !self.hear_responses_consumed()?;
        if self.is_response_blocked {
            return Ok(false);
        }
        let mut operands = [[0; 8]; 2];
        Target::from(operands.as_flattened_mut()).copy_from(self.request_payload(header)?);
        let [first, swap] = operands.map(u64::from_ne_bytes);
        let atomic = match header.kind {
            FETCH_ADD => Atomic::FetchAdd(first),
            _ => Atomic::CompareSwap {
                compare: first,
                swap,
            },
        };
        let old = port.atomic(header.key, header.address, atomic);
        let old = old.map_err(|denial| self.deny("atomic", header, denial))?;
        self.push_response(8, old.to_ne_bytes().as_slice().into())
    }
}

/// The end.
impl Channel {
    /// Tells the peer how far we got, and why we stop.
    pub fn close(&mut self, end: Option<&End>) {
        self.tell_now();
        let closure = match end {
            Some(end) if end.ending != Ending::Disconnected => self.fault,
            _ => Closure::Disconnected,
        };
        self.region
            .ours()
            .consumed
            .0
            .closure
            .store(closure as u32, Release);
    }

    /// Takes in the outcome of requests that the peer has finished with.
    pub fn collect_outcomes(&mut self, port: &mut Port<'_>) -> Flow<()> {
        for _ in 0..RESPONSE_SLOTS {
            if !self.take_responses(port)? {
                break;
            }
        }
        self.hear_consumed(port).map(drop)
    }

    /// The peer's socket has closed. Takes in what it left, and says how it ended.
    pub fn drain(&mut self, port: &mut Port<'_>) -> Flow<std::convert::Infallible> {
        let closure = self.region.theirs().consumed.0.closure.load(Acquire);
        self.was_idle = false;
        self.collect_outcomes(port)?;
        for _ in 0..REQUEST_SLOTS {
            if !self.take_requests(port)? {
                break;
            }
        }
        let is = |expected: Closure| closure == expected as u32;
        Err(if is(Closure::Disconnected) {
            End::new(Ending::Disconnected, "the peer disconnected")
        } else if is(Closure::AccessDenied) {
            End::broken("the peer refused access to its memory; its log says why")
                .failing_request(Status::RemoteAccess)
        } else if is(Closure::ReceiveFailed) {
            End::broken("the peer's receive was too short for our message, or had lost its LMR")
                .failing_request(Status::RemoteResponder)
        } else if closure == 0 {
            End::broken("the peer has exited or died without disconnecting")
        } else {
            End::broken("the peer broke the connection; its log says why")
        })
    }
}

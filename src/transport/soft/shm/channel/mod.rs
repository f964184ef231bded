//! The protocol of an open connection: what goes into the slots, and what is done about them.
//!
//! Each side has a lane for its requests and one for its responses. The target carries out requests
//! strictly in order, and a request completes when its slots are acknowledged. Responses can always
//! be consumed, so a send that waits for a receive holds up no read, and nothing deadlocks.

mod closing;
mod initiator;
mod overflow;
mod placing;
mod responder;
mod split;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::cma::process::Process;
use super::cma::write::ExportedKeys;
use super::region::{Lane, REQUEST_SLOTS, RESPONSE_SLOTS, Region, SMALLEST_BULK_BYTES};
use super::ring::{Consumer, Header, INLINE_BYTES, Overrun, Slot};
use super::send_buffer::SendBuffer;
use super::sleep::WakeReason;
use crate::os::seldom;
use crate::transport::fifo::Fifo;
use crate::transport::soft::link::{Disconnect, LinkResult};
use crate::transport::soft::memory::{Scatter, Source};
use crate::transport::soft::view::QpView;
use crate::transport::soft::watch::Watch;

pub(super) const SEND: u8 = 1;
pub(super) const WRITE: u8 = 2;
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
/// The slot is not the first of its write.
const CONTINUES: u8 = 16;
/// The send's `remaining` bytes are in its receive already.
const PLACED: u8 = 32;

/// A long message goes in chunks, so that one core copies out while the other copies in.
const CHUNKS: usize = 4;
const SMALLEST_CHUNK: usize = 8 << 10;
const LARGEST_CHUNK: usize = 64 << 10;
const _: () = assert!(2 * SMALLEST_CHUNK <= SMALLEST_BULK_BYTES);
/// What one call consumes at most, a slot counting as `SLOT_COST` bytes more than its payload.
const BUDGET: usize = 256 << 10;
const SLOT_COST: usize = BUDGET / 64;

/// While the ring is full, one post in this many reads the acknowledgement. Asking at each would keep
/// taking the peer's counter out of its cache.
pub const POSTS_PER_LOOK: u32 = 32;

/// How long to busy-poll for the next part of a message, rather than sleep.
const POLL_MID_MESSAGE: Duration = Duration::from_micros(200);
/// The same for the next message of a stream. Short, since the program may need this core.
const POLL_BETWEEN_MESSAGES: Duration = Duration::from_micros(5);

/// Decides whether more traffic is likely so soon that the link should not sleep.
#[derive(Debug, Default)]
pub struct BusyPoll {
    is_extended: bool,
    is_mid_message: bool,
    until: Option<Instant>,
}

impl BusyPoll {
    /// Reads no clock, since it is on the data path. The time counts from the next `goes_on`.
    #[inline(always)]
    fn extend(&mut self, is_mid_message: bool) {
        (self.is_extended, self.is_mid_message) = (true, is_mid_message);
    }

    pub fn goes_on(&mut self) -> bool {
        if std::mem::take(&mut self.is_extended) {
            let time = match self.is_mid_message {
                true => POLL_MID_MESSAGE,
                false => POLL_BETWEEN_MESSAGES,
            };
            self.until = Some(Instant::now() + time);
        }
        self.until.take_if(|until| Instant::now() >= *until);
        self.until.is_some()
    }
}

/// What became of the peer's request slot that is next in line.
/// It is a word, so that a `LinkResult` of it comes back in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
enum Outcome {
    Done,
    /// The slot asked for a split copy. It is used up, and the same bytes will come in chunks.
    Declined,
    /// Some of its work was done, and the slot stays.
    Advanced,
    Blocked,
}

/// Each chunk has a price of its own. Behind a few others, both cores are busy without small ones.
#[inline(always)]
fn chunk_size<const SLOTS: usize>(total: u32, lane: &SendBuffer<SLOTS>, region: &Region) -> usize {
    let wanted = match lane.ring.in_flight() > CHUNKS {
        true => LARGEST_CHUNK,
        false => (total as usize / CHUNKS).next_multiple_of(4096),
    };
    // One that bypasses the cache also pays for a fence.
    let smallest = SMALLEST_CHUNK << u32::from(lane.trials.bypasses());
    (wanted.clamp(smallest, LARGEST_CHUNK)).min(region.bulk_bytes() / 2)
}

/// The value of `Acks::rnr_at` for a request at this position.
fn rnr_at(position: u32) -> u64 {
    1 << 32 | u64::from(position)
}

#[cold]
fn garbled(what: &str) -> Box<Disconnect> {
    Disconnect::broken(format!("the peer has spoiled the shared region: {what}"))
}

impl From<Overrun> for Box<Disconnect> {
    #[cold]
    fn from(_: Overrun) -> Self {
        garbled("it acknowledges what was never sent")
    }
}

pub struct Channel {
    pub region: Region,
    pub watch: Arc<Watch>,
    pub requests_out: SendBuffer<REQUEST_SLOTS>,
    pub responses_out: SendBuffer<RESPONSE_SLOTS>,
    /// What we have published since we last made sure that the peer was awake for it.
    pub wake_reason: Option<WakeReason>,
    pub busy_poll: BusyPoll,
    /// There if the two processes may make CMA copies.
    pub process: Option<Process>,
    requests_in: Consumer<REQUEST_SLOTS>,
    responses_in: Consumer<RESPONSE_SLOTS>,
    overflow: Fifo<overflow::WaitingSlot>,
    initiator: Initiator,
    responder: Responder,
    /// By lane.
    splits: [split::Split; 2],
    /// When the peer will have finished any slot that it began before we closed.
    close_due: Option<Instant>,
    has_peer_left: bool,
}

/// How far our own requests have got.
#[derive(Default)]
struct Initiator {
    /// The length of the oldest unsent request, and how much of it has left.
    request_bytes: u32,
    sent_bytes: u32,
    /// That request has immediate data, and nothing else of it is left to send.
    has_immediate: bool,
    owes_immediate: bool,
    /// The positions of the latest run of placed sends.
    placed: std::ops::Range<u64>,
    /// How much of the response to the oldest read has landed.
    landed_bytes: u32,
    owes_response_ack: bool,
}

/// How far we have got with the peer's requests.
#[derive(Default)]
struct Responder {
    /// The last look found a request, so more may follow or an acknowledgement may be owed.
    is_busy: bool,
    /// What has been consumed and not acknowledged, in the units of `BUDGET`.
    unacked: usize,
    /// How many lines at the front of the peer's bulk area its last message took, if they were few.
    expected_lines: u8,
    /// Receiver not ready: the next request waits for a receive.
    is_rnr: bool,
    has_reported_rnr: bool,
    is_response_blocked: bool,
    /// The response piece that is still exposed belongs to an earlier read, of a peer that has left.
    has_abandoned_piece: bool,
    has_denied_access: bool,
    /// Bytes done of the current send, and of the current read.
    received_bytes: u32,
    served_bytes: u32,
    exported: ExportedKeys,
    offers: placing::Offers,
}

impl Channel {
    pub fn new(region: Region) -> Self {
        Self {
            watch: Watch::on_memory(region.mapping(), region.their_front(Lane::Requests)),
            region,
            requests_out: SendBuffer::default(),
            responses_out: SendBuffer::default(),
            wake_reason: None,
            busy_poll: BusyPoll::default(),
            process: None,
            requests_in: Consumer::default(),
            responses_in: Consumer::default(),
            overflow: Fifo::default(),
            initiator: Initiator::default(),
            responder: Responder::default(),
            splits: Default::default(),
            close_due: None,
            has_peer_left: false,
        }
    }

    /// Once all the peer's requests have been acknowledged, only its next one makes work.
    #[inline(always)]
    pub fn update_watch(&self, qp: &QpView<'_>) {
        if self.responder.is_busy || self.responder.offers.is_on || self.awaits_peer(qp) {
            return self.watch.set_due(true);
        }
        let (word, stamp) = self.requests_in.next_stamp(&self.region.theirs().requests);
        // SAFETY: the watch was made with the region's mapping.
        unsafe { self.watch.expect(word, stamp) };
        self.watch.expect_payload(self.responder.expected_lines);
    }

    /// Whether anything here goes on when the peer acknowledges our slots.
    #[inline(always)]
    pub fn awaits_peer(&self, qp: &QpView<'_>) -> bool {
        self.awaits_ack(qp) || qp.responses_awaited() != 0 || self.responder.is_response_blocked
    }

    #[inline(always)]
    fn awaits_ack(&self, qp: &QpView<'_>) -> bool {
        qp.has_signalled() || qp.has_unsent() || !self.overflow.is_empty()
    }

    /// Does a bounded batch of work, and says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let mut moved = false;
        if qp.responses_awaited() != 0 {
            seldom();
            moved = self.take_responses(&mut qp.reborrow())?;
        }
        let was_busy = self.responder.is_busy;
        let took_requests = self.take_requests(qp)?;
        // A lone message carries an acknowledgement, so it need not wait for this cache miss.
        if (was_busy || !took_requests) && self.awaits_ack(qp) {
            moved |= self.read_ack(&mut qp.reborrow())?;
        }
        if qp.has_unsent() {
            seldom();
            moved |= self.transmit(&mut qp.reborrow())?;
        }
        // Otherwise the program's reply may yet carry the acknowledgement for free.
        if !took_requests {
            self.send_ack_if_owed();
        }
        if self.responder.offers.is_on {
            self.review_offers(&mut qp.reborrow());
        }
        Ok(moved || took_requests)
    }
}

/// Acknowledgements. Those that take one in say whether it was new.
impl Channel {
    #[inline(always)]
    fn take_ack(&mut self, position: u32, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let is_new = self.requests_out.ring.take_ack(position)?;
        if is_new {
            if !self.overflow.is_empty() {
                seldom();
                self.refill_from_overflow();
            }
            qp.acknowledge(self.requests_out.ring.consumed());
        }
        Ok(is_new)
    }

    pub fn read_ack(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        if self.requests_out.ring.in_flight() == 0 {
            return Ok(false);
        }
        self.take_ack(self.region.theirs().acks.requests.read(), qp)
    }

    pub fn read_response_ack(&mut self) -> LinkResult<bool> {
        let position = self.region.theirs().acks.responses.read();
        Ok(self.responses_out.ring.take_ack(position)?)
    }

    #[inline(always)]
    pub fn send_ack_if_owed(&mut self) {
        let responder = &self.responder;
        if responder.unacked != 0
            || responder.is_rnr != responder.has_reported_rnr
            || self.initiator.owes_response_ack
        {
            self.send_ack();
        }
    }

    #[inline(never)]
    fn send_ack(&mut self) {
        let (acks, position) = (&self.region.ours().acks, self.requests_in.position());
        let is_rnr = self.responder.is_rnr;
        let rnr = if is_rnr { rnr_at(position) } else { 0 };
        acks.rnr_at.store(rnr, Relaxed);
        acks.requests.publish(position);
        acks.responses.publish(self.responses_in.position());
        self.responder.has_reported_rnr = self.responder.is_rnr;
        self.responder.unacked = 0;
        self.initiator.owes_response_ack = false;
        self.wake_reason.get_or_insert(WakeReason::Ack);
    }

    /// Whether our oldest request in flight waits for the peer to post a receive.
    pub fn is_peer_rnr(&self) -> bool {
        self.region.theirs().acks.rnr_at.load(Relaxed)
            == rnr_at(self.requests_out.ring.consumed() as u32)
    }
}

impl Channel {
    /// Lands the payload of a lane's next slot, which may be one that is to be timed.
    fn land_chunk(&self, lane: Lane, header: &Header, room: Scatter<'_>) -> LinkResult<()> {
        let data = payload(&self.region, lane, self.next_slot(lane), header)?;
        (self.region.ours().copy_times).time(header.flags, data.length(), || room.land_from(data));
        Ok(())
    }

    #[inline(always)]
    fn next_slot(&self, lane: Lane) -> &Slot {
        match lane {
            Lane::Requests => self.requests_in.slot(&self.region.theirs().requests, 0),
            Lane::Responses => self.responses_in.slot(&self.region.theirs().responses, 0),
        }
    }
}

#[inline(always)]
fn payload<'a>(
    region: &'a Region,
    lane: Lane,
    slot: &'a Slot,
    header: &Header,
) -> LinkResult<Source<'a>> {
    let length = header.length as usize;
    if length <= INLINE_BYTES {
        return Ok(slot.inline_source().take(length));
    }
    let bulk = region.their_bulk(lane, header.offset as usize, length);
    bulk.ok_or_else(|| garbled("a payload lies outside its area"))
}

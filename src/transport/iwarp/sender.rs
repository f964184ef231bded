//! The outgoing half of RDMAP: our requests, our answers to the peer's, and notes.

use std::collections::VecDeque;

use super::frame::{
    AtomicRequest, AtomicResponse, Header, MAX_PAYLOAD, Opcode, Queue, ReadRequest, Sequences,
    encode_immediate,
};
use super::note::{self, GREETING_KEY, Note, WINDOW};
use super::outbox::{COPY_LIMIT, Outbox};
use super::startup::{READS_IN, Ready, Terms};
use super::violation::{Complaint, Fault, Violation};
use super::wire::{SPLICE_FRAMES, Way, Wire};
use crate::error::explain;
use crate::transport::Ending;
use crate::transport::soft::link::{End, Flow};
use crate::transport::soft::memory::Gather;
use crate::transport::soft::port::Port;
use crate::transport::work::{Operation, Segment, Status, Work, WorkFlags};

/// Copied frames are written once there are this many bytes of them.
pub const BATCH: usize = 32768;
/// Bytes after which one call gives way to other connections.
const BUDGET: u64 = 1 << 20;
/// A message this long is a stream by itself.
const LONG_MESSAGE: u32 = 4 << 20;

/// An answer that we owe.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    /// With the header of the request.
    Read(Header, ReadRequest),
    Atomic(AtomicResponse),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Read,
    Atomic,
    /// An empty read of our own, whose answer shows that all before it has taken effect.
    Probe,
}

/// An answer that the peer owes.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    pub asked: Asked,
    /// The sink key of a read, or the id of an atomic.
    pub tag: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gate {
    /// MPA forbids the accepting side to send before it has received.
    NotYet,
    Open,
    /// The peer has gone.
    Shut,
}

#[derive(Debug)]
pub struct Sender {
    pub outbox: Outbox,
    gate: Gate,
    sequences: Sequences,
    /// How much of the oldest unsent request has been framed.
    request_offset: usize,
    replies: VecDeque<Reply>,
    /// The same for the oldest reply.
    reply_offset: usize,
    pub awaited: VecDeque<Awaited>,
    reads_out: usize,
    is_kin: bool,
    /// We greeted the peer, and have heard nothing from it.
    may_be_kin: bool,
    notes: Vec<Note>,
    /// The cost of our requests: all that were framed, and those that the peer has consumed.
    issued: u64,
    consumed: u64,
    /// Sends or writes have left that no awaited answer will vouch for.
    has_unconfirmed: bool,
    /// The last call ran out of budget.
    has_more: bool,
    /// What the peer is to be told when the connection closes.
    terminate: Option<Vec<u8>>,
}

impl Sender {
    /// Other implementations get frames of at most `max_payload`.
    pub fn new(terms: Terms, max_payload: usize) -> Self {
        let mut sender = Self {
            outbox: Outbox::new(terms.has_crc, max_payload),
            gate: if terms.is_caller {
                Gate::Open
            } else {
                Gate::NotYet
            },
            sequences: Sequences::default(),
            request_offset: 0,
            replies: VecDeque::new(),
            reply_offset: 0,
            awaited: VecDeque::new(),
            reads_out: terms.reads_out,
            is_kin: false,
            may_be_kin: false,
            notes: Vec::new(),
            issued: 0,
            consumed: 0,
            has_unconfirmed: false,
            has_more: false,
            terminate: None,
        };
        match terms.ready.filter(|_| terms.is_caller) {
            Some(Ready::ByRead) => {
                sender.may_be_kin = true;
                sender.put_probe(GREETING_KEY);
            }
            Some(Ready::ByWrite) => sender.put_request(Opcode::Write, &[]),
            None => {}
        }
        sender
    }

    /// A whole frame has come from the peer.
    #[inline]
    pub fn hear_frame(&mut self) {
        self.may_be_kin = false;
        if self.gate == Gate::NotYet {
            self.gate = Gate::Open;
        }
    }

    pub fn recognise_kin(&mut self) {
        self.is_kin = true;
        self.outbox.widen(MAX_PAYLOAD);
    }

    #[inline]
    pub fn is_kin(&self) -> bool {
        self.is_kin
    }

    /// Replaces any note of the same kind that has not left.
    pub fn tell(&mut self, note: Note) {
        if self.is_kin {
            let kind = std::mem::discriminant(&note);
            self.notes
                .retain(|other| std::mem::discriminant(other) != kind);
            self.notes.push(note);
        }
    }

    pub fn hear_consumed(&mut self, consumed: u64) {
        self.consumed = consumed.clamp(self.consumed, self.issued);
    }

    #[inline]
    fn allowance(&self) -> usize {
        if self.is_kin {
            WINDOW.saturating_sub(self.issued - self.consumed) as usize
        } else {
            usize::MAX
        }
    }

    /// Whether work of ours cannot go on until something comes from the peer.
    #[inline]
    pub fn awaits_peer(&self) -> bool {
        !self.awaited.is_empty() || self.allowance() == 0
    }

    #[inline]
    fn can_write(&self) -> bool {
        self.gate == Gate::Open && self.outbox.failure().is_none()
    }

    /// Fails if a write has, and no end of the stream is coming to tell of it.
    pub fn check_wire(&self, wire: &impl Wire) -> Flow<()> {
        match self.outbox.failure() {
            Some(error) if self.gate == Gate::Open && !wire.has_hung_up() => {
                Err(End::broken(explain("write to the peer", error)))
            }
            _ => Ok(()),
        }
    }

    /// Whether `pump` should be called as soon as the wire has room.
    #[inline]
    pub fn wants_room(&self) -> bool {
        (self.has_more || self.outbox.is_blocked()) && self.can_write()
    }

    #[inline]
    pub fn owes_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Whether all our requests are known to have taken effect, or can never be known to.
    pub fn is_settled(&self) -> bool {
        self.awaited.is_empty() && (!self.has_unconfirmed || self.reads_out == 0)
    }

    pub fn owe(&mut self, reply: Reply) -> Result<(), Violation> {
        if self.replies.len() >= READS_IN.into() {
            return Err(Violation::TooManyRequests);
        }
        if self.gate != Gate::Shut {
            self.replies.push_back(reply);
        }
        Ok(())
    }

    /// Sends nothing more.
    pub fn shut(&mut self) {
        self.gate = Gate::Shut;
        self.replies.clear();
    }

    /// Keeps the Terminate for `fault`, and gives our side's end.
    #[cold]
    pub fn accuse(&mut self, fault: Fault, frame: &[u8], read_request: &[u8]) -> Box<End> {
        self.terminate = Some(fault.violation.terminate(frame, read_request));
        fault.end
    }

    /// Frames a small send or write, if nothing stands in its way, and says whether it did.
    #[inline(always)]
    pub fn put_small(&mut self, work: &Work, payload: Gather<'_>) -> bool {
        let is_possible = payload.length() <= COPY_LIMIT.min(self.outbox.max_payload())
            && self.gate == Gate::Open
            && !self.outbox.is_blocked()
            && self.may_request();
        if is_possible {
            self.outbox
                .put(self.header_of(work, payload.length()), payload);
            self.issued += note::cost(1, payload.length());
            self.end_message(work);
        }
        is_possible
    }

    /// Only kin get the frames of two messages mixed.
    #[inline]
    fn may_request(&self) -> bool {
        self.allowance() != 0 && (self.is_kin || self.reply_offset == 0)
    }

    /// Whether there is something to write, apart from the endpoint's queued requests.
    #[inline(always)]
    pub fn has_own_work(&self) -> bool {
        self.outbox.pending() != 0
            || self.wants_room()
            || self.owes_replies()
            || !self.notes.is_empty()
    }

    /// Writes a bounded batch, and says whether any byte left.
    #[inline]
    pub fn pump(&mut self, wire: &mut impl Wire, port: &mut Port<'_>) -> Flow<bool> {
        let has_work = self.has_own_work() || port.quick().has_work_for_link();
        if has_work && self.can_write() {
            self.write_batch(wire, port)
        } else {
            Ok(false)
        }
    }

    fn write_batch(&mut self, wire: &mut impl Wire, port: &mut Port<'_>) -> Flow<bool> {
        let before = self.outbox.written();
        self.has_more = false;
        if self.outbox.is_blocked() {
            self.outbox.flush(wire);
        }
        while self.make_room(wire) {
            if self.outbox.written() - before >= BUDGET {
                self.has_more = true;
                break;
            }
            let replied = self.put_reply(wire, port)?;
            if !(self.make_room(wire) && self.put_next_request(wire, port)? || replied) {
                break;
            }
        }
        if !self.outbox.is_blocked() {
            self.outbox.flush(wire);
        }
        port.acknowledge(self.outbox.written());
        Ok(self.outbox.written() != before)
    }

    /// Says whether more can be framed.
    fn make_room(&mut self, wire: &mut impl Wire) -> bool {
        if self.outbox.is_blocked() {
            return false;
        }
        for note in self.notes.drain(..) {
            self.outbox.put_bytes(note.encode(), &[]);
        }
        self.outbox.pending() < BATCH || self.outbox.flush(wire)
    }

    /// Frames owed replies, for as long as that takes no large write.
    pub fn put_small_replies(&mut self, wire: &mut impl Wire, port: &Port<'_>) -> Flow<()> {
        let is_large = |reply: &Reply| matches!(reply, Reply::Read(_, read) if read.length as usize > COPY_LIMIT);
        while !self.replies.front().is_none_or(is_large)
            && self.make_room(wire)
            && self.put_reply(wire, port)?
        {}
        Ok(())
    }

    /// Frames some of the oldest reply, and says whether it did.
    fn put_reply(&mut self, wire: &mut impl Wire, port: &Port<'_>) -> Flow<bool> {
        match self.replies.front().copied() {
            None => return Ok(false),
            Some(_) if self.request_offset != 0 && !self.is_kin => return Ok(false),
            Some(Reply::Atomic(response)) => {
                self.put_control(Opcode::AtomicResponse, &response.encode());
            }
            Some(Reply::Read(request, read)) => {
                // Checked for each part, since the memory may be freed in between.
                let source = port.readable(Segment {
                    address: read.source_address,
                    length: read.length,
                    key: read.source_key,
                });
                let source = source.map_err(|denial| {
                    let fault = Violation::Request(denial).into();
                    self.accuse(fault, &request.encode(), &read.encode())
                })?;
                let address = read.sink_address.wrapping_add(self.reply_offset as u64);
                let header = Header::new(Opcode::ReadResponse, read.sink_key, 0, address);
                let rest = Gather::from(source).range(self.reply_offset, usize::MAX);
                let taken = (self.outbox).put_message(wire, header, rest, (usize::MAX, Way::Plain));
                if taken.payload < rest.length() {
                    self.reply_offset += taken.payload;
                    return Ok(true);
                }
            }
        }
        self.reply_offset = 0;
        self.replies.pop_front();
        Ok(true)
    }

    /// Frames some of the oldest request, and says whether it did.
    fn put_next_request(&mut self, wire: &mut impl Wire, port: &mut Port<'_>) -> Flow<bool> {
        // So that the requests before a fence or a freed LMR have their outcomes first.
        port.acknowledge(self.outbox.written());
        let may_ask = self.awaited.len() < self.reads_out;
        let is_oldest = !port.has_sent();
        let has_successor = port.unsent_count() > 1;
        let Some(request) = port.next_request()? else {
            if port.has_unsent() && self.outbox.pending() != 0 {
                return Ok(self.outbox.flush(wire));
            }
            let is_last = port.is_finishing() && !port.has_unsent();
            if is_last && self.has_unconfirmed && may_ask && self.may_request() {
                self.put_probe(self.sequences.next(Queue::Request));
            }
            return Ok(false);
        };
        let work = request.work;
        if !self.may_request() {
            return Ok(false);
        }
        if work.operation.has_response() {
            if self.reads_out == 0 {
                let end = End::broken("the peer accepts no RDMA reads or atomics");
                return Err(end.failing_request(Status::LocalEndpoint));
            }
            if !may_ask {
                return Ok(false);
            }
            self.put_question(work, request.length);
        } else {
            let mut header = self.header_of(work, request.length as usize);
            header.offset = header.offset.wrapping_add(self.request_offset as u64);
            let rest = request.payload.range(self.request_offset, usize::MAX);
            let is_stream = has_successor || request.length >= LONG_MESSAGE;
            let plan = self.plan_write(wire, rest.length(), is_stream);
            let taken = self.outbox.put_message(wire, header, rest, plan);
            self.issued += note::cost(taken.frames, taken.payload);
            if self.outbox.has_met_bad_memory() && is_oldest {
                let end = End::broken("the memory of a posted request is no longer mapped");
                return Err(end.failing_request(Status::LocalProtection));
            }
            if taken.payload < rest.length() {
                self.request_offset += taken.payload;
                return Ok(true);
            }
            self.request_offset = 0;
            self.end_message(work);
        }
        port.sent(self.outbox.position());
        Ok(true)
    }

    /// How much of what is `left` of a request may go now, and in which way.
    fn plan_write(&mut self, wire: &mut impl Wire, left: usize, is_stream: bool) -> (usize, Way) {
        // A splice holds back its first byte until its last is copied, which only a stream can afford.
        let is_long = is_stream && left >= SPLICE_FRAMES * MAX_PAYLOAD;
        // If the peer is far behind, it or the network is the limit, and not our core.
        let is_keeping_up = self.is_kin && self.issued - self.consumed <= WINDOW / 2;
        if !(is_long && is_keeping_up) || self.outbox.has_crc() {
            return (self.allowance(), Way::Plain);
        }
        if !wire.wants_to_splice(self.consumed) {
            return (self.allowance(), Way::Timed);
        }
        let is_last = left <= (SPLICE_FRAMES + 1) * MAX_PAYLOAD;
        let length = if is_last {
            left
        } else {
            SPLICE_FRAMES * MAX_PAYLOAD
        };
        let until = self.issued + note::cost(length.div_ceil(MAX_PAYLOAD), length);
        (length, Way::Spliced { until })
    }

    /// Of the first frame of a send or a write.
    #[inline]
    fn header_of(&self, work: &Work, length: usize) -> Header {
        let key = work.remote_key;
        let (opcode, key) = match (work.operation, work.flags.contains(WorkFlags::SOLICIT)) {
            (Operation::Send, false) => (Opcode::Send, 0),
            (Operation::Send, true) => (Opcode::SendSolicited, 0),
            (Operation::SendInvalidate, false) => (Opcode::SendInvalidate, key),
            (Operation::SendInvalidate, true) => (Opcode::SendSolicitedInvalidate, key),
            _ => {
                let is_like_note = length == 0 && note::is_reserved(key);
                let key = if is_like_note { !key } else { key };
                return Header::new(Opcode::Write, key, 0, work.remote_address);
            }
        };
        Header::new(opcode, key, self.sequences.next(Queue::Send), 0)
    }

    #[inline]
    fn end_message(&mut self, work: &Work) {
        self.has_unconfirmed = true;
        match work.operation {
            Operation::Write => {}
            Operation::WriteImmediate => {
                let opcode = if work.flags.contains(WorkFlags::SOLICIT) {
                    Opcode::ImmediateSolicited
                } else {
                    Opcode::Immediate
                };
                self.put_request(opcode, &encode_immediate(work.operand as u32));
            }
            _ => self.sequences.advance(Queue::Send),
        }
    }

    /// The sink of a read is a key made for it, at address 0, so the peer learns no key of an LMR.
    fn put_question(&mut self, work: &Work, length: u32) {
        let tag = self.sequences.next(Queue::Request);
        if work.operation == Operation::Read {
            let read = ReadRequest {
                sink_key: tag,
                sink_address: 0,
                length,
                source_key: work.remote_key,
                source_address: work.remote_address,
            };
            return self.ask(Asked::Read, tag, Opcode::ReadRequest, &read.encode());
        }
        let is_swap = work.operation == Operation::CompareSwap;
        let (data, mask, compare) = if is_swap {
            (work.swap, u64::MAX, work.operand)
        } else {
            (work.operand, 0, 0)
        };
        let atomic = AtomicRequest {
            is_swap,
            id: tag,
            key: work.remote_key,
            address: work.remote_address,
            data,
            mask,
            compare,
            compare_mask: u64::MAX,
        };
        self.ask(Asked::Atomic, tag, Opcode::AtomicRequest, &atomic.encode());
    }

    fn put_probe(&mut self, tag: u32) {
        let read = ReadRequest {
            sink_key: tag,
            source_key: tag,
            ..ReadRequest::default()
        };
        self.ask(Asked::Probe, tag, Opcode::ReadRequest, &read.encode());
    }

    fn ask(&mut self, asked: Asked, tag: u32, opcode: Opcode, body: &[u8]) {
        self.has_unconfirmed = false;
        self.awaited.push_back(Awaited { asked, tag });
        self.put_request(opcode, body);
    }

    fn put_request(&mut self, opcode: Opcode, body: &[u8]) {
        self.issued += note::cost(1, body.len());
        self.put_control(opcode, body);
    }

    fn put_control(&mut self, opcode: Opcode, body: &[u8]) {
        let mut header = Header::new(opcode, 0, 0, 0);
        if let Some(queue) = opcode.queue() {
            header.sequence = self.sequences.next(queue);
            self.sequences.advance(queue);
        }
        self.outbox.put_bytes(header, body);
    }

    /// The end that a Terminate brings. It fails our oldest request only if it is about that one.
    #[cold]
    pub fn hear_complaint(&mut self, complaint: &Complaint, port: &Port<'_>) -> Box<End> {
        self.shut();
        let is_asking = port.responses_awaited() != 0;
        let sending = port
            .queued_request(0)
            .filter(|_| self.request_offset != 0 && !port.has_sent())
            .map(|request| self.header_of(request.work, request.length as usize));
        let is_oldest = match complaint.culprit {
            None => is_asking && complaint.is_about_access(),
            Some(culprit) if culprit.opcode.queue() == Some(Queue::Request) => is_asking,
            Some(culprit) => sending.is_some_and(|ours| {
                (ours.opcode, ours.key, ours.sequence)
                    == (culprit.opcode, culprit.key, culprit.sequence)
            }),
        };
        End::broken(complaint.describe()).failing_request(match is_oldest {
            true if complaint.is_about_access() => Status::RemoteAccess,
            true => Status::RemoteResponder,
            false => Status::Flushed,
        })
    }

    /// All that is still to be written, ending in a goodbye, or in a Terminate if `end` is a break.
    pub fn close(&mut self, end: Option<&End>) -> Outbox {
        if self.gate == Gate::Shut {
            return Outbox::default();
        }
        if end.is_some_and(|end| end.ending == Ending::Broken) {
            let local = || Violation::Local.terminate(&[], &[]);
            let terminate = self.terminate.take().unwrap_or_else(local);
            self.put_control(Opcode::Terminate, &terminate);
        } else if self.is_kin || self.may_be_kin {
            self.outbox.put_bytes(Note::Goodbye.encode(), &[]);
        }
        std::mem::take(&mut self.outbox)
    }
}

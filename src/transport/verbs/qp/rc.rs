//! The part of a QP that lasts for one reliable connection: its `ibv_qp`, and what that holds.
//! A datagram QP has one too, from its first resolution on.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use rdma_sys::{ibv_qp_cap, ibv_wc};

use super::bounce::Bounces;
use super::iwarp::Confirmation;
use crate::os::thread::defer_cancellation;
use crate::transport::DisconnectReason;
use crate::transport::buffers::Payload;
use crate::transport::verbs::context::Context;
use crate::transport::verbs::ffi;
use crate::transport::verbs::notify::{Notifier, Urgency};
use crate::transport::work::{Operation, SendFlags, Sge, WorkRequest};
use crate::transport::work_queues::{DeviceTime, Unsent, WorkQueues};

/// The longest run of requests that the device does not signal.
const MOST_UNSIGNALLED: u32 = 63;

/// A work request's id. From the lowest bit: whether it is a request, the QP's slot in its CQ, and 32
/// bits of a request's mark or of an SRQ receive's index.
#[derive(Clone, Copy)]
pub struct WrId(pub u64);

impl WrId {
    /// For a receive of an SRQ or of a datagram QP. No CQ has this slot, so the QP is found by its number.
    pub const SRQ_RECEIVE: Self = Self::receive((u32::MAX >> 1) as usize);

    pub const fn receive(slot: usize) -> Self {
        Self((slot as u64) << 1)
    }

    pub fn request(slot: usize) -> Self {
        Self(Self::receive(slot).0 | 1)
    }

    #[inline(always)]
    pub fn numbered(self, number: u64) -> u64 {
        self.0 | number << 32
    }

    #[inline(always)]
    pub fn is_request(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        (self.0 as u32 >> 1) as usize
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The whole mark of a request. One that comes late is below `acknowledged`, and completes nothing.
    #[inline(always)]
    pub fn mark(self, acknowledged: u64) -> u64 {
        let ahead = self.number().wrapping_sub(acknowledged as u32);
        acknowledged.wrapping_add_signed(ahead.cast_signed().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Connecting,
    /// The user has been told so, and is about to call `Qp::start`.
    Established,
    Started,
    /// It is in the error state, and the device is flushing it.
    Stopped,
}

/// Why a connection is to end.
pub struct Ending {
    pub reason: DisconnectReason,
    pub cause: Cow<'static, str>,
    pub private_data: Vec<u8>,
    /// Otherwise the first work request that fails, short of a flush, gives the reason.
    pub is_final: bool,
}

impl Ending {
    pub fn new(reason: DisconnectReason, cause: impl Into<Cow<'static, str>>) -> Self {
        let is_final = !matches!(
            reason,
            DisconnectReason::Disconnected | DisconnectReason::Broken
        );
        Self {
            reason,
            cause: cause.into(),
            private_data: Vec::new(),
            is_final,
        }
    }
}

pub struct Rc {
    pub qp: ffi::Qp,
    pub stage: Stage,
    pub ending: Option<Ending>,
    /// The user has ended it, and so may never call `Qp::start`.
    pub is_aborted: bool,
    /// Names the connection to the CM.
    pub token: u64,
    pub(super) context: Arc<Context>,

    request_id: WrId,
    /// Requests and markers take the marks from 1 up.
    pub(super) last_mark: u64,
    /// How many requests the device takes. It has one place more, for a marker.
    send_room: u64,
    /// How many of the last ones will give no completion if they succeed.
    unsignalled: u32,
    pub(super) most_unsignalled: u32,
    /// One more than the longest payload that goes inline, or 0.
    pub(super) inline_below: u32,
    /// The longest payload that is copied at post, whether inline or to `bounces`.
    pub(super) copied_bytes: u32,
    bounces: Bounces,
    /// On iWARP.
    pub(super) confirmation: Option<Confirmation>,
    /// The mark of each posted bind, and its MW, which is kept until the device has bound it.
    pub(super) binds: VecDeque<(u64, Arc<ffi::Mw>)>,

    pub(super) receive_depth: usize,
    /// `receive_depth`, from when the `ibv_qp` is initialised until the connection is to end; else 0.
    pub(super) receive_room: usize,
    /// How many of the last receives the device does not have, while there is `receive_room`.
    pub(super) held_receives: usize,
    /// Whether it may have taken a receive from its SRQ that the device has yet to give back.
    pub may_hold_srq_receive: bool,

    /// For the send CQ and the receive CQ.
    urgencies: [Urgency; 2],
    /// Something waits for completions.
    pub(super) is_urgent: bool,
    /// Completions that came before `Qp::start`.
    pub early: Vec<(ibv_wc, DeviceTime)>,
    /// In a graceful disconnect: the mark that was last acknowledged, and when we first saw that.
    pub(super) draining: Option<(u64, Instant)>,
    /// Set once the peer has disconnected. Acknowledgements may catch up until then.
    pub grace_ends: Option<Instant>,
}

impl Rc {
    pub fn new(
        (qp, capacity): (ffi::Qp, ibv_qp_cap),
        request_id: WrId,
        notifiers: [&Arc<Notifier>; 2],
        token: u64,
        copied_bytes: u32,
        context: &Arc<Context>,
    ) -> io::Result<Self> {
        let (send_room, inline) = (capacity.max_send_wr - 1, qp.inline_bytes);
        let mut bounces = Bounces::default();
        if inline < copied_bytes {
            bounces.grow(&qp.pd)?;
        }
        Ok(Self {
            qp,
            stage: Stage::Connecting,
            ending: None,
            is_aborted: false,
            token,
            context: context.clone(),
            request_id,
            last_mark: 0,
            send_room: send_room.into(),
            unsignalled: 0,
            most_unsignalled: (send_room / 2).min(MOST_UNSIGNALLED),
            inline_below: inline + u32::from(inline != 0),
            copied_bytes,
            bounces,
            confirmation: context.is_iwarp.then(Confirmation::default),
            binds: VecDeque::new(),
            receive_depth: capacity.max_recv_wr as usize,
            receive_room: 0,
            held_receives: 0,
            may_hold_srq_receive: false,
            urgencies: notifiers.map(Urgency::new),
            is_urgent: false,
            early: Vec::new(),
            draining: None,
            grace_ends: None,
        })
    }

    /// Has `service` poll the CQs and take the connection's next step.
    #[cold]
    pub fn wake(&self) {
        let _deferred = defer_cancellation();
        self.context.poller.set_alarm(self.token, Instant::now());
    }

    pub(super) fn set_urgent(&mut self, requests: bool, receives: bool) {
        self.is_urgent = requests || receives;
        if self.urgencies[0].set(requests) | self.urgencies[1].set(receives) {
            self.wake();
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&self, queues: &WorkQueues) -> bool {
        self.last_mark - queues.acknowledged < self.send_room
    }

    pub fn holds_requests(&self, queues: &WorkQueues) -> bool {
        self.last_mark != queues.acknowledged
    }

    /// Only the device knows which unsignalled requests got through, and which receive of an SRQ it
    /// holds.
    pub fn is_flushed(&self, queues: &WorkQueues) -> bool {
        self.stage == Stage::Stopped && !self.holds_requests(queues) && !self.may_hold_srq_receive
    }

    /// Gives the request's mark. A signal now and then frees the places of suppressed requests.
    ///
    /// # Safety
    /// As for `ffi::Qp::post`.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        work: &WorkRequest,
        sges: &[Sge],
        is_inline: bool,
    ) -> io::Result<u64> {
        let (mut flags, mut unsignalled) = (work.flags, 0);
        if flags.contains(SendFlags::SUPPRESS) {
            if self.unsignalled < self.most_unsignalled {
                unsignalled = self.unsignalled + 1;
            } else {
                flags.remove(SendFlags::SUPPRESS);
            }
        }
        let mark = self.last_mark + 1;
        // SAFETY: the caller's promise.
        unsafe { (self.qp).post(self.request_id.numbered(mark), work, flags, sges, is_inline) }?;
        (self.last_mark, self.unsignalled) = (mark, unsignalled);
        Ok(mark)
    }

    /// Whether a request has to wait for reads. cxgb4 heeds a fence only on a send.
    pub(super) fn is_fenced(&self, work: &WorkRequest) -> bool {
        work.flags.contains(SendFlags::FENCE) && self.awaits_reads()
    }

    /// Only on iWARP.
    pub(super) fn awaits_reads(&self) -> bool {
        self.confirmation
            .as_ref()
            .is_some_and(|it| !it.reads.is_empty())
    }

    fn needs_proof(&self, work: &WorkRequest) -> bool {
        self.confirmation.as_ref().is_some_and(|it| it.can_read)
            && !(work.operation.has_response() || work.flags.contains(SendFlags::SUPPRESS))
    }

    /// Gives the request's mark, and `post_proof` follows; or `None` if it must wait for a bounce buffer.
    pub(super) fn post_unsent(
        &mut self,
        next: &Unsent,
        acknowledged: u64,
    ) -> io::Result<Option<u64>> {
        let mut work = next.work;
        if self.needs_proof(&work) {
            work.flags |= SendFlags::SUPPRESS;
        }
        if work.operation == Operation::Bind {
            work.operation = Operation::Write;
        }
        match &next.payload {
            Payload::Registered(buffers) => match (buffers.sges(), work.sink_key()) {
                ([sink, ..], Some(key)) => self.post_registered(&work, &[Sge { key, ..*sink }]),
                (sges, _) => self.post_registered(&work, sges),
            }
            .map(Some),
            copied => self.post_copy(&work, copied.bytes(), acknowledged),
        }
    }

    /// On iWARP, posts the read whose completion stands for that of `work`.
    pub(super) fn post_proof(&mut self, work: &WorkRequest) -> io::Result<()> {
        match self.needs_proof(work) {
            true => self.post_empty_read(),
            false => Ok(()),
        }
    }

    /// It takes the marker's place.
    fn post_empty_read(&mut self) -> io::Result<()> {
        let read = WorkRequest {
            operation: Operation::Read,
            ..WorkRequest::default()
        };
        let posted = self.post_registered(&read, &[]);
        if let Some(confirmation) = self.confirmation.as_mut().filter(|_| posted.is_err()) {
            confirmation.on_refused_proof();
        }
        posted.map(drop)
    }

    /// Before a graceful disconnect, makes sure that we learn when the peer has placed every request.
    pub(super) fn post_last_word(&mut self, queues: &WorkQueues) -> io::Result<()> {
        match self.confirmation.as_ref().filter(|it| it.can_read) {
            Some(confirmation) if confirmation.last_read == self.last_mark => Ok(()),
            // A marker has its place, and this is called again when that completes.
            Some(_) if self.last_mark - queues.acknowledged > self.send_room => Ok(()),
            Some(_) => self.post_empty_read(),
            None => self.post_marker(queues),
        }
    }

    fn post_registered(&mut self, work: &WorkRequest, sges: &[Sge]) -> io::Result<u64> {
        let mut work = *work;
        let confirms = work.operation.has_response() && self.confirmation.is_some();
        if confirms {
            work.flags.remove(SendFlags::SUPPRESS);
        }
        // SAFETY: it does not go inline, and the work queues hold a datagram's AH.
        let mark = unsafe { self.post(&work, sges, false) }?;
        if let Some(confirmation) = self.confirmation.as_mut().filter(|_| confirms) {
            confirmation.reads.push_back(mark);
            confirmation.last_read = mark;
        }
        Ok(mark)
    }

    fn post_copy(
        &mut self,
        work: &WorkRequest,
        payload: &[u8],
        acknowledged: u64,
    ) -> io::Result<Option<u64>> {
        let (address, length) = (payload.as_ptr() as u64, payload.len() as u32);
        if length == 0 {
            self.post_registered(work, &[]).map(Some)
        } else if length < self.inline_below {
            // SAFETY: what goes inline is our copy, and the work queues hold a datagram's AH.
            unsafe {
                self.post(
                    work,
                    &[Sge {
                        address,
                        length,
                        key: 0,
                    }],
                    true,
                )
            }
            .map(Some)
        } else {
            let copy = self
                .bounces
                .copy(&self.qp.pd, payload, (self.last_mark + 1, acknowledged));
            copy.map(|copy| self.post_registered(work, &[copy]))
                .transpose()
        }
    }

    /// A signalled write of nothing, which needs no key and which the peer's program cannot see.
    pub(super) fn post_nothing(&mut self) -> io::Result<u64> {
        let work = WorkRequest {
            operation: Operation::Write,
            ..WorkRequest::default()
        };
        // SAFETY: it does not go inline.
        unsafe { self.post(&work, &[], false) }
    }

    /// If the last requests are unsignalled, posts one whose completion tells theirs.
    pub(super) fn post_marker(&mut self, queues: &WorkQueues) -> io::Result<()> {
        let on_device = self.last_mark - queues.acknowledged;
        if self.unsignalled > 0 && (1..=self.send_room).contains(&on_device) {
            self.post_nothing()?;
        }
        Ok(())
    }

    /// Gives the mark and the key.
    pub(super) fn post_bind(
        &mut self,
        flags: SendFlags,
        mw: Arc<ffi::Mw>,
    ) -> io::Result<(u64, u32)> {
        let mark = self.last_mark + 1;
        let key = self.qp.bind(self.request_id.numbered(mark), flags, &mw)?;
        (self.last_mark, self.unsignalled) = (mark, 0);
        self.binds.push_back((mark, mw));
        Ok((mark, key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_gives_back_its_slot_and_its_mark_where_the_numbers_wrap() {
        for mark in [1, u32::MAX.into(), 1 << 32, (7 << 32) + 5] {
            let id = WrId(WrId::request(1 << 30).numbered(mark));
            assert_eq!((id.is_request(), id.slot()), (true, 1 << 30));
            assert_eq!(id.mark(mark.saturating_sub(8190)), mark);
            assert_eq!(id.mark(mark + 1), mark);
        }
        let id = WrId(WrId::SRQ_RECEIVE.numbered(9));
        assert_eq!((id.is_request(), id.number()), (false, 9));
    }
}

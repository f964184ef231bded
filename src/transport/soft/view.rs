//! A link's view of its QP: the only way from the wire to the program's memory.

use std::collections::VecDeque;
use std::iter::from_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::disconnect::{Disconnect, LinkResult};
use super::memory::{Gather, Scatter, Source, Target};
use super::srq::{SoftSrq, Starved};
use crate::os::pool::Ref;
use crate::os::seldom;
use crate::transport::buffers::{Buffers, Payload};
use crate::transport::completions::Polled;
use crate::transport::fifo::Fifo;
use crate::transport::keys::{Access, AccessError, Grant, Scope};
pub use crate::transport::work::Arrival;
use crate::transport::work::{Completion, Operation, SendFlags, Sge, Status, WorkRequest};
use crate::transport::work_queues::{QpState, Sent, WorkQueues};

/// A QP's work, with what software needs to carry it out.
pub struct Work {
    pub queues: WorkQueues,
    /// One for each read or atomic that has left and is not answered.
    pub(super) responses: VecDeque<ResponseRoom>,
    pub(super) srq: Option<(Arc<SoftSrq>, Ref<dyn Starved>)>,
    /// A message, or the link, waits for a receive.
    pub(super) is_starved: bool,
    /// It is the link that waits.
    pub(super) is_receive_awaited: bool,
    /// Completed receives that wait for the end of a call into the link.
    held: Fifo<Completion>,
}

pub(super) struct ResponseRoom {
    buffers: Buffers,
    pub sent: Sent,
}

impl Work {
    pub fn new(queues: WorkQueues) -> Self {
        Self {
            queues,
            responses: VecDeque::new(),
            srq: None,
            is_starved: false,
            is_receive_awaited: false,
            held: Fifo::default(),
        }
    }

    /// Whether a request must wait for the reads and atomics before it.
    #[inline(always)]
    pub(super) fn is_fenced(&self, request: &WorkRequest) -> bool {
        request.flags.contains(SendFlags::FENCE) && {
            seldom();
            !self.responses.is_empty()
        }
    }

    /// Follows a call into the link that may have completed receives.
    #[inline(always)]
    pub fn release_receives(&mut self) {
        #[cold]
        #[inline(never)]
        fn release(work: &mut Work) {
            if let Some(cq) = &work.queues.config.receive_cq {
                cq.buffer.extend(from_fn(|| work.held.pop_front()));
            }
        }
        if !self.held.is_empty() {
            release(self);
        }
    }

    /// `polled` is the array of a thread that is polling a CQ.
    #[inline(always)]
    pub fn view<'a>(&'a mut self, polled: Option<&'a mut Polled>) -> QpView<'a> {
        QpView { work: self, polled }
    }
}

/// The memory that it hands out stays registered for as long as the QP's lock is held.
pub struct QpView<'a> {
    work: &'a mut Work,
    polled: Option<&'a mut Polled>,
}

/// A request that may leave now.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    pub work: &'a WorkRequest,
    /// The bytes to send, or to ask for.
    pub length: u32,
    /// Empty for a read or an atomic.
    pub payload: Gather<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

/// Our requests.
impl QpView<'_> {
    /// A copy for a function that is not inlined, so that the original can stay in registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> QpView<'_> {
        self.work.view(self.polled.as_deref_mut())
    }

    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        !self.work.queues.unsent.is_empty()
    }

    pub fn unsent_count(&self) -> usize {
        self.work.queues.unsent.len()
    }

    /// Whether requests have left and are not complete.
    #[inline(always)]
    pub fn has_sent(&self) -> bool {
        !self.work.queues.sent.is_empty()
    }

    /// Whether the program may be waiting for one of those.
    #[inline(always)]
    pub fn has_signalled(&self) -> bool {
        self.work.queues.signalled != 0
    }

    /// Whether the connection is to end once its requests have completed.
    #[inline(always)]
    pub fn is_finishing(&self) -> bool {
        self.work.queues.state == QpState::Draining
    }

    /// Reads and atomics that have left and are not answered.
    #[inline(always)]
    pub fn responses_awaited(&self) -> usize {
        self.work.responses.len()
    }

    /// The oldest request that has not wholly left, unless a fence holds it back.
    #[inline(always)]
    fn unfenced_request(&self) -> Option<&WorkRequest> {
        let request = &self.work.queues.unsent.front()?.work;
        (!self.work.is_fenced(request)).then_some(request)
    }

    /// A bind took effect at post, and only keeps its place among the completions. Says whether
    /// any was next.
    #[inline(always)]
    pub fn pass_binds(&mut self) -> bool {
        #[cold]
        #[inline(never)]
        fn pass(view: &mut QpView<'_>) {
            view.sent(0);
        }
        let queued = self.unsent_count();
        while (self.unfenced_request()).is_some_and(|work| work.operation == Operation::Bind) {
            pass(&mut self.reborrow());
        }
        self.unsent_count() != queued
    }

    /// The request that may leave next.
    #[inline(always)]
    pub fn next_request(&mut self) -> LinkResult<Option<Outgoing<'_>>> {
        self.pass_binds();
        let is_free = self.unfenced_request().is_some();
        let queues = &mut self.work.queues;
        let Some(request) = queues.unsent.front_mut().filter(|_| is_free) else {
            return Ok(None);
        };
        if let Payload::Registered(buffers) = &mut request.payload
            && (buffers.valid(&mut queues.keys, request.work.operation.has_response())).is_none()
        {
            if !queues.sent.is_empty() {
                // Those before it deserve their own outcomes.
                return Ok(None);
            }
            let end = Disconnect::broken("the LMR of a posted request was freed before it left");
            return Err(end.failing_request(Status::LocalProtection));
        }
        let (work, length) = (&request.work, request.length);
        let payload = match &request.payload {
            Payload::Registered(_) if work.operation.has_response() => (&[][..]).into(),
            // SAFETY: the SGEs are registered, and `length` is their total.
            Payload::Registered(buffers) => unsafe { Gather::new(buffers.sges(), length as usize) },
            copied => copied.bytes().into(),
        };
        Ok(Some(Outgoing {
            work,
            length,
            payload,
        }))
    }

    /// The oldest unsent request has wholly left. It completes once `mark` is acknowledged, or once
    /// it is answered. Marks are the link's to choose, and never decrease.
    #[inline(always)]
    pub fn sent(&mut self, mark: u64) {
        let (queues, responses) = (&mut self.work.queues, &mut self.work.responses);
        let sent = queues.unsent.pop_front_with(
            #[inline(always)]
            |request| {
                let mut sent = Sent::new(&request.work, request.length, mark);
                if request.work.operation.has_response()
                    && let Payload::Registered(buffers) = &mut request.payload
                {
                    sent.awaits_response = true;
                    let buffers = std::mem::replace(buffers, Buffers::new(&[], 0));
                    responses.push_back(ResponseRoom { buffers, sent });
                }
                sent
            },
        );
        if let Some(sent) = sent {
            queues.push_sent(sent, self.polled.as_deref_mut());
        }
    }

    #[inline(always)]
    pub fn acknowledge(&mut self, mark: u64) {
        #[inline(never)]
        fn complete(view: &mut QpView<'_>, mark: u64) {
            (view.work.queues).acknowledge(mark, None, view.polled.as_deref_mut());
        }
        if !self.work.queues.acknowledge_silently(mark) {
            complete(&mut self.reborrow(), mark);
        }
    }

    /// The length of the answer that must come next.
    pub fn awaited_response(&self) -> Option<u32> {
        Some(self.work.responses.front()?.sent.length)
    }

    /// Room for a part of that answer. Its arrival acknowledges the requests before it.
    pub fn response_room(&mut self, offset: u32, length: u32) -> LinkResult<Scatter<'_>> {
        let unasked = || Disconnect::broken("the peer answered with more than was asked for");
        self.acknowledge(self.work.responses.front().ok_or_else(unasked)?.sent.mark);
        let room = &mut self.work.responses[0];
        if u64::from(offset) + u64::from(length) > room.sent.length.into() {
            return Err(unasked().failing_request(Status::BadResponse));
        }
        let Some(sges) = room.buffers.valid(&mut self.work.queues.keys, true) else {
            let end = Disconnect::broken("the LMR of a read was freed before its data came");
            return Err(end.failing_request(Status::LocalProtection));
        };
        // SAFETY: the SGEs are registered for writing, and the range is within their total.
        Ok(unsafe { Scatter::within(sges, offset as usize, length as usize) })
    }

    /// The whole answer has landed.
    pub fn responded(&mut self) {
        let sent = &mut self.work.queues.sent;
        let request = sent.iter_mut().find(|it| it.awaits_response);
        if let (Some(room), Some(request)) = (self.work.responses.pop_front(), request) {
            request.awaits_response = false;
            self.acknowledge(room.sent.mark);
        }
    }
}

/// The peer's messages.
impl QpView<'_> {
    /// Of an SRQ's, only the one that is claimed.
    pub fn receives_posted(&self) -> usize {
        self.work.queues.receives.len()
    }

    /// Not if the receives are an SRQ's, or if the program has asked to be woken for them.
    pub fn may_spin_on_receives(&self) -> bool {
        let cq = self.work.queues.config.receive_cq.as_ref();
        self.work.srq.is_none() && cq.is_some_and(|cq| !cq.buffer.is_armed())
    }

    /// Whether the program has yet to fetch more completions than one that awaits each message leaves.
    pub fn is_far_behind(&self) -> bool {
        const FAR_BEHIND: usize = 64;
        let cq = self.work.queues.config.receive_cq.as_ref();
        cq.is_some_and(|cq| cq.buffer.entries() >= FAR_BEHIND)
    }

    /// Whether the caller is the program's dequeue or wait.
    pub fn is_being_polled(&self) -> bool {
        self.polled.is_some()
    }

    /// The first SGE of the receive that has `index` before it, which the peer may write unasked until
    /// `Link::revoke`.
    pub fn lend_receive(&mut self, index: usize) -> Option<Sge> {
        let queues = &mut self.work.queues;
        let receive = queues.receives.get_mut(index)?;
        receive
            .buffers
            .valid(&mut queues.keys, true)?
            .first()
            .copied()
    }

    /// Asks for `progress` when the next receive is posted.
    pub fn await_receive(&mut self) {
        (self.work.is_starved, self.work.is_receive_awaited) = (true, true);
    }

    /// Makes sure of a receive for the next message. If there is none, the link gets `progress` once
    /// one has been posted.
    #[inline(always)]
    pub fn claim_receive(&mut self) -> bool {
        !self.work.queues.receives.is_empty() || self.reborrow().claim_shared_receive()
    }

    #[cold]
    #[inline(never)]
    fn claim_shared_receive(&mut self) -> bool {
        let work = &mut *self.work;
        let take = |(srq, qp): &(Arc<SoftSrq>, _)| srq.take((!work.is_starved).then_some(*qp));
        let Some(receive) = work.srq.as_ref().and_then(take) else {
            work.is_starved = true;
            return false;
        };
        work.queues.push_receive(receive);
        true
    }

    /// Room in the claimed receive for a part of a message that is at least `known_length` long.
    #[inline(always)]
    pub fn receive_room(
        &mut self,
        offset: u32,
        length: u32,
        known_length: u64,
    ) -> LinkResult<Scatter<'_>> {
        let queues = &mut self.work.queues;
        let receive = queues.receives.front_mut().expect("a receive is claimed");
        let Some(sges) = receive.buffers.valid(&mut queues.keys, true) else {
            let end = Disconnect::broken("a message came for a receive whose LMR is gone");
            return Err(end.failing_receive(Status::LocalProtection));
        };
        let needed = known_length.max(u64::from(offset) + u64::from(length));
        if sges.first().is_none_or(|it| needed > it.length.into()) {
            check_capacity(sges, needed)?;
        }
        // SAFETY: the SGEs are registered for writing, and the range is within their total.
        Ok(unsafe { Scatter::within(sges, offset as usize, length as usize) })
    }

    /// Lands a whole message in the claimed receive.
    #[inline(always)]
    pub fn fill_receive(&mut self, message: Source<'_>) -> LinkResult<()> {
        #[cold]
        #[inline(never)]
        fn check_and_fill(view: &mut QpView<'_>, message: Source<'_>) -> LinkResult<()> {
            let length = message.length() as u32;
            (view.receive_room(0, length, length.into())).map(|room| room.land_from(message))
        }
        let queues = &self.work.queues;
        let first =
            (queues.receives.front()).and_then(|it| it.buffers.first_if_current(&queues.keys));
        let Some(sge) = first.filter(|it| message.length() <= it.length as usize) else {
            return check_and_fill(&mut self.reborrow(), message);
        };
        // SAFETY: the SGE is registered for writing, and is long enough.
        unsafe { Target::new(sge.address as _, message.length()) }.land_from(message);
        Ok(())
    }

    /// Completes the claimed receive. No other thread sees that before `Work::release_receives`, since the
    /// program may then exit, and the link has yet to acknowledge the message.
    #[inline(always)]
    pub fn received(&mut self, arrival: Arrival) {
        let queues = &mut self.work.queues;
        if let Some(completion) = queues.complete_receive(arrival, None)
            && let Some(cq) = &queues.config.receive_cq
        {
            match cq.buffer.direct_route(self.polled.as_deref_mut()) {
                Some(polled) => polled.completions.push_back(completion),
                None => {
                    seldom();
                    self.work.held.push_back(completion);
                }
            }
        }
    }
}

#[cold]
#[inline(never)]
fn check_capacity(sges: &[Sge], length: u64) -> LinkResult<()> {
    let capacity: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
    if length <= capacity {
        return Ok(());
    }
    let cause = format!("a message of at least {length} bytes came for a receive of {capacity}");
    Err(Disconnect::broken(cause).failing_receive(Status::LocalLength))
}

/// The peer's access to our memory. An empty range needs no key, as on adapters.
impl QpView<'_> {
    #[inline(always)]
    fn check(&mut self, range: Sge, needed: Access) -> Result<(), AccessError> {
        let queues = &mut self.work.queues;
        match range.length {
            0 => Ok(()),
            _ => (queues.keys).check_remote((queues.config.pd.id, queues.serial), range, needed),
        }
    }

    #[inline(always)]
    pub fn writable(&mut self, range: Sge) -> Result<Target<'_>, AccessError> {
        self.check(range, Access::REMOTE_WRITE)?;
        // SAFETY: the program registered the range for peers to write.
        Ok(unsafe { Target::new(range.address as _, range.length as usize) })
    }

    pub fn readable(&mut self, range: Sge) -> Result<Source<'_>, AccessError> {
        self.check(range, Access::REMOTE_READ)?;
        // SAFETY: the program registered the range for peers to read.
        Ok(unsafe { Source::new(range.address as _, range.length as usize) })
    }

    /// Gives the old value.
    pub fn atomic(&mut self, key: u32, address: u64, atomic: Atomic) -> Result<u64, AccessError> {
        let range = Sge {
            address,
            length: 8,
            key,
        };
        self.check(range, Access::REMOTE_ATOMIC)?;
        if !address.is_multiple_of(8) {
            return Err(AccessError::Misaligned);
        }
        // SAFETY: the program registered these aligned bytes for atomics.
        let word = unsafe { AtomicU64::from_ptr(address as _) };
        Ok(match atomic {
            Atomic::FetchAdd(amount) => word.fetch_add(amount, Ordering::AcqRel),
            Atomic::CompareSwap { compare, swap } => word
                .compare_exchange(compare, swap, Ordering::AcqRel, Ordering::Acquire)
                .unwrap_or_else(|old| old),
        })
    }

    #[cold]
    pub fn invalidate(&mut self, key: u32) -> Result<(), AccessError> {
        let (queues, table) = (&self.work.queues, self.work.queues.keys.table());
        let key = table.get(key).ok_or(AccessError::UnknownKey)?;
        match key.grant.scope {
            _ if key.grant.pd != queues.config.pd.id => Err(AccessError::OtherPd),
            Scope::Mr => Err(AccessError::NotAnMw),
            Scope::ConnectionMw(owner) if owner != queues.serial => Err(AccessError::OtherPd),
            Scope::Mw | Scope::ConnectionMw(_) => {
                table.invalidate(&key);
                Ok(())
            }
        }
    }

    /// What the peer may write through `key`, if it may do so unasked until `Link::revoke`.
    ///
    /// MWs are never lent: they close at moments when no one can wait for the peer.
    pub fn lend(&mut self, key: u32) -> Option<Grant> {
        let queues = &mut self.work.queues;
        let grant = *queues.keys.grant(key);
        let may_lend = grant.scope == Scope::Mr
            && grant.pd == queues.config.pd.id
            && grant.access.contains(Access::REMOTE_WRITE);
        may_lend.then_some(grant)
    }
}

/// The MR that holds a byte of a transfer, for a link that has another library move it. Each follows
/// the call that has checked the memory.
impl QpView<'_> {
    /// Whether the check of the post that is under way surely still holds. With several SGEs, a key
    /// may have gone between two of their checks.
    pub fn is_post_valid(&self, payload: &Gather<'_>) -> bool {
        payload.has_one_sge() && self.work.queues.keys.is_current()
    }

    /// `None` if the payload was copied at post.
    pub fn request_mr(&self, offset: u32) -> Option<u32> {
        match &self.work.queues.unsent.front()?.payload {
            Payload::Registered(buffers) => key_at(buffers, offset),
            _ => None,
        }
    }

    pub fn receive_mr(&self, offset: u32) -> Option<u32> {
        key_at(&self.work.queues.receives.front()?.buffers, offset)
    }

    pub fn response_mr(&self, offset: u32) -> Option<u32> {
        key_at(&self.work.responses.front()?.buffers, offset)
    }

    /// `None` for an MW, as in `lend`.
    pub fn remote_mr(&mut self, key: u32) -> Option<u32> {
        (self.work.queues.keys.grant(key).scope == Scope::Mr).then_some(key)
    }
}

fn key_at(buffers: &Buffers, offset: u32) -> Option<u32> {
    let mut end = 0;
    let holds_it = |sge: &&Sge| {
        end += u64::from(sge.length);
        end > offset.into()
    };
    buffers.sges().iter().find(holds_it).map(|sge| sge.key)
}

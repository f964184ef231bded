//! A QP's posted work, from its post to its completion. Depth, suppression and the order of
//! completions and flushes are the same on every transport, and stand here.

use std::any::Any;
use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ahs::AhTable;
use super::buffers::{Buffers, Payload};
use super::completions::{CqBuffer, Polled};
use super::description::Description;
use super::events::{AsyncEvent, DisconnectReason, Event, EventChannel};
use super::fifo::Fifo;
use super::keys::{Key, KeyCache, KeyTable, PdId};
use super::tallies::Tallies;
use super::work::{Arrival, Clock, Completion, Operation, SendFlags, Sge, Status, WorkRequest};

/// A device's own part of an object, which only that device can look into.
pub type Opaque = Arc<dyn Any + Send + Sync>;

#[derive(Clone)]
pub struct Pd {
    pub id: PdId,
    pub inner: Opaque,
    pub ahs: Arc<AhTable>,
}

impl Pd {
    pub fn new(id: PdId, inner: Opaque) -> Self {
        let ahs = Arc::default();
        Self { id, inner, ahs }
    }
}

/// What QPs need of a CQ, whose owner polls it under a lock of its own.
#[derive(Clone)]
pub struct SharedCq {
    pub buffer: Arc<CqBuffer>,
    pub inner: Opaque,
}

/// Changes only while the QP is `Idle` and no connection is being made.
#[derive(Clone)]
pub struct QpConfig {
    pub context: u64,
    pub pd: Pd,
    pub send_cq: Option<SharedCq>,
    pub receive_cq: Option<SharedCq>,
    /// From `Device::create_srq`.
    pub srq: Option<Opaque>,
    pub send_depth: u32,
    /// This and `receive_sges` are 0 with an SRQ, or without a receive CQ.
    pub receive_depth: u32,
    pub receive_sges: u32,
    /// The most SGEs in a send, in a write and in a read. None is above `write_sges`.
    pub send_sges: u32,
    pub write_sges: u32,
    pub read_sges: u32,
    /// Hints for the wire. A read must work even when they are 0.
    pub reads_in: u32,
    pub reads_out: u32,
    /// The flags that act on a request. Others are ignored.
    pub send_flags: SendFlags,
    pub has_quiet_receives: bool,
    /// Receives of messages that were not solicited complete quietly.
    pub solicited_only: bool,
    pub is_datagram: bool,
}

impl QpConfig {
    /// How a receive completes that brings nothing but bytes. As in dapl, an SRQ's are all alike.
    pub fn plain_receive(&self) -> Operation {
        match self.is_datagram && self.srq.is_none() {
            true => Operation::ReceiveDatagram,
            false => Operation::Receive,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// Takes requests and receives.
    Ready,
    /// Takes only receives: it has no connection yet.
    Idle,
    /// The same, and disconnects once its requests have completed.
    Draining,
    /// Its connection is ending. Work waits in line to be flushed.
    Closing,
    /// Work is flushed as it is posted.
    Closed,
    /// What a datagram QP is in place of `Ready`, so that the connected data path need not ask which
    /// it has. It ends as a connection does.
    Datagrams,
}

impl QpState {
    pub fn takes_requests(self) -> bool {
        matches!(self, Self::Ready | Self::Datagrams)
    }
}

/// A request that the device, or the wire, has not wholly taken.
#[derive(Debug)]
pub struct Unsent {
    pub work: WorkRequest,
    pub length: u32,
    pub payload: Payload,
}

impl Unsent {
    /// A request that only keeps its place among the completions.
    #[inline(always)]
    pub fn empty(work: WorkRequest) -> Self {
        Self {
            work,
            length: 0,
            payload: Payload::EMPTY,
        }
    }
}

/// A request that has left, and completes when its `mark` is acknowledged.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub cookie: u64,
    /// The transport's to choose. Marks never decrease.
    pub mark: u64,
    pub length: u32,
    pub operation: Operation,
    pub flags: SendFlags,
    /// It also waits for the transport to clear this.
    pub awaits_response: bool,
}

impl Sent {
    #[inline(always)]
    pub fn new(work: &WorkRequest, length: u32, mark: u64) -> Self {
        Self {
            cookie: work.cookie,
            mark,
            length,
            operation: work.operation,
            flags: work.flags,
            awaits_response: false,
        }
    }

    #[inline(always)]
    pub fn is_signalled(&self) -> bool {
        !self.flags.contains(SendFlags::SUPPRESS)
    }
}

#[derive(Debug)]
pub struct Receive {
    pub cookie: u64,
    pub quiet: bool,
    pub buffers: Buffers,
}

impl Receive {
    /// One whose SGEs are checked when a message comes for it.
    #[inline(always)]
    pub fn unchecked(cookie: u64, sges: &[Sge]) -> Self {
        Self {
            cookie,
            quiet: false,
            buffers: Buffers::new(sges, Buffers::UNCHECKED),
        }
    }
}

/// What a bind's completion needs, beside its place among the requests.
pub struct PendingBind {
    pub context: u64,
    pub is_suppressed: bool,
    pub key: Option<Arc<Key>>,
}

/// The time of a completion by the device's clock, in nanoseconds.
pub type DeviceTime = Option<u64>;

pub struct WorkQueues {
    pub state: QpState,
    pub config: QpConfig,
    pub keys: KeyCache,
    pub unsent: Fifo<Unsent>,
    pub sent: Fifo<Sent>,
    /// The highest mark that has been acknowledged.
    pub acknowledged: u64,
    /// How many of `sent` will give a completion.
    pub signalled: u32,
    /// With an SRQ, only those that the QP is known to have taken.
    pub receives: Fifo<Receive>,
    /// One for each bind among the requests.
    pub binds: VecDeque<PendingBind>,
    /// One for each datagram among the requests, after those of some that have completed.
    pub ahs: VecDeque<Opaque>,
    /// Holding more receives than this gives an event.
    pub watermark: u32,
    pub max_message_size: u32,
    pub tallies: Tallies,
    pub has_posted_receives: bool,
    /// Tells this connection from all others, for `Scope::ConnectionMw`.
    pub serial: u64,
    pub device: Arc<Description>,
    pub events: Arc<EventChannel>,
}

pub fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    SERIAL.fetch_add(1, Relaxed)
}

impl WorkQueues {
    pub fn new(
        config: QpConfig,
        device: &Arc<Description>,
        keys: &Arc<KeyTable>,
        events: &Arc<EventChannel>,
    ) -> Self {
        Self {
            state: QpState::Idle,
            config,
            keys: KeyCache::new(keys),
            unsent: Fifo::default(),
            sent: Fifo::default(),
            acknowledged: 0,
            signalled: 0,
            receives: Fifo::default(),
            binds: VecDeque::new(),
            ahs: VecDeque::new(),
            watermark: u32::MAX,
            max_message_size: device.limits.message_size,
            tallies: Tallies::default(),
            has_posted_receives: false,
            serial: next_serial(),
            device: device.clone(),
            events: events.clone(),
        }
    }

    /// Keeps the posted receives. Those that are not in the new PD lose their keys.
    pub fn reconfigure(&mut self, config: QpConfig) {
        for Receive { buffers, .. } in self.receives.iter_mut() {
            let sges = buffers.sges();
            if self.keys.check_local(config.pd.id, sges, false).is_err() {
                let keyless = sges.iter().map(|sge| Sge { key: 0, ..*sge });
                *buffers = Buffers::new(&keyless.collect::<Vec<_>>(), Buffers::UNCHECKED);
            }
        }
        self.config = config;
    }

    /// Makes an `Idle` datagram QP take requests.
    pub fn start_datagrams(&mut self) {
        (self.state, self.max_message_size) = (QpState::Datagrams, self.device.port.mtu);
    }

    /// The requests that are not complete.
    #[inline(always)]
    pub fn requests(&self) -> usize {
        self.unsent.len() + self.sent.len()
    }

    /// Whether any of those is a read or an atomic.
    #[inline(never)]
    pub fn awaits_responses(&self) -> bool {
        (self.sent.iter().map(|it| it.operation))
            .chain(self.unsent.iter().map(|it| it.work.operation))
            .any(Operation::has_response)
    }

    /// Records a request that has left. If that is all that it waited for, it completes.
    #[inline(always)]
    pub fn push_sent(&mut self, sent: Sent, polled: Option<&mut Polled>) {
        if sent.mark <= self.acknowledged {
            crate::os::seldom();
            if self.sent.is_empty() && !sent.awaits_response {
                if sent.is_signalled() {
                    self.succeed(sent, None, polled);
                }
                return;
            }
        }
        self.signalled += u32::from(sent.is_signalled());
        self.sent.push_back(sent);
    }

    /// Completes, in order, the requests up to `mark` that await no response.
    #[inline(always)]
    pub fn acknowledge(&mut self, mark: u64, time: DeviceTime, mut polled: Option<&mut Polled>) {
        self.retire(
            mark,
            #[inline(always)]
            |queues, request| {
                if request.is_signalled() {
                    queues.signalled -= 1;
                    queues.succeed(request, time, polled.as_deref_mut());
                }
            },
        );
    }

    #[inline(always)]
    fn retire(&mut self, mark: u64, mut complete: impl FnMut(&mut Self, Sent)) {
        let acknowledged = self.acknowledged.max(mark);
        self.acknowledged = acknowledged;
        while let Some(&oldest) = self.sent.front()
            && oldest.mark <= acknowledged
            && !oldest.awaits_response
        {
            self.sent.pop_front();
            complete(self, oldest);
        }
    }

    /// `acknowledge`, if no request is signalled, which it says. It is small enough to inline anywhere.
    #[inline(always)]
    pub fn acknowledge_silently(&mut self, mark: u64) -> bool {
        let is_silent = self.signalled == 0;
        if is_silent {
            self.retire(mark, |_, _| {});
        }
        is_silent
    }

    #[inline(always)]
    fn succeed(&mut self, request: Sent, time: DeviceTime, polled: Option<&mut Polled>) {
        let completion = Completion {
            length: request.length,
            quiet: request.flags.contains(SendFlags::QUIET),
            ..self.success(request.cookie, request.operation, time)
        };
        self.deliver_request(completion, polled);
    }

    #[inline(always)]
    fn success(&self, cookie: u64, operation: Operation, time: DeviceTime) -> Completion {
        Completion {
            clock: time.map(|_| Clock::Device),
            timestamp: time.unwrap_or(0),
            ..self.completion(cookie, operation, Status::Success)
        }
    }

    #[inline(always)]
    fn completion(&self, cookie: u64, operation: Operation, status: Status) -> Completion {
        Completion {
            context: self.config.context,
            cookie,
            operation,
            status,
            ..Completion::default()
        }
    }

    #[inline(always)]
    fn deliver_request(&mut self, completion: Completion, polled: Option<&mut Polled>) {
        if completion.operation == Operation::Bind {
            self.deliver_bind(completion.spilled());
        } else if let Some(cq) = &self.config.send_cq {
            cq.buffer.deliver(completion, polled);
        }
    }

    #[cold]
    fn deliver_bind(&mut self, mut completion: Completion) {
        let (Some(bind), Some(cq)) = (self.binds.pop_front(), &self.config.send_cq) else {
            return;
        };
        if let Some(key) = bind.key.filter(|_| completion.status == Status::BindFailed) {
            self.keys.table().invalidate(&key);
        }
        completion.context = bind.context;
        if !bind.is_suppressed || completion.status != Status::Success {
            cq.buffer.deliver(completion, None);
        }
    }

    /// Completes the oldest receive.
    #[inline(always)]
    pub fn received(&mut self, arrival: Arrival, time: DeviceTime, polled: Option<&mut Polled>) {
        if let Some(completion) = self.complete_receive(arrival, time)
            && let Some(cq) = &self.config.receive_cq
        {
            cq.buffer.deliver(completion, polled);
        }
    }

    /// The same, for a caller that delivers the completion itself.
    #[inline(always)]
    pub fn complete_receive(&mut self, arrival: Arrival, time: DeviceTime) -> Option<Completion> {
        let (cookie, quiet) = self.receives.pop_front_with(|it| (it.cookie, it.quiet))?;
        self.tallies.add(arrival.operation, arrival.length);
        Some(Completion {
            length: arrival.length,
            immediate: arrival.immediate,
            quiet: quiet | (self.config.solicited_only & !arrival.solicited),
            ..self.success(cookie, arrival.operation, time)
        })
    }

    /// Adds a receive that was posted here, or taken from the SRQ.
    #[inline(always)]
    pub fn push_receive(&mut self, receive: Receive) {
        self.receives.push_back(receive);
        self.check_watermark();
    }

    #[inline(always)]
    pub fn check_watermark(&mut self) {
        #[cold]
        fn report(queues: &mut WorkQueues) {
            queues.watermark = u32::MAX;
            let held = queues.receives.len() as u32;
            (queues.events).push_async(AsyncEvent::QpWatermark(queues.config.context, held));
        }
        if self.receives.len() > self.watermark as usize {
            report(self);
        }
    }

    /// Ends the oldest request with an error, which is reported even if it was suppressed. Says
    /// whether there was one.
    #[cold]
    pub fn fail_request(&mut self, status: Status) -> bool {
        let (cookie, operation) = if let Some(oldest) = self.sent.pop_front() {
            self.signalled -= u32::from(oldest.is_signalled());
            (oldest.cookie, oldest.operation)
        } else if let Some(Unsent { work, .. }) = self.unsent.pop_front() {
            (work.cookie, work.operation)
        } else {
            return false;
        };
        self.deliver_request(self.completion(cookie, operation, status), None);
        true
    }

    /// The same for the oldest receive.
    #[cold]
    pub fn fail_receive(&mut self, status: Status) -> bool {
        let Some(Receive { cookie, .. }) = self.receives.pop_front() else {
            return false;
        };
        if let Some(cq) = &self.config.receive_cq {
            let failure = self.completion(cookie, self.config.plain_receive(), status);
            cq.buffer.deliver(failure, None);
        }
        true
    }

    /// Ends all posted work: the oldest request and the oldest receive as given, and the rest as
    /// flushed. Marks start afresh.
    #[cold]
    pub fn flush(&mut self, request: Status, receive: Status) {
        self.fail_request(request);
        while self.fail_request(Status::Flushed) {}
        self.fail_receive(receive);
        while self.fail_receive(Status::Flushed) {}
        self.ahs.clear();
        (self.state, self.acknowledged, self.serial) = (QpState::Closed, 0, next_serial());
    }

    /// Ends a connection: `flush`, and only then the event.
    pub fn report_end(
        &mut self,
        (request, receive): (Status, Status),
        reason: DisconnectReason,
        cause: Cow<'static, str>,
        private_data: Vec<u8>,
    ) {
        self.flush(request, receive);
        self.events.push(Event::Disconnected {
            qp: self.config.context,
            reason,
            cause,
            private_data,
        });
    }
}

//! A QP over a link: posting, and the calls into the link.

mod closing;
mod datagrams;
mod polling;

use std::sync::{Arc, Weak};
use std::time::Instant;

use smallvec::SmallVec;

use self::datagrams::Datagrams;
use self::polling::Standing;
pub use self::polling::{Member, Nominations};
use super::any_link::{AnyLink, on_link};
use super::link::{Disconnect, Link, LinkResult};
use super::memory::Gather;
use super::reactor::{Owner, Reactor, Registered};
use super::replies::Replies;
use super::srq::{SoftSrq, Starved};
use super::view::{QpView, Work};
use super::watch::Watch;
use crate::error::Result;
use crate::os::pool::{Guard, Owned, Ref, pooled};
use crate::os::seldom;
use crate::transport::completions::Polled;
use crate::transport::keys::{Grant, KeyUser};
use crate::transport::work::{Sge, WorkRequest};
use crate::transport::work_queues::{Opaque, QpState, Sent, Unsent, WorkQueues};
use crate::transport::{Device, DisconnectReason, Qp, SendProgress};

/// dapl copies up to 200 bytes at post, and programs count on it.
const COPIED_AT_POST: u32 = 256;

/// Enough calls of `Link::progress` for all that an shm peer can have sent ahead.
const LAST_BATCHES: u32 = 16;

pub struct SoftQp {
    work: Work,
    connection: Option<Connection>,
    /// What an open datagram QP has in its place.
    datagrams: Option<Box<Datagrams>>,
    /// The link is polled, and its next move needs no `settle`.
    is_settled: bool,
    this: Option<Ref<Self>>,
    /// What taking a key back waits for, if not the QP.
    key_user: Option<Ref<dyn KeyUser>>,
    reactor: Arc<Reactor>,
    device: Weak<dyn Device>,
}

pooled!(SoftQp, is_biased: true);

struct Connection {
    registered: Registered,
    watch: Arc<Watch>,
    /// Its token while it is open, and otherwise 0.
    open_token: u64,
    /// Whether the peer is on this host.
    is_local: bool,
    is_armed: bool,
    /// Whether it is in `Reactor::unarmed`.
    awaits_arming: bool,
    cqs: SmallVec<[(Arc<Nominations>, Standing); 2]>,
    /// Those of its receive CQ.
    replies: Arc<Replies>,
    /// `None` if it has moved since `run_timers`.
    last_moved: Option<Instant>,
    /// While draining: how many requests have waited for the peer to post a receive, and since when.
    stall: Option<(usize, Instant)>,
    /// While closing: why, and whether the peer is to see an orderly disconnect all the same.
    end: Option<Box<Disconnect>>,
    is_orderly: bool,
}

/// The connection, unless it has yet to start or is closing.
#[inline(always)]
fn open(connection: &mut Option<Connection>) -> Option<&mut Connection> {
    connection.as_mut().filter(|it| it.open_token != 0)
}

impl SoftQp {
    /// Taking a key back waits for `key_user`, or else for the QP itself.
    pub fn create(
        queues: WorkQueues,
        key_user: Option<Arc<Ref<dyn KeyUser>>>,
        reactor: &Arc<Reactor>,
        device: Weak<dyn Device>,
    ) -> Owned<Self> {
        let owned = Owned::new(Self {
            work: Work::new(queues),
            connection: None,
            datagrams: None,
            is_settled: false,
            this: None,
            key_user: key_user.as_deref().copied(),
            reactor: reactor.clone(),
            device,
        });
        if let Some(mut qp) = owned.lock() {
            qp.this = Some(owned.downgrade());
            let itself = || Arc::new(owned.downgrade().upcast::<dyn KeyUser>(|it| it));
            (qp.work.queues.keys).set_user(key_user.unwrap_or_else(itself));
        }
        owned
    }

    /// The link is left alone until `start`.
    pub fn attach(&mut self, link: Box<dyn Link>) {
        let token = self.reactor.new_token(Owner::Qp);
        self.reactor.qps.lock().insert(token, self.this().erased());
        self.connection = Some(Connection {
            watch: link.watch(),
            is_local: link.is_local(),
            registered: Registered::new(link, token),
            open_token: 0,
            is_armed: true,
            awaits_arming: false,
            cqs: SmallVec::new(),
            replies: Arc::default(),
            last_moved: None,
            stall: None,
            end: None,
            is_orderly: false,
        });
    }

    fn this(&self) -> Ref<Self> {
        self.this.expect("`create` has set it")
    }

    /// Whether the connection with this token is still open.
    #[inline(always)]
    pub fn has(&self, token: u64) -> bool {
        (self.connection.as_ref()).is_some_and(|it| it.open_token == token)
    }

    /// Calls the link if it is open, and deals with what follows. `call` says, and this repeats,
    /// whether anything moved.
    #[inline(always)]
    fn drive(
        &mut self,
        polled: Option<&mut Polled>,
        call: impl FnOnce(&mut AnyLink, &mut QpView<'_>) -> LinkResult<bool>,
    ) -> bool {
        let Some(connection) = open(&mut self.connection) else {
            return false;
        };
        let outcome = call(&mut connection.registered.link, &mut self.work.view(polled));
        self.work.release_receives();
        match outcome {
            Ok(false) => return false,
            Ok(true) if self.is_settled => {}
            Ok(true) => self.settle(),
            Err(end) => self.close(end, false),
        }
        true
    }

    /// `drive`, for a call that does not keep the link's `Watch` true. Each such occasion, a post or an
    /// alarm for one, is also when a datagram QP sends.
    #[inline(never)]
    fn drive_and_look_again(
        &mut self,
        call: impl FnOnce(&mut dyn Link, &mut QpView<'_>) -> LinkResult<()>,
    ) {
        self.drive(None, |link, qp| call(&mut **link, qp).map(|()| true));
        match open(&mut self.connection) {
            Some(connection) => connection.watch.set_due(true),
            None => self.send_datagrams(),
        }
    }

    #[inline(always)]
    pub fn progress(&mut self, polled: Option<&mut Polled>) -> bool {
        let mut alarm = None;
        let has_moved = self.drive(
            polled,
            #[inline(always)]
            |link, qp| {
                on_link!(link, |it| {
                    let moved = it.progress(qp);
                    alarm = it.take_alarm();
                    moved
                })
            },
        );
        if let Some(due) = alarm {
            self.move_alarm(due);
        }
        has_moved
    }

    /// An armed link's other timers share the alarm, so `arm` alone sets that.
    #[cold]
    fn move_alarm(&mut self, due: Instant) {
        if self.work.queues.state == QpState::Ready
            && let Some(connection) = open(&mut self.connection).filter(|it| !it.is_armed)
        {
            (self.reactor.poller).move_alarm(connection.registered.token, due);
        }
    }

    #[inline(never)]
    fn progress_unpolled(&mut self) -> bool {
        self.progress(None)
    }

    fn set_alarm(&self, due: Instant) {
        if let Some(connection) = &self.connection {
            (self.reactor.poller).set_alarm(connection.registered.token, due);
        }
    }

    /// Its socket is ready, or its alarm has rung at the given time.
    pub fn service(&mut self, alarm: Option<Instant>) {
        if self.work.queues.state == QpState::Closing {
            return self.continue_closing();
        }
        // The link is armed later: until then, a reply can carry its acknowledgement.
        self.is_settled = true;
        self.drive_and_look_again(|link, qp| match alarm {
            Some(now) => link.progress(qp).and_then(|_| link.run_timers(qp, now)),
            None => link.on_ready(qp),
        });
        self.await_arming();
        self.is_settled = false;
        self.settle();
        if let Some(now) = alarm {
            self.watch_drain(now);
        }
    }

    pub fn catch_up(&mut self) -> SendProgress {
        let mut progress = SendProgress::Done;
        self.drive_and_look_again(|link, qp| link.catch_up(qp).map(|it| progress = it));
        match self.datagrams.is_some() && self.work.queues.requests() != 0 {
            true => SendProgress::Moving,
            false => progress,
        }
    }

    fn use_srq(&mut self) {
        let srq =
            (self.work.queues.config.srq.clone()).and_then(|it| it.downcast::<SoftSrq>().ok());
        self.work.srq = srq.map(|srq| (srq, self.this().upcast::<dyn Starved>(|it| it)));
    }
}

impl Qp for SoftQp {
    #[inline(always)]
    fn queues(&mut self) -> &mut WorkQueues {
        &mut self.work.queues
    }

    fn device(&self) -> Arc<dyn Device> {
        self.device.upgrade().expect("a device outlives its QPs")
    }

    fn start(&mut self) {
        let queues = &mut self.work.queues;
        let (QpState::Idle, Some(connection)) = (queues.state, &mut self.connection) else {
            return;
        };
        (queues.state, connection.open_token) = (QpState::Ready, connection.registered.token);
        let config = &queues.config;
        for cq in [&config.receive_cq, &config.send_cq].into_iter().flatten() {
            let cq = Arc::downcast(cq.inner.clone()).expect("the CQ is this device's");
            if connection.standing(&cq).is_none() {
                connection.cqs.push((cq, Standing::Out));
            }
        }
        if let Some((cq, _)) = connection.cqs.first() {
            connection.replies = cq.replies.clone();
        }
        self.use_srq();
        self.feed();
    }

    fn drain(&mut self) {
        // Settling would end the connection, perhaps before messages that wait have their receives.
        self.is_settled = true;
        for _ in 0..LAST_BATCHES {
            if !self.progress_unpolled() {
                break;
            }
        }
        self.is_settled = false;
        self.watch_drain(Instant::now());
    }

    fn abort_datagrams(&mut self, reason: DisconnectReason, cause: &'static str) {
        self.close(Disconnect::new(reason, cause), true);
    }

    #[cold]
    #[inline(never)]
    fn has_hidden_room(&self) -> bool {
        let (queues, responses) = (&self.work.queues, self.work.responses.iter());
        let suppressed_reads = responses.filter(|it| !it.sent.is_signalled()).count();
        let awaited = queues.unsent.len() + queues.signalled as usize + suppressed_reads;
        awaited < queues.config.send_depth as usize
            && (self.connection.as_ref()).is_some_and(|it| it.registered.link.acknowledges_late())
    }

    #[inline(always)]
    fn lock_key_user(&self) -> Option<Guard<dyn KeyUser>> {
        self.key_user?.lock_even_poisoned()
    }

    fn inline_bytes(&self) -> u32 {
        COPIED_AT_POST
    }

    #[inline(always)]
    unsafe fn send_at_once(
        &mut self,
        work: &WorkRequest,
        sges: &[Sge],
        length: u32,
    ) -> Result<bool> {
        let must_wait = work.operation.has_response() || self.work.is_fenced(work);
        let Some(connection) = self.connection.as_mut().filter(|_| !must_wait) else {
            return Ok(false);
        };
        let (mark, alarm) = on_link!(&mut connection.registered.link, |link| {
            // SAFETY: the caller's promise.
            let payload = unsafe { Gather::new(sges, length as usize) };
            let mark = link.send_at_once(&work.spilled(), payload, &mut self.work.view(None));
            if let Some(line) = link.next_line() {
                connection.replies.learn(line);
            }
            (mark, link.take_alarm())
        });
        if let Some(due) = alarm {
            self.move_alarm(due);
        }
        let Some(mark) = mark else {
            return Ok(false);
        };
        let sent = Sent::new(work, length, mark);
        self.work.queues.push_sent(sent, None);
        if !self.is_settled {
            seldom();
            self.settle();
        }
        Ok(true)
    }

    #[inline(always)]
    fn transmit(&mut self) {
        // The link already waits for whatever holds up the earlier ones.
        if self.work.queues.unsent.len() > 1
            && self.is_settled
            && let Some(connection) = &mut self.connection
            && !on_link!(&mut connection.registered.link, |it| it.can_transmit())
        {
            return;
        }
        self.drive_and_look_again(|link, qp| link.transmit(qp));
    }

    fn bind(&mut self, work: &WorkRequest, mw: Option<&Opaque>) -> Result<Option<u32>> {
        self.work.queues.unsent.push_back(Unsent::empty(*work));
        // An MW is only its key.
        Ok(Some(*mw.and_then(|mw| mw.downcast_ref()).unwrap_or(&0)))
    }

    #[inline(always)]
    fn receive_posted(&mut self, _: &[Sge]) -> Result<()> {
        if self.work.is_starved {
            seldom();
            self.feed_unless_polled_soon();
        }
        Ok(())
    }
}

impl Starved for SoftQp {
    #[cold]
    #[inline(never)]
    fn feed(&mut self) {
        (self.work.is_starved, self.work.is_receive_awaited) = (false, false);
        self.drive_and_look_again(|link, qp| link.progress(qp).map(drop));
    }
}

impl KeyUser for SoftQp {
    fn revoke(&mut self, key: u32, grant: &Grant) -> Option<Instant> {
        let connection = self.connection.as_mut()?;
        connection.watch.set_due(true);
        connection.registered.link.revoke(key, grant)
    }
}

//! Whether a QP's link is armed or polled, and by which CQs.
//!
//! An armed link costs nothing, but each of its messages costs system calls. So a QP whose link has
//! moved *nominates* itself to its CQs. A thread that polls one of them briskly takes the QP into
//! that CQ's poll set, until it stops polling or the QP falls idle.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use super::{Connection, SoftQp, open};
use crate::os::lock::Lock;
use crate::os::pool::{Guard, Ref};
use crate::transport::soft::{link::Arming, replies::Replies, srq::Starved, watch::Watch};
use crate::transport::work_queues::QpState;

/// The part of a CQ that its QPs share.
#[derive(Default)]
#[repr(align(128))]
pub struct Nominations {
    /// The thread that may poll without looking here first, or 0.
    pub up_to_date: AtomicUsize,
    /// The thread that polled last.
    pub poller: AtomicUsize,
    pub qps: Lock<Vec<Ref<SoftQp>>>,
    pub replies: Arc<Replies>,
}

impl Nominations {
    pub fn call_poller(&self) {
        self.up_to_date.store(0, SeqCst);
    }
}

/// Where a QP stands with one of its CQs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Out,
    Nominated,
    Polled,
}

/// A QP's entry in a poll set.
pub struct Member {
    pub watch: Arc<Watch>,
    pub qp: Ref<SoftQp>,
    /// Tells this connection from the QP's later ones.
    pub token: u64,
    pub socket: RawFd,
    pub is_local: bool,
}

impl Member {
    /// `None` if its connection has gone.
    pub fn lock(&self) -> Option<Guard<SoftQp>> {
        self.qp.lock().filter(|qp| qp.has(self.token))
    }
}

impl Connection {
    fn is_in_a_poll_set(&self) -> bool {
        self.cqs.iter().any(|(_, it)| *it == Standing::Polled)
    }

    /// The receive CQ comes first.
    fn is_polled_for_receives(&self) -> bool {
        matches!(self.cqs.first(), Some((_, Standing::Polled)))
    }

    pub(super) fn standing(&mut self, cq: &Arc<Nominations>) -> Option<&mut Standing> {
        let (_, standing) = self.cqs.iter_mut().find(|(it, _)| Arc::ptr_eq(it, cq))?;
        Some(standing)
    }

    fn start_polling(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.registered.link.start_polling();
        }
        self.watch.set_due(true);
    }
}

impl SoftQp {
    /// Follows a move of a link that is armed, draining, or has not moved for a while.
    #[cold]
    #[inline(never)]
    pub(super) fn settle(&mut self) {
        if self.close_if_drained() {
            return;
        }
        let (this, is_ready) = (self.this(), self.work.queues.state == QpState::Ready);
        let Some(connection) = open(&mut self.connection) else {
            return;
        };
        connection.last_moved = None;
        let cqs = connection.cqs.iter_mut();
        for (cq, standing) in cqs.filter(|(_, it)| *it == Standing::Out) {
            *standing = Standing::Nominated;
            cq.qps.lock().push(this);
            cq.call_poller();
        }
        if !connection.is_armed {
            self.is_settled = is_ready;
        } else if !self.arm() {
            self.await_arming();
            self.set_alarm(Instant::now());
        }
    }

    /// Follows a receive that a message was waiting for. A program that has fallen behind a stream posts
    /// one for each completion that it takes. Filling each at once would keep it as far behind, at
    /// twice the cost; so they are left to the poll that follows the last of those completions.
    #[cold]
    #[inline(never)]
    pub(super) fn feed_unless_polled_soon(&mut self) {
        let cq = self.work.queues.config.receive_cq.as_ref();
        let is_behind = cq.is_some_and(|cq| cq.buffer.has_entries());
        match open(&mut self.connection).filter(|it| it.is_polled_for_receives()) {
            Some(connection) if is_behind && !self.work.is_receive_awaited => {
                self.work.is_starved = false;
                connection.watch.set_due(true);
            }
            _ => self.feed(),
        }
    }

    /// Says whether the link is now armed, or gone.
    fn arm(&mut self) -> bool {
        let Some(connection) = open(&mut self.connection) else {
            return true;
        };
        let (registered, poller) = (&mut connection.registered, &self.reactor.poller);
        let outcome = (registered.link.arm(&mut self.work.view(None))).and_then(|arming| {
            let Arming::Armed(due) = arming else {
                return Ok(false);
            };
            if let Some(due) = due {
                poller.set_alarm(registered.token, due);
            }
            registered.update(poller).map(|()| true)
        });
        self.work.release_receives();
        match outcome {
            Ok(is_armed) => {
                connection.is_armed |= is_armed;
                self.is_settled = false;
                self.close_if_drained() || is_armed
            }
            Err(end) => {
                self.close(end, false);
                true
            }
        }
    }

    /// Leaves the link polled, until the next thread that is about to sleep arms it.
    pub(super) fn await_arming(&mut self) {
        let this = self.this();
        let Some(connection) = open(&mut self.connection) else {
            return;
        };
        connection.start_polling();
        if !connection.is_in_a_poll_set() && !connection.awaits_arming {
            connection.awaits_arming = true;
            self.reactor.unarmed.lock().push_back(this.erased());
            self.reactor.tick_soon();
        }
    }

    /// For a QP that has been taken from `Reactor::unarmed`. If it is busy, it works and goes back.
    pub fn arm_or_work(&mut self) {
        let Some(connection) = open(&mut self.connection) else {
            return;
        };
        if std::mem::take(&mut connection.awaits_arming)
            && !connection.is_in_a_poll_set()
            && !self.arm()
        {
            self.progress_unpolled();
            self.await_arming();
        }
    }
}

/// As a member of its CQs' poll sets.
impl SoftQp {
    /// Answers a nomination. Gives the entry for the CQ's poll set, if that `has_room`.
    pub fn join(&mut self, cq: &Arc<Nominations>, has_room: bool) -> Option<Member> {
        self.is_settled = false;
        let (qp, connection) = (self.this(), self.connection.as_mut()?);
        let standing = connection.standing(cq)?;
        if *standing != Standing::Nominated {
            return None;
        }
        if !has_room {
            *standing = Standing::Out;
            return None;
        }
        *standing = Standing::Polled;
        connection.start_polling();
        // If this fails, so will the next try, when it can be reported.
        let _ = connection.registered.update(&self.reactor.poller);
        Some(Member {
            watch: connection.watch.clone(),
            qp,
            token: connection.open_token,
            socket: connection.registered.link.socket().as_raw_fd(),
            is_local: connection.is_local,
        })
    }

    pub fn leave(&mut self, cq: &Arc<Nominations>) {
        self.is_settled = false;
        let Some(connection) = open(&mut self.connection) else {
            return;
        };
        if let Some(standing) = connection.standing(cq) {
            *standing = Standing::Out;
        }
        if !connection.is_in_a_poll_set() && !self.arm() {
            self.await_arming();
        }
    }

    /// Gives the time when the link last moved.
    pub fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        self.progress_unpolled();
        self.drive(None, |link, qp| link.run_timers(qp, now).map(|()| false));
        self.close_if_drained();
        self.is_settled = false;
        let connection = open(&mut self.connection)?;
        connection.watch.set_due(true);
        let last_moved = *connection.last_moved.get_or_insert(now);
        if let Err(end) = connection.registered.update(&self.reactor.poller) {
            self.close(end, false);
        }
        Some(last_moved)
    }
}

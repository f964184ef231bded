//! An open connection: both directions, and their timers.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::burst::Burst;
use super::inflow::Inflow;
use super::note::Note;
use super::outbox::Outbox;
use super::receiver::Receiver;
use super::sender::{BATCH, Sender};
use super::startup::Terms;
use super::watchdog::{Verdict, Watchdog};
use super::wire::Wire;
use crate::os::poller::Interest;
use crate::transport::Outflow;
use crate::transport::soft::glance::{Glance, QuickPort};
use crate::transport::soft::link::{COMPLETE, End, Flow, Rest};
use crate::transport::soft::memory::{Gather, Source};
use crate::transport::soft::port::Port;
use crate::transport::work::{Work, WorkFlags};

/// How long requests that are held up stay on the wire, where they cost no copy.
const PATIENCE: Duration = Duration::from_millis(5);
/// How often a peer that has filled the backlog is checked for having hung up.
const FULL_PATIENCE: Duration = Duration::from_millis(250);
/// How long the messages of a peer that has gone wait for each receive.
pub const LAST_CALL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Stream {
    sender: Sender,
    receiver: Receiver,
    burst: Burst,
    inflow: Inflow,
    watchdog: Watchdog,
    /// Since when nothing has been read, and how much had been consumed then.
    held_up: Option<(Instant, u64)>,
}

impl Stream {
    pub fn new(terms: Terms, max_payload: usize, timeout: Duration) -> Self {
        Self {
            sender: Sender::new(terms, max_payload),
            receiver: Receiver::new(terms.has_crc),
            burst: Burst::default(),
            inflow: Inflow::default(),
            watchdog: Watchdog::new(timeout),
            held_up: None,
        }
    }

    /// Writes the caller's sign that it is ready.
    pub fn begin(&mut self, wire: &mut impl Wire) {
        self.sender.outbox.flush(wire);
    }

    pub fn interest(&self) -> Interest {
        let mut interest = Interest::empty();
        interest.set(Interest::READ, self.receiver.is_reading());
        interest.set(Interest::WRITE, self.sender.wants_room());
        interest
    }

    pub fn is_settled(&self) -> bool {
        self.sender.is_settled()
    }

    #[inline]
    pub fn send_at_once(
        &mut self,
        wire: &mut impl Wire,
        work: &Work,
        payload: Gather<'_>,
        port: &mut Port<'_>,
        clock: impl Fn() -> Instant,
    ) -> Option<u64> {
        self.inflow.restart(self.receiver.consumed());
        if !self.sender.put_small(work, payload) {
            return None;
        }
        let outbox = &mut self.sender.outbox;
        if !self.burst.should_hold(&clock) || outbox.pending() >= BATCH {
            outbox.flush(wire);
            port.acknowledge(outbox.written());
            self.burst.wrote(&clock);
        }
        Some(outbox.position())
    }

    /// `send_at_once`, when no completion can follow from the write: the send is suppressed, and
    /// every request before it is complete.
    #[inline(always)]
    pub fn send_quickly(
        &mut self,
        wire: &mut impl Wire,
        flags: WorkFlags,
        payload: Source<'_>,
        clock: impl Fn() -> Instant,
    ) -> Option<NonZeroU64> {
        let sender = &mut self.sender;
        let is_alone = sender.outbox.pending() == 0 && sender.awaited.is_empty();
        if !(flags.contains(WorkFlags::SUPPRESS)
            && is_alone
            && sender.put_small(&Work::default(), payload.into()))
        {
            return None;
        }
        if !self.burst.should_hold(&clock) {
            sender.outbox.flush(wire);
            self.burst.wrote(&clock);
        }
        self.inflow.restart(self.receiver.consumed());
        match sender.outbox.pending() {
            0 => Some(COMPLETE),
            _ => NonZeroU64::new(sender.outbox.position()),
        }
    }

    #[inline(always)]
    pub fn glance(
        &mut self,
        wire: &mut impl Wire,
        port: &mut QuickPort<'_>,
        clock: impl Fn() -> Instant,
    ) -> Glance {
        // In a pause, no `progress` would follow to deal with what we read and leave.
        if self.sender.has_own_work() || port.has_work_for_link() || self.inflow.is_paused(clock) {
            return Glance::Undecided;
        }
        self.burst.end();
        self.receiver.glance(wire, port, &mut self.sender)
    }

    pub fn transmit(&mut self, wire: &mut impl Wire, port: &mut Port<'_>) -> Flow<()> {
        self.inflow.restart(self.receiver.consumed());
        if !self.sender.wants_room() {
            self.burst.end();
            self.sender.pump(wire, port)?;
        }
        Ok(())
    }

    #[inline]
    pub fn progress(&mut self, wire: &mut impl Wire, port: &mut Port<'_>) -> Flow<bool> {
        self.burst.end();
        let received = self.receiver.pump(wire, port, &mut self.sender)?;
        Ok(self.sender.pump(wire, port)? || received)
    }

    /// `progress`, for a caller who will be back at once.
    #[inline]
    pub fn poll(
        &mut self,
        wire: &mut impl Wire,
        port: &mut Port<'_>,
        clock: impl Fn() -> Instant,
    ) -> Flow<bool> {
        if self.inflow.is_paused(&clock) {
            return Ok(false);
        }
        let moved = self.progress(wire, port)?;
        if !moved && self.receiver.awaits_rest() && !self.sender.wants_room() {
            self.inflow.ran_dry(self.receiver.consumed(), clock);
        }
        Ok(moved)
    }

    pub fn outflow(&mut self, wire: &mut impl Wire, port: &mut Port<'_>) -> Flow<Outflow> {
        self.progress(wire, port)?;
        Ok(if !port.has_unsent() && !port.has_sent() {
            Outflow::Done
        } else if self.receiver.is_parting() {
            Outflow::Stalled
        } else {
            Outflow::Moving
        })
    }

    /// Runs the timers, and says when they are next due.
    pub fn inspect(
        &mut self,
        wire: &mut impl Wire,
        port: &mut Port<'_>,
        clock: impl Fn() -> Instant,
    ) -> Flow<Option<Instant>> {
        self.sender.check_wire(wire)?;
        let held_up = self.inspect_held_up(wire, &clock)?;
        let is_owed = !self.receiver.is_parting()
            && (self.sender.awaits_peer()
                || self.sender.wants_room()
                || self.receiver.awaits_rest());
        if self.receiver.take_heard() | self.sender.outbox.take_unblocked() || !is_owed {
            self.watchdog.reset();
        }
        if is_owed {
            match self.watchdog.check(clock(), || wire.unacknowledged()) {
                Verdict::Fine => {}
                Verdict::Quiet => {
                    self.sender.tell(Note::Ping);
                    self.sender.pump(wire, port)?;
                }
                Verdict::Dead => {
                    self.sender.shut();
                    return Err(End::broken(
                        "the peer made no progress for UDAPL_TCP_TIMEOUT",
                    ));
                }
            }
        }
        let timers = [held_up, self.watchdog.due(), self.burst.due()];
        Ok(timers.into_iter().flatten().min())
    }

    fn inspect_held_up(
        &mut self,
        wire: &impl Wire,
        clock: impl Fn() -> Instant,
    ) -> Flow<Option<Instant>> {
        let receiver = &mut self.receiver;
        if receiver.is_reading() {
            self.held_up = None;
            return Ok(None);
        }
        let now = clock();
        self.held_up
            .take_if(|(_, consumed)| *consumed != receiver.consumed());
        let (since, _) = self.held_up.get_or_insert((now, receiver.consumed()));
        let patience = match (receiver.is_parting(), receiver.is_full()) {
            (true, _) => LAST_CALL,
            (false, true) => FULL_PATIENCE,
            (false, false) => PATIENCE,
        };
        if now >= *since + patience {
            if receiver.is_parting() {
                let count = receiver.undelivered().count();
                return Err(End::broken(format!(
                    "the peer has gone, and no receive was posted for {count} of its messages"
                )));
            }
            receiver.lose_patience(wire);
            *since = now;
        }
        let due = *since + patience;
        Ok(Some(receiver.time_lag(now).map_or(due, |lag| lag.min(due))))
    }

    pub fn rest(
        &mut self,
        wire: &mut impl Wire,
        port: &mut Port<'_>,
        clock: impl Fn() -> Instant,
    ) -> Flow<Rest> {
        let due = self.inspect(wire, port, clock)?;
        if self.receiver.can_go_on(port, &self.sender) {
            return Ok(Rest::Busy);
        }
        self.receiver.trim();
        self.sender.outbox.trim();
        Ok(Rest::Asleep(due))
    }

    /// Gives what is left to write. Held messages get a last chance to complete.
    pub fn close(
        &mut self,
        wire: &mut impl Wire,
        port: Option<&mut Port<'_>>,
        end: Option<&End>,
    ) -> Outbox {
        let mut outbox = self.sender.close(end);
        outbox.flush(wire);
        if let (Some(port), None) = (port, end) {
            port.acknowledge(outbox.written());
        }
        outbox
    }
}

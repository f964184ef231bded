//! Taking events from an EVD: dequeue and wait.

use std::time::Duration;

use super::{Evd, Waiter};
use crate::error::{Detail, Error, Result};
use crate::objects::adapter::{Locked, State};
use crate::objects::counters::EvdCounter;
use crate::objects::event::Event;
use crate::objects::progress::{self, Awaited};
use crate::objects::{Handle, HandleKind, Objects};
use crate::transport::id::QueueId;
use crate::transport::open::{Polled, Shortcuts};
use crate::transport::work::Operation;

/// Takes the event of a dequeue or a wait, under the IA's lock.
pub trait Receiver: Copy {
    /// An `Event::Success`, which is the hot path.
    fn take_success(self, ep: Handle, cookie: u64, length: u32, operation: Operation);
    fn take(self, event: Event);
}

/// What a dequeue or a wait found.
#[derive(Clone, Copy, Debug)]
pub enum Found {
    Event,
    /// The reference's return code has no error class here when `is_bare`, and programs compare it.
    Nothing {
        is_bare: bool,
    },
}

impl Evd {
    #[inline(always)]
    fn pop_success(&mut self, receiver: impl Receiver) -> bool {
        let Some(&Event::Success {
            ep,
            cookie,
            length,
            operation,
        }) = self.events.front()
        else {
            return false;
        };
        self.events.pop_front();
        receiver.take_success(ep, cookie, length, operation);
        true
    }
}

impl Objects {
    #[inline(never)]
    fn pop_event(&mut self, id: QueueId, receiver: impl Receiver) {
        let Some(mut event) = self.evds[id].events.pop_front() else {
            return;
        };
        if let Event::Connection {
            ep,
            private_data,
            private_data_length,
            ..
        } = &mut event
        {
            // Looked up only now, since the EP may have been freed while the event was queued.
            *private_data = self.private_data_of(*ep, private_data_length);
        }
        receiver.take(event);
    }

    fn private_data_of(&mut self, ep: Handle, length: &mut u32) -> usize {
        let id = self
            .issuer
            .find(ep, HandleKind::Ep)
            .filter(|_| *length != 0);
        match id.and_then(|id| self.endpoints[id].private_data.as_mut()) {
            Some(data) => data.pointer() as usize,
            None => {
                *length = 0;
                0
            }
        }
    }
}

#[cold]
fn has_waiter() -> Error {
    Error::state(Detail::EvdWaiter, "another thread is waiting on the EVD")
}

#[cold]
fn is_unwaitable() -> Error {
    Error::state(Detail::EvdUnwaitable, "the EVD has been made unwaitable")
}

#[inline(always)]
pub fn dequeue(handle: Handle, receiver: impl Receiver) -> Result<Found> {
    let Some((mut locked, id)) = handle.lock_quickly(HandleKind::Evd) else {
        return lock_and_dequeue(handle, receiver);
    };
    let ia = &mut *locked;
    let mut needs_poll = true;
    if let Some(evd) = ia
        .objects
        .evds
        .get_mut(id)
        .filter(|evd| evd.waiter.is_none())
    {
        if evd.pop_success(receiver) {
            evd.counters.count(EvdCounter::DequeueFound);
            return Ok(Found::Event);
        }
        if evd.events.is_empty() && !evd.is_observed {
            let polled = ia.transport.poll_quickly(id);
            if ia.transport.is_software() && !matches!(polled, Polled::Undecided) {
                let moved = !matches!(polled, Polled::Nothing);
                ia.objects
                    .progress
                    .count_poll(ia.objects.issuer.adapter, moved);
            }
            match polled {
                Polled::Success {
                    endpoint,
                    cookie,
                    operation,
                    length,
                } => {
                    let ep = &mut ia.objects.endpoints[endpoint];
                    if operation == Operation::Receive {
                        ep.counters.count(Operation::Receive, length);
                    }
                    evd.counters.count(EvdCounter::DequeueFound);
                    evd.counters.count(EvdCounter::DequeuePoll);
                    receiver.take_success(ep.handle.get(), cookie, length, operation);
                    return Ok(Found::Event);
                }
                Polled::Nothing | Polled::Moved => needs_poll = false,
                Polled::Undecided => {}
            }
        }
    }
    dequeue_locked(locked, id, receiver, needs_poll)
}

#[inline(never)]
fn lock_and_dequeue(handle: Handle, receiver: impl Receiver) -> Result<Found> {
    let (ia, id) = handle.lock(HandleKind::Evd)?;
    dequeue_locked(ia, id, receiver, true)
}

#[inline(always)]
fn dequeue_locked(
    mut ia: Locked,
    id: QueueId,
    receiver: impl Receiver,
    needs_poll: bool,
) -> Result<Found> {
    let mut evd = &mut ia.objects.evds[id];
    if evd.waiter.is_some() {
        return Err(has_waiter());
    }
    if evd.events.is_empty() {
        evd.counters.count(EvdCounter::DequeuePoll);
        let queue = evd.queue;
        if needs_poll {
            ia.poll(queue);
        }
        evd = &mut ia.objects.evds[id];
        if evd.events.is_empty() {
            evd.counters.count(EvdCounter::DequeueNotFound);
            let is_bare = queue.is_some();
            ia.leave_empty_handed();
            return Ok(Found::Nothing { is_bare });
        }
    }
    evd.counters.count(EvdCounter::DequeueFound);
    if !evd.pop_success(receiver) {
        ia.objects.pop_event(id, receiver);
    }
    Ok(Found::Event)
}

struct EvdWait(QueueId);

impl Awaited for EvdWait {
    #[inline(always)]
    fn is_ready(&self, objects: &Objects) -> bool {
        objects.evds[self.0]
            .waiter
            .is_none_or(|waiter| waiter.is_satisfied || waiter.is_turned_out)
    }

    #[inline(always)]
    fn next_queue(&mut self, objects: &Objects) -> Option<QueueId> {
        objects.evds[self.0].queue
    }

    fn before_sleep(&mut self, state: &mut State) {
        state.objects.evds[self.0]
            .counters
            .count(EvdCounter::WaitBlocked);
        state.set_watch(self.0, true);
    }
}

/// Waits until `threshold` events are queued, and takes the first. Also gives how many are left.
#[inline(always)]
pub fn wait(
    handle: Handle,
    timeout: Option<Duration>,
    threshold: u32,
    receiver: impl Receiver,
) -> Result<(Found, u32)> {
    let (mut ia, id) = handle.lock(HandleKind::Evd)?;
    let evd = &mut ia.objects.evds[id];
    if threshold != 1 || !evd.is_waitable || evd.waiter.is_some() {
        check_wait(evd, threshold)?;
    }
    evd.counters.count(EvdCounter::Wait);
    let is_met = |evd: &Evd| evd.events.len() >= threshold as usize;
    if !is_met(evd) {
        // Set before polling, so that what this wait takes does not trigger the CNO too.
        evd.waiter = Some(Waiter {
            threshold,
            is_satisfied: false,
            is_turned_out: false,
        });
        evd.is_observed = true;
        let queue = evd.queue;
        ia.poll(queue);
        if timeout == Some(Duration::ZERO) {
            ia.collect(id);
        } else if let evd = &ia.objects.evds[id]
            && !is_met(evd)
        {
            let parking = evd.parking.clone();
            ia = progress::wait(ia, &parking, timeout, &mut EvdWait(id))?;
        }
        let evd = &mut ia.objects.evds[id];
        let waiter = evd.waiter.take();
        evd.update_observed();
        if evd.is_watched != evd.needs_watching() {
            ia.update_watch(id);
        }
        if waiter.is_some_and(|waiter| waiter.is_turned_out) {
            return Err(is_unwaitable());
        }
    }
    let evd = &mut ia.objects.evds[id];
    let left = evd.events.len() as u32;
    if is_met(evd) {
        if !evd.pop_success(receiver) {
            ia.objects.pop_event(id, receiver);
        }
        return Ok((Found::Event, left - 1));
    }
    let is_bare = evd.queue.is_some() && evd.cno.is_none();
    ia.leave_empty_handed();
    Ok((Found::Nothing { is_bare }, left))
}

#[inline(never)]
fn check_wait(evd: &Evd, threshold: u32) -> Result<()> {
    if threshold == 0 || threshold > evd.length {
        let cause = format!(
            "the threshold is {}, and must be from 1 to {}",
            threshold.cast_signed(),
            evd.length
        );
        return Err(Error::argument(3, cause));
    }
    if !evd.is_waitable {
        return Err(is_unwaitable());
    }
    if evd.waiter.is_some() {
        return Err(has_waiter());
    }
    let cause = "the threshold must be 1 while an endpoint with quiet completions feeds the EVD";
    match (evd.unsignalled_users, evd.solicited_users) {
        (0, 0) => Ok(()),
        (0, _) => Err(Error::state(Detail::EvdConfigSolicited, cause)),
        _ => Err(Error::state(Detail::EvdConfigNotify, cause)),
    }
}

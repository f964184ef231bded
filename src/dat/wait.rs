//! Taking events: a dequeue from an EVD, and the waits on an EVD and on a CNO.

use std::time::Duration;

use super::handle::{Handle, ia_has_failed};
pub use super::objects::Receiver;
use super::objects::{Adapter, Cno, Evd, Waiter};
use crate::error::{Detail, Error, Kind, Result};
use crate::os::pool::{Guard, Ref};
use crate::progress::{self, Awaited, Driver};
use crate::transport::POLLS_PER_IDLING;
use crate::transport::events::Taker;

/// After this many empty polls a caller services the device, and yields. `Cq::idle` may ask for that sooner.
const POLLS_PER_SERVICE: u32 = 1024;
/// A CNO's waiter polls this many of its EVDs between two looks at the clock and the CNO.
const EVDS_PER_POLL: usize = 4;

/// What a dequeue or a wait found.
#[derive(Clone, Copy, Debug)]
pub enum Found {
    /// The receiver has been given it.
    Event,
    /// dapl's return code has no error class here when `is_bare`, and programs compare it.
    Nothing { is_bare: bool },
    /// A signal has ended the wait.
    Interrupted { is_bare: bool },
}

/// Lets go of an EVD after a poll that found nothing for the caller. Says whether that has dispatched
/// events, which may be for this EVD.
#[inline(always)]
fn leave_empty_handed(mut evd: Guard<Evd>) -> bool {
    #[inline(never)]
    fn keep_house(mut evd: Guard<Evd>) -> bool {
        let is_in_the_way = evd.empty_polls.is_multiple_of(POLLS_PER_IDLING) && evd.idle();
        let is_due = evd.empty_polls.is_multiple_of(POLLS_PER_SERVICE);
        let yields = is_due || is_in_the_way || evd.is_wanted();
        if !(yields || evd.events.is_pending()) {
            return false;
        }
        let shared = evd.shared.clone();
        drop(evd);
        match is_due {
            true => shared.adapter.service(),
            false => shared.adapter.dispatch_events(),
        }
        if yields {
            // With more processes than cores, the one that we wait for may need this core.
            std::thread::yield_now();
        }
        true
    }
    evd.empty_polls = evd.empty_polls.wrapping_add(1);
    if evd.empty_polls.is_multiple_of(POLLS_PER_IDLING) || evd.events.is_pending() {
        return keep_house(evd);
    }
    evd.unlock();
    false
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
    let mut evd = Evd::lock(handle)?;
    if evd.waiter.is_some() {
        return Err(has_waiter());
    }
    if evd.has_events() {
        evd.counters.found_queued += 1;
    } else {
        evd.poll();
        if !evd.has_events() {
            evd.counters.not_found += 1;
            let is_bare = evd.cq.is_some();
            evd.poll_proxy();
            if leave_empty_handed(evd) && look_again(handle, receiver) {
                return Ok(Found::Event);
            }
            return Ok(Found::Nothing { is_bare });
        }
        evd.counters.found_by_poll += 1;
    }
    evd.pop(receiver);
    evd.unlock();
    Ok(Found::Event)
}

/// So that a dequeue finds the event that an earlier call of the program's has caused.
#[cold]
#[inline(never)]
fn look_again(handle: Handle, receiver: impl Receiver) -> bool {
    Evd::find(handle).is_some_and(|mut evd| {
        let is_found = evd.waiter.is_none() && evd.pop(receiver);
        evd.counters.not_found -= u64::from(is_found);
        evd.counters.found_by_poll += u64::from(is_found);
        is_found
    })
}

#[cold]
fn has_gone(adapter: &Adapter) -> Error {
    if adapter.has_failed() && adapter.ia.ia().is_some() {
        return ia_has_failed();
    }
    let cause = "the object was freed, or its IA closed, during the wait";
    Error::new(Kind::Abort, Detail::None, cause)
}

/// The EVD or the CNO that a thread waits on.
struct Watched<'a, T: 'static> {
    object: Ref<T>,
    adapter: &'a Adapter,
    /// Kept from the poll that ends the wait, so that no other thread takes what that has found.
    guard: Option<Guard<T>>,
}

impl<'a, T: Send> Watched<'a, T> {
    #[inline(always)]
    fn new(object: Ref<T>, adapter: &'a Adapter) -> Self {
        Self {
            object,
            adapter,
            guard: None,
        }
    }

    #[inline(always)]
    fn lock(&mut self) -> Result<Guard<T>> {
        (self.guard.take().or_else(|| self.object.lock())).ok_or_else(|| has_gone(self.adapter))
    }
}

impl Awaited for Watched<'_, Evd> {
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        let has_ended = |waiter: Waiter| waiter.is_satisfied || waiter.is_turned_out;
        let is_over = |evd: &Evd| evd.waiter.is_none_or(has_ended);
        let mut evd = self.lock()?;
        if !is_over(&evd) {
            evd.poll();
            if !is_over(&evd) {
                leave_empty_handed(evd);
                return Ok(false);
            }
        }
        self.guard = Some(evd);
        Ok(true)
    }

    fn unlock(&mut self) {
        self.guard = None;
    }

    fn arm(&mut self) -> Result<()> {
        let mut evd = self.lock()?;
        evd.counters.waits_blocked += 1;
        evd.waiter.iter_mut().for_each(|it| it.may_sleep = true);
        evd.review();
        Ok(())
    }
}

/// Waits until `threshold` events are queued, and takes the first. Also gives how many are left.
#[inline(always)]
pub fn on_evd(
    handle: Handle,
    timeout: Option<Duration>,
    threshold: u32,
    receiver: impl Receiver,
) -> Result<(Found, u32)> {
    let mut evd = Evd::lock(handle)?;
    if threshold != 1 || !evd.is_waitable || evd.waiter.is_some() {
        check_wait(&evd, threshold)?;
    }
    evd.counters.waits += 1;
    evd.take_buffered();
    let is_met = |evd: &Evd| evd.count() >= threshold as usize;
    let mut is_interrupted = false;
    if !is_met(&evd) {
        // Set before polling, so that what this wait takes does not trigger the CNO too.
        evd.waiter = Some(Waiter {
            threshold,
            ..Waiter::default()
        });
        evd.review();
        evd.poll();
        if !is_met(&evd) {
            let shared = evd.shared.clone();
            let adapter = &*shared.adapter;
            let mut awaited = Watched::new(evd.downgrade(), adapter);
            leave_empty_handed(evd);
            let times = (adapter.spin, timeout);
            is_interrupted = progress::wait(adapter, &shared.parking, times, &mut awaited)?;
            evd = awaited.lock()?;
            if !is_met(&evd) {
                evd.collect();
            }
        }
        let waiter = evd.waiter.take();
        evd.review();
        if waiter.is_some_and(|waiter| waiter.is_turned_out) {
            return Err(is_unwaitable());
        }
    }
    let left = evd.count() as u32;
    if is_met(&evd) {
        evd.pop(receiver);
        return Ok((Found::Event, left - 1));
    }
    let is_bare = evd.cq.is_some() && evd.cno.is_none();
    match is_interrupted {
        true => Ok((Found::Interrupted { is_bare }, left)),
        false => Ok((Found::Nothing { is_bare }, left)),
    }
}

#[inline(never)]
fn check_wait(evd: &Evd, threshold: u32) -> Result<()> {
    if threshold == 0 || threshold > evd.length {
        let (threshold, length) = (threshold.cast_signed(), evd.length);
        let cause = format!("the threshold is {threshold}, and must be from 1 to {length}");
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Woken {
    Triggered(Handle),
    TimedOut,
    /// By a signal.
    Interrupted,
    /// The CNO lost its last EVD, or the IA closed: success with a null EVD.
    Deserted,
}

struct CnoWait<'a> {
    desertions: u64,
    /// A CNO's EVDs are always armed. While the waiter spins, their events need wake no other thread.
    taker: Option<Taker<'a>>,
    cno: Watched<'a, Cno>,
}

impl Awaited for CnoWait<'_> {
    fn poll(&mut self) -> Result<bool> {
        if self.cno.adapter.events.is_pending() {
            self.cno.adapter.dispatch_events();
        }
        for polled in 0.. {
            let mut cno = self.cno.lock()?;
            if !cno.triggered.is_empty() || cno.desertions != self.desertions {
                self.cno.guard = Some(cno);
                return Ok(true);
            }
            if polled >= cno.evds.len().min(EVDS_PER_POLL) {
                break;
            }
            cno.turn = (cno.turn + 1) % cno.evds.len();
            let evd = cno.evds[cno.turn];
            drop(cno);
            if let Some(mut evd) = Evd::find(evd) {
                evd.poll();
                leave_empty_handed(evd);
            }
        }
        Ok(false)
    }

    fn unlock(&mut self) {
        self.cno.guard = None;
    }

    fn arm(&mut self) -> Result<()> {
        self.taker = None;
        Ok(())
    }
}

pub fn on_cno(handle: Handle, timeout: Option<Duration>) -> Result<Woken> {
    let mut cno = Cno::lock(handle)?;
    if !cno.triggered.is_empty() {
        return Ok(cno.take_trigger().map_or(Woken::TimedOut, Woken::Triggered));
    }
    cno.waiters += 1;
    let (shared, parking, desertions) = (cno.adapter.clone(), cno.parking.clone(), cno.desertions);
    let (adapter, taker) = (&*shared, Some(shared.events.promise_to_take()));
    let mut awaited = CnoWait {
        desertions,
        taker,
        cno: Watched::new(cno.downgrade(), adapter),
    };
    drop(cno);
    let mut wait = || {
        let is_interrupted = !awaited.poll()?
            && progress::wait(adapter, &parking, (adapter.spin, timeout), &mut awaited)?;
        Result::Ok((awaited.cno.lock()?, is_interrupted))
    };
    let (mut cno, is_interrupted) = match wait() {
        Err(error) if error.kind() == Kind::Abort => return Ok(Woken::Deserted),
        outcome => outcome?,
    };
    let is_deserted = cno.desertions != desertions;
    cno.waiters -= u32::from(!is_deserted);
    Ok(match cno.take_trigger() {
        Some(evd) => Woken::Triggered(evd),
        None if is_deserted => Woken::Deserted,
        None if is_interrupted => Woken::Interrupted,
        None => Woken::TimedOut,
    })
}

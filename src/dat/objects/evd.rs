//! An EVD's state: its events in order, and who is told of new ones.

use std::collections::VecDeque;
use std::mem::replace;
use std::sync::{Arc, Weak};

use super::{Adapter, Cno};
use crate::dat::event::{Event, PrivateData};
use crate::dat::handle::{Handle, HandleKind};
use crate::error::Result;
use crate::os::pool::{Guard, Ref, pooled};
use crate::progress::Parking;
use crate::transport::completions::{CqBuffer, CqSettings, Polled};
use crate::transport::events::EventChannel;
use crate::transport::work::Completion;
use crate::transport::{AsyncEvent, Cq, CqProxy};

bitflags::bitflags! {
    /// The values are those of `DAT_EVD_FLAGS`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Streams: u32 {
        const SOFTWARE = 0x001;
        const CR = 0x010;
        const DTO = 0x020;
        const CONNECTION = 0x040;
        const RMR_BIND = 0x080;
        const ASYNC = 0x100;
    }
}

/// Takes the event of a dequeue or a wait, under the EVD's lock.
pub trait Receiver: Copy {
    /// Its context is the handle of the EP, or for a bind of the RMR.
    fn take_completion(self, evd: Handle, completion: &Completion);
    fn take(self, evd: Handle, event: Event);
}

pub struct Evd {
    pub handle: Handle,
    polled: Polled,
    /// The events that are no completions.
    others: VecDeque<Queued>,
    /// How many completions come before the last of those.
    completions_ahead: usize,
    pub cq: Option<Box<dyn Cq>>,
    /// With no CQ, the receive CQ of its latest connection. Intel MPI spins on memory and on this EVD.
    pub proxy: Option<Box<dyn CqProxy>>,
    /// What the program asked for. The queue grows past it rather than lose an event.
    pub length: u32,
    /// More completions than this need more than queueing: 0 with a waiter, a CNO, a clock or other events.
    unremarkable: usize,
    pub waiter: Option<Waiter>,
    pub cno: Option<Ref<Cno>>,
    pub is_enabled: bool,
    pub is_waitable: bool,
    pub has_timestamps: bool,
    pub has_overflowed: bool,
    settings: CqSettings,
    /// How many of the EPs that feed it may complete quietly, for each of the two reasons.
    pub unsignalled_users: u32,
    pub solicited_users: u32,
    /// Polls in a row that found nothing.
    pub empty_polls: u32,
    pub counters: EvdCounters,
    pub events: Arc<EventChannel>,
    pub shared: Arc<Shared>,
}

pooled!(Evd, is_biased: true);

/// What a thread needs after it has let go of the EVD's lock. Each EVD has its own, so that threads
/// do not share a reference count.
#[repr(align(128))]
pub struct Shared {
    pub parking: Arc<Parking>,
    pub adapter: Arc<Adapter>,
}

struct Queued {
    /// Those between the event before and this one.
    completions_before: usize,
    event: Event,
    /// That of a connection event, which goes with its EP.
    private_data: Weak<PrivateData>,
}

#[derive(Clone, Copy, Default)]
pub struct Waiter {
    pub threshold: u32,
    pub is_satisfied: bool,
    /// The EVD was made unwaitable, if only for a moment.
    pub is_turned_out: bool,
    pub may_sleep: bool,
}

#[derive(Default)]
pub struct EvdCounters {
    pub waits: u64,
    pub waits_blocked: u64,
    /// Dequeues, by their outcome.
    pub found_queued: u64,
    pub found_by_poll: u64,
    pub not_found: u64,
}

impl Evd {
    pub fn new(handle: Handle, length: u32, has_cq: bool, adapter: &Arc<Adapter>) -> Result<Self> {
        let buffer = CqBuffer::new(handle.context(), &adapter.events);
        let cq = has_cq.then(|| adapter.device.create_cq(&buffer));
        let mut evd = Self {
            handle,
            cq: cq.transpose()?,
            proxy: None,
            polled: Polled::new(buffer),
            others: VecDeque::new(),
            completions_ahead: 0,
            length,
            unremarkable: 0,
            waiter: None,
            cno: None,
            is_enabled: true,
            is_waitable: true,
            has_timestamps: false,
            has_overflowed: false,
            settings: CqSettings::default(),
            unsignalled_users: 0,
            solicited_users: 0,
            empty_polls: 0,
            counters: EvdCounters::default(),
            events: adapter.events.clone(),
            shared: Arc::new(Shared {
                parking: Arc::default(),
                adapter: adapter.clone(),
            }),
        };
        evd.review();
        Ok(evd)
    }

    #[inline(always)]
    pub fn find(handle: Handle) -> Option<Guard<Self>> {
        handle.object()?.of()?.lock()
    }

    #[inline(always)]
    pub fn lock(handle: Handle) -> Result<Guard<Self>> {
        Self::find(handle).ok_or_else(|| handle.refuse(HandleKind::Evd))
    }

    pub fn buffer(&self) -> &Arc<CqBuffer> {
        self.polled.buffer()
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.polled.completions.len() + self.others.len()
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.polled.completions.is_empty() || !self.others.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.count() >= self.length as usize
    }

    pub fn completions(&self) -> impl Iterator<Item = &Completion> {
        self.polled.completions.iter()
    }

    /// The connection requests that it holds.
    pub fn requests(&self) -> Vec<Handle> {
        let request = |queued: &Queued| match queued.event {
            Event::Request { cr, .. } => Some(cr),
            _ => None,
        };
        self.others.iter().filter_map(request).collect()
    }

    /// Follows a change of the waiter, the CNO, the length or the clock.
    #[inline(always)]
    pub fn review(&mut self) {
        let is_observed = self.waiter.is_some() || self.cno.is_some() || self.has_timestamps;
        let is_plain = !is_observed && self.others.is_empty();
        self.unremarkable = if is_plain { self.length as usize } else { 0 };
        let settings = CqSettings {
            is_armed: (self.cno.is_some() && self.is_enabled)
                || self.waiter.is_some_and(|it| it.may_sleep),
            length: self.length,
            has_timestamps: self.has_timestamps,
        };
        if settings != self.settings {
            self.configure_cq(settings);
        }
    }

    #[inline(never)]
    fn configure_cq(&mut self, settings: CqSettings) {
        let was_armed = replace(&mut self.settings, settings).is_armed;
        self.polled.buffer().configure(settings);
        if let Some(cq) = self.cq.as_mut().filter(|_| was_armed != settings.is_armed) {
            cq.arm(settings.is_armed);
        }
        if settings.is_armed {
            self.collect();
        }
    }

    #[inline(always)]
    fn take_in(&mut self, fetch: impl FnOnce(&mut dyn Cq, &mut Polled) -> bool) {
        let before = self.polled.completions.len();
        if let Some(cq) = &mut self.cq
            && fetch(&mut **cq, &mut self.polled)
        {
            self.empty_polls = 0;
            if self.polled.completions.len() > self.unremarkable {
                self.note_completions(before);
            }
        }
    }

    /// Takes in what the CQ can give at once.
    #[inline(always)]
    pub fn poll(&mut self) {
        self.take_in(|cq, polled| cq.poll(polled));
    }

    /// For a dequeue that has found nothing.
    #[inline(always)]
    pub fn poll_proxy(&mut self) {
        if self
            .proxy
            .as_mut()
            .is_some_and(|cq| cq.poll(&mut self.polled))
        {
            self.empty_polls = 0;
        }
    }

    /// See `Cq::idle`.
    pub fn idle(&mut self) -> bool {
        match (&mut self.cq, &mut self.proxy) {
            (Some(cq), _) => cq.idle(),
            (_, proxy) => proxy.as_mut().is_some_and(|cq| cq.idle()),
        }
    }

    /// Takes in what has been put into the CQ's buffer.
    #[inline(always)]
    pub fn take_buffered(&mut self) {
        self.take_in(|_, polled| polled.take_buffered() != 0);
    }

    /// Takes in all that has completed so far.
    pub fn collect(&mut self) {
        self.cq.iter_mut().for_each(|cq| cq.drain());
        self.take_buffered();
    }

    #[inline(never)]
    fn note_completions(&mut self, first_new: usize) {
        let (mut place, mut is_news) = (first_new, false);
        while let Some(completion) = self.polled.completions.get_mut(place) {
            if self.has_timestamps {
                completion.stamp();
            }
            is_news |= !completion.quiet;
            place += 1;
        }
        self.check_overflow();
        if is_news {
            self.notify();
        }
    }

    fn check_overflow(&mut self) {
        let (evd, length) = (self.handle, self.length);
        if self.count() > length as usize && !replace(&mut self.has_overflowed, true) {
            log::info!("EVD {evd:?} holds more than its {length} events, and has grown");
            let overflow = AsyncEvent::CqOverflow(evd.context());
            self.events.push_async(overflow);
        }
    }

    /// Tells the waiter, or else the CNO, that the EVD has an event worth waking for.
    pub fn notify(&mut self) {
        let count = self.count();
        if let Some(waiter) = &mut self.waiter {
            if count >= waiter.threshold as usize && !replace(&mut waiter.is_satisfied, true) {
                self.wake_waiter();
            }
        } else if self.is_enabled
            && count != 0
            && let Some(mut cno) = self.cno.and_then(Ref::lock)
        {
            cno.trigger(self.handle);
        }
    }

    pub fn wake_waiter(&self) {
        if self.waiter.is_some_and(|it| it.may_sleep) {
            self.shared.adapter.progress.wake(&self.shared.parking);
        }
    }

    /// Queues an event behind all that has completed so far.
    pub fn post(&mut self, event: Event, private_data: Weak<PrivateData>) {
        self.collect();
        let completions = self.polled.completions.len();
        let completions_before = completions - replace(&mut self.completions_ahead, completions);
        self.others.push_back(Queued {
            completions_before,
            event,
            private_data,
        });
        self.review();
        self.check_overflow();
        self.notify();
    }

    /// Hands over the oldest event, if there is one.
    #[inline(always)]
    pub fn pop(&mut self, receiver: impl Receiver) -> bool {
        if !self.others.is_empty() && self.pop_other(receiver) {
            return true;
        }
        let take = |it: &mut Completion| receiver.take_completion(self.handle, it);
        self.polled.completions.pop_front_with(take).is_some()
    }

    /// Says `false` if a completion is next.
    #[cold]
    #[inline(never)]
    fn pop_other(&mut self, receiver: impl Receiver) -> bool {
        if let before @ 1.. = &mut self.others[0].completions_before {
            *before -= 1;
            self.completions_ahead -= 1;
            return false;
        }
        let Some(mut queued) = self.others.pop_front() else {
            return false;
        };
        if let Event::Connection { private_data, .. } | Event::Resolution { private_data, .. } =
            &mut queued.event
            && queued.private_data.strong_count() == 0
        {
            *private_data = (0, 0);
        }
        receiver.take(self.handle, queued.event);
        self.review();
        true
    }
}

impl Drop for Evd {
    /// The waiter then finds that it has gone.
    fn drop(&mut self) {
        self.wake_waiter();
    }
}

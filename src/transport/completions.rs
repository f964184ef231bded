//! Where a completion goes: straight to the thread that polls its CQ, or else into the CQ's buffer.
//!
//! A QP's work also completes while its other CQ is polled, during a post, on the progress thread,
//! and in a flush. So every CQ has a buffer in memory, which grows rather than lose an entry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::events::{CqEvent, EventChannel};
use super::fifo::Fifo;
use super::work::Completion;
use crate::os::lock::Lock;

/// Its lock is taken under a QP's.
pub struct CqBuffer {
    /// A QP's lock orders this for its own completions, which is all the order that is promised.
    has_entries: AtomicBool,
    state: Lock<State>,
    pub context: u64,
    events: Arc<EventChannel>,
}

#[derive(Default)]
struct State {
    entries: Fifo<Completion>,
    settings: CqSettings,
    /// An event has been sent for these entries.
    is_announced: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CqSettings {
    /// Whether to send a `CqEvent` for any entry. There is one for more than `length` anyway.
    pub is_armed: bool,
    pub length: u32,
    pub has_timestamps: bool,
}

/// The caller's array, which a poll of one CQ appends to.
pub struct Polled {
    pub completions: Fifo<Completion>,
    buffer: Arc<CqBuffer>,
}

impl CqBuffer {
    pub fn new(context: u64, events: &Arc<EventChannel>) -> Arc<Self> {
        Arc::new(Self {
            has_entries: AtomicBool::new(false),
            state: Lock::biased(State::default()),
            context,
            events: events.clone(),
        })
    }

    /// After arming, the caller drains the CQ for what came before.
    pub fn configure(&self, settings: CqSettings) {
        self.state.lock().settings = settings;
    }

    #[inline(always)]
    pub fn has_entries(&self) -> bool {
        self.has_entries.load(Relaxed)
    }

    pub fn is_armed(&self) -> bool {
        self.state.lock().settings.is_armed
    }

    pub fn entries(&self) -> usize {
        match self.has_entries() {
            true => self.state.lock().entries.len(),
            false => 0,
        }
    }

    /// Call this under the lock of the completion's QP.
    #[inline(always)]
    pub fn deliver(self: &Arc<Self>, completion: Completion, polled: Option<&mut Polled>) {
        match self.direct_route(polled) {
            Some(polled) => polled.completions.push_back(completion),
            None => self.extend([completion.spilled()]),
        }
    }

    /// The caller's array, if it is this CQ's and a completion put there would overtake none.
    #[inline(always)]
    pub fn direct_route<'a>(
        self: &Arc<Self>,
        polled: Option<&'a mut Polled>,
    ) -> Option<&'a mut Polled> {
        polled.filter(|it| Arc::ptr_eq(&it.buffer, self) && !self.has_entries())
    }

    #[inline(never)]
    pub fn extend(&self, completions: impl IntoIterator<Item = Completion>) {
        let state = &mut *self.state.lock();
        for mut completion in completions {
            if state.settings.has_timestamps {
                completion.stamp();
            }
            state.entries.push_back(completion);
        }
        self.has_entries.store(true, Relaxed);
        let has_overflowed = state.entries.len() > state.settings.length as usize;
        let is_news = state.settings.is_armed || has_overflowed;
        if is_news && !std::mem::replace(&mut state.is_announced, true) {
            self.announce(false);
        }
    }

    pub fn announce(&self, is_solicited: bool) {
        let cq = self.context;
        self.events.push_cq_event(CqEvent { cq, is_solicited });
    }
}

impl Polled {
    pub fn new(buffer: Arc<CqBuffer>) -> Self {
        Self {
            completions: Fifo::default(),
            buffer,
        }
    }

    pub fn buffer(&self) -> &Arc<CqBuffer> {
        &self.buffer
    }

    #[inline(always)]
    pub fn has_buffered(&self) -> bool {
        self.buffer.has_entries()
    }

    /// Takes what is in the buffer, and says how much that was.
    #[inline(always)]
    pub fn take_buffered(&mut self) -> usize {
        match self.has_buffered() {
            true => self.take_entries(),
            false => 0,
        }
    }

    #[inline(never)]
    fn take_entries(&mut self) -> usize {
        let state = &mut *self.buffer.state.lock();
        let count = state.entries.len();
        while let Some(completion) = state.entries.pop_front() {
            self.completions.push_back(completion);
        }
        state.is_announced = false;
        self.buffer.has_entries.store(false, Relaxed);
        count
    }
}

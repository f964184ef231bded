//! A CQ whose poll moves the bytes of its busy QPs.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use super::pace::{BRISK_POLLS, Pace, TICK};
use super::poll_set::{PollSet, PollSets};
use super::qp::Nominations;
use crate::os::clock::monotonic_nanoseconds;
use crate::os::thread::{defer_cancellation, this_thread};
use crate::transport::completions::Polled;
use crate::transport::work_queues::Opaque;
use crate::transport::{Cq, CqProxy};

/// About how often a polling thread looks whether the tick is near, in nanoseconds.
const LOOK_PERIOD: u64 = TICK.as_nanos() as u64 / 10;
const MOST_POLLS_PER_LOOK: u32 = 4096;

#[derive(Clone)]
pub struct SoftCq {
    set: Arc<PollSet>,
    nominations: Arc<Nominations>,
    sets: Arc<PollSets>,
    pace: Pace,
    polls_until_look: u32,
    /// What that was last set to, and when.
    last_look: (u32, u64),
}

impl SoftCq {
    pub fn new(sets: &Arc<PollSets>) -> Self {
        let set = PollSet::new();
        Self {
            nominations: set.nominations.clone(),
            set,
            sets: sets.clone(),
            pace: Pace::new(Instant::now()),
            polls_until_look: 1,
            last_look: (1, 0),
        }
    }

    /// A poll takes from nanoseconds to microseconds, so the count between two looks adapts.
    fn look_for_tick(&mut self) {
        let ((polls, then), now) = (self.last_look, monotonic_nanoseconds());
        self.polls_until_look = match now - then < LOOK_PERIOD {
            true => (polls + polls / 2 + 1).min(MOST_POLLS_PER_LOOK),
            false => polls.div_ceil(2),
        };
        self.last_look = (self.polls_until_look, now);
        self.sets.tick_if_near(now);
    }

    /// There are nominees, or timers to run, or another thread polled last.
    fn catch_up(&mut self, completions: usize) {
        if self.nominations.poller.load(Relaxed) != this_thread() {
            self.nominations.poller.store(this_thread(), Relaxed);
        }
        self.nominations.up_to_date.swap(this_thread(), SeqCst);
        if self.set.are_timers_due() {
            let _deferred = defer_cancellation();
            self.sets.run_own_timers();
        }
        if self.nominations.qps.lock().is_empty() {
            return;
        }
        let counts = (self.set.polls.load(Relaxed), completions);
        if self
            .pace
            .is_brisk(counts, self.set.was_abandoned(), Instant::now)
        {
            let _deferred = defer_cancellation();
            self.sets.admit_nominees(&self.set);
        } else {
            self.nominations.call_poller();
        }
    }

    #[inline(never)]
    fn poll_after_news(&mut self, into: &mut Polled) -> bool {
        if self.polls_until_look == 0 {
            self.look_for_tick();
        }
        let buffered = into.take_buffered();
        if self.nominations.up_to_date.load(Relaxed) != this_thread() {
            self.catch_up(buffered);
        }
        // Now and then it sweeps all the same, in case the buffer is never empty.
        let sweeps = buffered == 0 || self.set.polls.load(Relaxed).is_multiple_of(BRISK_POLLS);
        (sweeps && self.set.sweep(Some(into))) || buffered != 0
    }
}

impl CqProxy for SoftCq {
    /// It leaves a CQ to any other thread that polls it.
    fn poll(&mut self, into: &mut Polled) -> bool {
        [0, this_thread()].contains(&self.nominations.poller.load(Relaxed)) && Cq::poll(self, into)
    }

    fn idle(&mut self) -> bool {
        Cq::idle(self)
    }
}

impl Cq for SoftCq {
    fn share(&self) -> Opaque {
        self.nominations.clone()
    }

    fn poll(&mut self, into: &mut Polled) -> bool {
        (self.set.polls).store(self.set.polls.load(Relaxed).wrapping_add(1), Relaxed);
        self.polls_until_look -= 1;
        if self.polls_until_look == 0
            || into.has_buffered()
            || self.nominations.up_to_date.load(Relaxed) != this_thread()
        {
            return self.poll_after_news(into);
        }
        self.set.sweep(Some(into))
    }

    /// The peers of this thread's other CQs may be waiting for it.
    fn idle(&mut self) -> bool {
        let own = self.sets.own();
        for other in own.iter().filter(|it| !Arc::ptr_eq(it, &self.set)) {
            other.sweep(None);
        }
        self.set.has_local_socket()
    }

    fn proxy(&self) -> Option<Box<dyn CqProxy>> {
        Some(Box::new(self.clone()))
    }

    /// Software delivers each completion as it happens, whether or not anyone polls.
    fn drain(&mut self) {}

    fn arm(&mut self, _: bool) {}

    fn use_device_clock(&mut self, _: bool) -> bool {
        false
    }
}

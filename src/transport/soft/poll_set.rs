//! The QPs that a poll of one CQ drives, and the tick that arms them when the polling stops.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::pace::BRISK_POLLS;
use super::qp::{Member, Nominations};
use super::reactor::Reactor;
use super::replies::Replies;
use super::sockets::Sockets;
use super::watch::Watch;
use crate::os::lock::{Guard, Lock};
use crate::os::thread::{defer_cancellation, this_thread};
use crate::transport::completions::Polled;

const MAX_MEMBERS: usize = 64;
/// A QP leaves a set once the others have moved for this long without it.
const STALE_AFTER: Duration = Duration::from_millis(2);

#[derive(Default)]
#[repr(align(128))]
pub struct PollSet {
    members: Lock<Members>,
    /// Counted by the CQ's owner, and read by the tick.
    pub polls: AtomicU32,
    has_members: AtomicBool,
    has_local_socket: AtomicBool,
    /// Set by the tick, for the polling thread: it is time to run the timers, and this set is not
    /// among those that it polls briskly.
    are_timers_due: AtomicBool,
    is_neglected: AtomicBool,
    /// The tick has found it unpolled since it last took in nominees.
    was_abandoned: AtomicBool,
    pub nominations: Arc<Nominations>,
}

#[derive(Default)]
struct Members {
    list: Vec<Member>,
    /// Where the last sweep stopped. The place after the last member stands for the sockets.
    place: usize,
    /// The watch of each place, twice over, so that a sweep need not wrap.
    watches: Vec<Arc<Watch>>,
    /// Those that members also wait on.
    sockets: Sockets,
    /// A nominee has found no room.
    is_crowded: bool,
    replies: Arc<Replies>,
}

impl Members {
    /// The first place after `place` that may have work, of the next `count`, and how many are left.
    #[inline(always)]
    fn next_due(&self, place: usize, count: usize) -> Option<(usize, usize)> {
        let next = self.watches.get(place + 1..)?.get(..count)?;
        let passed = 1 + next.iter().position(|watch| watch.is_due())?;
        let due = place + passed;
        let wrapped = due.checked_sub(self.places()).unwrap_or(due);
        Some((wrapped, count - passed))
    }

    #[inline(always)]
    fn places(&self) -> usize {
        self.watches.len() / 2
    }

    /// Stops at the first member that moves, since its completion is probably awaited.
    #[inline(always)]
    fn drive_from(&mut self, due: (usize, usize), mut polled: Option<&mut Polled>) -> bool {
        let (place, left) = due;
        let last = std::mem::replace(&mut self.place, place);
        let has_moved = match place < self.list.len() {
            true => self.drive(place, polled.as_deref_mut()),
            false => self.sweep_sockets(polled.as_deref_mut()),
        };
        has_moved || self.drive_others(last, left, polled)
    }

    /// `last` is where the sweep before this one stopped, and the next begins if nothing moves.
    #[inline(never)]
    fn drive_others(&mut self, last: usize, left: usize, polled: Option<&mut Polled>) -> bool {
        let place = std::mem::replace(&mut self.place, last);
        let due = self.next_due(place, left);
        due.is_some_and(|due| self.drive_from(due, polled))
    }

    /// A member whose connection has gone leaves the list, which counts as a move.
    #[inline(always)]
    fn drive(&mut self, place: usize, polled: Option<&mut Polled>) -> bool {
        let member = &self.list[place];
        let (qp, token) = (member.qp, member.token);
        if member.watch.awaits_message() {
            self.replies.expect(place);
        }
        if let Some(mut qp) = qp.lock()
            && qp.has(token)
        {
            let has_moved = qp.progress(polled);
            qp.unlock();
            return has_moved;
        }
        self.retain(move |member| member.token != token);
        true
    }

    #[inline(never)]
    fn sweep_sockets(&mut self, mut polled: Option<&mut Polled>) -> bool {
        let (count, mut has_moved) = (self.list.len(), false);
        for (index, place) in self.sockets.candidates() {
            // One that is due has its own turn in the sweep.
            if !self.list[place].watch.is_due() && self.drive(place, polled.as_deref_mut()) {
                // If a member has left, the places have changed.
                if self.list.len() != count {
                    return true;
                }
                self.sockets.note_move(index);
                has_moved = true;
            }
        }
        has_moved
    }

    #[cold]
    fn retain(&mut self, stays: impl FnMut(&Member) -> bool) {
        self.list.retain(stays);
        self.sockets = Sockets::default();
        for (place, member) in self.list.iter().enumerate() {
            if member.watch.includes_socket {
                self.sockets.add(place, member.socket);
            }
        }
        self.watches = self.list.iter().map(|it| it.watch.clone()).collect();
        // A new watch is due, and the sockets' stays so.
        let for_sockets = (!self.sockets.is_empty()).then(Watch::on_socket);
        self.watches.extend(for_sockets);
        self.watches.extend_from_within(..);
        self.place = self.place.min(self.places().saturating_sub(1));
    }
}

impl PollSet {
    pub fn new() -> Arc<Self> {
        let (members, nominations) = (Members::default(), Nominations::default());
        let replies = nominations.replies.clone();
        Arc::new(Self {
            members: Lock::biased(Members { replies, ..members }),
            nominations: Arc::new(nominations),
            ..Self::default()
        })
    }

    #[inline(always)]
    pub fn sweep(&self, polled: Option<&mut Polled>) -> bool {
        /// Apart, so that a sweep that finds nothing saves no registers.
        #[inline(never)]
        fn drive(
            mut members: Guard<'_, Members>,
            due: (usize, usize),
            polled: Option<&mut Polled>,
        ) -> bool {
            members.drive_from(due, polled)
        }
        let members = self.members.lock();
        if let Some(latest) = members.watches.get(members.place) {
            latest.prefetch_payload();
        }
        match members.next_due(members.place, members.places()) {
            Some(due) => drive(members, due, polled),
            None => false,
        }
    }

    fn poller(&self) -> usize {
        self.nominations.poller.load(Relaxed)
    }

    pub fn was_abandoned(&self) -> bool {
        self.was_abandoned.load(Relaxed)
    }

    fn has_members(&self) -> bool {
        self.has_members.load(Relaxed)
    }

    /// Whether each sweep enters the kernel to hear from a peer on this host.
    pub fn has_local_socket(&self) -> bool {
        self.has_local_socket.load(Relaxed)
    }

    pub fn are_timers_due(&self) -> bool {
        self.are_timers_due.load(Relaxed)
    }

    fn change_members(&self, change: impl FnOnce(&mut Members)) {
        let mut members = self.members.lock();
        change(&mut members);
        self.has_members.store(!members.list.is_empty(), Relaxed);
        let is_local_socket = |it: &Member| it.watch.includes_socket && it.is_local;
        (self.has_local_socket).store(members.list.iter().any(is_local_socket), Relaxed);
    }

    /// Takes in the nominees, the latest first.
    fn admit(&self) {
        self.was_abandoned.store(false, Relaxed);
        self.change_members(|members| {
            let nominees = std::mem::take(&mut *self.nominations.qps.lock());
            for mut qp in nominees.into_iter().rev().filter_map(|qp| qp.lock()) {
                let has_room = members.list.len() < MAX_MEMBERS;
                members.is_crowded |= !has_room;
                members.list.extend(qp.join(&self.nominations, has_room));
            }
            members.retain(|_| true);
        });
    }

    fn dismiss(&self, member: &Member) {
        if let Some(mut qp) = member.lock() {
            qp.leave(&self.nominations);
        }
    }

    pub fn dismiss_all(&self) {
        self.change_members(|members| {
            members.list.iter().for_each(|member| self.dismiss(member));
            members.retain(|_| false);
        });
    }

    /// Runs the members' timers, and dismisses the stale ones.
    fn run_timers(&self, now: Instant) {
        self.are_timers_due.store(false, Relaxed);
        if self.is_neglected.swap(false, Relaxed) {
            return self.dismiss_all();
        }
        self.change_members(|members| {
            let run = |member: &Member| member.lock()?.run_timers(now);
            let times: SmallVec<[_; MAX_MEMBERS]> = members.list.iter().map(run).collect();
            let crowded = std::mem::take(&mut members.is_crowded).then_some(now);
            let latest = times.iter().copied().max().flatten().max(crowded);
            let is_fresh =
                |time: &Option<Instant>| time.is_some_and(|it| Some(it + STALE_AFTER) >= latest);
            if !times.iter().all(is_fresh) {
                let mut times = times.iter();
                members.retain(|member| {
                    let stays = times.next().is_some_and(is_fresh);
                    if !stays {
                        self.dismiss(member);
                    }
                    stays
                });
            }
        });
    }
}

/// The sets of one device that have members, each with its count of polls at the last tick.
pub struct PollSets {
    active: Lock<Vec<(Arc<PollSet>, u32)>>,
    reactor: Arc<Reactor>,
}

impl PollSets {
    pub fn new(reactor: &Arc<Reactor>) -> Self {
        Self {
            active: Lock::default(),
            reactor: reactor.clone(),
        }
    }

    pub fn admit_nominees(&self, set: &Arc<PollSet>) {
        set.admit();
        let mut active = self.active.lock();
        if !active.iter().any(|(it, _)| Arc::ptr_eq(it, set)) {
            // The next tick may come at once, and the thread has just been found brisk.
            let counted = set.polls.load(Relaxed).wrapping_sub(BRISK_POLLS);
            active.push((set.clone(), counted));
        }
        self.reactor.keep_ticking();
    }

    /// Those that this thread polled last.
    pub fn own(&self) -> SmallVec<[Arc<PollSet>; 8]> {
        let active = self.active.lock();
        let sets = active.iter().map(|(set, _)| set);
        let own = sets.filter(|set| set.poller() == this_thread() && set.has_members());
        own.cloned().collect()
    }

    pub fn run_own_timers(&self) {
        for set in &self.own() {
            set.run_timers(Instant::now());
        }
    }

    /// For a polling thread. `now` is from `monotonic_nanoseconds`.
    pub fn tick_if_near(&self, now: u64) {
        if (self.reactor).take_tick(now, || self.active.lock().is_empty()) {
            let _deferred = defer_cancellation();
            self.tick();
            self.reactor.hand_over_unarmed();
        }
    }

    /// A thread that still polls is asked to look after its own sets, so that their locks stay biased.
    pub fn tick(&self) {
        let mut paces = SmallVec::<[_; 8]>::new();
        self.active.lock().retain_mut(|(set, counted)| {
            let polls = set.polls.load(Relaxed);
            let gained = polls.wrapping_sub(std::mem::replace(counted, polls));
            paces.push((set.clone(), set.poller(), gained));
            set.has_members()
        });
        for (set, poller, gained) in &paces {
            if !set.has_members() {
                continue;
            }
            let same_thread = paces.iter().filter(|(_, other, _)| other == poller);
            let polls: u64 = same_thread.map(|(.., gained)| u64::from(*gained)).sum();
            if polls < BRISK_POLLS.into() {
                set.was_abandoned.store(true, Relaxed);
                set.dismiss_all();
                continue;
            }
            set.is_neglected.store(*gained == 0, Relaxed);
            set.are_timers_due.store(true, Relaxed);
            set.nominations.call_poller();
            self.reactor.keep_ticking();
        }
    }
}

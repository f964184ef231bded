//! A mutex that can cost no atomic instruction for as long as one thread keeps using it.
//!
//! Taking and releasing a mutex is a third of the cost of a small message. So a *biased* lock makes
//! a thread that has taken it many times in a row its *favourite*, which from then on only sets a
//! flag. Any other thread takes the mutex, revokes the bias, and waits for that flag to clear. The
//! fence that the favourite leaves out is made up for by the other's `membarrier`, which has the
//! kernel run one on every core of the process.
//!
//! The mutex underneath is the standard library's, because `parking_lot`'s calls the program's
//! `calloc` the first time that a thread has to wait.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use rustix::thread::MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
use rustix::thread::membarrier;

use super::clock::monotonic_nanoseconds;
use super::thread::{defer_cancellation, this_thread};

/// A revocation costs microseconds, so it must be rare beside the turns that earn the bias.
const TURNS_FOR_BIAS: u32 = 1024;
/// It is as rare if the process has had none for a while, and then a few turns will do.
const TURNS_WHEN_CALM: u32 = 8;
const CALM_AFTER_NANOSECONDS: u64 = 10_000_000;
/// About what a sleeping thread needs to start running on a free core.
const WAKING_TIME: Duration = Duration::from_micros(100);
/// A debugger may be holding the thread that waits.
const LONGEST_STEP_ASIDE: Duration = Duration::from_millis(100);
/// Threads beyond this many just use the mutex.
const MAX_SEATS: usize = 64;

static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);
static LAST_REVOCATION: AtomicU64 = AtomicU64::new(0);

/// Lets locks be biased. This is quick only while the process has a single thread.
pub fn enable_bias() {
    if !HAS_MEMBARRIER.load(Relaxed) && membarrier(RegisterPrivateExpedited).is_ok() {
        HAS_MEMBARRIER.store(true, Relaxed);
    }
}

/// One thread's flag for one lock: the thread's id, or `INSIDE`. A former favourite may set its flag
/// once more before it notices, so a seat is never shared, and lives as long as the lock.
#[repr(align(64))]
struct Seat(AtomicUsize);

const INSIDE: usize = 1;
/// The favourite when there is none.
static NOBODY: Seat = Seat(AtomicUsize::new(0));

struct History {
    is_biased: bool,
    last_thread: usize,
    turns: u32,
    seats: Vec<(usize, Arc<Seat>)>,
}

/// A thread that takes it twice waits for ever. A panic does not poison it.
#[repr(C)]
pub struct Lock<T> {
    /// `NOBODY`, or one of the seats. Changed only under the mutex.
    favourite: AtomicPtr<Seat>,
    value: UnsafeCell<T>,
    waiting: AtomicU32,
    waits_ended: AtomicU32,
    mutex: Mutex<History>,
    /// The mutex's guard, kept here so that ours fits in two registers.
    held: UnsafeCell<Option<ManuallyDrop<MutexGuard<'static, History>>>>,
}

// SAFETY: `value` is reached only through a guard, and there is one guard at a time. `held` is
// touched only by the thread that holds the mutex, and is not dropped with the lock.
unsafe impl<T: Send> Sync for Lock<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Send for Lock<T> {}

/// Says how the lock was taken: by this seat or, if it is null, by the mutex. It stays on its thread.
#[derive(Clone, Copy)]
pub(super) struct Hold(*const Seat);

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    hold: Hold,
    borrows: PhantomData<&'a mut T>,
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the hold is this guard's.
        unsafe { self.lock.release(self.hold) };
    }
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Lock<T> {
    /// An ordinary mutex.
    pub const fn new(value: T) -> Self {
        Self::with_bias(value, false)
    }

    /// For the data path.
    pub const fn biased(value: T) -> Self {
        Self::with_bias(value, true)
    }

    pub const fn with_bias(value: T, is_biased: bool) -> Self {
        Self {
            favourite: AtomicPtr::new(std::ptr::from_ref(&NOBODY).cast_mut()),
            value: UnsafeCell::new(value),
            waiting: AtomicU32::new(0),
            waits_ended: AtomicU32::new(0),
            mutex: Mutex::new(History {
                is_biased,
                last_thread: 0,
                turns: 0,
                seats: Vec::new(),
            }),
            held: UnsafeCell::new(None),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.guard(self.acquire())
    }

    /// Gives up after `time`, also if it is this thread that holds the lock.
    pub fn lock_within(&self, time: Duration) -> Option<Guard<'_, T>> {
        let wait = || self.wait_until(Some(Instant::now() + time));
        Some(self.guard(self.take_seat().or_else(wait)?))
    }

    /// Whether a thread is waiting for the lock, so that one that polls should let it in.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// Returns once a thread that is waiting has had its turn. One that has been woken may have to
    /// wait for a core, and the mutex would meanwhile go to whoever asks.
    pub fn step_aside(&self) {
        if !self.is_wanted() {
            return;
        }
        let _deferred = defer_cancellation();
        let (waits_ended, since) = (self.waits_ended.load(Relaxed), Instant::now());
        while self.is_wanted() && self.waits_ended.load(Relaxed) == waits_ended {
            match since.elapsed() {
                waited if waited < WAKING_TIME => std::thread::yield_now(),
                waited if waited < LONGEST_STEP_ASIDE => std::thread::sleep(waited / 4),
                _ => return,
            }
        }
    }

    #[inline(always)]
    fn guard(&self, hold: Hold) -> Guard<'_, T> {
        Guard {
            lock: self,
            hold,
            borrows: PhantomData,
        }
    }

    /// With `value` and `release`, for a guard of another type.
    #[inline(always)]
    pub(super) fn acquire(&self) -> Hold {
        self.take_seat().unwrap_or_else(|| self.wait_for_ever())
    }

    #[inline(always)]
    pub(super) fn value(&self) -> *mut T {
        self.value.get()
    }

    /// # Safety
    /// This lock gave the hold, which has not been released since.
    #[inline(always)]
    pub(super) unsafe fn release(&self, hold: Hold) {
        // SAFETY: a seat lives as long as its lock. Without one, this thread holds the mutex.
        unsafe {
            match hold.0.as_ref() {
                Some(seat) => seat.0.store(this_thread(), Release),
                None => self.unlock_mutex(),
            }
        }
    }

    /// It cannot unwind, and its ABI tells the callers so.
    ///
    /// # Safety
    /// This thread holds the mutex.
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn unlock_mutex(&self) {
        // SAFETY: the caller's promise. The cell is left alone from the moment the mutex is free.
        let held = unsafe { (*self.held.get()).take() };
        drop(held.map(ManuallyDrop::into_inner));
    }

    #[inline(always)]
    fn favourite(&self) -> &Seat {
        // SAFETY: see the field. Seats are freed only with the lock.
        unsafe { self.favourite.load(Acquire).as_ref().unwrap_unchecked() }
    }

    fn set_favourite(&self, seat: *const Seat) {
        self.favourite.store(seat.cast_mut(), SeqCst);
    }

    #[inline(always)]
    fn take_seat(&self) -> Option<Hold> {
        let (seat, thread) = (self.favourite(), this_thread());
        if seat.0.load(Relaxed) == thread {
            seat.0.store(INSIDE, Relaxed);
            // With the other's membarrier, either it sees our flag or we see that the bias is revoked.
            compiler_fence(SeqCst);
            if std::ptr::eq(self.favourite(), seat) {
                return Some(Hold(seat));
            }
            super::seldom();
            seat.0.store(thread, Release);
        }
        super::seldom();
        None
    }

    #[cold]
    #[inline(never)]
    fn wait_for_ever(&self) -> Hold {
        self.wait_until(None).expect("there is no deadline")
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Option<Hold> {
        let lock_mutex = || self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        let mut history = match (self.try_mutex(), deadline) {
            (Some(history), _) => history,
            (None, None) => self.queue(lock_mutex),
            (None, Some(_)) => self.queue(|| retry_until(deadline, || self.try_mutex()))?,
        };
        let favourite = self.favourite();
        if !std::ptr::eq(favourite, &NOBODY) && !self.queue(|| self.revoke(favourite, deadline)) {
            self.set_favourite(favourite);
            return None;
        }
        let Some(seat) = history.count_turn() else {
            // SAFETY: we hold the mutex, and its guard is used only by `release`, which borrows the lock.
            unsafe {
                let history: MutexGuard<'static, History> = std::mem::transmute(history);
                *self.held.get() = Some(ManuallyDrop::new(history));
            }
            return Some(Hold(std::ptr::null()));
        };
        // Inside before it is the favourite, so that this thread cannot enter a second time.
        seat.0.store(INSIDE, Relaxed);
        self.set_favourite(Arc::as_ptr(seat));
        Some(Hold(Arc::as_ptr(seat)))
    }

    fn try_mutex(&self) -> Option<MutexGuard<'_, History>> {
        match self.mutex.try_lock() {
            Ok(history) => Some(history),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[cold]
    fn queue<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.waiting.fetch_add(1, Relaxed);
        let outcome = wait();
        self.waits_ended.fetch_add(1, Relaxed);
        self.waiting.fetch_sub(1, Relaxed);
        outcome
    }

    /// Says whether the favourite has left by the deadline.
    fn revoke(&self, favourite: &Seat, deadline: Option<Instant>) -> bool {
        self.set_favourite(&NOBODY);
        LAST_REVOCATION.store(monotonic_nanoseconds(), Relaxed);
        if membarrier(PrivateExpedited).is_err() {
            // The program has since forbidden the call. Every core takes an interrupt, which is a
            // fence too, well within this time; and no lock will be biased again.
            HAS_MEMBARRIER.store(false, Relaxed);
            let _deferred = defer_cancellation();
            std::thread::sleep(Duration::from_millis(50));
        }
        let has_left = || (favourite.0.load(Acquire) != INSIDE).then_some(());
        retry_until(deadline, has_left).is_some()
    }
}

/// Waits for a holder that will not signal.
fn retry_until<R>(deadline: Option<Instant>, attempt: impl Fn() -> Option<R>) -> Option<R> {
    const SPINS: u32 = 64;
    let mut attempts = 0u32;
    loop {
        if let Some(outcome) = attempt() {
            return Some(outcome);
        }
        attempts = attempts.saturating_add(1);
        if attempts <= SPINS {
            std::hint::spin_loop();
        } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return None;
        } else {
            // The holder may need this core. A yield would hand it over for a whole time slice.
            let _deferred = defer_cancellation();
            std::thread::sleep(Duration::from_micros((attempts - SPINS).min(500).into()));
        }
    }
}

impl History {
    /// Gives this thread's seat if it has earned the bias.
    #[inline]
    fn count_turn(&mut self) -> Option<&Arc<Seat>> {
        let thread = this_thread();
        if std::mem::replace(&mut self.last_thread, thread) != thread {
            self.turns = 0;
        }
        self.turns = self.turns.saturating_add(1);
        let is_checked = self.turns >= TURNS_FOR_BIAS
            || (self.turns >= TURNS_WHEN_CALM && self.turns.is_power_of_two());
        (self.is_biased && is_checked).then(|| self.earned_seat(thread))?
    }

    #[cold]
    fn earned_seat(&mut self, thread: usize) -> Option<&Arc<Seat>> {
        let has_earned = self.turns >= TURNS_FOR_BIAS
            || monotonic_nanoseconds() >= LAST_REVOCATION.load(Relaxed) + CALM_AFTER_NANOSECONDS;
        if !has_earned || !HAS_MEMBARRIER.load(Relaxed) {
            return None;
        }
        if self.seats.len() < MAX_SEATS && self.seats.iter().all(|(it, _)| *it != thread) {
            (self.seats).push((thread, Arc::new(Seat(AtomicUsize::new(thread)))));
        }
        let (_, seat) = self.seats.iter().find(|(it, _)| *it == thread)?;
        Some(seat)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
#[path = "../../tests/unit/os/lock.rs"]
mod tests;

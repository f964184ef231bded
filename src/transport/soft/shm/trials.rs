//! Which way long payloads go: into the bulk area through the cache or past it, or by a split copy.
//!
//! Each is at least twice as fast as the others somewhere. That depends on whether the cores share a
//! cache, and on what the kernel pays to pin a page. Threads move, and a virtual machine's topology
//! says nothing. So now and then the sender tries each way, and the copies are timed.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::atomics::AtomicU32;

/// A slot's flags: the payload is one of a trial, and it has bypassed the cache.
pub const TIMED: u8 = 64;
pub const UNCACHED: u8 = 128;

/// Below this, the fence that follows such stores costs more than they can save.
pub const SHORTEST_UNCACHED: usize = 4096;
/// In payloads. A split copy counts as one for each `PIECE_UNIT` bytes.
const PERIOD: u32 = 256;
const PIECE_UNIT: usize = 64 << 10;
/// The payloads of a trial, by their places in its period. The receiver has half a period to time them.
const CACHED_AT: u32 = PERIOD / 2;
const UNCACHED_AT: u32 = CACHED_AT + 1;
/// No split copy follows these places, so that two payloads warm the area and two are timed.
const CHUNKS_ONLY: Range<u32> = CACHED_AT - 3..UNCACHED_AT;
/// While split copies lose, so many are tried in one period of so many. Each is in a message of its own,
/// so that a buffer that is reused is met again.
const TRIAL_PIECES: u32 = 3;
const PERIODS_PER_SPLIT_TRIAL: u32 = 4;
const TRIAL_PIECE_BYTES: usize = 256 << 10;

/// In nanoseconds for each 4 KiB.
fn rate_since(started: Instant, length: usize) -> u32 {
    let time = started.elapsed().as_nanos() * 4096 / length.max(1) as u128;
    time.try_into().unwrap_or(u32::MAX)
}

/// One side's latest rate for a cached and for an uncached payload. The peer's are only a hint.
#[derive(Debug, Default)]
#[repr(C)]
pub struct CopyTimes([AtomicU32; 2]);

impl CopyTimes {
    /// Runs the copy of a slot's payload, into the area or out of it.
    #[inline(always)]
    pub fn time(&self, flags: u8, length: usize, copy: impl FnOnce()) {
        let started = (flags & TIMED != 0).then(Instant::now);
        copy();
        if let Some(started) = started {
            self.record(flags, rate_since(started, length));
        }
    }

    fn record(&self, flags: u8, time: u32) {
        self.0[usize::from(flags & UNCACHED != 0)].store(time, Relaxed);
    }
}

/// A way must win twice in a row, since any copy may be interrupted.
#[derive(Debug, Default)]
struct Verdict {
    latest: bool,
    holds: bool,
}

impl Verdict {
    fn record(&mut self, outcome: bool) {
        if std::mem::replace(&mut self.latest, outcome) == outcome {
            self.holds = outcome;
        }
    }
}

/// The sender's choice for one lane.
#[derive(Debug, Default)]
pub struct Trials {
    pub times: CopyTimes,
    /// That of our half of this period's last split copy. 0 if the peer copied both: we were away, or
    /// shared its core, and then a split copy is best.
    split_time: Option<u32>,
    place: u32,
    periods: u32,
    pieces_to_try: u32,
    bypasses: Verdict,
    avoids_splitting: Verdict,
}

impl Trials {
    #[inline(always)]
    pub fn bypasses(&self) -> bool {
        self.bypasses.holds
    }

    /// The flags for the next long payload.
    #[inline(always)]
    pub fn next_flags(&mut self, theirs: &CopyTimes) -> u8 {
        self.place += 1;
        match self.place {
            CACHED_AT => return TIMED,
            UNCACHED_AT => return TIMED | UNCACHED,
            PERIOD => self.judge(theirs),
            _ => {}
        }
        u8::from(self.bypasses()) * UNCACHED
    }

    /// How much may go by a split copy next.
    pub fn most_to_split(&self) -> usize {
        match (self.avoids_splitting.holds, self.pieces_to_try) {
            _ if CHUNKS_ONLY.contains(&self.place) => 0,
            (false, _) => usize::MAX,
            (true, 0) => 0,
            (true, _) => TRIAL_PIECE_BYTES,
        }
    }

    /// A split copy begins.
    pub fn count_piece(&mut self, length: usize, theirs: &CopyTimes) {
        self.pieces_to_try = self.pieces_to_try.saturating_sub(1);
        let next_stop = match self.place < CHUNKS_ONLY.start {
            true => CHUNKS_ONLY.start,
            false => PERIOD,
        };
        self.place = next_stop.min(self.place + (length / PIECE_UNIT) as u32);
        if self.place == PERIOD {
            self.judge(theirs);
        }
        self.split_time = Some(0);
    }

    /// The peer has declined it, so it says nothing.
    pub fn forget_piece(&mut self) {
        self.split_time = None;
    }

    /// Runs our half of it, which says whether it succeeded.
    pub fn time_half(&mut self, length: usize, copy: impl FnOnce() -> bool) {
        let started = Instant::now();
        if copy() {
            self.split_time = Some(rate_since(started, length));
        }
    }

    #[cold]
    fn judge(&mut self, theirs: &CopyTimes) {
        let times = |way: bool| {
            [&self.times, theirs].map(|it| u64::from(it.0[usize::from(way)].load(Relaxed)))
        };
        let total = |way| times(way).iter().sum::<u64>();
        self.bypasses.record(total(true) < total(false));
        // Chunks go at the slower core's rate. In a split copy each core has half of the bytes, but
        // waits for the other too: on Zen 5 the whole takes a third longer than our half.
        let [copy_in, copy_out] = times(self.bypasses.holds);
        if let Some(half) = self.split_time.take() {
            (self.avoids_splitting).record(copy_in.max(copy_out) < u64::from(half) * 2 / 3);
        }
        (self.place, self.periods) = (0, self.periods.wrapping_add(1));
        if self.periods.is_multiple_of(PERIODS_PER_SPLIT_TRIAL) {
            self.pieces_to_try = TRIAL_PIECES;
        }
    }
}

#[cfg(all(test, not(loom)))]
#[path = "../../../../tests/unit/transport/soft/shm/trials.rs"]
mod tests;

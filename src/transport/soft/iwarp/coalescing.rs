//! Decides when small messages are gathered into one write.
//!
//! The first posts after any poll or pause leave at once, so a lone message never waits. Those that
//! follow closely, a burst, are held for some microseconds, or until the program polls.
//!
//! A timer writes what the program leaves behind. In a virtual machine, setting one can cost as much
//! as several writes. So the hold grows for as long as a stream needs no timer, and then many share
//! one; and a program that leaves its short bursts behind has few of them held.

use std::time::{Duration, Instant};

use super::wire::Wire;
use crate::transport::soft::pace::TICK;

/// Posts further apart than this are not a burst.
const GAP: Duration = Duration::from_micros(10);
/// A post writes what has been held for this long, or for a quarter of the hold.
const SHORTEST_GATHER: Duration = Duration::from_micros(8);
/// If none does, the timer rings within the hold.
const SHORTEST_HOLD: Duration = Duration::from_micros(12);
const LONGEST_HOLD: Duration = Duration::from_micros(200);
/// For each message that is held: less than the message's share of the stream's time.
const HOLD_GROWTH: Duration = Duration::from_nanos(100);
/// The least hold in a long burst. A shorter one may be over as soon as its timer is set, and the
/// thread that this wakes would then interrupt a stream again and again.
const STREAM_HOLD: Duration = Duration::from_micros(60);
/// Enough for a few writes and the send that announces them.
const USUAL_LEAD: u32 = 4;
/// A burst of more posts than this is long.
const SHORT_BURST: u32 = 2 * USUAL_LEAD;
/// So many writes take no longer than a timer and the thread that it wakes.
const UNHELD_LEAD: u32 = 24;
const MOST_UNHELD_BURSTS: u32 = 256;

#[derive(Debug, Default)]
pub struct Coalescer {
    /// Posts in this burst.
    length: u32,
    /// The last burst was long, so only one post of this one leaves at once.
    is_streaming: bool,
    /// How many more bursts get `UNHELD_LEAD`, and how many did after the last that was left behind.
    unheld_bursts: u32,
    backoff: u32,
    last_post: Option<Instant>,
    held_since: Option<Instant>,
    /// Messages that have been held since the program last paused, or left one behind.
    streak: u32,
    /// The hold that the timer was last checked for, and when it rings.
    timed: Option<Instant>,
    rings_at: Option<Instant>,
}

impl Coalescer {
    fn hold(&self) -> Duration {
        let least = match self.is_streaming || self.length > SHORT_BURST {
            true => STREAM_HOLD,
            false => SHORTEST_HOLD,
        };
        (least + HOLD_GROWTH * self.streak).min(LONGEST_HOLD)
    }

    /// Says whether to hold a new post. If not, `wrote` is next.
    #[inline]
    pub fn should_hold(&mut self, wire: &impl Wire) -> bool {
        self.length = self.length.saturating_add(1);
        if self.length <= if self.is_streaming { 1 } else { USUAL_LEAD } {
            return false;
        }
        let now = wire.now();
        let last_post = self.last_post.replace(now);
        // While something is held, a gap may be the setting of its timer.
        if self.held_since.is_none() && last_post.is_none_or(|last| now > last + GAP) {
            self.count_burst(self.length - 1);
            (self.length, self.is_streaming) = (1, false);
            return false;
        }
        if self.unheld_bursts != 0 && self.length <= UNHELD_LEAD {
            return false;
        }
        self.streak = self.streak.saturating_add(1);
        let gather = SHORTEST_GATHER.max(self.hold() / 4);
        let is_held = now < *self.held_since.get_or_insert(now) + gather;
        // So few have shared the write that they cannot have paid for its timer.
        if !is_held && !self.is_streaming && self.length <= SHORT_BURST {
            self.back_off();
        }
        is_held
    }

    /// Nothing is held any more.
    #[inline]
    pub fn wrote(&mut self, wire: &impl Wire) {
        self.held_since = None;
        if self.is_streaming || self.length >= USUAL_LEAD {
            let now = wire.now();
            if (self.last_post.replace(now)).is_none_or(|last| now > last + LONGEST_HOLD) {
                self.streak = 0;
            }
        }
    }

    /// Someone polls, which writes whatever is held.
    #[inline]
    pub fn end(&mut self, wire: &impl Wire) {
        if self.length != 0 {
            self.count_burst(self.length);
            if self.held_since.is_some() {
                self.judge_hold(wire.now());
            }
            self.held_since = None;
            (self.is_streaming, self.length) = (self.length > SHORT_BURST, 0);
        }
    }

    #[inline]
    fn count_burst(&mut self, length: u32) {
        if length > UNHELD_LEAD {
            self.unheld_bursts = 0;
        } else if length > USUAL_LEAD {
            self.unheld_bursts = self.unheld_bursts.saturating_sub(1);
        }
    }

    fn judge_hold(&mut self, now: Instant) {
        let is_left_behind = self.is_left_behind(now);
        if is_left_behind {
            self.streak = 0;
        }
        match is_left_behind && self.length <= UNHELD_LEAD {
            true => self.back_off(),
            false => self.backoff = 0,
        }
    }

    /// Whether holding has begun to pay shows only by trying: a program may poll as soon as its last
    /// message has had its effect. So it is tried ever more seldom.
    fn back_off(&mut self) {
        self.backoff = (4 * self.backoff).clamp(1, MOST_UNHELD_BURSTS);
        self.unheld_bursts = self.backoff;
    }

    /// Whether the program has stopped posting, and what is held has had to wait for the timer.
    fn is_left_behind(&self, now: Instant) -> bool {
        let mut rings = self.rings_at.into_iter().chain(self.due());
        (self.last_post).is_none_or(|last| now >= last + SHORTEST_HOLD) && rings.any(|it| now >= it)
    }

    /// When the timer is to ring, if that has changed.
    #[inline]
    pub fn take_due(&mut self) -> Option<Instant> {
        let before = std::mem::replace(&mut self.timed, self.held_since);
        (before != self.held_since).then(|| self.move_timer(before))?
    }

    /// A ring costs a stream far more than a write, so one that is near is put off after a hold.
    fn move_timer(&mut self, last_hold: Option<Instant>) -> Option<Instant> {
        let (since, hold) = (self.held_since.or(last_hold)?, self.hold());
        let ahead = self.rings_at.map(|it| it.saturating_duration_since(since));
        let is_near = ahead.is_none_or(|it| it < (hold / 2).max(3 * SHORTEST_HOLD));
        let due = match self.held_since {
            Some(_) if is_near || ahead > Some(hold) => since + hold,
            None if is_near => since + TICK,
            _ => return None,
        };
        Some(*self.rings_at.insert(due))
    }

    /// The link's other timers share the alarm, and one of them may have taken its place.
    pub fn forget_timer(&mut self) {
        self.rings_at = None;
    }

    pub fn due(&self) -> Option<Instant> {
        self.held_since.map(|since| since + self.hold())
    }
}

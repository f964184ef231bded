//! Notices a peer that has stopped making progress.

use std::time::{Duration, Instant};

/// The time limit passes in this many steps, with a look at the wire and a ping between them.
const STEPS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    Quiet,
    Dead,
}

#[derive(Debug)]
pub struct Watchdog {
    step: Duration,
    due: Option<Instant>,
    quiet_steps: u32,
    /// At the last look.
    unacknowledged: usize,
}

impl Watchdog {
    pub fn new(limit: Duration) -> Self {
        Self {
            step: limit / STEPS,
            due: None,
            quiet_steps: 0,
            unacknowledged: 0,
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// There was progress, or none is owed.
    pub fn reset(&mut self) {
        (self.due, self.quiet_steps, self.unacknowledged) = (None, 0, 0);
    }

    /// Progress is owed. A slow link shows it only in a fall of the `unacknowledged` bytes.
    pub fn check(&mut self, now: Instant, unacknowledged: impl FnOnce() -> usize) -> Verdict {
        if now < *self.due.get_or_insert(now + self.step) {
            return Verdict::Fine;
        }
        self.due = Some(now + self.step);
        let before = std::mem::replace(&mut self.unacknowledged, unacknowledged());
        self.quiet_steps = if self.unacknowledged < before {
            0
        } else {
            self.quiet_steps + 1
        };
        if self.quiet_steps < STEPS {
            Verdict::Quiet
        } else {
            Verdict::Dead
        }
    }
}

//! Split copies: long sends, writes and responses, of which each process copies a half by CMA.
//!
//! Through the bulk area each byte is copied twice, and crosses between the cores' caches, which
//! `Trials` may find slower. Here the bytes' sender exposes a piece of its buffer, and their
//! receiver exposes the back half of the destination. The receiver reads the front half while the
//! sender writes the back, or reads both if the sender is away. The piece's last bytes travel
//! in its slot, and land last.
//!
//! Either side may cancel at any time, and the piece then goes through the bulk area. To keep that
//! in order, the sender puts nothing behind a piece until it knows the result.

use std::sync::atomic::Ordering::Relaxed;

use super::{Channel, Outcome, garbled};
use crate::transport::soft::link::LinkResult;
use crate::transport::soft::memory::{Gather, Target};
use crate::transport::soft::shm::cma::process::reachable;
use crate::transport::soft::shm::cma::range::Withdrawal;
use crate::transport::soft::shm::region::Lane;
use crate::transport::soft::shm::ring::{Header, INLINE_BYTES};
use crate::transport::soft::shm::sleep::WakeReason;

/// Below this, the two system calls cost more than they save.
const SMALLEST_PIECE: usize = 128 << 10;
/// The connection's lock is held while a piece is copied.
const LARGEST_PIECE: usize = 2 << 20;

/// The values of `Acks::split_results`. Any other means that the piece was not copied.
const COPIED: u32 = 1;
const NOT_THIS_TIME: u32 = 2;
const NEVER: u32 = 3;

/// The split copies of one lane, in both directions.
#[derive(Debug, Default)]
pub struct Split {
    pub(super) outgoing: Outgoing,
    pub(super) incoming: Incoming,
}

#[derive(Debug, Default)]
pub struct Outgoing {
    /// The address and the length of the piece whose result is awaited.
    pub(super) piece: Option<(u64, u32)>,
    /// The piece is only a trial.
    is_trial: bool,
    /// The rest of this message goes in chunks: a piece has been declined, or was a trial.
    pub(super) is_declined: bool,
    /// The receiver will decline all.
    is_unwanted: bool,
}

/// The piece at the head of the peer's lane.
#[derive(Debug, Default)]
pub struct Incoming {
    /// Where its back half goes, from the time when that may be exposed.
    pub(super) back: Option<u64>,
    pub(super) is_cancelled: bool,
    is_front_read: bool,
}

/// The length of the front half of a piece's body.
fn front_of(body: usize) -> usize {
    (body / 2) & !4095
}

/// The sender's part.
impl Channel {
    /// Exposes the next piece of the `rest` of a message, if that is worthwhile and possible. Gives its
    /// length and its end, for a slot that the caller has room for.
    pub(super) fn expose_piece<'a>(
        &mut self,
        lane: Lane,
        rest: Gather<'a>,
    ) -> Option<(usize, Gather<'a>)> {
        let split = &mut self.splits[lane as usize].outgoing;
        if rest.length() < SMALLEST_PIECE || split.is_declined || split.is_unwanted {
            return None;
        }
        reachable(&mut self.process)?;
        let trials = match lane {
            Lane::Requests => &mut self.requests_out.trials,
            Lane::Responses => &mut self.responses_out.trials,
        };
        let piece = rest
            .range(0, LARGEST_PIECE.min(trials.most_to_split()))
            .next();
        let piece = piece.filter(|it| it.length() >= SMALLEST_PIECE)?;
        let source = &self.region.ours().exposed[lane as usize].source;
        let body = piece.length() - INLINE_BYTES;
        source.open(piece.as_ptr() as usize, body).then(|| {
            split.is_trial = trials.most_to_split() < LARGEST_PIECE;
            trials.count_piece(piece.length(), &self.region.theirs().copy_times);
            split.piece = Some((piece.as_ptr() as u64, piece.length() as u32));
            (piece.length(), rest.range(body, INLINE_BYTES))
        })
    }

    #[inline(always)]
    pub(super) fn awaits_piece(&self, lane: Lane) -> bool {
        self.splits[lane as usize].outgoing.piece.is_some()
    }

    /// Does so if the receiver has exposed the room for it, and says whether it has. `rest` starts with
    /// the piece, and has just been checked.
    pub(super) fn write_back_half(&mut self, lane: Lane, rest: Gather<'_>) -> bool {
        let theirs = self.region.theirs();
        let (destination, gate) = (&theirs.exposed[lane as usize].destination, &theirs.gate);
        if let Some((_, piece)) = self.splits[lane as usize].outgoing.piece
            && let Some((address, length)) = destination.get()
            && let Some(process) = reachable(&mut self.process)
            && let body = piece as usize - INLINE_BYTES
            && length == body - front_of(body)
        {
            let trials = match lane {
                Lane::Requests => &mut self.requests_out.trials,
                Lane::Responses => &mut self.responses_out.trials,
            };
            let half = rest.range(front_of(body), length);
            trials.time_half(length, || destination.fill(gate, process, address, half));
            self.wake_reason = Some(WakeReason::Message);
            self.busy_poll.extend(true);
            return true;
        }
        false
    }

    /// Once the piece's slot is acknowledged, gives how many bytes were copied.
    pub(super) fn result_of_piece(&mut self, lane: Lane) -> Option<u32> {
        let (in_flight, trials) = match lane {
            Lane::Requests => (
                self.requests_out.ring.in_flight(),
                &mut self.requests_out.trials,
            ),
            Lane::Responses => (
                self.responses_out.ring.in_flight(),
                &mut self.responses_out.trials,
            ),
        };
        let split = &mut self.splits[lane as usize].outgoing;
        let (_, length) = split.piece.take_if(|_| in_flight == 0)?;
        self.region.ours().exposed[lane as usize]
            .source
            .try_withdraw();
        let result = self.region.theirs().acks.split_results[lane as usize].load(Relaxed);
        split.is_declined = result != COPIED || split.is_trial;
        split.is_unwanted = result == NEVER;
        if result != COPIED {
            trials.forget_piece();
            return Some(0);
        }
        Some(length)
    }

    /// Whether the peer is reading the memory of one of our requests at this moment.
    pub fn is_being_read(&self) -> bool {
        let exposed = &self.region.ours().exposed[Lane::Requests as usize];
        self.awaits_piece(Lane::Requests) && exposed.source.is_in_use()
    }
}

/// The receiver's part.
impl Channel {
    /// Goes on with a split copy. `room` has just been checked, and is short if it is scattered.
    pub(super) fn take_piece(
        &mut self,
        lane: Lane,
        header: &Header,
        room: Option<Target<'_>>,
        may_expose: bool,
    ) -> LinkResult<Outcome> {
        let length = header.length as usize;
        if !(SMALLEST_PIECE..=LARGEST_PIECE).contains(&length) || header.length > header.remaining {
            return Err(garbled("a split copy has an impossible length"));
        }
        let outcome = (room.filter(|room| room.length() >= length))
            .and_then(|room| self.copy_piece(lane, room, length - INLINE_BYTES, may_expose));
        let ours = self.region.ours();
        let outcome = outcome.unwrap_or_else(|| {
            // The bytes cannot come again while the sender may still be writing the back half.
            self.splits[lane as usize].incoming.is_cancelled = true;
            match ours.exposed[lane as usize].destination.try_withdraw() {
                Withdrawal::InUse => Outcome::Blocked,
                _ => Outcome::Declined,
            }
        });
        // A sender that is stopped in its half must not keep us awake. It wakes us when done.
        if outcome != Outcome::Blocked {
            self.busy_poll
                .extend(outcome != Outcome::Done || header.length < header.remaining);
        }
        let result = match outcome {
            Outcome::Advanced | Outcome::Blocked => return Ok(outcome),
            Outcome::Done => COPIED,
            Outcome::Declined if reachable(&mut self.process).is_some() => NOT_THIS_TIME,
            Outcome::Declined => NEVER,
        };
        // The acknowledgement of the slot releases this.
        ours.acks.split_results[lane as usize].store(result, Relaxed);
        self.splits[lane as usize].incoming = Incoming::default();
        Ok(outcome)
    }

    /// `None` if the piece must go through the bulk area.
    fn copy_piece(
        &mut self,
        lane: Lane,
        mut room: Target,
        body: usize,
        may_expose: bool,
    ) -> Option<Outcome> {
        let theirs = self.region.theirs();
        let source = &theirs.exposed[lane as usize].source;
        let destination = &self.region.ours().exposed[lane as usize].destination;
        let split = &mut self.splits[lane as usize].incoming;
        let process = reachable(&mut self.process).filter(|_| !split.is_cancelled)?;
        let (address, _) = source.get().filter(|(_, length)| *length == body)?;
        let front = room.take(front_of(body));
        let back = room.take(body - front.length());
        if split.back.is_none() {
            // On AMD processors the kernel copies several times slower between unlike alignments.
            if !(address ^ front.as_ptr() as usize).is_multiple_of(32) {
                return None;
            }
            split.back = Some(back.as_ptr() as u64);
            if may_expose && destination.open(back.as_ptr() as usize, back.length()) {
                self.wake_reason = Some(WakeReason::Message);
            }
            return Some(Outcome::Advanced);
        }
        let mut read = |offset, room| {
            let from = address.wrapping_add(offset);
            (source.read(&theirs.gate, process, from, room)).then_some(())
        };
        if !split.is_front_read {
            read(0, front)?;
            split.is_front_read = true;
        }
        match destination.try_withdraw() {
            Withdrawal::InUse => return Some(Outcome::Blocked),
            Withdrawal::Filled => {}
            Withdrawal::Unfilled => read(front_of(body), back)?,
        }
        room.land_from(self.next_slot(lane).inline_source());
        Some(Outcome::Done)
    }
}

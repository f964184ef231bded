//! Taking memory back from the peer, and finding the true outcome of each request at the end.
//!
//! Nothing here sleeps. `revoke` and `close` give a time at which to call them again instead.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Channel;
use crate::transport::DisconnectReason::Disconnected;
use crate::transport::keys::Grant;
use crate::transport::soft::link::{Disconnect, LinkResult};
use crate::transport::soft::shm::cma::range::Withdrawal::InUse;
use crate::transport::soft::shm::region::{REQUEST_SLOTS, RESPONSE_SLOTS};
use crate::transport::soft::view::QpView;
use crate::transport::work::Status;

/// Ample for a running peer to carry out one slot.
const SLOT_TIME: Duration = Duration::from_micros(200);

/// The values of `Acks::close_reason`.
const OPEN: u32 = 0;
const DISCONNECTED: u32 = 1;
const BROKEN: u32 = 2;
/// The next request asked for memory that it may not have.
const ACCESS_DENIED: u32 = 3;
/// The next request did not suit the receive that it met.
const RECEIVE_FAILED: u32 = 4;

impl Channel {
    /// Takes back one MR, or all. Once this gives `None`, no CMA copy of the peer's touches them.
    pub fn revoke(&mut self, only: Option<(u32, &Grant)>) -> Option<Instant> {
        let is_revoked = |key| key != 0 && only.is_none_or(|(only, _)| only == key);
        self.withdraw_offers(is_revoked);
        let (process, ours) = (self.process.as_mut()?, self.region.ours());
        self.responder.exported.withdraw(is_revoked, &ours.mrs);
        // A piece lies within one MR, so any of its bytes tells whether it can be in this one.
        let is_within = |address| only.is_none_or(|(_, mr)| mr.covers(address, 1));
        let mut ranges = SmallVec::<[_; 4]>::new();
        for (split, exposed) in self.splits.iter_mut().zip(&ours.exposed) {
            if split.outgoing.piece.is_some_and(|(at, _)| is_within(at)) {
                ranges.push(&exposed.source);
            }
            if split.incoming.back.is_some_and(is_within) {
                split.incoming.is_cancelled = true;
                ranges.push(&exposed.destination);
            }
        }
        process.outlast_copy(&ours.gate, || {
            // Not `any`, so that one range is withdrawn even while another is in use.
            let in_use = ranges.iter().filter(|it| it.try_withdraw() == InUse);
            in_use.count() != 0 || ours.gate.copier().is_some_and(|it| is_revoked(it.key))
        })
    }

    /// Completes what the peer has carried out, and publishes how far we got and why we stop.
    pub fn close(&mut self, qp: Option<&mut QpView>, end: Option<&Disconnect>) -> Option<Instant> {
        let due = self.revoke(None).or_else(|| {
            let qp = qp?;
            self.take_last_placed(qp);
            self.withdraw_requests(qp, end)
        });
        if due.is_some() {
            return due;
        }
        self.send_ack();
        let reason = match end.filter(|end| end.reason != Disconnected) {
            None => DISCONNECTED,
            Some(_) if self.responder.has_denied_access => ACCESS_DENIED,
            Some(end) if end.receive_status != Status::Flushed => RECEIVE_FAILED,
            Some(_) => BROKEN,
        };
        self.region.ours().acks.close_reason.publish(reason);
        None
    }

    /// A request that we report as flushed must not take effect later.
    fn withdraw_requests(&mut self, qp: &mut QpView, end: Option<&Disconnect>) -> Option<Instant> {
        self.overflow = Default::default();
        // What cannot be acknowledged is flushed.
        let _ = self.acknowledge_placed(qp);
        let due = *self.close_due.get_or_insert_with(|| {
            self.requests_out.ring.retract(&self.region.ours().requests);
            fence(SeqCst);
            Instant::now() + SLOT_TIME
        });
        // An error belongs to the oldest request, which must then stay the oldest.
        if end.is_some_and(|end| end.request_status != Status::Flushed) {
            return None;
        }
        // The clock is read first, so that the last look at the peer comes after `due`.
        let is_early = Instant::now() < due && !self.has_peer_left;
        // What cannot be collected is flushed.
        self.collect_outcomes(qp).ok()?;
        (is_early && self.requests_out.ring.in_flight() != 0).then_some(due)
    }

    pub fn is_peer_open(&self) -> bool {
        self.region.theirs().acks.close_reason.read() == OPEN
    }

    /// Takes in the outcome of requests that the peer has finished with.
    fn collect_outcomes(&mut self, qp: &mut QpView<'_>) -> LinkResult<()> {
        // Read first, so that the responses to all that it covers are there to take.
        let taken = self.region.theirs().taken.read();
        for _ in 0..RESPONSE_SLOTS {
            if !self.take_responses(qp)? {
                break;
            }
        }
        self.take_ack(taken, qp)?;
        self.settle_piece(qp);
        Ok(())
    }

    /// The peer's socket has closed. Takes in what it left, and says how it ended.
    pub fn drain(&mut self, qp: &mut QpView<'_>) -> LinkResult<std::convert::Infallible> {
        let reason = self.region.theirs().acks.close_reason.read();
        (self.responder.is_busy, self.has_peer_left) = (true, true);
        self.collect_outcomes(qp)?;
        for _ in 0..REQUEST_SLOTS {
            if !self.take_requests(qp)? {
                break;
            }
        }
        Err(match reason {
            OPEN => Disconnect::broken("the peer has exited or died without disconnecting"),
            DISCONNECTED => Disconnect::new(Disconnected, "the peer disconnected"),
            ACCESS_DENIED => {
                Disconnect::broken("the peer refused access to its memory; its log says why")
                    .failing_request(Status::RemoteAccess)
            }
            RECEIVE_FAILED => Disconnect::broken(
                "the peer's receive was too short for our message, or had lost its LMR",
            )
            .failing_request(Status::RemoteResponder),
            _ => Disconnect::broken("the peer broke the connection; its log says why"),
        })
    }
}

#[cfg(all(test, not(loom)))]
#[path = "../../../../../tests/unit/transport/soft/shm/channel/closing.rs"]
mod tests;

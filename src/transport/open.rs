//! An open transport of either kind, whose hot paths need no indirect call.

use std::ops::{Deref, DerefMut};

use super::Transport;
use super::id::{EndpointId, QueueId};
use super::soft::Engine;
#[cfg(feature = "verbs")]
use super::verbs::Verbs;
use super::work::{Operation, Segment, Work};

/// The usual cases of the data path, which are inlined into the C functions.
///
/// Each either does all that the `Transport` method would, or nothing: then that is called. They
/// report nothing and should neither allocate nor panic, so that they need few registers.
pub trait Shortcuts {
    /// `Transport::post`, for a send or a write of one segment, with no flag but `SUPPRESS`.
    fn post_quickly(&mut self, endpoint: EndpointId, work: &Work, segment: &Segment) -> bool;

    /// `Transport::post_receive`, for one segment that is not quiet.
    fn receive_quickly(&mut self, endpoint: EndpointId, cookie: u64, segment: &Segment) -> bool;

    /// `Transport::poll`, for a caller that takes the queue's next completion itself. The queue may
    /// be one that was never created.
    fn poll_quickly(&mut self, queue: QueueId) -> Polled;
}

#[derive(Clone, Copy, Debug)]
pub enum Polled {
    Nothing,
    /// Bytes have moved, but there is no completion.
    Moved,
    /// What `Reporter::succeeded` would have been told, and never a receive from a shared queue.
    Success {
        endpoint: EndpointId,
        cookie: u64,
        operation: Operation,
        length: u32,
    },
    /// `Transport::poll` comes next, under the same lock, and reports whatever this has found.
    Undecided,
}

#[allow(
    clippy::large_enum_variant,
    reason = "there is one for each adapter, and a box is one more load"
)]
pub enum Open {
    Software(Engine),
    #[cfg(feature = "verbs")]
    Verbs(Verbs),
}

macro_rules! on_either {
    ($open:expr, $transport:ident => $body:expr) => {
        match $open {
            Open::Software($transport) => $body,
            #[cfg(feature = "verbs")]
            Open::Verbs($transport) => $body,
        }
    };
}

impl Open {
    #[inline(always)]
    pub fn is_software(&self) -> bool {
        matches!(self, Self::Software(_))
    }
}

impl Shortcuts for Open {
    #[inline(always)]
    fn post_quickly(&mut self, endpoint: EndpointId, work: &Work, segment: &Segment) -> bool {
        on_either!(self, transport => transport.post_quickly(endpoint, work, segment))
    }

    #[inline(always)]
    fn receive_quickly(&mut self, endpoint: EndpointId, cookie: u64, segment: &Segment) -> bool {
        on_either!(self, transport => transport.receive_quickly(endpoint, cookie, segment))
    }

    #[inline(always)]
    fn poll_quickly(&mut self, queue: QueueId) -> Polled {
        on_either!(self, transport => transport.poll_quickly(queue))
    }
}

impl Deref for Open {
    type Target = dyn Transport;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        on_either!(self, transport => transport)
    }
}

impl DerefMut for Open {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        on_either!(self, transport => transport)
    }
}

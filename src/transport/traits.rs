//! What a transport provides. Each object frees itself when it is dropped.
//!
//! The user keeps within `Limits`, drops nothing that is in use, and makes one at a time the calls
//! that create, connect or disconnect something. A call that fails has changed nothing.
//!
//! Locks are taken in this order: the user's own, a `Cm`'s or a `Cq`'s, one QP's, and then those that
//! nothing else is taken under. Only `Qp`'s methods are called with a QP's lock held.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::address::Address;
use super::completions::{CqBuffer, Polled};
use super::description::Description;
use super::events::{ConnectionRequest, DisconnectReason, Event};
use super::keys::{Access, KeyUser};
use super::work::{Sge, WorkRequest};
use super::work_queues::{Opaque, WorkQueues};
use crate::error::{Error, Result};
use crate::os::pool::{Guard, Owned, Ref};

/// How long a graceful disconnect waits behind a send for which the peer has no receive.
pub const RECEIVE_PATIENCE: Duration = Duration::from_secs(1);

/// See `Cq::idle`.
pub const POLLS_PER_IDLING: u32 = 64;

/// A device is opened with the `EventChannel` and the `KeyTable` that it is to use.
pub trait Device: Send + Sync {
    fn describe(&self) -> Description;
    fn cm(&self) -> &dyn Cm;

    fn create_pd(&self) -> Result<Opaque>;
    /// The range is mapped as `access` needs. The user enters the key in the `KeyTable`.
    fn create_mr(&self, pd: &Opaque, start: u64, len: u64, access: Access) -> Result<Arc<dyn Mr>>;
    fn create_cq(&self, buffer: &Arc<CqBuffer>) -> Result<Box<dyn Cq>>;
    fn create_srq(&self, context: u64, pd: &Opaque, depth: u32, sges: u32) -> Result<Arc<dyn Srq>>;
    /// The QP is dropped only while it has no connection, except after a panic.
    fn create_qp(&self, queues: WorkQueues) -> Result<Owned<dyn Qp>>;

    /// Finds out which of a QP's work is complete, suppressed requests included, and hurries the rest.
    fn catch_up(&self, qp: Ref<dyn Qp>) -> SendProgress;

    /// Readable when `service` has work, or the `EventChannel` has events.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// Does a bounded part of that work. Any thread may call it at any time, and several at once.
    fn service(&self);
    /// This thread will poll no more for now. Says whether it may sleep on the descriptor; if not,
    /// this has done some of the work that is left, and is called again.
    fn prepare_to_sleep(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MrKeys {
    pub local: u32,
    pub remote: u32,
}

pub trait Mr: Send + Sync {
    fn keys(&self) -> MrKeys;
    /// An MW for a range of this MR, to be bound by `Qp::bind`, and unbound by dropping it. The
    /// user has checked the range and the privileges.
    fn create_mw(&self, range: Sge, access: Access, is_for_one_qp: bool) -> Result<Opaque>;
    /// Once this returns, the device does not touch the memory. The program may call it from its
    /// `malloc` or `free`, while any thread is inside another method: it waits for no lock for long.
    fn deregister(&self) -> Result<()>;
}

/// A CQ, as another EVD polls it. The completions go to the CQ's own buffer.
pub trait CqProxy: Send {
    fn poll(&mut self, into: &mut Polled) -> bool;
    fn idle(&mut self) -> bool;
}

/// Completions that are not given to a poll go to the `CqBuffer` that it was made with.
pub trait Cq: Send {
    /// For `SharedCq`.
    fn share(&self) -> Opaque;
    /// Appends what can be had at once, the buffer's entries first, and says whether any bytes or
    /// completions have moved. This is the hot path.
    fn poll(&mut self, into: &mut Polled) -> bool;
    /// Another `POLLS_PER_IDLING` polls in a row have found nothing. Says whether to yield now:
    /// a poll is a system call, and the peer is on this host and may need the core.
    fn idle(&mut self) -> bool {
        false
    }
    /// What lets the polls of another EVD move this CQ's bytes, if those move only when polled.
    fn proxy(&self) -> Option<Box<dyn CqProxy>> {
        None
    }
    /// Moves all that has completed so far into the buffer.
    fn drain(&mut self);
    /// While it is armed, each new completion soon reaches the buffer even if no one polls.
    fn arm(&mut self, is_armed: bool);
    /// Asks for the device's own timestamps, and says whether completions will have them.
    fn use_device_clock(&mut self, on: bool) -> bool;
}

/// The part of a QP that differs between transports. [`post`](super::post) calls it, once the work
/// has passed its checks.
pub trait Qp: Send {
    fn queues(&mut self) -> &mut WorkQueues;
    fn device(&self) -> Arc<dyn Device>;

    /// Follows `Event::Established`. Makes an `Idle` QP whose connection is still there `Ready`.
    fn start(&mut self);
    /// Follows the change to `Draining`, which ends with `Event::Disconnected`.
    fn drain(&mut self);
    /// `Cm::disconnect`, for a datagram QP.
    fn abort_datagrams(&mut self, reason: DisconnectReason, cause: &'static str);

    /// Whether there is room for a request although the send queue looks full.
    fn has_hidden_room(&self) -> bool {
        false
    }
    /// Keeps its keys from being taken back, if the QP's own lock does not.
    fn lock_key_user(&self) -> Option<Guard<dyn KeyUser>> {
        None
    }
    /// The longest payload that is copied at post.
    fn inline_bytes(&self) -> u32;
    /// Sends a request and records it as `Sent`, or says `false` to have it queued. Asked only when
    /// the QP is `Ready`, and no other request waits to leave.
    ///
    /// # Safety
    /// The SGEs have just been found registered, and hold `len` bytes.
    unsafe fn send_at_once(&mut self, work: &WorkRequest, sges: &[Sge], len: u32) -> Result<bool>;
    /// A request has been queued on a `Ready` QP.
    fn transmit(&mut self);
    /// Queues or sends a bind, which is never suppressed, and gives the key, or `None` for want of room.
    /// Without an MW it is only to complete in its turn. It must not complete before `transmit`.
    fn bind(&mut self, work: &WorkRequest, mw: Option<&Opaque>) -> Result<Option<u32>>;
    /// A receive with these SGEs has been queued. On an error it is taken back.
    fn receive_posted(&mut self, sges: &[Sge]) -> Result<()>;
}

/// Whether a QP's requests are still on their way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SendProgress {
    Done,
    /// The peer has said that it has no receive for the next one.
    Stalled,
    Moving,
}

pub trait Srq: Any + Send + Sync {
    /// The SGEs have passed their checks. Says `false` if `depth` receives are outstanding.
    fn post(&self, cookie: u64, sges: &[Sge], depth: u32) -> Result<bool>;
    /// Makes room for `depth` receives.
    fn resize(&self, depth: u32) -> Result<()>;
    /// Asks for one `AsyncEvent::SrqLow` when fewer than `level` receives are left, which may be now.
    /// 0 disarms.
    fn arm(&self, level: u32);
    /// Receives that no QP is known to have taken.
    fn available(&self) -> u32;
}

#[derive(Clone, Copy, Debug)]
pub struct ConnectParams<'a> {
    pub address: Address,
    pub qualifier: u64,
    pub timeout: Option<Duration>,
    pub private_data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection<'a> {
    /// The program said no: the caller sees [`DisconnectReason::PeerRejected`] and this private data.
    ByProgram(&'a [u8]),
    /// The program never decided: the caller sees [`DisconnectReason::NonPeerRejected`].
    ByProvider,
}

/// A connection manager. A connect or an accept that succeeds leads to `Event::Disconnected`, with or
/// without `Event::Established` before it.
pub trait Cm: Send + Sync {
    /// Listens until the result is dropped. Fails with `Kind::QualifierInUse` if another does.
    fn listen(&self, context: u64, qualifier: u64) -> Result<Box<dyn Send>>;
    /// How queries name the peer at an address that the program has given.
    fn name_peer(&self, address: Address) -> Address {
        Address::of_host(address.to_socket())
    }
    /// The QP is `Idle`.
    fn connect(&self, qp: Ref<dyn Qp>, params: &ConnectParams<'_>) -> Result<()>;
    /// The QP is `Idle`. On success the request is used up, and is dropped next.
    fn accept(&self, request: &mut ConnectionRequest, qp: Ref<dyn Qp>, data: &[u8]) -> Result<()>;
    fn reject(&self, request: ConnectionRequest, rejection: Rejection<'_>);
    /// Ends a connection, or an attempt at one, without waiting for posted work. The peer sees an
    /// orderly disconnect. Does nothing if it has ended or is ending.
    fn disconnect(&self, qp: Ref<dyn Qp>, reason: DisconnectReason, cause: &'static str);
    /// Those of the `EventChannel`, in the order in which the program should hear of them.
    fn take_events(&self) -> Vec<Event>;
    /// Whether peers are still being told of disconnects, which dropping the device would cut short.
    fn is_closing(&self) -> bool;

    /// Whether it has the three methods below. They serve datagram QPs, and the others never get one.
    ///
    /// A datagram QP has no connection. It learns where to send by *resolutions*, any number at once,
    /// each a handshake as for a connection. A `resolve` or an `answer` that succeeds leads to one
    /// `Event::Resolved` or one `Event::Unresolved`, and nothing follows that. From the first of those
    /// calls on, the QP sends and receives, until its `Event::Disconnected`.
    fn has_datagrams(&self) -> bool {
        false
    }
    /// Calls a listener, which gets `Event::ResolutionRequest`.
    fn resolve(&self, _qp: Ref<dyn Qp>, _params: &ConnectParams<'_>) -> Result<()> {
        Err(no_datagrams())
    }
    /// As `accept`, for the request of an `Event::ResolutionRequest`. `reject` takes those too.
    fn answer(&self, _request: &mut ConnectionRequest, _qp: Ref<dyn Qp>, _: &[u8]) -> Result<()> {
        Err(no_datagrams())
    }
    /// The QP has ended. Its resolutions end, and need give no event.
    fn stop_resolving(&self, _qp: Ref<dyn Qp>) {}
}

pub fn no_datagrams() -> Error {
    Error::unsupported("this adapter's connection manager has no datagrams; scm and ucm have them")
}

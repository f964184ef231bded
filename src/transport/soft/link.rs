//! What the software adapter asks of one connection, and of what makes connections.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{SockRef, Socket};

pub use super::disconnect::{Disconnect, LinkResult};
use super::memory::Gather;
use super::view::QpView;
use super::watch::Watch;
use crate::error::{Error, Result};
use crate::os::fork::Private;
use crate::os::poller::{Interest, Poller};
use crate::os::pool::Ref;
use crate::transport::keys::{Grant, KeyUser};
use crate::transport::work::WorkRequest;
use crate::transport::{Rejection, SendProgress};

pub enum ConnectFailure {
    /// Our own trouble, such as no descriptor: the call fails.
    Refused(Error),
    /// The attempt has its outcome already. A later connector may still succeed.
    Ended(Box<Disconnect>),
}

/// Whom to connect to, and with what.
#[derive(Clone, Debug)]
pub struct Call {
    /// Its port means nothing.
    pub address: SocketAddr,
    pub qualifier: u64,
    pub private_data: Vec<u8>,
    /// See `QpConfig`.
    pub reads_out: u32,
    /// A datagram QP's, whose link closes at both ends as soon as it is established.
    pub is_resolution: bool,
}

/// Where a device takes streams of datagrams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortName {
    /// Random, so that only a peer that has been told it can send, and only to this device.
    pub key: u64,
    /// For a connector that cannot listen on the key itself.
    pub port: u16,
}

pub type Connectors = Arc<[Box<dyn Connector>]>;

/// Makes links of one kind. Every socket is non-blocking and close-on-exec.
pub trait Connector: Send + Sync {
    /// One socket for each address, to accept on. Fails as `Cm::listen` does.
    fn listen(&self, qualifier: u64) -> Result<Vec<Private<Socket>>>;
    /// Starts the passive side of a handshake on an accepted socket.
    fn greet(&self, socket: Private<Socket>) -> LinkResult<Box<dyn Link>>;
    /// Starts the active side. The connection manager keeps the time.
    fn connect(&self, call: &Call) -> std::result::Result<Box<dyn Link>, ConnectFailure>;

    /// `listen`, for streams of datagrams. It may choose the port.
    fn listen_for_streams(&self, name: &mut PortName) -> Result<Vec<Private<Socket>>> {
        self.listen(name.key)
    }
    /// Gives an accepted socket back, if its caller is one that `greet` would let in.
    fn admit_stream(&self, socket: Private<Socket>) -> LinkResult<Private<Socket>>;
    /// The socket may still be connecting.
    fn open_stream(&self, address: SocketAddr, name: PortName) -> io::Result<Private<Socket>>;

    /// A connector that has one is its device's only connector.
    fn multiplexer(&self) -> Option<Arc<dyn Multiplexer>> {
        None
    }
}

/// Another library's endpoint, which carries the bytes of all of a device's links.
///
/// That library calls the program's allocator, and so `dat_lmr_free`, while a QP is locked. So taking
/// a key back waits for the multiplexer, and never for a QP that may have such a link.
pub trait Multiplexer: Send + Sync {
    /// Comes first. It may watch descriptors and set alarms under `token`, and ring those of its links.
    fn attach(&self, poller: &Arc<Poller>, token: u64);
    /// Something of `token`'s is ready. Gives the tokens of the links that have work.
    fn service(&self) -> Vec<u64>;
    /// Its links check keys and copy under this one's lock.
    fn key_user(&self) -> Arc<Ref<dyn KeyUser>>;
    /// Ends the library's use of the memory of a key that has left the table.
    fn deregister(&self, key: u32) -> Result<()>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Pending,
    /// Pending, for something that the socket will not signal: `handshake` is due again then.
    Retry(Instant),
    /// The connection request has come, with this private data. `accept` or `reject` is next.
    Requested(Vec<u8>),
    Established(Vec<u8>),
}

/// When next to try something that has failed ever `since`, and whose end nothing signals.
pub fn retry_time(since: Instant) -> Instant {
    let now = Instant::now();
    now + ((now - since) / 2).clamp(Duration::from_micros(200), Duration::from_millis(200))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arming {
    /// There is work to do, or about to be: keep polling.
    Busy,
    /// Anything new will make the socket ready. `run_timers` is due at the given time.
    Armed(Option<Instant>),
}

/// One connection, from its handshake until its peer has heard of its end.
///
/// An open link is *polled* or *armed*. Polled, it gets `progress` whenever its [`Watch`] says so,
/// and `run_timers` about every millisecond, or within 4 ms if its poller stops. Armed, it counts on
/// its socket, and gets `arm` again after any other call. It starts out armed.
pub trait Link: Any + Send {
    fn socket(&self) -> BorrowedFd<'_>;
    /// What the socket is to be watched for. May be empty while the link is polled.
    fn interest(&self) -> Interest;
    fn peer(&self) -> SocketAddr;
    /// Whether the peer is on this host, as far as the addresses tell.
    fn is_local(&self) -> bool {
        let peer = self.peer().ip().to_canonical();
        peer.is_loopback()
            || self
                .local_address()
                .is_some_and(|it| it.ip().to_canonical() == peer)
    }
    fn local_address(&self) -> Option<SocketAddr> {
        SockRef::from(&self.socket()).local_addr().ok()?.as_socket()
    }
    /// From now on an alarm under this token leads to the call that is due. For a [`Multiplexer`].
    fn set_token(&mut self, _token: u64) {}
    /// See `Event::Established`.
    fn local_port(&self) -> u64 {
        self.local_address().map_or(0, |it| it.port().into())
    }

    /// Called once to begin, once after `accept`, and whenever the socket is ready in between.
    /// May be called when it is not.
    fn handshake(&mut self) -> LinkResult<Step>;
    /// Whether a caller has sent its request, although `handshake` has more to do before it says so.
    fn has_called(&self) -> bool {
        false
    }
    /// Fails only for want of a resource, and can then be called again.
    fn accept(&mut self, private_data: &[u8], reads_out: u32) -> Result<()>;
    /// `linger` is next.
    fn reject(&mut self, rejection: Rejection<'_>);

    /// That of an open link. `send_at_once` and `progress` keep it true. The caller sets it after the
    /// other calls.
    fn watch(&self) -> Arc<Watch>;
    /// Sends a whole request now, if it can, and gives its mark (see [`QpView::sent`]). Asked only for
    /// sends and writes, and when no other request waits to leave. On `None` the request is queued.
    fn send_at_once(
        &mut self,
        work: &WorkRequest,
        payload: Gather<'_>,
        qp: &mut QpView<'_>,
    ) -> Option<u64>;
    /// Follows `send_at_once` and `progress`: a new time for the alarm, if the link holds requests back.
    #[inline(always)]
    fn take_alarm(&mut self) -> Option<Instant> {
        None
    }
    /// The cache line that the next request will be written to, if the peer polls it.
    fn next_line(&self) -> Option<*const u8> {
        None
    }
    /// Whether `transmit` is worth calling for a request that has been queued behind others.
    #[inline(always)]
    fn can_transmit(&mut self) -> bool {
        true
    }
    /// Requests have been queued.
    fn transmit(&mut self, qp: &mut QpView<'_>) -> LinkResult<()>;
    /// Does a bounded batch of work in both directions, and says whether anything moved.
    fn progress(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool>;
    /// The socket is ready, or was a moment ago. Includes `progress`.
    fn on_ready(&mut self, qp: &mut QpView<'_>) -> LinkResult<()>;
    /// May be called early.
    fn run_timers(&mut self, qp: &mut QpView<'_>, now: Instant) -> LinkResult<()>;
    /// Does `progress`, and hurries the posted requests and their acknowledgements along.
    fn catch_up(&mut self, qp: &mut QpView<'_>) -> LinkResult<SendProgress>;

    /// Whether an acknowledgement cannot be had for the asking. A suppressed send or write then gives
    /// up its place in the send queue as it leaves, and the link's own window bounds their number.
    fn acknowledges_late(&self) -> bool {
        false
    }

    fn start_polling(&mut self);
    /// After `Busy` the link is as it was, polled or armed.
    fn arm(&mut self, qp: &mut QpView<'_>) -> LinkResult<Arming>;

    /// Stops a peer that uses this key's memory unasked. `Some` means that it has not stopped yet:
    /// the caller releases its lock, and calls again at that time.
    fn revoke(&mut self, _key: u32, _grant: &Grant) -> Option<Instant> {
        None
    }

    /// Ends the connection or the handshake: for `end`, or with an orderly disconnect if there is
    /// none. The QP is there if the link was open. After `None` it touches no memory of the
    /// program's. `Some` is as for `revoke`, which is the only call allowed in between.
    fn close(&mut self, qp: Option<&mut QpView<'_>>, end: Option<&Disconnect>) -> Option<Instant>;
    /// Gets the last bytes to the peer. Called after `close` or `reject`, and then whenever the socket
    /// is ready, until it gives `None` or the time that it gave has come.
    fn linger(&mut self) -> Option<Instant>;
}

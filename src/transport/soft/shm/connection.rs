//! One shared-memory connection: its socket, and when and how its channel is used.

use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::channel::{Channel, POSTS_PER_LOOK};
use super::cma::process::{Process, reachable};
use super::cma::route::WriteRoute;
use super::cma::sentinel::Sentinel;
use super::cma::write::{MAX_WRITE_BYTES, Writer};
use super::handshake::{self, Kind, Message};
use super::region::{Lane, Region, Role, Side};
use crate::error::{Error, Result, explain};
use crate::os::fork::Private;
use crate::os::poller::Interest;
use crate::os::seldom;
use crate::transport::DisconnectReason::{NonPeerRejected, PeerRejected};
use crate::transport::keys::Grant;
use crate::transport::soft::link::{Arming, Disconnect, Link, LinkResult, Step, retry_time};
use crate::transport::soft::memory::Gather;
use crate::transport::soft::view::QpView;
use crate::transport::soft::watch::Watch;
use crate::transport::work::{Operation, SendFlags, WorkRequest};
use crate::transport::{Rejection, SendProgress};

/// A peer that says it polls, and leaves our slots this long, has gone off to do something else.
const STALL_TIME: Duration = Duration::from_micros(30);
/// How long the bulk areas stay resident after their last use.
const KEEP_MEMORY: Duration = Duration::from_millis(200);
/// Above the qualifiers that `dat_psp_create_any` chooses.
const FIRST_LOCAL_PORT: u64 = 1 << 16;
/// More than a socket holds by default.
const MAX_STALE_RINGS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    AwaitingRequest,
    AwaitingAnswer,
    AwaitingReady,
    /// Open, or waiting for the program to answer.
    Settled,
}

/// Who is at the other end, and what it may do.
pub(super) struct Peer {
    /// Its id and our sentinel, if it and we may write into each other's memory.
    pub process: Option<(libc::pid_t, Arc<Sentinel>)>,
}

/// An acceptance that has yet to leave.
struct Acceptance {
    private_data: Vec<u8>,
    region: Private<OwnedFd>,
    since: Instant,
}

pub struct Connection {
    /// There from the moment that the region is mapped.
    channel: Option<Channel>,
    socket: Arc<Private<Socket>>,
    peer: Peer,
    stage: Stage,
    acceptance: Option<Box<Acceptance>>,
    is_polled: bool,
    /// Someone waits for every request to complete, suppressed ones too.
    is_draining: bool,
    posts_while_full: u32,
    writer: Writer,
    route: WriteRoute,
    /// The peer's position when we last saw it change, when that was, and whether we have rung it.
    stall: Option<(u64, Instant, bool)>,
    /// Our lanes' positions, and since when they have been that.
    quiet_since: Option<(u64, Instant)>,
}

#[inline(always)]
fn open(channel: &mut Option<Channel>) -> &mut Channel {
    channel.as_mut().expect("an open link has its channel")
}

/// Wakes the peer, if it sleeps and we have published something for it.
#[inline(never)]
fn wake_peer(channel: &mut Channel, socket: &Arc<Private<Socket>>) {
    if let Some(reason) = channel.wake_reason.take()
        && channel.region.theirs().sleep.needs_doorbell(reason)
    {
        handshake::ring_doorbell(socket);
    }
}

/// Being sure takes a fence, which would halve the rate of small messages. A peer that seems to
/// poll can only be falling asleep at this very moment; so while we are polled, and therefore
/// run our timers within a few ticks, making sure is left until then.
#[inline(always)]
fn wake_peer_lazily(channel: &mut Channel, socket: &Arc<Private<Socket>>, is_polled: bool) {
    if channel.wake_reason.is_some() && !(is_polled && channel.region.theirs().sleep.is_polling()) {
        seldom();
        wake_peer(channel, socket);
    }
}

fn failed(doing: &str, error: std::io::Error) -> Box<Disconnect> {
    Disconnect::broken(explain(doing, &error))
}

impl Connection {
    pub(super) fn new(socket: Private<Socket>, role: Role, peer: Peer) -> Self {
        Self {
            channel: None,
            socket: Arc::new(socket),
            peer,
            stage: match role {
                Role::Caller => Stage::AwaitingAnswer,
                Role::Listener => Stage::AwaitingRequest,
            },
            acceptance: None,
            is_polled: false,
            is_draining: false,
            posts_while_full: 0,
            writer: Writer::default(),
            route: WriteRoute::default(),
            stall: None,
            quiet_since: None,
        }
    }

    fn take_answer(&mut self, message: Message) -> LinkResult<Step> {
        match (message.kind, message.region) {
            (Kind::Accept, Some(file)) => {
                let region = Region::map(file, Role::Caller)
                    .map_err(|error| failed("map the peer's region", error))?;
                self.open_channel(region);
                self.find_process();
                handshake::send(&self.socket, Kind::Ready, &[], None)
                    .map_err(|error| failed("answer the peer", error))?;
                Ok(Step::Established(message.private_data))
            }
            (Kind::Reject, _) => {
                let mut end = Disconnect::new(PeerRejected, "the listening program said no");
                end.private_data = message.private_data;
                Err(end)
            }
            _ => Err(Disconnect::new(
                NonPeerRejected,
                "the listener turned us away; its log says why",
            )),
        }
    }

    fn open_channel(&mut self, mut region: Region) {
        if let Some((_, sentinel)) = &self.peer.process {
            region.open_gate(sentinel);
        }
        self.channel = Some(Channel::new(region));
    }

    /// For when both sides have had their chance to open their gates.
    fn find_process(&mut self) {
        let channel = open(&mut self.channel);
        if let Some((id, _)) = self.peer.process
            && channel.region.has_gate()
        {
            let gate = &channel.region.theirs().gate;
            channel.process = Process::new(id, gate, self.socket.clone());
        }
    }

    /// Sends the acceptance if there is one, or says when to try again.
    fn send_acceptance(&mut self) -> LinkResult<Option<Instant>> {
        let Some(it) = self.acceptance.take() else {
            return Ok(None);
        };
        let region = Some(it.region.as_fd());
        match handshake::send(&self.socket, Kind::Accept, &it.private_data, region) {
            Ok(()) => Ok(None),
            // All the processes of a user share one allowance of descriptors in flight, which the
            // start of a job uses up. Nothing signals when there is room again.
            Err(error) if error.raw_os_error() == Some(libc::ETOOMANYREFS) => {
                let due = retry_time(it.since);
                self.acceptance = Some(it);
                Ok(Some(due))
            }
            Err(error) => Err(failed("pass the shared region to the caller", error)),
        }
    }

    /// Does `progress`, and puts off no acknowledgement or wake-up in either direction.
    #[inline(never)]
    fn progress_eagerly(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        let channel = open(&mut self.channel);
        let moved = channel.read_ack(qp)? | channel.progress(qp)?;
        channel.send_ack_if_owed();
        wake_peer(channel, &self.socket);
        Ok(moved)
    }

    /// Says whether the write has landed.
    #[inline(never)]
    fn write_by_cma(&mut self, work: &WorkRequest, data: Gather<'_>, qp: &mut QpView<'_>) -> bool {
        let channel = open(&mut self.channel);
        // It must not overtake a request in the ring. The next poll meets any error here again.
        let has_landed = (1..=MAX_WRITE_BYTES).contains(&data.length())
            && reachable(&mut channel.process).is_some()
            && (!qp.has_sent() || (channel.read_ack(qp).is_ok() && !qp.has_sent()))
            && channel.process.as_mut().is_some_and(|target| {
                let Side { mrs, gate, .. } = channel.region.theirs();
                self.writer.write(work, data, (mrs, gate), target)
            });
        if has_landed && self.route.record_cma_write() {
            handshake::ring_doorbell(&self.socket);
        }
        has_landed
    }

    /// `send_at_once`, for a peer that may be spinning on its receive, whatever it says of polling.
    #[cold]
    #[inline(never)]
    fn send_to_spinner(
        &mut self,
        work: &WorkRequest,
        data: Gather<'_>,
        qp: &mut QpView<'_>,
    ) -> Option<u64> {
        let channel = open(&mut self.channel);
        channel.read_ack(qp).ok()?;
        let is_first_in_line = channel.has_placed_all();
        let is_placed = !self.writer.is_in_stream() && channel.place(work, data, qp).is_some();
        if is_placed {
            self.writer.note_copy();
        }
        let mark = match is_placed {
            true => channel.requests_out.ring.position(),
            false => channel.send_at_once(work, data, qp)?,
        };
        if !channel.region.theirs().sleep.is_polling() {
            return Some(mark);
        }
        if !is_placed && is_first_in_line {
            handshake::ring_doorbell(&self.socket);
        }
        // The peer's next poll finds the completion, and may come only after our next message.
        Some(if is_placed && channel.is_peer_open() {
            0
        } else {
            mark
        })
    }

    /// Wakes a peer that has stopped polling without saying so yet, once for each stall.
    fn wake_stalled_peer(&mut self, now: Instant) {
        let channel = open(&mut self.channel);
        let ring = &channel.requests_out.ring;
        if ring.in_flight() == 0
            || !channel.region.theirs().sleep.is_polling()
            || channel.is_peer_rnr()
            || channel.is_being_read()
        {
            self.stall = None;
            return;
        }
        match &mut self.stall {
            Some((consumed, since, has_rung)) if *consumed == ring.consumed() => {
                if !*has_rung && now - *since >= STALL_TIME {
                    *has_rung = true;
                    self.route.record_stall();
                    handshake::ring_doorbell(&self.socket);
                }
            }
            stall => *stall = Some((ring.consumed(), now, false)),
        }
    }

    /// Gives the bulk areas back if they have been unused for long enough, or says when to look again.
    fn release_memory(&mut self, now: impl FnOnce() -> Instant) -> LinkResult<Option<Instant>> {
        let channel = open(&mut self.channel);
        let (requests, responses) = (&channel.requests_out, &channel.responses_out);
        if !requests.holds_memory() && !responses.holds_memory() {
            return Ok(None);
        }
        let (now, positions) = (now(), requests.ring.position() + responses.ring.position());
        let unchanged = self.quiet_since.filter(|(then, _)| *then == positions);
        let since = unchanged.map_or(now, |(_, since)| since);
        if now < since + KEEP_MEMORY {
            self.quiet_since = Some((positions, since));
            return Ok(Some(since + KEEP_MEMORY));
        }
        channel.read_response_ack()?;
        let (requests, responses) = (&mut channel.requests_out, &mut channel.responses_out);
        requests.release_memory(&channel.region, Lane::Requests);
        responses.release_memory(&channel.region, Lane::Responses);
        self.quiet_since = Some((positions, now));
        Ok(Some(now + KEEP_MEMORY))
    }
}

impl Link for Connection {
    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn interest(&self) -> Interest {
        Interest::READ
    }

    fn peer(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, 0).into()
    }

    /// The name that the kernel chose for a caller's socket, which is five hexadecimal digits.
    fn local_port(&self) -> u64 {
        let number = || {
            let address = self.socket.local_addr().ok()?;
            u64::from_str_radix(str::from_utf8(address.as_abstract_namespace()?).ok()?, 16).ok()
        };
        number().map_or(0, |number| FIRST_LOCAL_PORT + number)
    }

    fn handshake(&mut self) -> LinkResult<Step> {
        if let Some(due) = self.send_acceptance()? {
            return Ok(Step::Retry(due));
        }
        let received = handshake::receive(&self.socket).inspect_err(|_| {
            // So that a caller of another version can name ours.
            let _ = handshake::send(&self.socket, Kind::Refuse, &[], None);
        });
        let Some(message) = received? else {
            return Ok(Step::Pending);
        };
        let stage = std::mem::replace(&mut self.stage, Stage::Settled);
        match (stage, message.kind) {
            (Stage::AwaitingRequest, Kind::Request) => Ok(Step::Requested(message.private_data)),
            (Stage::AwaitingAnswer, _) => self.take_answer(message),
            (Stage::AwaitingReady, Kind::Ready) => {
                self.find_process();
                Ok(Step::Established(Vec::new()))
            }
            _ => Err(Disconnect::broken("the peer gave up during the handshake")),
        }
    }

    fn accept(&mut self, private_data: &[u8], _: u32) -> Result<()> {
        let file = Private::open(Region::create_file)
            .map_err(|error| Error::system("make a shared region", error))?;
        let region = Region::map(&file, Role::Listener)
            .map_err(|error| Error::system("map a shared region", error))?;
        self.acceptance = Some(Box::new(Acceptance {
            private_data: private_data.to_vec(),
            region: file,
            since: Instant::now(),
        }));
        self.open_channel(region);
        self.stage = Stage::AwaitingReady;
        Ok(())
    }

    fn reject(&mut self, rejection: Rejection<'_>) {
        // A caller that has gone needs no answer.
        let _ = match rejection {
            Rejection::ByProgram(data) => handshake::send(&self.socket, Kind::Reject, data, None),
            Rejection::ByProvider => handshake::send(&self.socket, Kind::Refuse, &[], None),
        };
    }

    fn watch(&self) -> Arc<Watch> {
        let channel = self.channel.as_ref().expect("an open link has its channel");
        channel.watch.clone()
    }

    /// A CMA copy has carried out its request before it returns, and so gives the mark 0.
    #[inline(always)]
    fn send_at_once(
        &mut self,
        work: &WorkRequest,
        payload: Gather<'_>,
        qp: &mut QpView<'_>,
    ) -> Option<u64> {
        if work.operation == Operation::Write
            && let is_polling = open(&mut self.channel).region.theirs().sleep.is_polling()
            && !self.route.chooses_ring(is_polling)
            && self.write_by_cma(&work.spilled(), payload.spilled(), &mut qp.reborrow())
        {
            return Some(0);
        }
        let mut channel = open(&mut self.channel);
        let mark;
        if work.operation == Operation::Send && channel.region.theirs().sleep.is_offering() {
            mark = self.send_to_spinner(&work.spilled(), payload.spilled(), &mut qp.reborrow())?;
            channel = open(&mut self.channel);
        } else {
            mark = channel.send_at_once(work, payload, qp)?;
        }
        if !work.flags.contains(SendFlags::SUPPRESS) {
            seldom();
            channel.watch.set_due(true);
        }
        wake_peer_lazily(channel, &self.socket, self.is_polled);
        Some(mark)
    }

    #[inline(always)]
    fn next_line(&self) -> Option<*const u8> {
        let channel = self.channel.as_ref()?;
        let slots = &channel.region.ours().requests;
        Some(std::ptr::from_ref(channel.requests_out.ring.slot(slots, 0)).cast())
    }

    #[inline(always)]
    fn can_transmit(&mut self) -> bool {
        let is_full = self.is_polled && !open(&mut self.channel).requests_out.has_room();
        self.posts_while_full = self.posts_while_full.wrapping_add(is_full.into());
        !is_full || self.posts_while_full.is_multiple_of(POSTS_PER_LOOK)
    }

    fn transmit(&mut self, qp: &mut QpView<'_>) -> LinkResult<()> {
        let channel = open(&mut self.channel);
        channel.read_ack(qp)?;
        let outcome = channel.transmit(qp);
        wake_peer_lazily(channel, &self.socket, self.is_polled);
        outcome.map(drop)
    }

    #[inline(always)]
    fn progress(&mut self, qp: &mut QpView<'_>) -> LinkResult<bool> {
        if self.is_draining {
            seldom();
            self.is_draining = qp.has_sent() || qp.has_unsent();
            return self.progress_eagerly(&mut qp.reborrow());
        }
        let channel = open(&mut self.channel);
        let moved = channel.progress(qp);
        channel.update_watch(qp);
        wake_peer_lazily(channel, &self.socket, self.is_polled);
        moved
    }

    fn on_ready(&mut self, qp: &mut QpView<'_>) -> LinkResult<()> {
        // A sleeper spends no call on finding the socket empty. For a link that is polled again,
        // each stale ring would interrupt the program.
        let most = if self.is_polled { MAX_STALE_RINGS } else { 1 };
        if !handshake::answer_doorbell(&self.socket, most) {
            match open(&mut self.channel).drain(qp)? {}
        }
        let receives = qp.receives_posted();
        self.progress_eagerly(qp)?;
        if qp.receives_posted() < receives {
            open(&mut self.channel).consider_offering(qp);
        }
        Ok(())
    }

    fn run_timers(&mut self, qp: &mut QpView<'_>, now: Instant) -> LinkResult<()> {
        self.progress_eagerly(qp)?;
        self.wake_stalled_peer(now);
        self.release_memory(|| now).map(drop)
    }

    fn catch_up(&mut self, qp: &mut QpView<'_>) -> LinkResult<SendProgress> {
        self.progress_eagerly(qp)?;
        self.is_draining = qp.has_sent() || qp.has_unsent();
        Ok(match self.is_draining {
            false => SendProgress::Done,
            true if open(&mut self.channel).is_peer_rnr() => SendProgress::Stalled,
            true => SendProgress::Moving,
        })
    }

    fn start_polling(&mut self) {
        self.is_polled = true;
        open(&mut self.channel).region.ours().sleep.set_polling();
    }

    fn arm(&mut self, qp: &mut QpView<'_>) -> LinkResult<Arming> {
        if self.is_polled && open(&mut self.channel).busy_poll.goes_on() {
            return Ok(Arming::Busy);
        }
        // A stray acknowledgement or message need not keep us up, so there is a second try.
        for _ in 0..2 {
            let channel = open(&mut self.channel);
            let wants_acks = channel.awaits_peer(qp) || self.is_draining;
            channel.region.ours().sleep.set_asleep(wants_acks);
            if !self.progress_eagerly(qp)?
                && (wants_acks || !open(&mut self.channel).awaits_peer(qp))
            {
                self.is_polled = false;
                return Ok(Arming::Armed(self.release_memory(Instant::now)?));
            }
        }
        if self.is_polled {
            self.start_polling();
        }
        Ok(Arming::Busy)
    }

    fn revoke(&mut self, key: u32, grant: &Grant) -> Option<Instant> {
        self.channel.as_mut()?.revoke(Some((key, grant)))
    }

    fn close(&mut self, qp: Option<&mut QpView<'_>>, end: Option<&Disconnect>) -> Option<Instant> {
        self.channel.as_mut()?.close(qp, end)
    }

    fn linger(&mut self) -> Option<Instant> {
        // Closing would not do if a child that the program is spawning still had the socket.
        let _ = self.socket.shutdown(Shutdown::Both);
        None
    }
}

//! Posting work on a QP: the checks, and the choice between sending at once and queueing.

use std::sync::Arc;

use super::ahs::QP_NUMBERS;
use super::buffers::{Buffers, Payload};
use super::keys::{Access, AccessError, Key};
use super::traits::Qp;
use super::work::{Operation, SendFlags, Sge, Status, WorkRequest};
use super::work_queues::{Opaque, PendingBind, QpState, Receive, Unsent, WorkQueues};
use crate::error::{Detail, Error, Kind};
use crate::os::seldom;

/// Why work was not posted.
#[derive(Debug)]
pub enum Refusal {
    /// The QP's state, or its lack of a CQ, does not allow it.
    NotReady,
    /// The queue holds this many, as far as is known. `Device::catch_up` may make room.
    Full(usize),
    Failed(Error),
}

impl From<Error> for Refusal {
    #[inline(always)]
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Result<T> = std::result::Result<T, Refusal>;

#[inline(always)]
pub fn check_sge_count(sges: &[Sge], limit: u32) -> crate::error::Result<()> {
    #[cold]
    fn refuse(count: usize, limit: u32) -> Error {
        let cause =
            format!("{count} segments are more than the {limit} that were asked for at creation");
        Error::argument(2, cause)
    }
    if sges.len() > limit as usize {
        return Err(refuse(sges.len(), limit));
    }
    Ok(())
}

/// Gives the most SGEs that an operation of the IB extension, or an invalidation, may have.
#[inline(never)]
fn check_extension(queues: &WorkQueues, work: &WorkRequest) -> crate::error::Result<u32> {
    if work.operation.is_atomic() && !work.remote_address.is_multiple_of(8) {
        return Err(Error::argument(5, AccessError::Misaligned.reason()));
    }
    let (config, device) = (&queues.config, &queues.device);
    let unsupported = |it| Error::unsupported(format!("{} cannot do {it:?}", device.device));
    match work.operation {
        Operation::SendInvalidate if device.has_invalidate => Ok(config.send_sges),
        Operation::SendDatagram => Ok(config.send_sges),
        Operation::WriteImmediate if device.has_immediate_data => Ok(config.write_sges),
        Operation::FetchAdd | Operation::CompareSwap if device.has_atomics => Ok(1),
        other => Err(unsupported(other)),
    }
}

/// Gives the most SGEs that a read may have. Adding the privilege ourselves would open the LMR to peers.
#[inline(never)]
fn check_sinks(queues: &mut WorkQueues, sges: &[Sge]) -> crate::error::Result<u32> {
    queues.keys.check_local(queues.config.pd.id, sges, true)?;
    let mut is_closed = |sge: &Sge| {
        !queues
            .keys
            .grant(sge.key)
            .access
            .contains(Access::REMOTE_WRITE)
    };
    if sges.iter().any(|sge| sge.length != 0 && is_closed(sge)) {
        let cause = "on iWARP, an RDMA read needs the remote write privilege for its local buffer";
        return Err(Error::new(
            Kind::PrivilegesViolation,
            Detail::PrivilegesRdmaWrite,
            cause,
        ));
    }
    Ok(queues.config.read_sges)
}

/// Gives the request's length.
#[inline(always)]
fn check_request(queues: &mut WorkQueues, work: &WorkRequest, sges: &[Sge]) -> Result<u32> {
    #[cold]
    fn refuse(total: u64, allowed: &str, limit: u32) -> Refusal {
        let cause = format!("the segments hold {total} bytes, and must hold {allowed} {limit}");
        Error::new(Kind::Length, Detail::None, cause).into()
    }
    let limit = match work.operation {
        Operation::Send => queues.config.send_sges,
        Operation::Write => queues.config.write_sges,
        Operation::Read if queues.device.reads_need_remote_write && work.sink_key().is_none() => {
            check_sinks(queues, sges)?
        }
        Operation::Read => queues.config.read_sges,
        _ => check_extension(queues, &work.spilled())?,
    };
    check_sge_count(sges, limit)?;
    let (pd, is_written) = (queues.config.pd.id, work.operation.has_response());
    let total = queues.keys.check_local(pd, sges, is_written)?;
    if total > u64::from(queues.max_message_size) {
        return Err(refuse(total, "at most", queues.max_message_size));
    }
    if work.operation.is_atomic() && total != 8 {
        return Err(refuse(total, "exactly", 8));
    }
    Ok(total as u32)
}

#[inline(always)]
fn check_room<Q: Qp + ?Sized>(qp: &mut Q) -> Result<()> {
    let (held, depth) = (
        qp.queues().requests(),
        qp.queues().config.send_depth as usize,
    );
    if held >= depth {
        seldom();
        return qp
            .has_hidden_room()
            .then_some(())
            .ok_or(Refusal::Full(depth));
    }
    Ok(())
}

/// `ah` is a number from the PD's `AhTable`, as the program has given it back.
pub fn datagram<Q: Qp + ?Sized>(
    qp: &mut Q,
    mut work: WorkRequest,
    ah: u64,
    sges: &[Sge],
) -> Result<()> {
    let queues = qp.queues();
    if queues.state != QpState::Datagrams {
        return flush(queues, work, None);
    }
    let ah = queues.config.pd.ahs.get(ah, 4)?;
    if !QP_NUMBERS.contains(&work.remote_key) {
        let cause = format!("no endpoint has the QP number {:#x}", work.remote_key);
        return Err(Error::argument(4, cause).into());
    }
    work.remote_address = Arc::as_ptr(&ah).cast::<()>().expose_provenance() as u64;
    queues.ahs.drain(..queues.ahs.len() - queues.requests());
    queues.ahs.push_back(ah);
    request(qp, QpState::Datagrams, work, sges).inspect_err(|_| drop(qp.queues().ahs.pop_back()))
}

/// Posts anything but a receive or a bind. `ready` is the state that allows it: `Ready`, but for `datagram`.
#[inline(always)]
pub fn request<Q: Qp + ?Sized>(
    qp: &mut Q,
    ready: QpState,
    mut work: WorkRequest,
    sges: &[Sge],
) -> Result<()> {
    let queues = qp.queues();
    if queues.state != ready || queues.config.send_cq.is_none() {
        return flush(queues, work.spilled(), None);
    }
    work.flags &= queues.config.send_flags;
    let checked_at = queues.keys.known_epoch();
    let length = check_request(queues, &work, sges)?;
    check_room(qp)?;
    // SAFETY: the SGEs were just found registered, and hold `length` bytes.
    unsafe {
        if !(qp.queues().unsent.is_empty() && qp.send_at_once(&work, sges, length)?) {
            seldom();
            queue_request(qp, work, sges, length, checked_at);
        }
    }
    qp.queues().tallies.add(work.operation, length);
    Ok(())
}

/// `checked_at` is as for `Buffers::new`.
///
/// # Safety
/// As for `Qp::send_at_once`.
#[inline(always)]
unsafe fn queue_request<Q: Qp + ?Sized>(
    qp: &mut Q,
    work: WorkRequest,
    sges: &[Sge],
    length: u32,
    checked_at: u64,
) {
    #[inline(never)]
    fn is_freed(queues: &mut WorkQueues, sges: &[Sge]) -> bool {
        (queues.keys.check_local(queues.config.pd.id, sges, false)).is_err()
    }
    let is_small = length <= qp.inline_bytes() && !work.operation.has_response();
    let key_user = qp.lock_key_user();
    let queues = qp.queues();
    // Behind a fence, the bytes to send may be those that an earlier read is still to bring.
    let is_copied = is_small
        && !(work.flags.contains(SendFlags::FENCE) && queues.awaits_responses())
        && !(key_user.is_some() && is_freed(queues, sges));
    let request = queues.unsent.push_back_with(|| Unsent::empty(work));
    request.length = length;
    match is_copied {
        // SAFETY: the caller's promise.
        true => unsafe { request.payload.copy_from(sges, length as usize) },
        false => request.payload = Payload::Registered(Buffers::new(sges, checked_at)),
    }
    drop(key_user);
    qp.transmit();
}

/// A request that is posted after the connection has ended is flushed, behind the earlier ones.
#[cold]
fn flush(queues: &mut WorkQueues, work: WorkRequest, bind: Option<PendingBind>) -> Result<()> {
    let has_ended = matches!(queues.state, QpState::Closing | QpState::Closed);
    let is_its_kind = queues.config.is_datagram == (work.operation == Operation::SendDatagram);
    if !has_ended || !is_its_kind || queues.config.send_cq.is_none() {
        return Err(Refusal::NotReady);
    }
    queues.binds.extend(bind);
    queues.unsent.push_back(Unsent::empty(work));
    if queues.state == QpState::Closed {
        queues.fail_request(Status::Flushed);
    }
    Ok(())
}

/// Posts a bind, whose completion has this `context`. `mw` is from `Mr::create_mw`.
///
/// Another thread may see the completion before this returns, so `settle` comes before that. It gets
/// the key's value, or `None` if the bind is flushed, and gives the key that a failure is to close.
pub fn bind(
    qp: &mut dyn Qp,
    mut work: WorkRequest,
    context: u64,
    mw: Option<&Opaque>,
    settle: impl FnOnce(Option<u32>) -> Option<Arc<Key>>,
) -> Result<()> {
    let queues = qp.queues();
    let is_suppressed = work.flags.contains(SendFlags::SUPPRESS);
    work.flags &= queues.config.send_flags - SendFlags::SUPPRESS;
    let pending = |key| PendingBind {
        context,
        is_suppressed,
        key,
    };
    if queues.state != QpState::Ready || queues.config.send_cq.is_none() {
        return flush(queues, work, Some(pending(settle(None))));
    }
    check_room(qp)?;
    let full = Refusal::Full(qp.queues().requests());
    let key = settle(Some(qp.bind(&work, mw)?.ok_or(full)?));
    qp.queues().binds.push_back(pending(key));
    qp.transmit();
    Ok(())
}

#[inline(always)]
pub fn receive<Q: Qp + ?Sized>(qp: &mut Q, cookie: u64, quiet: bool, sges: &[Sge]) -> Result<()> {
    let queues = qp.queues();
    let (config, epoch) = (&queues.config, queues.keys.known_epoch());
    if sges.len() > config.receive_sges as usize
        || queues.receives.len() >= config.receive_depth as usize
        || queues.state == QpState::Closed
    {
        return refuse_or_flush_receive(queues, cookie, sges);
    }
    let capacity = queues.keys.check_local(config.pd.id, sges, true)?;
    queues.push_receive(Receive {
        cookie,
        quiet: quiet & config.has_quiet_receives,
        buffers: Buffers::new(sges, epoch),
    });
    if let Err(error) = qp.receive_posted(sges) {
        qp.queues().receives.pop_back();
        return Err(error.into());
    }
    qp.queues().has_posted_receives = true;
    qp.queues().tallies.add_posted_receive(capacity);
    Ok(())
}

#[cold]
#[inline(never)]
fn refuse_or_flush_receive(queues: &mut WorkQueues, cookie: u64, sges: &[Sge]) -> Result<()> {
    let config = &queues.config;
    if config.srq.is_some() || config.receive_cq.is_none() {
        return Err(Refusal::NotReady);
    }
    check_sge_count(sges, config.receive_sges)?;
    if queues.state != QpState::Closed {
        queues.keys.check_local(config.pd.id, sges, true)?;
        return Err(Refusal::Full(config.receive_depth as usize));
    }
    queues.receives.push_back(Receive::unchecked(cookie, &[]));
    queues.fail_receive(Status::Flushed);
    Ok(())
}

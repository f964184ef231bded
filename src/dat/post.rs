//! Posting data transfers. A post takes its QP's lock, and the IA's only to find out why it cannot go on.

use std::sync::Arc;

use super::dispatch::lock;
use super::handle::{Handle, HandleKind, ia_has_failed};
use super::objects::{CompletionFlags, Ep, Ia, queue_full};
use crate::error::{Detail, Error, Kind, Result};
use crate::open::if_qp;
use crate::os::pool::Ref;
use crate::os::thread::defer_cancellation;
use crate::transport::Qp;
use crate::transport::keys::{Access, Key};
use crate::transport::post::{self, Refusal};
use crate::transport::work::{Sge, WorkRequest};
use crate::transport::work_queues::QpState::Ready;

/// No transport takes more SGEs than this, so the C layer need not convert more.
pub const SEGMENT_BOUND: usize = 256;

type Posted = std::result::Result<(), Refusal>;
type Attempt<'a> = &'a mut dyn FnMut(&mut dyn Qp) -> Posted;

/// Returns from the calling function if `$post`, run on the endpoint's QP, succeeds. Otherwise gives
/// the refusal, and the QP if there is one.
macro_rules! post_or {
    ($handle:expr, |$qp:ident| $post:expr) => {
        'refused: {
            if let Some(object) = $handle.object() {
                if_qp!(object, |cell| {
                    if let Some(mut guard) = cell.lock() {
                        let $qp = &mut *guard;
                        match $post {
                            Ok(()) => {
                                guard.unlock();
                                return Ok(());
                            }
                            Err(refusal) => {
                                let qp = guard.downgrade().upcast::<dyn Qp>(|it| it);
                                break 'refused (refusal, Some(qp));
                            }
                        }
                    }
                });
            }
            (Refusal::NotReady, None)
        }
    };
}

/// Posts anything but a receive, a bind or a datagram. `flags` replace those in `work`.
#[inline(always)]
pub fn request(
    handle: Handle,
    mut work: WorkRequest,
    flags: CompletionFlags,
    sges: &[Sge],
) -> Result<()> {
    work.flags = flags.into();
    let refused = post_or!(handle, |qp| post::request(qp, Ready, work, sges));
    let work = work.spilled();
    let attempt: Attempt<'_> = &mut move |qp| post::request(qp, Ready, work, sges);
    try_again(handle, refused, ("request", Ep::check_can_request), attempt)
}

/// `work` has the QP number that goes with the address handle `ah`.
pub fn datagram(
    handle: Handle,
    mut work: WorkRequest,
    flags: CompletionFlags,
    ah: u64,
    sges: &[Sge],
) -> Result<()> {
    // This may be what destroys an AH that the program has freed.
    let _deferred = defer_cancellation();
    work.flags = flags.into();
    let refused = post_or!(handle, |qp| post::datagram(qp, work, ah, sges));
    let attempt: Attempt<'_> = &mut |qp| post::datagram(qp, work, ah, sges);
    try_again(
        handle,
        refused,
        ("request", Ep::check_can_send_datagram),
        attempt,
    )
}

#[inline(always)]
pub fn receive(handle: Handle, cookie: u64, flags: CompletionFlags, sges: &[Sge]) -> Result<()> {
    let quiet = flags.contains(CompletionFlags::UNSIGNALLED);
    let refused = post_or!(handle, |qp| post::receive(qp, cookie, quiet, sges));
    let attempt: Attempt<'_> = &mut move |qp| post::receive(qp, cookie, quiet, sges);
    try_again(handle, refused, ("receive", Ep::check_can_receive), attempt)
}

/// A full queue may have completions that nobody has looked for. And the QP may not have heard yet
/// what the endpoint's state is, or only the endpoint can say what is wrong with it.
#[cold]
#[inline(never)]
fn try_again(
    handle: Handle,
    (mut refusal, qp): (Refusal, Option<Ref<dyn Qp>>),
    (queue, check_state): (&str, fn(&Ep) -> Result<()>),
    attempt: Attempt<'_>,
) -> Result<()> {
    let _deferred = defer_cancellation();
    if let (Refusal::Full(_), Some(qp)) = (&refusal, qp) {
        let Err(second) = attempt_twice(qp, attempt) else {
            return Ok(());
        };
        refusal = second;
    }
    if !matches!(refusal, Refusal::NotReady) {
        return Err(explain(refusal, queue));
    }
    let mut ia = lock(handle, HandleKind::Ep)?;
    let ep = ia.eps.find(handle)?;
    check_state(ep)?;
    attempt_twice(ep.qp().ok_or_else(ia_has_failed)?, attempt)
        .map_err(|refusal| explain(refusal, queue))
}

/// The second attempt comes if the queue is full, after a look for completions.
pub(super) fn attempt_twice(qp: Ref<dyn Qp>, attempt: Attempt<'_>) -> Posted {
    let mut guard = qp.lock().ok_or(Refusal::NotReady)?;
    let device = match attempt(&mut *guard) {
        Err(Refusal::Full(_)) => guard.device(),
        outcome => return outcome,
    };
    drop(guard);
    device.catch_up(qp);
    attempt(&mut *qp.lock().ok_or(Refusal::NotReady)?)
}

/// For an endpoint whose state allows the post.
pub(super) fn explain(refusal: Refusal, queue: &str) -> Error {
    match refusal {
        Refusal::Failed(error) => error,
        Refusal::Full(depth) => queue_full(queue, depth as u32),
        Refusal::NotReady => ia_has_failed(),
    }
}

/// Reads into local memory that is named by an RMR's context, or by an LMR's remote one.
pub fn read_to_rmr(
    handle: Handle,
    mut work: WorkRequest,
    flags: CompletionFlags,
    local: Sge,
) -> Result<()> {
    let mut ia = lock(handle, HandleKind::Ep)?;
    ia.eps.find(handle)?.check_can_request()?;
    let key = local_key_behind(&ia, local)?;
    let is_open = |mw: Arc<Key>| mw.grant.access.contains(Access::REMOTE_WRITE);
    if ia.adapter.description.reads_need_remote_write
        && ia.adapter.keys.get_mw(local.key).is_some_and(is_open)
    {
        work.operand = local.key.into();
    }
    drop(ia);
    request(handle, work, flags, &[Sge { key, ..local }])
}

fn local_key_behind(ia: &Ia, range: Sge) -> Result<u32> {
    let Some(mw) = ia.adapter.keys.get_mw(range.key) else {
        return ia.lock_lmrs()?.local_key_of(range.key).ok_or_else(|| {
            let cause = format!("no RMR or LMR of this IA has context {:#x}", range.key);
            Error::new(Kind::ProtectionViolation, Detail::ProtectionWrite, cause)
        });
    };
    if !mw.grant.covers(range.address, range.length.into()) {
        return Err(Error::argument(2, "the range is outside the RMR"));
    }
    if !mw.grant.access.intersects(Access::ANY_WRITE) {
        let cause = "the RMR is bound without a write privilege";
        let detail = Detail::PrivilegesWrite;
        return Err(Error::new(Kind::PrivilegesViolation, detail, cause));
    }
    Ok(mw.mr_key)
}

//! Posting data transfers: the hot path.

use udapl::dat::ep::CompletionFlags;
use udapl::dat::post::{self, SEGMENT_BOUND};
use udapl::dat::{Handle, srq};
use udapl::error::Result;
use udapl::transport::work::{Operation, Sge, WorkRequest};

use crate::arguments::{Cookie, array};
use crate::types::*;

/// Runs `$post` on the triplets of arguments 2 and 3, as SGEs. It is compiled apart for a list of one,
/// which then needs no loop.
macro_rules! with_segments {
    ($count:expr, $triplets:expr, |$segments:ident| $post:expr) => {
        if $count == 1 && !$triplets.is_null() {
            #[cfg(dat2)]
            let $segments = std::slice::from_ref(&*$triplets.cast::<Sge>());
            #[cfg(not(dat2))]
            let $segments = &[segment(&*$triplets)?];
            $post
        } else {
            udapl::os::seldom();
            with_list($count, $triplets, move |$segments| $post)
        }
    };
}

/// In 2.0 the triplets are SGEs as they stand.
#[cfg(dat2)]
#[inline(never)]
pub(super) unsafe fn with_list(
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    post: impl FnOnce(&[Sge]) -> Result<()>,
) -> Result<()> {
    use std::mem::offset_of;
    const {
        assert!(size_of::<Sge>() == size_of::<DAT_LMR_TRIPLET>());
        assert!(offset_of!(Sge, length) == offset_of!(DAT_LMR_TRIPLET, segment_length));
        assert!(offset_of!(Sge, key) == offset_of!(DAT_LMR_TRIPLET, lmr_context));
    }
    // SAFETY: the list is the caller's, and the two layouts agree.
    post(unsafe { array(count, triplets.cast::<Sge>(), SEGMENT_BOUND, 2, "segments") }?)
}

/// In 1.2 they are converted on the stack.
#[cfg(not(dat2))]
#[inline(never)]
unsafe fn with_list(
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    post: impl FnOnce(&[Sge]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the list is the caller's.
    let triplets = unsafe { array(count, triplets, SEGMENT_BOUND, 2, "segments") }?;
    let mut room = [const { std::mem::MaybeUninit::uninit() }; SEGMENT_BOUND];
    for (place, triplet) in room.iter_mut().zip(triplets) {
        place.write(segment(triplet)?);
    }
    // SAFETY: that many have just been written.
    post(unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), triplets.len()) })
}

/// It reads the members one by one, for the reason that `Sge::member_by_member` gives.
#[inline(always)]
pub(super) fn segment(triplet: &DAT_LMR_TRIPLET) -> Result<Sge> {
    use std::ptr::read_volatile;
    // SAFETY: these are references.
    let (address, length, key) = unsafe {
        (
            read_volatile(&triplet.virtual_address),
            read_volatile(&triplet.segment_length),
            read_volatile(&triplet.lmr_context),
        )
    };
    #[cfg(not(dat2))]
    let length = u32::try_from(length).map_err(|_| {
        use udapl::error::{Detail, Error, Kind};
        Error::new(
            Kind::Length,
            Detail::None,
            "a segment must be shorter than 4 GiB",
        )
    })?;
    Ok(Sge {
        address,
        length,
        key,
    })
}

/// The remote length is not read: programs advertise one size and move another.
#[inline(always)]
pub(super) fn rdma(operation: Operation, cookie: u64, remote: &DAT_RMR_TRIPLET) -> WorkRequest {
    #[cfg(dat2)]
    let remote_address = remote.virtual_address;
    #[cfg(not(dat2))]
    let remote_address = remote.target_address;
    WorkRequest {
        cookie,
        operation,
        remote_key: remote.rmr_context,
        remote_address,
        ..WorkRequest::default()
    }
}

#[inline(always)]
pub(super) unsafe fn request(
    ep: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    work: WorkRequest,
    flags: CompletionFlags,
) -> Result<()> {
    // SAFETY: the list is the caller's.
    unsafe {
        with_segments!(count, triplets, |segments| post::request(
            ep, work, flags, segments
        ))
    }
}

#[inline(always)]
pub unsafe fn ep_post_send(
    ep: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    Cookie(cookie): Cookie,
    flags: CompletionFlags,
) -> Result<()> {
    let work = WorkRequest {
        cookie,
        operation: Operation::Send,
        ..WorkRequest::default()
    };
    // SAFETY: the list is the caller's.
    unsafe { request(ep, count, triplets, work, flags) }
}

#[inline(always)]
pub unsafe fn ep_post_rdma_write(
    ep: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    Cookie(cookie): Cookie,
    remote: &DAT_RMR_TRIPLET,
    flags: CompletionFlags,
) -> Result<()> {
    // SAFETY: the list is the caller's.
    unsafe {
        request(
            ep,
            count,
            triplets,
            rdma(Operation::Write, cookie, remote),
            flags,
        )
    }
}

#[inline(always)]
pub unsafe fn ep_post_rdma_read(
    ep: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    Cookie(cookie): Cookie,
    remote: &DAT_RMR_TRIPLET,
    flags: CompletionFlags,
) -> Result<()> {
    // SAFETY: the list is the caller's.
    unsafe {
        request(
            ep,
            count,
            triplets,
            rdma(Operation::Read, cookie, remote),
            flags,
        )
    }
}

#[inline(always)]
pub unsafe fn ep_post_recv(
    ep: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    Cookie(cookie): Cookie,
    flags: CompletionFlags,
) -> Result<()> {
    // SAFETY: the list is the caller's.
    unsafe {
        with_segments!(count, triplets, |segments| post::receive(
            ep, cookie, flags, segments
        ))
    }
}

#[inline(always)]
pub unsafe fn srq_post_recv(
    srq: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    Cookie(cookie): Cookie,
) -> Result<()> {
    // SAFETY: the list is the caller's.
    unsafe {
        with_segments!(count, triplets, |segments| {
            srq::post_receive(srq, cookie, segments)
        })
    }
}

#[cfg(dat2)]
pub unsafe fn ep_post_send_with_invalidate(
    ep: Handle,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    Cookie(cookie): Cookie,
    flags: CompletionFlags,
    invalidate: DAT_BOOLEAN,
    remote_key: DAT_RMR_CONTEXT,
) -> Result<()> {
    let operation = if invalidate == DAT_FALSE {
        Operation::Send
    } else {
        Operation::SendInvalidate
    };
    let work = WorkRequest {
        cookie,
        operation,
        remote_key,
        ..WorkRequest::default()
    };
    // SAFETY: the list is the caller's.
    unsafe { request(ep, count, triplets, work, flags) }
}

#[cfg(dat2)]
pub fn ep_post_rdma_read_to_rmr(
    ep: Handle,
    local: &DAT_RMR_TRIPLET,
    Cookie(cookie): Cookie,
    remote: &DAT_RMR_TRIPLET,
    flags: CompletionFlags,
) -> Result<()> {
    let local = Sge {
        address: local.virtual_address,
        length: local.segment_length,
        key: local.rmr_context,
    };
    post::read_to_rmr(ep, rdma(Operation::Read, cookie, remote), flags, local)
}

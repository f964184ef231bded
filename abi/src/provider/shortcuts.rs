//! The three commonest posts try the core's shortcut first, and otherwise start again in full.
//!
//! Kept apart from all checks and errors, the usual case needs half the instructions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use udapl::objects::{Handle, post};
use udapl::transport::work::{Operation, Segment, Work};

use super::full_slots;
use super::transfer::{rdma, segment};
use crate::types::*;

/// The program has often just stored the members one by one. A load that spanned two of them would
/// wait for all earlier stores, the last message's into shared memory among them.
#[inline(always)]
fn member_by_member(triplet: &DAT_LMR_TRIPLET) -> DAT_LMR_TRIPLET {
    // SAFETY: these are references.
    unsafe {
        DAT_LMR_TRIPLET {
            virtual_address: std::ptr::read_volatile(&triplet.virtual_address),
            segment_length: std::ptr::read_volatile(&triplet.segment_length),
            lmr_context: std::ptr::read_volatile(&triplet.lmr_context),
            #[cfg(not(dat2))]
            pad: 0,
        }
    }
}

/// Runs `shortcut` if the list holds one segment, and says whether that has done the job.
#[inline(always)]
unsafe fn with_one_segment(
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    shortcut: impl FnOnce(&Segment) -> Option<()>,
) -> bool {
    if count != 1 {
        return false;
    }
    // SAFETY: the list is the caller's, and has one element unless it is null.
    let only = unsafe { triplets.as_ref() }.map(member_by_member);
    // After a panic the full call meets the same bug, and reports it.
    catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || shortcut(&segment(&only?).ok()?),
    ))
    .is_ok_and(|done| done.is_some())
}

#[inline(always)]
fn request(
    ep: DAT_EP_HANDLE,
    work: Work,
    flags: DAT_COMPLETION_FLAGS,
    segment: &Segment,
) -> Option<()> {
    if flags & !DAT_COMPLETION_SUPPRESS_FLAG != 0 {
        return None;
    }
    post::request_quickly(Handle::from_pointer(ep), work, flags != 0, segment)
}

#[inline(always)]
fn number(cookie: DAT_DTO_COOKIE) -> u64 {
    // SAFETY: any bits are a number.
    unsafe { cookie.as_64 }
}

pub unsafe extern "C" fn ep_post_send(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    let work = Work {
        cookie: number(cookie),
        operation: Operation::Send,
        ..Work::default()
    };
    // SAFETY: the arguments are the caller's.
    unsafe {
        if with_one_segment(
            count,
            triplets,
            #[inline(always)]
            |segment| request(ep, work, flags, segment),
        ) {
            return DAT_SUCCESS;
        }
        full_slots::ep_post_send(ep, count, triplets, cookie, flags)
    }
}

pub unsafe extern "C" fn ep_post_rdma_write(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    // SAFETY: the arguments are the caller's.
    unsafe {
        if let Some(remote) = remote.as_ref()
            && let work = rdma(Operation::Write, number(cookie), remote)
            && with_one_segment(
                count,
                triplets,
                #[inline(always)]
                |segment| request(ep, work, flags, segment),
            )
        {
            return DAT_SUCCESS;
        }
        full_slots::ep_post_rdma_write(ep, count, triplets, cookie, remote, flags)
    }
}

pub unsafe extern "C" fn ep_post_recv(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    let handle = Handle::from_pointer(ep);
    // SAFETY: the arguments are the caller's.
    unsafe {
        if flags == DAT_COMPLETION_DEFAULT_FLAG
            && with_one_segment(
                count,
                triplets,
                #[inline(always)]
                |segment| post::receive_quickly(handle, number(cookie), segment),
            )
        {
            return DAT_SUCCESS;
        }
        full_slots::ep_post_recv(ep, count, triplets, cookie, flags)
    }
}

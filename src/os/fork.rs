//! Keeps our descriptors out of a child of `fork`.
//!
//! A child that held a copy of a socket would hide its parent's death from the peer, and keep the
//! parent's ports taken. Close-on-exec does not help a child that never calls exec.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> =
        const { RefCell::new(None) };
}

fn descriptors() -> MutexGuard<'static, BTreeSet<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has `fork` call `before` in the parent, then one of the other two in each process.
pub fn on_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the handlers are safe functions of a library that is never unloaded.
    if unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) } != 0 {
        log::warn!("no memory for fork handlers: a forked child must not call DAT functions");
    }
}

extern "C" fn before_fork() {
    let _ = HELD_OVER_FORK.try_with(|held| held.replace(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = HELD_OVER_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut inherited)) = HELD_OVER_FORK.try_with(RefCell::take) {
        for descriptor in std::mem::take(&mut *inherited) {
            // SAFETY: its owner belongs to an adapter, and a child forgets its parent's adapters
            // without using or dropping them.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Shows each [`Private`] descriptor of this process. `visit` must not make or drop one.
pub fn for_each_private(mut visit: impl FnMut(BorrowedFd<'_>)) {
    for &descriptor in descriptors().iter() {
        // SAFETY: an owner takes its descriptor out of the set, which we hold, before closing it.
        visit(unsafe { BorrowedFd::borrow_raw(descriptor) });
    }
}

/// A descriptor's owner, whose descriptor is closed in a child of `fork`.
#[derive(Debug)]
pub struct Private<T: AsFd>(T);

impl<T: AsFd> Private<T> {
    pub fn new(owner: T) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| on_fork(before_fork, in_parent, in_child));
        descriptors().insert(owner.as_fd().as_raw_fd());
        Self(owner)
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        descriptors().remove(&self.0.as_fd().as_raw_fd());
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Starts threads that take none of the program's signals.

use std::io;
use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut all = MaybeUninit::uninit();
    let mut previous = MaybeUninit::uninit();
    // A thread inherits its creator's mask, so this leaves no moment when it is unblocked.
    // SAFETY: sigfillset fills `all`, and pthread_sigmask then fills `previous`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr());
    }
    let thread = Builder::new().name(name.into()).spawn(body);
    // SAFETY: `previous` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), std::ptr::null_mut()) };
    thread
}

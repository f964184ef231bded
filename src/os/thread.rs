//! Keeps our threads from the program's signals, and the program's threads from being cancelled
//! while they are inside us.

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

unsafe extern "C" {
    fn pthread_setcancelstate(state: libc::c_int, previous: *mut libc::c_int) -> libc::c_int;
}

/// While this lives, `pthread_cancel` of this thread stays pending. It would otherwise unwind
/// through us from any blocking function of libc, which aborts the process.
///
/// The data path cannot afford one. It makes its system calls directly, and not through libc.
pub struct Uncancellable(libc::c_int);

pub fn defer_cancellation() -> Uncancellable {
    const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;
    let mut previous = 0;
    // SAFETY: `previous` is a valid place for the result.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous) };
    Uncancellable(previous)
}

/// For the data path. On some processors, such as POWER, rustix calls libc after all.
#[inline(always)]
pub fn defer_cancellation_unless_direct() -> Option<Uncancellable> {
    let is_direct = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
    (!is_direct).then(defer_cancellation)
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: the state is one that the function gave, and the result may be null.
        unsafe { pthread_setcancelstate(self.0, std::ptr::null_mut()) };
    }
}

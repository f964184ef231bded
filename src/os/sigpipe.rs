//! Keeps SIGPIPE from the program, for the calls that have no `MSG_NOSIGNAL`.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::thread::defer_cancellation;

fn only_sigpipe() -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call fills the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
        set.assume_init()
    }
}

fn holds_sigpipe(set: &libc::sigset_t) -> bool {
    // SAFETY: the set is a reference.
    unsafe { libc::sigismember(set, libc::SIGPIPE) == 1 }
}

/// Says whether it was blocked before.
fn change_mask(how: libc::c_int) -> bool {
    let mut previous = only_sigpipe();
    // SAFETY: both sets are references.
    unsafe { libc::pthread_sigmask(how, &only_sigpipe(), &mut previous) };
    holds_sigpipe(&previous)
}

fn is_pending() -> bool {
    let mut pending = only_sigpipe();
    // SAFETY: the set is a reference.
    unsafe { libc::sigpending(&mut pending) };
    holds_sigpipe(&pending)
}

/// Runs `call`, and discards its signal if `may_have_raised` says that there can be one. A signal that
/// the program already had pending stays so.
pub fn without_sigpipe<T>(call: impl FnOnce() -> T, may_have_raised: impl FnOnce(&T) -> bool) -> T {
    let was_blocked = change_mask(libc::SIG_BLOCK);
    let was_pending = was_blocked && is_pending();
    let outcome = call();
    if !was_pending && may_have_raised(&outcome) {
        let _deferred = defer_cancellation();
        // SAFETY: zeros are a wait of no time, and the signal's details may be null.
        unsafe { libc::sigtimedwait(&only_sigpipe(), null_mut(), &std::mem::zeroed()) };
    }
    if !was_blocked {
        change_mask(libc::SIG_UNBLOCK);
    }
    outcome
}

/// For tests, whose process ignores the signal: it shows only while it is blocked.
#[cfg(test)]
pub fn raises_sigpipe(call: impl FnOnce()) -> bool {
    let call_and_look = || {
        call();
        is_pending()
    };
    without_sigpipe(call_and_look, |_| true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raise() {
        // SAFETY: the signal is blocked, and would be ignored.
        unsafe { libc::raise(libc::SIGPIPE) };
    }

    #[test]
    fn only_the_signal_of_the_call_is_discarded() {
        assert!(raises_sigpipe(raise));
        assert!(!raises_sigpipe(|| without_sigpipe(raise, |()| true)));
        assert!(raises_sigpipe(|| {
            raise();
            without_sigpipe(raise, |()| true);
        }));
        assert!(!change_mask(libc::SIG_UNBLOCK));
    }
}

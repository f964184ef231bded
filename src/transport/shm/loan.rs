//! Copies that go straight between two processes, and ranges of memory that are lent for them.
//!
//! Taking memory back must not wait for ever on a peer that is stopped between checking that it may
//! copy and making the call. So the kernel reads the call's remote `iovec` from the shared region,
//! where the owner can spoil it; after that only a call that has begun needs waiting for.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use smallvec::SmallVec;
use socket2::Socket;

use crate::os::fork::Private;
use crate::os::thread::defer_cancellation;
use crate::transport::soft::memory::{Gather, Source, Target};

/// The kernel needs a fraction of a millisecond for our longest copy. A peer that takes this long
/// is stopped.
const PATIENCE: Duration = Duration::from_secs(1);

/// An `iovec` in the peer's address space. The kernel stops at the first one that faults.
#[derive(Default)]
#[repr(C)]
pub struct RemoteRange {
    address: AtomicUsize,
    length: AtomicUsize,
}

impl RemoteRange {
    pub fn set(&self, address: usize, length: usize) {
        self.address.store(address, Relaxed);
        self.length.store(length, Relaxed);
    }

    pub fn spoil(&self) {
        self.address.store(0, SeqCst);
    }
}

/// The process at the other end, which belongs to our user.
#[derive(Debug)]
pub struct Process {
    id: libc::pid_t,
    socket: Arc<Private<Socket>>,
    is_out_of_reach: bool,
}

impl Process {
    pub fn new(id: libc::pid_t, socket: Arc<Private<Socket>>) -> Self {
        Self {
            id,
            socket,
            is_out_of_reach: false,
        }
    }

    /// The kernel has refused a copy, or the process has gone.
    pub fn is_out_of_reach(&self) -> bool {
        self.is_out_of_reach
    }

    /// Whether its id still names the program that we connected to.
    pub fn is_still_there(&mut self) -> bool {
        let mut entries = [PollFd::from_borrowed_fd(
            self.socket.as_fd(),
            PollFlags::RDHUP,
        )];
        let has_hung_up =
            poll(&mut entries, Some(&Default::default())).is_ok_and(|ready| ready != 0);
        self.is_out_of_reach |= has_hung_up;
        !has_hung_up
    }

    /// Waits out a copy that it is making. `false` if it is stopped, or dead, instead.
    pub fn wait_while(&mut self, is_copying: impl Fn() -> bool) -> bool {
        let _deferred = defer_cancellation();
        let started = Instant::now();
        while is_copying() {
            if !self.is_still_there() {
                return false;
            }
            if started.elapsed() > PATIENCE {
                log::warn!(
                    "process {} seems stopped in the middle of a copy; going on without it",
                    self.id
                );
                return false;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        true
    }

    /// Says whether all of it was written.
    #[inline(always)]
    pub fn write(&mut self, payload: Gather<'_>, destination: &[RemoteRange]) -> bool {
        let length = payload.length();
        let vector = |piece: Source<'_>| libc::iovec {
            iov_base: piece.as_ptr() as _,
            iov_len: piece.length(),
        };
        let (one, several): (_, SmallVec<[_; 4]>);
        let local: &[libc::iovec] = match { payload }.next() {
            Some(whole) if whole.length() == length => {
                one = [vector(whole)];
                &one
            }
            _ => {
                several = payload.map(vector).collect();
                &several
            }
        };
        let (remote, pieces) = (destination.as_ptr().cast(), destination.len());
        // SAFETY: the local pieces are readable, and `remote` has the layout of iovecs. Whatever the
        // peer does to those, only its own memory is written.
        let copied = unsafe {
            libc::process_vm_writev(
                self.id,
                local.as_ptr(),
                local.len() as _,
                remote,
                pieces as _,
                0,
            )
        };
        self.judge(copied, length)
    }

    /// Says whether all of it was read.
    pub fn read(&mut self, room: Target<'_>, source: &RemoteRange) -> bool {
        let local = libc::iovec {
            iov_base: room.as_ptr().cast(),
            iov_len: room.length(),
        };
        // SAFETY: the local range is writable, and bounds the copy whatever the peer does to `source`.
        let copied = unsafe {
            libc::process_vm_readv(self.id, &local, 1, std::ptr::from_ref(source).cast(), 1, 0)
        };
        self.judge(copied, room.length())
    }

    fn judge(&mut self, copied: isize, wanted: usize) -> bool {
        if copied < 0
            && let error = io::Error::last_os_error()
            && error.raw_os_error() != Some(libc::EFAULT)
        {
            log::info!("cannot copy straight between the processes ({error}); using the ring");
            self.is_out_of_reach = true;
        }
        copied == wanted as isize
    }
}

const CLOSED: u32 = 0;
const OPEN: u32 = 1;
const IN_USE: u32 = 2;
const FILLED: u32 = 3;
/// Recalled from a stopped borrower, which may still act on it. It is never opened again.
const ABANDONED: u32 = 4;

/// One range of memory that its owner lets the peer copy to or from.
#[derive(Default)]
#[repr(C)]
pub struct Loan {
    state: AtomicU32,
    address: AtomicUsize,
    length: AtomicUsize,
    /// The part that the borrower is copying.
    in_use: [RemoteRange; 1],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Withdrawal {
    /// The range is the owner's again, and the borrower has not filled it.
    Unfilled,
    Filled,
    InUse,
}

/// The owner's part.
impl Loan {
    /// `false` if this loan can no longer be used.
    pub fn open(&self, address: usize, length: usize) -> bool {
        self.address.store(address, Relaxed);
        self.length.store(length, Relaxed);
        self.state
            .compare_exchange(CLOSED, OPEN, Release, Relaxed)
            .is_ok()
    }

    pub fn is_in_use(&self) -> bool {
        self.state.load(Acquire) == IN_USE
    }

    pub fn try_withdraw(&self) -> Withdrawal {
        let close = |state| matches!(state, OPEN | FILLED).then_some(CLOSED);
        match self.state.fetch_update(AcqRel, Acquire, close) {
            Ok(FILLED) => Withdrawal::Filled,
            Err(IN_USE) => Withdrawal::InUse,
            _ => Withdrawal::Unfilled,
        }
    }

    /// Afterwards the borrower no longer touches the range.
    pub fn recall(&self, borrower: &mut Process) {
        if self.try_withdraw() == Withdrawal::InUse {
            self.in_use[0].spoil();
            if !borrower.wait_while(|| self.try_withdraw() == Withdrawal::InUse) {
                self.in_use[0].spoil();
                self.state.store(ABANDONED, SeqCst);
            }
        }
    }
}

/// The borrower's part.
impl Loan {
    /// Where the range is, if it is on offer.
    pub fn offered(&self) -> Option<(usize, usize)> {
        (self.state.load(Acquire) == OPEN)
            .then(|| (self.address.load(Relaxed), self.length.load(Relaxed)))
    }

    /// Runs `copy` on a part of the range that `offered` gave. It counts only if the loan outlasts it.
    fn borrow(&self, part: (usize, usize), success: u32, copy: impl FnOnce() -> bool) -> bool {
        self.in_use[0].set(part.0, part.1);
        if self
            .state
            .compare_exchange(OPEN, IN_USE, AcqRel, Relaxed)
            .is_err()
        {
            return false;
        }
        let is_copied = copy();
        let next = if is_copied { success } else { CLOSED };
        self.state
            .compare_exchange(IN_USE, next, AcqRel, Relaxed)
            .is_ok()
            && is_copied
    }

    pub fn read(&self, owner: &mut Process, address: usize, room: Target<'_>) -> bool {
        self.borrow((address, room.length()), OPEN, || {
            owner.read(room, &self.in_use[0])
        })
    }

    pub fn fill(&self, owner: &mut Process, address: usize, payload: Gather<'_>) -> bool {
        self.borrow((address, payload.length()), FILLED, || {
            owner.write(payload, &self.in_use)
        })
    }
}

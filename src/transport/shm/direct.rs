//! RDMA writes that the initiator makes itself, with `process_vm_writev`.
//!
//! A target that spins on its memory polls nothing, and waking its thread takes ten times as long
//! as this. So the target lends the keys that the peer has used, in a table that both can see.
//!
//! Taking a key back must not wait for ever on a peer that is stopped between checking the table
//! and making the call. The kernel reads the call's destination from the shared region, where the
//! target can spoil it; after that only a call that has begun needs waiting for.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use smallvec::SmallVec;

use super::region::Region;
use crate::transport::soft::memory::Gather;
use crate::transport::soft::port::Port;

const GRANTS: usize = 32;
/// Longer writes are quicker through the ring, where both cores copy.
const MAX_BYTES: usize = 32 << 10;
/// The kernel needs microseconds for such a write. A peer that takes this long is stopped.
const REVOKE_PATIENCE: Duration = Duration::from_secs(1);
/// A process id cannot come to name another process in this time.
const LIVENESS_HOLDS: Duration = Duration::from_millis(1);
/// This many writes with no gap between them are a stream, for which waking the target pays.
const STREAM_WRITES: u32 = 64;
const STREAM_GAP: Duration = Duration::from_nanos(400);

#[repr(C)]
struct Grant {
    /// 0 if there is none.
    key: AtomicU32,
    address: AtomicU64,
    length: AtomicU64,
}

#[repr(C)]
pub struct Grants([Grant; GRANTS]);

/// The write that a side is making.
#[repr(C)]
pub struct DirectWrite {
    /// Two `iovec`s. The kernel stops at the first one that faults.
    destination: [AtomicUsize; 4],
    /// Its key in the low half, or 0 between writes. The high half counts writes.
    current: AtomicU64,
}

/// Whether the other end has closed its socket, or died.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut entries = [PollFd::from_borrowed_fd(socket, PollFlags::RDHUP)];
    poll(&mut entries, Some(&Default::default())).is_ok_and(|ready| ready != 0)
}

/// The target's part.
#[derive(Debug, Default)]
pub struct Lender {
    /// Our own copy of the table's keys, which the peer cannot spoil.
    keys: [u32; GRANTS],
    has_lent: bool,
}

impl Lender {
    /// The peer has written through `key`, and will likely do so again.
    #[inline(always)]
    pub fn offer(&mut self, key: u32, region: &Region, port: &mut Port<'_>) {
        if self.keys[key as usize % GRANTS] != key {
            self.lend(key, region, port);
        }
    }

    #[inline(never)]
    fn lend(&mut self, key: u32, region: &Region, port: &mut Port<'_>) {
        let Some(lent) = port.lend(key) else {
            return;
        };
        let entry = &region.ours().grants.0.0[key as usize % GRANTS];
        entry.key.store(0, Relaxed);
        entry.address.store(lent.address, Release);
        entry.length.store(lent.length, Release);
        entry.key.store(key, Release);
        self.keys[key as usize % GRANTS] = key;
        self.has_lent = true;
    }

    /// Takes back one key, or all. Afterwards the peer writes nothing through them.
    pub fn revoke(&mut self, only: Option<u32>, region: &Region, socket: BorrowedFd<'_>) {
        if !self.has_lent {
            return;
        }
        let is_revoked = |key: u32| key != 0 && only.is_none_or(|only| only == key);
        for (key, entry) in self.keys.iter_mut().zip(&region.ours().grants.0.0) {
            if is_revoked(*key) {
                *key = 0;
                entry.key.store(0, Relaxed);
            }
        }
        // Pairs with the fence in `write`: it sees the table changed, or we see it at work.
        fence(SeqCst);
        let write = &region.theirs().direct_write.0;
        let current = write.current.load(Acquire);
        if !is_revoked(current as u32) {
            return;
        }
        write.destination[0].store(0, SeqCst);
        let started = Instant::now();
        while write.current.load(Acquire) == current
            && started.elapsed() < REVOKE_PATIENCE
            && !has_hung_up(socket)
        {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// The initiator's part.
#[derive(Debug)]
pub struct Writer {
    process: libc::pid_t,
    writes: u64,
    seen_alive: Option<Instant>,
    last_finished: Instant,
    without_gap: u32,
    is_denied: bool,
}

impl Writer {
    pub fn new(process: libc::pid_t) -> Self {
        Self {
            process,
            writes: 0,
            seen_alive: None,
            last_finished: Instant::now(),
            without_gap: 0,
            is_denied: false,
        }
    }

    pub fn may_take(&self, length: usize) -> bool {
        (1..=MAX_BYTES).contains(&length) && !self.is_denied
    }

    /// Says whether the write has landed. If not, its last byte has not, and the ring takes it.
    pub fn write(
        &mut self,
        (key, address): (u32, u64),
        payload: Gather<'_>,
        region: &Region,
        socket: BorrowedFd<'_>,
    ) -> bool {
        let length = payload.length();
        if !is_granted(region, key, address, length as u64) || !self.is_worthwhile(socket) {
            return false;
        }
        // The kernel's copy keeps no order within a piece, so the end goes as a piece of its own.
        let start = address as usize;
        let in_last_line = (start + length - 1) % 64 + 1;
        let tail = if length <= in_last_line.min(8) {
            0
        } else {
            in_last_line.min(8)
        };
        let write = &region.ours().direct_write.0;
        for (word, value) in
            write
                .destination
                .iter()
                .zip([start, length - tail, start + length - tail, tail])
        {
            word.store(value, Relaxed);
        }
        self.writes += 1;
        write
            .current
            .store(self.writes << 32 | u64::from(key), Release);
        fence(SeqCst);
        let has_landed = is_granted(region, key, address, length as u64)
            && self.call_kernel(payload, write, if tail == 0 { 1 } else { 2 });
        write.current.store(self.writes << 32, Release);
        self.last_finished = Instant::now();
        has_landed
    }

    fn is_worthwhile(&mut self, socket: BorrowedFd<'_>) -> bool {
        let now = Instant::now();
        self.without_gap = if now - self.last_finished < STREAM_GAP {
            self.without_gap + 1
        } else {
            0
        };
        if self
            .seen_alive
            .is_none_or(|seen| now - seen > LIVENESS_HOLDS)
        {
            self.is_denied = has_hung_up(socket);
            self.seen_alive = Some(now);
        }
        self.without_gap < STREAM_WRITES && !self.is_denied
    }

    fn call_kernel(&mut self, payload: Gather<'_>, write: &DirectWrite, pieces: u8) -> bool {
        let length = payload.length();
        let local: SmallVec<[libc::iovec; 4]> = payload
            .map(|piece| libc::iovec {
                iov_base: piece.as_ptr() as _,
                iov_len: piece.length(),
            })
            .collect();
        let remote = write.destination.as_ptr().cast();
        // SAFETY: the local pieces are readable, and `remote` has the layout of two iovecs. Whatever
        // the peer does to those, only its own memory is written.
        let written = unsafe {
            libc::process_vm_writev(
                self.process,
                local.as_ptr(),
                local.len() as _,
                remote,
                pieces.into(),
                0,
            )
        };
        if written < 0
            && let error = io::Error::last_os_error()
            && error.raw_os_error() != Some(libc::EFAULT)
        {
            log::info!("process_vm_writev is not possible ({error}); RDMA writes use the ring");
            self.is_denied = true;
        }
        written == length as isize
    }
}

fn is_granted(region: &Region, key: u32, address: u64, length: u64) -> bool {
    let entry = &region.theirs().grants.0.0[key as usize % GRANTS];
    let holds_key = || key != 0 && entry.key.load(Acquire) == key;
    let covers = || {
        let offset = address.checked_sub(entry.address.load(Acquire));
        let end = offset.and_then(|offset| offset.checked_add(length));
        address.checked_add(length).is_some()
            && end.is_some_and(|end| end <= entry.length.load(Acquire))
    };
    // Twice, since the entry may be given to another key while we read it.
    holds_key() && covers() && holds_key()
}

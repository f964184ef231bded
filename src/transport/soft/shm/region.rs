//! The memory that the two ends of a connection share, and its layout.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::atomics::{AtomicU32, AtomicU64};
use super::cma::gate::Gate;
use super::cma::offers::OfferTable;
use super::cma::range::ExposedRange;
use super::cma::sentinel::{Guarded, Sentinel};
use super::cma::write::MrTable;
use super::ring::{Report, Slot};
use super::sleep::SleepState;
use super::trials::CopyTimes;
use crate::transport::soft::memory::{Source, Target};

/// Of this layout, the slots' meaning and the handshake. Ends that differ refuse each other.
pub const VERSION: u32 = 6;

pub const REQUEST_SLOTS: usize = 256;
pub const RESPONSE_SLOTS: usize = 64;
/// For the payloads of one lane that do not fit in their slots. `Header::offset` reaches no further.
const BULK_BYTES: usize = 1 << 20;
/// Under a limit on the size of files, the bulk areas shrink as far as this.
pub const SMALLEST_BULK_BYTES: usize = 16 << 10;

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// What a side reports about the slots that the other has produced.
#[repr(C)]
pub struct Acks {
    pub requests: Report,
    pub responses: Report,
    /// The position of the request that waits for a receive, with bit 32 set; or 0.
    pub rnr_at: AtomicU64,
    /// 0 while the side is open.
    pub close_reason: Report,
    /// What became of the last split copy in each lane.
    pub split_results: [AtomicU32; 2],
}

/// For one lane's split copies: the piece that this side sends, and the room for one that it receives.
#[repr(C)]
pub struct Exposed {
    pub source: Apart<ExposedRange>,
    pub destination: Apart<ExposedRange>,
}

/// What one side writes, and the other reads.
#[repr(C)]
pub struct Side {
    pub acks: Apart<Acks>,
    pub sleep: Apart<SleepState>,
    /// How far this side has consumed the other's requests, at every moment. `acks` lags, to save
    /// traffic between the caches; this is read only when the connection ends.
    pub taken: Apart<Report>,
    pub copy_times: Apart<CopyTimes>,
    pub gate: Apart<Gate>,
    pub mrs: Apart<MrTable>,
    pub offers: Apart<OfferTable>,
    /// By lane.
    pub exposed: [Exposed; 2],
    pub requests: [Slot; REQUEST_SLOTS],
    pub responses: [Slot; RESPONSE_SLOTS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Requests,
    Responses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Caller,
    Listener,
}

/// A multiple of any page size, so that the bulk areas can be given back.
const SIDES_BYTES: usize = 1 << 16;
/// The sides start at one of this many offsets, chosen by the file's inode. Otherwise the words that
/// a thread polls on all its connections would compete for one set of the processor's cache.
const COLOURS: usize = 32;
const COLOUR_BYTES: usize = align_of::<Side>();
#[cfg(not(loom))]
const _: () = assert!(
    COLOURS * COLOUR_BYTES + 2 * size_of::<Side>() <= SIDES_BYTES && size_of::<Slot>() == 64
);

fn region_bytes(bulk_bytes: usize) -> usize {
    SIDES_BYTES + 4 * bulk_bytes
}

/// The size of each bulk area in a region of at most `most` bytes, if one fits.
fn bulk_bytes_within(most: u64) -> Option<usize> {
    let share = (most.checked_sub(SIDES_BYTES as u64)? / 4).min(BULK_BYTES as u64) as usize;
    Some(share - share % page_size()).filter(|bytes| *bytes >= SMALLEST_BULK_BYTES)
}

/// A memfd counts against `RLIMIT_FSIZE`, and growing one past that would raise SIGXFSZ.
pub fn allowed_bulk_bytes() -> io::Result<usize> {
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    bulk_bytes_within(limit).ok_or_else(|| {
        let least = region_bytes(SMALLEST_BULK_BYTES.max(page_size()));
        io::Error::other(format!(
            "RLIMIT_FSIZE is {limit} bytes, and shared memory needs {least}; raise `ulimit -f`"
        ))
    })
}

/// Keeps the region mapped, and does nothing else.
struct Mapping {
    base: NonNull<u8>,
    length: usize,
}

// SAFETY: a mapping belongs to no thread, and this gives no access to its contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every view of the memory borrows the `Region`, which holds this.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), self.length) };
    }
}

/// Two `Side`s, and after them a bulk area for each of their lanes. Pages cost nothing until used.
pub struct Region {
    ours: NonNull<Side>,
    theirs: NonNull<Side>,
    /// The first bulk area of each side.
    our_areas: *mut u8,
    their_areas: *mut u8,
    bulk_bytes: usize,
    /// Declared first, because dropping it writes to the mapping.
    guarded: Option<Guarded>,
    mapping: Arc<Mapping>,
}

// SAFETY: the mapping belongs to no thread, and everything in it is atomic or only copied.
unsafe impl Send for Region {}

impl Region {
    /// A new region, sealed so that no peer can shrink it and make our accesses fault.
    pub fn create_file() -> io::Result<OwnedFd> {
        let size = region_bytes(allowed_bulk_bytes()?);
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = memfd_create(c"udapl-shm", flags)?;
        ftruncate(&file, size as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn map(file: impl AsFd, role: Role) -> io::Result<Self> {
        // Huge pages can fault when the pool runs dry, which a seal does not prevent.
        let is_plain_memory = rustix::fs::fstatfs(&file)?.f_type as u64 == libc::TMPFS_MAGIC as u64;
        let is_sealed = is_plain_memory && fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        // Seals first, or it could shrink after we have looked at its size.
        let status = fstat(&file)?;
        let (size, colour) = (status.st_size as u64, status.st_ino as usize % COLOURS);
        let bulk_bytes = bulk_bytes_within(size)
            .filter(|bytes| is_sealed && region_bytes(*bytes) as u64 == size)
            .ok_or_else(|| io::Error::other("it is not a sealed region of a possible size"))?;
        let (length, protection) = (size as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, wherever the kernel likes.
        let base = unsafe { mmap(null_mut(), length, protection, MapFlags::SHARED, file, 0) }?;
        for advice in [Advice::LinuxDontFork, Advice::LinuxNoHugepage] {
            // SAFETY: neither changes the contents. Both only save memory, so failure is harmless.
            let _ = unsafe { madvise(base, length, advice) };
        }
        let base = NonNull::new(base.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: both sides lie within `SIDES_BYTES`.
        let side = |index| unsafe { base.add(colour * COLOUR_BYTES).cast::<Side>().add(index) };
        let first_area = base.as_ptr().wrapping_add(SIDES_BYTES);
        let (ours, theirs) = (role as usize, 1 - role as usize);
        Ok(Self {
            ours: side(ours),
            theirs: side(theirs),
            our_areas: first_area.wrapping_add(2 * ours * bulk_bytes),
            their_areas: first_area.wrapping_add(2 * theirs * bulk_bytes),
            bulk_bytes,
            guarded: None,
            mapping: Arc::new(Mapping { base, length }),
        })
    }

    pub fn mapping(&self) -> Arc<dyn Send + Sync> {
        self.mapping.clone()
    }

    /// Lets the peer's CMA copies in, if the sentinel has room for one more gate.
    pub fn open_gate(&mut self, sentinel: &Arc<Sentinel>) {
        // SAFETY: `guarded` is dropped before `mapping`.
        self.guarded = unsafe { sentinel.guard(&self.ours().gate) };
    }

    pub fn has_gate(&self) -> bool {
        self.guarded.is_some()
    }

    /// The size of each bulk area.
    #[inline(always)]
    pub fn bulk_bytes(&self) -> usize {
        self.bulk_bytes
    }

    #[inline(always)]
    pub fn ours(&self) -> &Side {
        // SAFETY: it is mapped while `self` lives, and any bits are valid for its atomics and cells.
        unsafe { self.ours.as_ref() }
    }

    #[inline(always)]
    pub fn theirs(&self) -> &Side {
        // SAFETY: as for `ours`.
        unsafe { self.theirs.as_ref() }
    }

    #[inline(always)]
    pub fn our_bulk(&self, lane: Lane, offset: usize, length: usize) -> Target<'_> {
        let start = self.bulk(self.our_areas, lane, offset, length);
        // SAFETY: the range is within the mapping.
        unsafe { Target::new(start.expect("our own allocation is in bounds"), length) }
    }

    /// `None` if the peer has named a range outside its area.
    #[inline(always)]
    pub fn their_bulk(&self, lane: Lane, offset: usize, length: usize) -> Option<Source<'_>> {
        let start = self.bulk(self.their_areas, lane, offset, length)?;
        // SAFETY: the range is within the mapping.
        Some(unsafe { Source::new(start, length) })
    }

    /// Where one of the peer's bulk areas starts.
    #[inline(always)]
    pub fn their_front(&self, lane: Lane) -> *const u8 {
        self.their_areas
            .wrapping_add(lane as usize * self.bulk_bytes)
    }

    /// Gives the pages of one of our bulk areas, which holds nothing, back to the system.
    pub fn release_bulk(&self, lane: Lane) {
        let area = self.our_bulk(lane, 0, self.bulk_bytes);
        // SAFETY: the area stays mapped, and reads as zeros afterwards. Failure only costs memory.
        let _ = unsafe { madvise(area.as_ptr().cast(), area.length(), Advice::LinuxRemove) };
    }

    #[inline(always)]
    fn bulk(&self, areas: *mut u8, lane: Lane, offset: usize, length: usize) -> Option<*mut u8> {
        (offset.checked_add(length)? <= self.bulk_bytes)
            .then(|| areas.wrapping_add(lane as usize * self.bulk_bytes + offset))
    }
}

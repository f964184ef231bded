//! Views of memory that others may touch at any time: the program's buffers, and shared regions.
//!
//! No reference is ever made to such memory. Bytes are only copied, and never interpreted in place.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::os::seldom;
use crate::transport::work::Sge;

/// From this length on, a copy is faster if its two ends are equally aligned.
const SHORTEST_STRING: usize = 4096;

#[inline(always)]
pub fn prefetch_for_reading<T>(_line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, and never faults.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch_for_writing<T>(_line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above, and processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

/// Contiguous bytes, with the rights and the lifetime of the slice `Borrow`.
#[derive(Clone, Copy, Debug)]
pub struct Span<Borrow> {
    start: *mut u8,
    length: usize,
    valid: PhantomData<Borrow>,
}

/// Bytes that can be read.
pub type Source<'a> = Span<&'a [u8]>;
/// Bytes that can be written.
pub type Target<'a> = Span<&'a mut [u8]>;

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is readable for its lifetime.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice is writable for its lifetime.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl<Borrow> Span<Borrow> {
    /// # Safety
    /// The range stays readable for the lifetime. That of a [`Target`] stays writable, and no Rust
    /// reference points into it.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, length: usize) -> Self {
        Self {
            start: start.cast_mut(),
            length,
            valid: PhantomData,
        }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        self.length
    }

    /// Splits off the first `length` bytes, or all that there are.
    #[inline(always)]
    pub fn take(&mut self, length: usize) -> Self {
        let head = Self {
            length: length.min(self.length),
            ..*self
        };
        self.start = self.start.wrapping_add(head.length);
        self.length -= head.length;
        head
    }
}

impl Target<'_> {
    /// Copies as many bytes as both have, in no particular order.
    #[inline(always)]
    pub fn copy_from(self, source: Source<'_>) {
        // SAFETY: both views vouch for at least this length.
        unsafe { copy(source.start, self.start, self.length.min(source.length)) }
    }

    /// Copies so that whoever sees the last byte sees all before it, and all earlier copies.
    ///
    /// The end goes in one atomic store, as wide as its alignment allows, since programs also spin
    /// on whole counters.
    #[inline(always)]
    pub fn land_from(self, source: Source<'_>) {
        let length = self.length.min(source.length);
        let (from, to) = (source.start, self.start);
        // SAFETY: both views vouch for `length`, and the word is aligned and no longer than that.
        unsafe {
            if length >= 8 && (to as usize + length).is_multiple_of(8) {
                land(from, to, length, |at, word| {
                    AtomicU64::from_ptr(at).store(word, Release)
                });
            } else {
                seldom();
                land_with_short_word(from, to, length);
            }
        }
    }
}

/// # Safety
/// As for `copy`.
#[inline(never)]
unsafe fn land_with_short_word(from: *const u8, to: *mut u8, length: usize) {
    let fits = |size| length >= size && (to as usize + length).is_multiple_of(size);
    // SAFETY: the caller's promise, and each word fits.
    unsafe {
        if fits(4) {
            land(from, to, length, |at, word| {
                AtomicU32::from_ptr(at).store(word, Release)
            });
        } else if fits(2) {
            land(from, to, length, |at, word| {
                AtomicU16::from_ptr(at).store(word, Release)
            });
        } else if fits(1) {
            land(from, to, length, |at, word| {
                AtomicU8::from_ptr(at).store(word, Release)
            });
        }
    }
}

/// # Safety
/// As for `copy`, and `length` is at least the size of a `Word`.
#[inline(always)]
unsafe fn land<Word>(
    from: *const u8,
    to: *mut u8,
    length: usize,
    store: impl FnOnce(*mut Word, Word),
) {
    let body = length - size_of::<Word>();
    // SAFETY: the body and the word together are the caller's range.
    unsafe {
        if body != 0 {
            copy(from, to, body);
        }
        store(
            to.add(body).cast(),
            from.add(body).cast::<Word>().read_unaligned(),
        );
    }
}

/// # Safety
/// A `Word` at `offset` can be read at `from` and written at `to`.
#[inline(always)]
unsafe fn copy_word<Word: Copy>(from: *const u8, to: *mut u8, offset: usize) {
    // SAFETY: the caller's promise; neither access needs alignment.
    unsafe {
        let word = from.add(offset).cast::<Word>().read_unaligned();
        to.add(offset).cast::<Word>().write_unaligned(word);
    }
}

/// # Safety
/// `length` bytes can be read at `from` and written at `to`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    /// Covers any length from one word to two, by letting the two overlap.
    #[inline(always)]
    unsafe fn both_ends<Word: Copy>(from: *const u8, to: *mut u8, length: usize) {
        // SAFETY: the length is at least one word.
        unsafe {
            copy_word::<Word>(from, to, 0);
            copy_word::<Word>(from, to, length - size_of::<Word>());
        }
    }
    // SAFETY: each arm stays within `length`.
    unsafe {
        if length <= 16 {
            match length {
                8.. => both_ends::<u64>(from, to, length),
                4.. => both_ends::<u32>(from, to, length),
                2.. => both_ends::<u16>(from, to, length),
                1 => copy_word::<u8>(from, to, 0),
                0 => {}
            }
        } else if length <= 32 {
            both_ends::<u128>(from, to, length);
        } else if length <= 64 {
            both_ends::<[u128; 2]>(from, to, length);
        } else {
            copy_long(from, to, length);
        }
    }
}

/// # Safety
/// As for `copy`.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, length: usize) {
    #[cfg(target_arch = "x86_64")]
    if length >= SHORTEST_STRING
        && (from.addr() ^ to.addr()).is_multiple_of(32)
        && std::arch::is_x86_feature_detected!("ermsb")
    {
        // SAFETY: the caller's promise.
        return unsafe { copy_as_string(from, to, length) };
    }
    #[cfg(target_arch = "x86_64")]
    if length >= 1024 && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the check above.
        return unsafe { copy_by_vectors(from, to, length) };
    }
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy(from, to, length) }
}

/// `rep movsb` takes over whole lines without first fetching them from the core that last read them.
/// Between cores that share no cache, that is three times as fast as vector stores.
///
/// # Safety
/// As for `copy`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn copy_as_string(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise. Later stores are ordered after all of its own.
    unsafe {
        std::arch::asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") length => _,
            options(nostack, preserves_flags));
    }
}

/// glibc copies these sizes with `rep movsb`, which on Zen 3 is ten times slower when the
/// two addresses are aligned differently and the lines are in another core's cache.
///
/// # Safety
/// As for `copy`; the processor has AVX2, and `length` is at least 128.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_by_vectors(from: *const u8, to: *mut u8, length: usize) {
    use std::arch::x86_64::__m256i;
    type Block = [__m256i; 4];
    // SAFETY: the first and last blocks cover the ragged ends, and the loop stops short of the end.
    unsafe {
        copy_word::<Block>(from, to, 0);
        let mut offset = to.align_offset(64);
        while offset + size_of::<Block>() <= length {
            let block = from.add(offset).cast::<Block>().read_unaligned();
            // Volatile, or the compiler would turn the loop back into a call to memcpy.
            for (index, vector) in block.into_iter().enumerate() {
                to.add(offset)
                    .cast::<__m256i>()
                    .add(index)
                    .write_volatile(vector);
            }
            offset += size_of::<Block>();
        }
        copy_word::<Block>(from, to, length - size_of::<Block>());
    }
}

/// Non-temporal stores, which go to memory and leave no copy in any cache.
///
/// # Safety
/// As for `copy`, and the processor has AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_past_cache(from: *const u8, to: *mut u8, length: usize) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};
    let start = to.align_offset(64).min(length);
    let end = length - (length - start) % 64;
    // SAFETY: the three parts make up the caller's range, and the middle one is whole lines. The fence
    // orders its stores before all that follow.
    unsafe {
        for offset in (start..end).step_by(size_of::<__m256i>()) {
            let vector = from.add(offset).cast::<__m256i>().read_unaligned();
            _mm256_stream_si256(to.add(offset).cast(), vector);
        }
        copy(from, to, start);
        copy(from.add(end), to.add(end), length - end);
        _mm_sfence();
    }
}

/// A stretch of a list of SGEs, as contiguous [`Span`]s.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pieces<'a, Borrow> {
    address: usize,
    left_here: usize,
    later: &'a [Sge],
    remaining: usize,
    valid: PhantomData<Borrow>,
}

/// The bytes of a request.
pub type Gather<'a> = Pieces<'a, &'a [u8]>;
/// The room in a receive, or for a response.
pub type Scatter<'a> = Pieces<'a, &'a mut [u8]>;

impl<Borrow> From<Span<Borrow>> for Pieces<'_, Borrow> {
    #[inline(always)]
    fn from(span: Span<Borrow>) -> Self {
        Self {
            address: span.start as usize,
            left_here: span.length,
            later: &[],
            remaining: span.length,
            valid: PhantomData,
        }
    }
}

impl<'a> From<&'a [u8]> for Gather<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Source::from(bytes).into()
    }
}

impl<'a, Borrow> Pieces<'a, Borrow> {
    /// # Safety
    /// The SGEs hold at least `length` bytes, and each is as [`Span::new`] asks.
    #[inline(always)]
    pub(super) unsafe fn new(sges: &'a [Sge], length: usize) -> Self {
        let (first, later) = sges.split_first().unwrap_or((&EMPTY, sges));
        Self {
            address: first.address as usize,
            left_here: first.length as usize,
            later,
            remaining: length,
            valid: PhantomData,
        }
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        self.remaining
    }

    #[inline(always)]
    fn next_up_to(&mut self, limit: usize) -> Option<(usize, usize)> {
        let wanted = self.remaining.min(limit);
        if wanted == 0 {
            return None;
        }
        while self.left_here == 0 {
            let (sge, later) = self.later.split_first()?;
            (self.address, self.left_here) = (sge.address as usize, sge.length as usize);
            self.later = later;
        }
        let piece = (self.address, wanted.min(self.left_here));
        self.address += piece.1;
        self.left_here -= piece.1;
        self.remaining -= piece.1;
        Some(piece)
    }

    /// At most `length` bytes, from `offset` on.
    #[inline(always)]
    pub fn range(mut self, mut offset: usize, length: usize) -> Self {
        while let Some((_, skipped)) = self.next_up_to(offset) {
            offset -= skipped;
        }
        self.remaining = self.remaining.min(length);
        self
    }
}

const EMPTY: Sge = Sge {
    address: 0,
    length: 0,
    key: 0,
};

impl<Borrow> Iterator for Pieces<'_, Borrow> {
    type Item = Span<Borrow>;

    #[inline(always)]
    fn next(&mut self) -> Option<Span<Borrow>> {
        let (address, length) = self.next_up_to(usize::MAX)?;
        // SAFETY: a piece lies within the SGEs that `new` was promised.
        Some(unsafe { Span::new(address as _, length) })
    }
}

impl Gather<'_> {
    /// See `WorkRequest::spilled`.
    #[inline(always)]
    pub fn spilled(&self) -> Self {
        let address = std::hint::black_box(self.address);
        Self { address, ..*self }
    }

    pub fn has_one_sge(&self) -> bool {
        self.later.is_empty()
    }

    /// How far into a cache line a copy of it had best start.
    #[inline(always)]
    pub fn skew(&self) -> usize {
        match self.remaining {
            SHORTEST_STRING.. => self.address % 64,
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn copy_to(self, target: Target<'_>) {
        if self.remaining <= self.left_here {
            // SAFETY: it lies within the first piece.
            return target.copy_from(unsafe { Source::new(self.address as _, self.remaining) });
        }
        self.spilled().copy_pieces_to(target);
    }

    /// `copy_to`, past the cache where the processor can do that.
    #[inline(never)]
    pub fn copy_uncached_to(self, target: Target<'_>) {
        #[cfg(target_arch = "x86_64")]
        if self.remaining <= self.left_here && std::arch::is_x86_feature_detected!("avx2") {
            let length = self.remaining.min(target.length);
            // SAFETY: both views vouch for that length, and the check above.
            return unsafe { copy_past_cache(self.address as _, target.start, length) };
        }
        self.copy_to(target);
    }

    #[cold]
    #[inline(never)]
    fn copy_pieces_to(self, mut target: Target<'_>) {
        for piece in self {
            target.take(piece.length).copy_from(piece);
        }
    }
}

impl<'a> Scatter<'a> {
    /// # Safety
    /// The SGEs stay writable for the lifetime, and hold at least `offset + length` bytes.
    #[inline(always)]
    pub(super) unsafe fn within(sges: &'a [Sge], offset: usize, length: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::new(sges, offset + length) }.range(offset, length)
    }

    /// Copies as many bytes as both have, the last byte last.
    #[inline(always)]
    pub fn land_from(self, source: Source<'_>) {
        if self.remaining <= self.left_here {
            // SAFETY: it lies within the first piece.
            return unsafe { Target::new(self.address as _, self.remaining) }.land_from(source);
        }
        Self::land_pieces(
            self.address,
            self.left_here,
            self.later,
            self.remaining,
            source,
        );
    }

    /// It takes the members one by one, so that the caller need not store them.
    #[cold]
    #[inline(never)]
    fn land_pieces(
        address: usize,
        left_here: usize,
        later: &'a [Sge],
        remaining: usize,
        mut source: Source<'_>,
    ) {
        let pieces = Self {
            address,
            left_here,
            later,
            remaining,
            valid: PhantomData,
        };
        for piece in pieces {
            let length = piece.length;
            piece.land_from(source.take(length));
        }
    }
}

#[cfg(test)]
#[path = "../../../tests/unit/transport/soft/memory.rs"]
mod tests;

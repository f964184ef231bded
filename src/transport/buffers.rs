//! What waiting work keeps of the program's buffers: their SGEs, or a copy of their bytes.

use super::keys::KeyCache;
use super::work::Sge;

const SHORT_BYTES: usize = 32;

/// The SGEs of posted work. Their MRs may be deregistered while it waits.
#[derive(Debug)]
pub struct Buffers {
    /// With empty ones at the end, if there are fewer. Unused if there are `many`.
    few: [Sge; 2],
    #[expect(clippy::box_collection, reason = "a receive must fit in a cache line")]
    many: Option<Box<Vec<Sge>>>,
    checked_at: u64,
}

impl Buffers {
    /// For an epoch at which nothing was checked.
    pub const UNCHECKED: u64 = u64::MAX;

    /// For SGEs whose check began at the epoch `checked_at`.
    #[inline(always)]
    pub fn new(sges: &[Sge], checked_at: u64) -> Self {
        let none = Sge::default();
        let (few, many) = match *sges {
            [ref only] => ([only.member_by_member(), none], None),
            [] => ([none; 2], None),
            [first, second] => ([first, second], None),
            _ => ([none; 2], Some(Box::new(sges.into()))),
        };
        Self {
            few,
            many,
            checked_at,
        }
    }

    /// May end with empty ones that were not posted.
    #[inline(always)]
    pub fn sges(&self) -> &[Sge] {
        self.many.as_deref().map_or(&self.few, |many| many)
    }

    /// The first SGE, if it is known to be still registered. One of `many` looks empty.
    #[inline(always)]
    pub fn first_if_current(&self, keys: &KeyCache) -> Option<&Sge> {
        (self.checked_at == keys.epoch()).then_some(&self.few[0])
    }

    /// The SGEs, if they are all still registered.
    #[inline(always)]
    pub fn valid(&mut self, keys: &mut KeyCache, is_written: bool) -> Option<&[Sge]> {
        (self.checked_at == keys.epoch() || self.check_again(keys, is_written)).then(|| self.sges())
    }

    #[cold]
    fn check_again(&mut self, keys: &mut KeyCache, is_written: bool) -> bool {
        let epoch = keys.epoch();
        // They were all in one PD, which for an SRQ's need not be the QP's, and a key keeps its PD.
        let first = self.sges().iter().find(|sge| sge.length != 0);
        let pd = first.map_or(0, |sge| keys.grant(sge.key).pd);
        let is_valid = keys.check_local(pd, self.sges(), is_written).is_ok();
        if is_valid {
            self.checked_at = epoch;
        }
        is_valid
    }
}

/// Without this, dropping it would be a call even when it holds no allocation.
impl Drop for Buffers {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn free(_: impl Sized) {}
        if let Some(many) = self.many.take() {
            free(many);
        }
    }
}

/// A small one is copied at post, as adapters do: programs reuse its buffer at once.
#[derive(Debug)]
pub enum Payload {
    /// The bytes, and how many of them count.
    Short([u8; SHORT_BYTES], u8),
    Copied(Box<[u8]>),
    Registered(Buffers),
}

impl Payload {
    pub const EMPTY: Self = Self::Short([0; SHORT_BYTES], 0);

    /// Makes it a copy where it lies, since moving it next would wait for these stores.
    ///
    /// # Safety
    /// The SGEs are readable, and hold `length` bytes.
    #[inline(always)]
    pub unsafe fn copy_from(&mut self, sges: &[Sge], length: usize) {
        #[inline(never)]
        fn make_room(payload: &mut Payload, length: usize) -> *mut u8 {
            *payload = Payload::Copied(vec![0; length].into());
            let Payload::Copied(bytes) = payload else {
                unreachable!()
            };
            bytes.as_mut_ptr()
        }
        let mut end = match self {
            Self::Short(bytes, count) if length <= SHORT_BYTES => {
                *count = length as u8;
                bytes.as_mut_ptr()
            }
            _ => make_room(self, length),
        };
        let mut room = length;
        for sge in sges {
            // The list is the program's, which may have changed it since its check.
            let piece = room.min(sge.length as usize);
            if piece != 0 {
                // SAFETY: the caller's promise, and there is room for them.
                unsafe { end.copy_from_nonoverlapping(sge.address as _, piece) };
                (end, room) = (end.wrapping_add(piece), room - piece);
            }
        }
    }

    /// Those that were copied.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(bytes, count) => &bytes[..usize::from(*count)],
            Self::Copied(bytes) => bytes,
            Self::Registered(_) => &[],
        }
    }
}

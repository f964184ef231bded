//! The table of registered memory, against which every access is checked.
//!
//! Each QP checks against its own [`KeyCache`], and asks the device's [`KeyTable`] only for a key
//! that is new to it. The table remembers who asked, so that taking a key back waits for just those.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::work::Sge;
use crate::error::{Detail, Error, Kind, Result};
use crate::os::lock::Lock;
use crate::os::mappings::is_writable;
use crate::os::pool::Ref;

/// Adapters keep an index above a key's low byte, so those bits choose its place in a cache.
pub const KEY_INDEX_SHIFT: u32 = 8;
pub const MAX_CACHED_KEYS: usize = 256;
/// Between two looks at a user that is being dropped.
const DROP_PAUSE: Duration = Duration::from_micros(100);

bitflags::bitflags! {
    /// The values are those of `DAT_MEM_PRIV_FLAGS`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        const LOCAL_READ = 0x01;
        const REMOTE_READ = 0x02;
        const LOCAL_WRITE = 0x10;
        const REMOTE_WRITE = 0x20;
        const REMOTE_ATOMIC = 0x40;
    }
}

impl Access {
    pub const ANY_WRITE: Self = Self::LOCAL_WRITE
        .union(Self::REMOTE_WRITE)
        .union(Self::REMOTE_ATOMIC);
}

/// Names a PD. Never 0.
pub type PdId = u64;
/// A connection's PD, and its serial number.
type Origin = (PdId, u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Mr,
    /// An MW, which serves peers only.
    Mw,
    /// An MW that serves the peer of the connection with this serial number.
    ConnectionMw(u64),
}

/// What a key opens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grant {
    pub address: u64,
    pub length: u64,
    pub pd: PdId,
    pub access: Access,
    /// For an MR that had read-only pages when it was registered: more privileges, which hold only
    /// for pages that are writable at the time of each check.
    pub where_writable: Access,
    pub scope: Scope,
}

impl Grant {
    #[inline(always)]
    pub fn covers(&self, address: u64, length: u64) -> bool {
        let offset = address.wrapping_sub(self.address);
        offset <= self.length && length <= self.length - offset
    }

    #[inline(always)]
    fn always_allows(&self, pd: PdId, range: Sge, needed: Access) -> bool {
        self.pd == pd
            && self.covers(range.address, range.length.into())
            && self.access.contains(needed)
    }

    #[inline(always)]
    fn allows(&self, pd: PdId, range: Sge, needed: Access) -> Verdict {
        match self.always_allows(pd, range, needed) {
            true => Ok(()),
            false => self.allows_now(pd, range, needed),
        }
    }

    #[cold]
    #[inline(never)]
    fn allows_now(&self, pd: PdId, range: Sge, needed: Access) -> Verdict {
        if self.pd != pd {
            return Err(AccessError::OtherPd);
        }
        if !self.covers(range.address, range.length.into()) {
            return Err(AccessError::OutOfBounds);
        }
        let may_write = self.where_writable.contains(needed)
            && is_writable(range.address..range.address + u64::from(range.length));
        may_write.then_some(()).ok_or(AccessError::NoPrivilege)
    }
}

type Verdict = std::result::Result<(), AccessError>;

/// Why an access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessError {
    UnknownKey,
    OtherPd,
    OutOfBounds,
    NoPrivilege,
    Misaligned,
    /// Only an MW's key can be invalidated.
    NotAnMw,
}

impl AccessError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::UnknownKey => "the key names no registered memory",
            Self::OtherPd => "the key belongs to another protection zone or endpoint",
            Self::OutOfBounds => "the range is outside the registered memory",
            Self::NoPrivilege => "the memory is read-only, or registered without that privilege",
            Self::Misaligned => "an atomic operation needs an address aligned to 8 bytes",
            Self::NotAnMw => "only the key of an RMR can be invalidated",
        }
    }
}

/// What touches the program's memory itself, and only under its own lock: usually a QP.
pub trait KeyUser: Send {
    /// Stops a peer that uses the key unasked. `Some` is when to call again.
    fn revoke(&mut self, key: u32, grant: &Grant) -> Option<Instant>;
}

/// By address, so that QPs that have gone do not pile up. A QP cannot be locked once its drop has
/// begun, but its `Weak` lasts until that has stopped the peer.
type Users = Lock<FxHashMap<usize, Weak<Ref<dyn KeyUser>>>>;

pub struct Key {
    pub value: u32,
    /// The value of the MR's key, if this is an MW's; and otherwise its own.
    pub mr_key: u32,
    pub grant: Grant,
    is_live: AtomicBool,
    /// An MW shares those of its MR.
    users: Arc<Users>,
}

impl Key {
    pub fn is_live(&self) -> bool {
        self.is_live.load(Acquire)
    }

    fn place(&self) -> (u32, bool) {
        (self.value, self.grant.scope != Scope::Mr)
    }
}

/// Its lock is taken under a QP's.
#[derive(Default)]
pub struct KeyTable {
    /// Counts the keys that have been taken back.
    epoch: Padded,
    /// By value, and whether it is an MW's: a device may number the two kinds apart.
    keys: Lock<FxHashMap<(u32, bool), Arc<Key>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicU64);

/// Keeps a key in the table. Once this is dropped, which no QP's lock may be held for, no software
/// touches memory through the key.
pub struct Registration {
    table: Arc<KeyTable>,
    pub key: Arc<Key>,
}

impl KeyTable {
    /// `mr` is the one that an MW lies in.
    pub fn insert(self: &Arc<Self>, value: u32, grant: Grant, mr: Option<&Key>) -> Registration {
        let key = Arc::new(Key {
            value,
            mr_key: mr.map_or(value, |mr| mr.value),
            grant,
            is_live: AtomicBool::new(true),
            users: mr.map_or_else(Arc::default, |mr| mr.users.clone()),
        });
        self.keys.lock().insert(key.place(), key.clone());
        let table = self.clone();
        Registration { table, key }
    }

    /// An MR's key if there is one, or else an MW's.
    pub fn get(&self, value: u32) -> Option<Arc<Key>> {
        let keys = self.keys.lock();
        let find = |is_mw| keys.get(&(value, is_mw));
        find(false).or_else(|| find(true)).cloned()
    }

    pub fn get_mw(&self, value: u32) -> Option<Arc<Key>> {
        self.keys.lock().get(&(value, true)).cloned()
    }

    /// Fails every check from now on. Does not wait for accesses that are under way.
    pub fn invalidate(&self, key: &Key) {
        let mut keys = self.keys.lock();
        if key.is_live.swap(false, Release) {
            let listed = keys.get(&key.place());
            if listed.is_some_and(|it| std::ptr::eq(&**it, key)) {
                keys.remove(&key.place());
            }
            self.epoch.0.fetch_add(1, Release);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let key = &*self.key;
        self.table.invalidate(key);
        let mut users: Vec<_> = key.users.lock().values().cloned().collect();
        loop {
            let mut next_try = None;
            users.retain(|user| {
                let due = user.upgrade().and_then(|it| match it.lock_even_poisoned() {
                    Some(mut user) => user.revoke(key.value, &key.grant),
                    None => Some(Instant::now() + DROP_PAUSE),
                });
                next_try = [next_try, due].into_iter().flatten().min();
                due.is_some()
            });
            let Some(due) = next_try else { return };
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    }
}

/// An empty one belongs to no PD, so it passes no check.
#[derive(Clone, Default)]
struct Cached {
    value: u32,
    grant: Grant,
    key: Option<Arc<Key>>,
}

pub struct KeyCache {
    /// A power of two. It doubles when two keys meet, up to `MAX_CACHED_KEYS`.
    slots: Box<[Cached]>,
    /// The table's, when the slots were last known to be live.
    epoch: u64,
    table: Arc<KeyTable>,
    user: Option<Arc<Ref<dyn KeyUser>>>,
}

impl KeyCache {
    pub fn new(table: &Arc<KeyTable>) -> Self {
        Self {
            slots: vec![Cached::default(); 2].into(),
            epoch: 0,
            table: table.clone(),
            user: None,
        }
    }

    /// Has `Registration`s wait for this user. Comes before the first check.
    pub fn set_user(&mut self, user: Arc<Ref<dyn KeyUser>>) {
        self.user = Some(user);
    }

    pub fn table(&self) -> &Arc<KeyTable> {
        &self.table
    }

    /// A check that began at this epoch holds for as long as it stays the same.
    #[inline(always)]
    pub fn epoch(&self) -> u64 {
        self.table.epoch.0.load(Acquire)
    }

    /// One at which a check that begins now may be taken to have begun.
    #[inline(always)]
    pub fn known_epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether no key has been freed since the last check.
    pub fn is_current(&self) -> bool {
        self.epoch == self.epoch()
    }

    #[inline(always)]
    fn place(&self, value: u32) -> usize {
        (value >> KEY_INDEX_SHIFT) as usize & (self.slots.len() - 1)
    }

    #[inline(always)]
    fn slot(&self, value: u32) -> &Cached {
        // SAFETY: there is always a slot, and the place is masked to their number.
        unsafe { self.slots.get_unchecked(self.place(value)) }
    }

    /// One that belongs to no PD, if the key is unknown.
    #[inline(always)]
    pub fn grant(&mut self, value: u32) -> &Grant {
        let place = self.place(value);
        if self.slot(value).value != value || self.epoch != self.epoch() {
            return self.grant_from_table(value);
        }
        // SAFETY: as in `slot`.
        &unsafe { self.slots.get_unchecked(place) }.grant
    }

    #[cold]
    #[inline(never)]
    fn grant_from_table(&mut self, value: u32) -> &Grant {
        match self.fetch(value) {
            true => &self.slot(value).grant,
            false => &NO_GRANT,
        }
    }

    fn fetch(&mut self, value: u32) -> bool {
        let epoch = self.epoch();
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            let is_dead = |slot: &&mut Cached| slot.key.as_ref().is_some_and(|it| !it.is_live());
            (self.slots.iter_mut().filter(is_dead)).for_each(|slot| *slot = Cached::default());
            if self.slot(value).value == value {
                return true;
            }
        }
        let Some(key) = self.table.get(value) else {
            return false;
        };
        if let Some(user) = &self.user {
            let mut users = key.users.lock();
            users.insert(user.address(), Arc::downgrade(user));
        }
        // Otherwise it may have been taken back before we were on its list.
        if !key.is_live() {
            return false;
        }
        if self.slot(value).key.is_some() && self.slots.len() < MAX_CACHED_KEYS {
            let larger = vec![Cached::default(); 2 * self.slots.len()].into();
            let old = std::mem::replace(&mut self.slots, larger);
            for key in old.into_iter().filter_map(|slot| slot.key) {
                self.keep(key);
            }
        }
        self.keep(key);
        true
    }

    fn keep(&mut self, key: Arc<Key>) {
        let (value, grant) = (key.value, key.grant);
        let key = Some(key);
        self.slots[self.place(value)] = Cached { value, grant, key };
    }

    /// Checks the SGEs of a post, and gives their total length. An empty one needs no key.
    #[inline(always)]
    pub fn check_local(&mut self, pd: PdId, sges: &[Sge], is_written: bool) -> Result<u64> {
        let needed = match is_written {
            true => Access::LOCAL_WRITE,
            false => Access::empty(),
        };
        let mut total = 0;
        for sge in sges {
            let Cached { value, grant, .. } = self.slot(sge.key);
            let is_current = *value == sge.key && self.epoch == self.epoch();
            if !(is_current && grant.scope == Scope::Mr && grant.always_allows(pd, *sge, needed)) {
                self.check_local_afresh(pd, (sge.address, sge.length), sge.key, needed)?;
            }
            total += u64::from(sge.length);
        }
        Ok(total)
    }

    /// The SGE comes in parts, so that they stay in registers.
    #[cold]
    #[inline(never)]
    fn check_local_afresh(
        &mut self,
        pd: PdId,
        (address, length): (u64, u32),
        key: u32,
        needed: Access,
    ) -> Result<()> {
        let sge = Sge {
            address,
            length,
            key,
        };
        if length == 0 && self.is_current() {
            return Ok(());
        }
        let grant = self.grant(key);
        let error = match grant.allows(pd, sge, needed) {
            _ if length == 0 => return Ok(()),
            Ok(()) if grant.scope == Scope::Mr => return Ok(()),
            Err(error) if grant.pd != 0 && grant.scope == Scope::Mr => error,
            _ => AccessError::UnknownKey,
        };
        let (kind, detail) = match error {
            AccessError::OutOfBounds => (Kind::InvalidParameter, Detail::Argument(3)),
            AccessError::NoPrivilege => (Kind::PrivilegesViolation, Detail::PrivilegesWrite),
            _ if needed.is_empty() => (Kind::ProtectionViolation, Detail::ProtectionRead),
            _ => (Kind::ProtectionViolation, Detail::ProtectionWrite),
        };
        let reason = error.reason();
        let cause = format!("{length} bytes at {address:#x}, context {key:#x}: {reason}");
        Err(Error::new(kind, detail, cause))
    }

    /// Checks an access that the peer of the connection with this `serial` asks for.
    #[inline(always)]
    pub fn check_remote(&mut self, (pd, serial): Origin, range: Sge, needed: Access) -> Verdict {
        let grant = self.grant(range.key);
        if matches!(grant.scope, Scope::ConnectionMw(owner) if owner != serial) {
            return Err(AccessError::OtherPd);
        }
        match grant.allows(pd, range, needed) {
            Err(_) if grant.pd == 0 => Err(AccessError::UnknownKey),
            verdict => verdict,
        }
    }
}

const NO_GRANT: Grant = Grant {
    address: 0,
    length: 0,
    pd: 0,
    access: Access::empty(),
    where_writable: Access::empty(),
    scope: Scope::Mr,
};

#[cfg(test)]
#[path = "../../tests/unit/transport/keys.rs"]
mod tests;

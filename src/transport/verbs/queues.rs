//! The device's completion queues behind each of the callers' queues.
//!
//! Overflow is impossible: a connection leases an entry for everything that it can have posted on
//! the device. A queue has no ring until the first lease. Its ring grows with the leases, and one
//! that can grow no more gets another beside it.

use std::io;
use std::sync::Arc;

use super::ffi::{CompletionQueue, Device, Notify};
use crate::os::thread::defer_cancellation;
use crate::transport::id::{Id, IdMap, QueueId, SharedQueueId, ids};

const LEAST_ENTRIES: u32 = 63;

ids! {
    /// A caller's queue, or the one that serves endpoints that lack one.
    QueueKey,
}

impl QueueKey {
    #[inline(always)]
    pub fn of(queue: Option<QueueId>) -> Self {
        Self(queue.map_or(0, |queue| queue.0.wrapping_add(1)))
    }

    pub fn queue(self) -> Option<QueueId> {
        self.0.checked_sub(1).map(QueueId)
    }
}

/// Only work of one class shares a ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Class {
    /// The receives of this shared queue, for which the whole ring is kept.
    pub shared: Option<SharedQueueId>,
    /// Receives that wake no one unless they were solicited, which only a notice can tell.
    pub solicited_only: bool,
}

pub struct Ring {
    pub entries: Arc<CompletionQueue>,
    pub class: Class,
    capacity: u32,
    leased: u32,
    leases: u32,
    urgent_leases: u32,
    armed: Notify,
}

impl Ring {
    fn grow(&mut self, needed: u32, most: u32) -> io::Result<()> {
        if needed > self.capacity {
            let capacity = needed.max(self.capacity.saturating_mul(2)).min(most);
            if capacity < needed {
                return Err(io::ErrorKind::StorageFull.into());
            }
            self.entries.resize(capacity)?;
            self.capacity = capacity;
        }
        Ok(())
    }

    /// Even an unwatched ring asks to hear of failures.
    fn arm(&mut self, is_watched: bool) {
        let wants_all = self.urgent_leases > 0 || (is_watched && !self.class.solicited_only);
        let wanted = if wants_all {
            Notify::Any
        } else {
            Notify::Solicited
        };
        if self.armed >= wanted {
            return;
        }
        let _deferred = defer_cancellation();
        match self.entries.notify(wanted) {
            Ok(()) => self.armed = wanted,
            Err(error) => log::warn!("the device will give no notice of completions: {error}"),
        }
    }
}

#[derive(Default)]
pub struct Queue {
    pub rings: Vec<Ring>,
    /// The rate in kHz of the device's clock, if the rings have timestamps.
    pub clock_rate: Option<u64>,
    pub is_stamping: bool,
    is_watched: bool,
}

/// Room on a ring, to be given back with [`Queues::release`].
pub struct Lease {
    pub key: QueueKey,
    pub ring: Arc<CompletionQueue>,
    entries: u32,
    /// Each completion must be handled soon, even if no one polls.
    pub is_urgent: bool,
}

pub struct Queues {
    pub all: IdMap<QueueKey, Queue>,
    /// By the callers' ids. Not an `IdMap`, whose box would be one more load.
    sole_rings: Vec<Option<Arc<CompletionQueue>>>,
    device: Arc<Device>,
    most_entries: u32,
}

impl Queues {
    pub fn new(device: &Arc<Device>, most_entries: u32) -> Self {
        let mut all = IdMap::default();
        all.insert(QueueKey::of(None), Queue::default());
        Self {
            all,
            sole_rings: Vec::new(),
            device: device.clone(),
            most_entries,
        }
    }

    /// For a shared queue, `entries` is its depth, which all leases on the ring have in common.
    pub fn lease(&mut self, key: QueueKey, class: Class, entries: u32) -> io::Result<Lease> {
        let (queue, most) = (&mut self.all[key], self.most_entries);
        let found = queue.rings.iter_mut().position(|ring| {
            ring.class == class && ring.grow(ring.leased.saturating_add(entries), most).is_ok()
        });
        let index = match found {
            Some(index) => index,
            None => {
                // Doubling keeps the rings few on a device that cannot resize them.
                let peers = queue.rings.iter().filter(|ring| ring.class == class);
                let before = peers.fold(0, |sum, ring| ring.capacity.saturating_add(sum));
                let capacity = entries.max(before).max(LEAST_ENTRIES).min(most);
                let is_stamped = queue.clock_rate.is_some();
                let ring =
                    CompletionQueue::new(&self.device, capacity, key.0 as usize, is_stamped)?;
                queue.rings.push(Ring {
                    entries: Arc::new(ring),
                    class,
                    capacity,
                    leased: 0,
                    leases: 0,
                    urgent_leases: 0,
                    armed: Notify::Never,
                });
                queue.rings.len() - 1
            }
        };
        let ring = &mut queue.rings[index];
        let entries = if class.shared.is_some() { 0 } else { entries };
        ring.leased += entries;
        ring.leases += 1;
        ring.arm(queue.is_watched);
        let ring = ring.entries.clone();
        self.note_rings(key);
        Ok(Lease {
            key,
            ring,
            entries,
            is_urgent: false,
        })
    }

    /// The lease's completions have all been polled.
    pub fn release(&mut self, mut lease: Lease) {
        self.set_urgent(&mut lease, false);
        if let Some(index) = self.find(lease.key, lease.ring.identity()) {
            let rings = &mut self.all[lease.key].rings;
            rings[index].leased -= lease.entries;
            rings[index].leases -= 1;
            if rings[index].leases == 0 {
                rings.remove(index);
                self.note_rings(lease.key);
            }
        }
    }

    /// The ring of a queue that has just one, with no timestamps.
    #[inline(always)]
    pub fn sole_ring(&self, queue: QueueId) -> Option<&CompletionQueue> {
        self.sole_rings.get(queue.index())?.as_deref()
    }

    fn note_rings(&mut self, key: QueueKey) {
        let (Some(id), queue) = (key.queue(), &self.all[key]) else {
            return;
        };
        if self.sole_rings.len() <= id.index() {
            self.sole_rings.resize(id.index() + 1, None);
        }
        self.sole_rings[id.index()] = match (&queue.rings[..], queue.clock_rate) {
            ([ring], None) => Some(ring.entries.clone()),
            _ => None,
        };
    }

    pub fn find(&self, key: QueueKey, identity: usize) -> Option<usize> {
        let rings = &self.all.get(key)?.rings;
        rings
            .iter()
            .position(|ring| ring.entries.identity() == identity)
    }

    /// After turning it on, the caller polls for what came before.
    pub fn set_urgent(&mut self, lease: &mut Lease, on: bool) {
        if lease.is_urgent != on
            && let Some(index) = self.find(lease.key, lease.ring.identity())
        {
            lease.is_urgent = on;
            let queue = &mut self.all[lease.key];
            let ring = &mut queue.rings[index];
            ring.urgent_leases = ring.urgent_leases + u32::from(on) - u32::from(!on);
            ring.arm(queue.is_watched);
        }
    }

    pub fn watch(&mut self, key: QueueKey, on: bool) {
        let queue = &mut self.all[key];
        queue.is_watched = on;
        for ring in &mut queue.rings {
            ring.arm(on);
        }
    }

    /// Asks for the next notice from a ring that has given one, and says what class it serves.
    pub fn rearm(&mut self, key: QueueKey, identity: usize) -> Option<Class> {
        let index = self.find(key, identity)?;
        let queue = &mut self.all[key];
        let ring = &mut queue.rings[index];
        ring.armed = Notify::Never;
        ring.arm(queue.is_watched);
        Some(ring.class)
    }

    /// The queues on which a shared queue's receives complete.
    pub fn serving(&self, shared: SharedQueueId) -> Vec<QueueKey> {
        let serves = |queue: &Queue| {
            queue
                .rings
                .iter()
                .any(|ring| ring.class.shared == Some(shared))
        };
        self.all
            .iter()
            .filter(|(_, queue)| serves(queue))
            .map(|(key, _)| key)
            .collect()
    }

    pub fn grow_for(&mut self, shared: SharedQueueId, depth: u32) -> io::Result<()> {
        for key in self.serving(shared) {
            for ring in &mut self.all[key].rings {
                if ring.class.shared == Some(shared) {
                    ring.grow(depth, self.most_entries)?;
                }
            }
        }
        Ok(())
    }

    /// A ring has timestamps from its creation or never.
    pub fn stamp(&mut self, key: QueueKey, on: bool) -> bool {
        let queue = &mut self.all[key];
        if queue.rings.is_empty() {
            let works = |_: &u64| CompletionQueue::new(&self.device, 1, 0, true).is_ok();
            queue.clock_rate = on.then(|| self.device.clock_rate().filter(works)).flatten();
        }
        queue.is_stamping = on && queue.clock_rate.is_some();
        queue.is_stamping
    }
}

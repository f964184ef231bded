//! The counters of the IB extension. They are always on, and numbered as its header numbers them.

use super::{Handle, HandleKind};
use crate::error::{Detail, Error, Kind, Result};
use crate::transport::id::Id;
use crate::transport::work::Operation;

/// The header has others, for a connection manager and for link errors that we do not see.
#[derive(Clone, Copy)]
pub(super) enum IaCounter {
    PzCreate,
    PzFree,
    LmrCreate,
    LmrFree,
    RmrCreate,
    RmrFree,
    PspCreate,
    PspCreateAny,
    PspFree,
    RspCreate,
    RspFree,
    EvdCreate,
    EvdFree,
    EpCreate,
    EpFree,
    SrqCreate,
    SrqFree,
    Requests,
    RequestsAccepted,
    RequestsRejected,
    AsyncEvents = 23,
    EndpointFaults,
    QueueFaults,
    Listens,
    RequestsSent,
    RejectsReceived = 34,
    ActiveEstablished,
    PassiveEstablished,
    ConnectionFaults = 47,
    BacklogFull,
    ConnectsRefused = 55,
    ConnectionsReset,
    ConnectsTimedOut,
}

const IA_COUNTERS: usize = 85;
const EP_COUNTERS: usize = 24;
const EVD_COUNTERS: usize = 10;

pub(super) struct IaCounters([u64; IA_COUNTERS]);

impl Default for IaCounters {
    fn default() -> Self {
        Self([0; IA_COUNTERS])
    }
}

impl IaCounters {
    pub fn count(&mut self, counter: IaCounter) {
        self.0[counter as usize] += 1;
    }
}

#[derive(Clone, Copy)]
pub(super) enum EvdCounter {
    Wait,
    WaitBlocked,
    Dequeue = 3,
    DequeueFound,
    DequeueNotFound,
    DequeuePoll,
}

#[derive(Default)]
pub(super) struct EvdCounters([u64; EVD_COUNTERS]);

impl EvdCounters {
    #[inline(always)]
    pub fn count(&mut self, counter: EvdCounter) {
        self.0[counter as usize] += 1;
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    operations: u64,
    bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn add(&mut self, bytes: u64) {
        self.operations += 1;
        self.bytes = self.bytes.wrapping_add(bytes);
    }
}

#[derive(Default)]
pub(super) struct EpCounters {
    pub posted_receives: Tally,
    /// Requests when they are posted, and receives when they succeed.
    by_operation: [Tally; Operation::COUNT],
    pub connects: u64,
    pub disconnects: u64,
}

impl EpCounters {
    #[inline(always)]
    pub fn of(&mut self, operation: Operation) -> &mut Tally {
        &mut self.by_operation[operation as usize]
    }

    /// Each cell with its number in the header. Cells with one number add up.
    fn cells(&mut self) -> Vec<(usize, &mut u64)> {
        /// In the order of `Operation`: the number of the count, and whether the bytes come next.
        const NUMBERS: [Option<(usize, bool)>; Operation::COUNT] = [
            Some((2, true)),
            Some((2, true)),
            Some((8, true)),
            Some((10, true)),
            Some((12, true)),
            Some((15, false)),
            Some((14, false)),
            None,
            Some((16, true)),
            Some((16, true)),
            Some((22, true)),
        ];
        let mut cells = vec![(0, &mut self.connects), (1, &mut self.disconnects)];
        let tallies = NUMBERS.into_iter().zip(&mut self.by_operation);
        for (numbers, tally) in tallies.chain([(Some((6, true)), &mut self.posted_receives)]) {
            if let Some((number, has_bytes)) = numbers {
                cells.push((number, &mut tally.operations));
                cells.extend(has_bytes.then_some((number + 1, &mut tally.bytes)));
            }
        }
        cells
    }
}

/// The counters of an IA, an EP or an EVD, as `(number, value)`. `which` is one counter's number,
/// or the number after the last for all of them.
pub fn read(handle: Handle, which: u32, reset: bool) -> Result<(HandleKind, Vec<(usize, u64)>)> {
    let (mut ia, kind, index) = handle.lock_any()?;
    let objects = &mut ia.objects;
    let (count, cells) = match kind {
        HandleKind::Ia => (
            IA_COUNTERS,
            objects.counters.0.iter_mut().enumerate().collect(),
        ),
        HandleKind::Evd => {
            let counters = &mut objects.evds[Id::from_index(index)].counters;
            (EVD_COUNTERS, counters.0.iter_mut().enumerate().collect())
        }
        HandleKind::Ep => (
            EP_COUNTERS,
            objects.endpoints[Id::from_index(index)].counters.cells(),
        ),
        _ => {
            let cause = format!(
                "{handle:?} is a {}; only an IA, an EP or an EVD has counters",
                kind.name()
            );
            return Err(Error::new(
                Kind::InvalidHandle,
                Detail::HandleArgument(1),
                cause,
            ));
        }
    };
    super::at_most(3, "the counter's number", which, count as u64)?;
    let is_wanted = |number: usize| which as usize == count || which as usize == number;
    let mut values = vec![0u64; count];
    for (number, cell) in cells.into_iter().filter(|(number, _)| is_wanted(*number)) {
        values[number] =
            values[number].wrapping_add(if reset { std::mem::take(cell) } else { *cell });
    }
    Ok((
        kind,
        values
            .into_iter()
            .enumerate()
            .filter(|(number, _)| is_wanted(*number))
            .collect(),
    ))
}

//! The counters of the IB extension. They are always on, and numbered as its header numbers them.

use std::sync::atomic::Ordering::Relaxed;

use super::dispatch::lock;
use super::handle::{self, Handle, HandleKind};
use super::objects::{Ep, EvdCounters, at_most};
use crate::error::{Detail, Error, Kind, Result};
use crate::transport::work::Operation;

const EP_COUNTERS: usize = 24;
const EVD_COUNTERS: usize = 10;

fn of_evd(counters: &EvdCounters) -> Vec<u64> {
    let mut values = vec![0; EVD_COUNTERS];
    (values[0], values[1]) = (counters.waits, counters.waits_blocked);
    let found = counters.found_queued + counters.found_by_poll;
    let polls = counters.found_by_poll + counters.not_found;
    let dequeues = found + counters.not_found;
    values[3..7].copy_from_slice(&[dequeues, found, counters.not_found, polls]);
    values
}

fn of_ep(ep: &Ep) -> Result<Vec<u64>> {
    use Operation::*;
    let mut values = vec![0u64; EP_COUNTERS];
    (values[0], values[1]) = (ep.connects, ep.disconnects);
    let Some(mut qp) = ep.lock_qp()? else {
        return Ok(values);
    };
    let queues = qp.queues();
    let of = |operation: Operation| queues.tallies.of(operation);
    // Each count has its bytes in the next place.
    for (number, tally) in [
        (2, of(Send)),
        (2, of(SendInvalidate)),
        (4, of(SendDatagram)),
        (6, queues.tallies.posted_receives()),
        (8, of(Write)),
        (10, of(WriteImmediate)),
        (12, of(Read)),
        (if ep.attributes.is_datagram { 18 } else { 16 }, of(Receive)),
        (16, of(ReceiveInvalidate)),
        (18, of(ReceiveDatagram)),
        (22, of(ReceiveImmediate)),
    ] {
        values[number] = values[number].wrapping_add(tally.operations);
        values[number + 1] = values[number + 1].wrapping_add(tally.bytes);
    }
    (values[14], values[15]) = (of(CompareSwap).operations, of(FetchAdd).operations);
    Ok(values)
}

/// The counters of an IA, an EP or an EVD, as `(number, value)`. `which` is one counter's number,
/// or the number after the last for all of them.
pub fn read(handle: Handle, which: u32, reset: bool) -> Result<(HandleKind, Vec<(usize, u64)>)> {
    let kind = handle::kind(handle)?;
    let mut ia = lock(handle, kind)?;
    let totals = match kind {
        HandleKind::Ia => Vec::from_iter(ia.adapter.counters.iter().map(|it| it.load(Relaxed))),
        HandleKind::Evd => of_evd(&ia.evds.find(handle)?.lock()?.counters),
        HandleKind::Ep => of_ep(ia.eps.find(handle)?)?,
        _ => {
            let (name, detail) = (kind.name(), Detail::HandleArgument(1));
            let cause = format!("{handle:?} is a {name}; only an IA, an EP or an EVD has counters");
            return Err(Error::new(Kind::InvalidHandle, detail, cause));
        }
    };
    let (count, which) = (totals.len(), which as usize);
    at_most(3, "the counter's number", which as u64, count as u64)?;
    let resets = ia.counter_resets.entry(handle).or_insert(vec![0; count]);
    let wanted = (0..count).filter(|number| which == count || which == *number);
    let values = wanted.map(|number| {
        let value = totals[number].wrapping_sub(resets[number]);
        if reset {
            resets[number] = totals[number];
        }
        (number, value)
    });
    Ok((kind, values.collect()))
}

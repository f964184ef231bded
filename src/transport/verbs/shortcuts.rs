//! The usual post, receive and completion, in as few instructions as they can take.

use rdma_sys::ibv_wc;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;

use super::Verbs;
use super::completing::WITH_WORD;
use super::endpoint::{Phase, Receive, Ticket};
use super::ffi::Batch;
use crate::transport::id::{EndpointId, QueueId};
use crate::transport::open::{Polled, Shortcuts};
use crate::transport::work::{Operation, Segment, Work};

/// A post that the device refuses is tried again the general way, which says why.
impl Shortcuts for Verbs {
    #[inline(always)]
    fn post_quickly(&mut self, id: EndpointId, work: &Work, segment: &Segment) -> bool {
        let Some(connection) = self.connections.get_mut(id) else {
            return false;
        };
        connection.requests.has_room()
            && connection.last_source.covers(&self.memory.keys, segment)
            && segment.length <= self.description.limits.message_size
            // SAFETY: the segment was just found registered.
            && unsafe { connection.submit(work, std::slice::from_ref(segment), segment.length) }.is_ok()
    }

    #[inline(always)]
    fn receive_quickly(&mut self, id: EndpointId, cookie: u64, segment: &Segment) -> bool {
        let Some(connection) = self.connections.get_mut(id) else {
            return false;
        };
        let receive = Receive {
            cookie,
            quiet: false,
        };
        connection.receives.len() < connection.receive_room
            && connection.last_target.covers(&self.memory.keys, segment)
            && connection
                .submit_receive(receive, std::slice::from_ref(segment))
                .is_ok()
    }

    #[inline(always)]
    fn poll_quickly(&mut self, queue: QueueId) -> Polled {
        let Some(ring) = self.queues.sole_ring(queue) else {
            return Polled::Undecided;
        };
        let mut batch = Batch::<1>::new();
        let Some(entry) = ring.poll(&mut batch).first() else {
            return Polled::Nothing;
        };
        self.take_routine(entry).unwrap_or_else(|| {
            // SAFETY: an entry is plain numbers, though its binding is not `Copy`.
            self.pulled = Some(unsafe { std::ptr::read(entry) });
            Polled::Undecided
        })
    }
}

impl Verbs {
    /// Takes the record of a success that needs nothing else done. On `None` it has changed nothing.
    #[inline(always)]
    pub(super) fn take_routine(&mut self, entry: &ibv_wc) -> Option<Polled> {
        if entry.status != IBV_WC_SUCCESS {
            return None;
        }
        let (endpoint, cookie, operation, length) = match Ticket::decode(entry.wr_id) {
            Ticket::Receive(id) if entry.wc_flags & WITH_WORD == 0 => {
                let connection = self.connections.get_mut(id)?;
                if !matches!(connection.phase, Phase::Open) || connection.receive_lease.is_urgent {
                    return None;
                }
                let receive = connection.receives.pop_if(|receive| !receive.quiet)?;
                (id, receive.cookie, Operation::Receive, entry.byte_len)
            }
            Ticket::Request(id, number) => {
                let connection = self.connections.get_mut(id)?;
                let posted = &mut connection.requests.posted;
                if posted.first_number() != number || connection.request_lease.is_urgent {
                    return None;
                }
                let request = posted.pop_if(|request| request.is_plain)?;
                (id, request.cookie, request.operation, request.length)
            }
            _ => return None,
        };
        Some(Polled::Success {
            endpoint,
            cookie,
            operation,
            length,
        })
    }
}

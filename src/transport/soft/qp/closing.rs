//! How a QP's connection ends.

use std::time::Instant;

use super::{SoftQp, Standing, open};
use crate::os::thread::defer_cancellation;
use crate::transport::soft::link::Disconnect;
use crate::transport::work_queues::QpState;
use crate::transport::{DisconnectReason, RECEIVE_PATIENCE, SendProgress};

const LOOKS_PER_PATIENCE: u32 = 4;

impl SoftQp {
    pub(super) fn close_if_drained(&mut self) -> bool {
        let queues = &self.work.queues;
        let is_drained = queues.state == QpState::Draining && queues.requests() == 0;
        if is_drained {
            self.end_drain();
        }
        is_drained
    }

    fn end_drain(&mut self) {
        let end = Disconnect::new(DisconnectReason::Disconnected, "we disconnected");
        self.close(end, true);
    }

    /// Ends a drain that waits behind a send for which no receive comes.
    pub(super) fn watch_drain(&mut self, now: Instant) {
        if self.work.queues.state != QpState::Draining {
            return;
        }
        let is_stalled = self.catch_up() == SendProgress::Stalled;
        let left = self.work.queues.requests();
        let Some(connection) = open(&mut self.connection) else {
            return;
        };
        let lasting = connection.stall.filter(|(before, _)| *before == left);
        let stall = is_stalled.then(|| lasting.unwrap_or((left, now)));
        connection.stall = stall;
        if stall.is_some_and(|(_, since)| now >= since + RECEIVE_PATIENCE) {
            log::warn!(
                "disconnecting with {left} requests flushed: the peer posts no receive for the first"
            );
            self.end_drain();
        } else {
            self.set_alarm(now + RECEIVE_PATIENCE / LOOKS_PER_PATIENCE);
        }
    }

    /// With `is_orderly`, the peer sees a plain disconnect whatever `end` says.
    #[cold]
    pub fn close(&mut self, end: Box<Disconnect>, is_orderly: bool) {
        if self.datagrams.take().is_some() {
            return self.report_end(*end);
        }
        let this = self.this();
        let Some(connection) = self.connection.as_mut().filter(|it| it.end.is_none()) else {
            return;
        };
        self.work.queues.state = QpState::Closing;
        (connection.open_token, connection.end, connection.is_orderly) = (0, Some(end), is_orderly);
        connection.registered.unwatch(&self.reactor.poller);
        // So that its poll sets look, and drop it.
        connection.watch.set_due(true);
        let cqs = connection.cqs.drain(..);
        for (cq, _) in cqs.filter(|(_, it)| *it == Standing::Nominated) {
            cq.qps.lock().retain(|qp| qp.address() != this.address());
        }
        self.continue_closing();
    }

    pub(super) fn continue_closing(&mut self) {
        let _deferred = defer_cancellation();
        let Some(connection) = &mut self.connection else {
            return;
        };
        let fault = connection.end.as_deref().filter(|_| !connection.is_orderly);
        let (link, qp) = (&mut connection.registered.link, &mut self.work.view(None));
        if let Some(due) = link.close(Some(qp), fault) {
            return self.set_alarm(due);
        }
        if let Some(connection) = self.connection.take()
            && let Some(end) = connection.end
        {
            self.reactor.qps.lock().remove(&connection.registered.token);
            self.reactor.retire(connection.registered);
            self.report_end(*end);
        }
    }

    /// Flushes the posted work, once there is no link to touch it.
    pub fn report_end(&mut self, end: Disconnect) {
        let work = &mut self.work;
        work.release_receives();
        work.responses.clear();
        (work.is_starved, work.is_receive_awaited) = (false, false);
        (work.srq, self.is_settled) = (None, false);
        let statuses = (end.request_status, end.receive_status);
        (work.queues).report_end(statuses, end.reason, end.cause, end.private_data);
    }
}

impl Drop for SoftQp {
    /// After a panic, what the link says of our work cannot be trusted, so it completes none.
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else {
            return;
        };
        self.reactor.qps.lock().remove(&connection.registered.token);
        while let Some(due) = connection.registered.link.close(None, None) {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
        }
        connection.watch.set_due(true);
        self.reactor.retire(connection.registered);
    }
}

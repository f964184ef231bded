//! A QP's work queues with no link, for a stream that a test drives by hand.

use std::cell::RefCell;

use crate::transport::buffers::{Buffers, Payload};
use crate::transport::keys::{Access, Registration};
use crate::transport::soft::testing::Rig;
use crate::transport::soft::view::{QpView, Work};
use crate::transport::work::{Operation, Sge, Status, WorkRequest};
use crate::transport::work_queues::{Receive, Unsent};

/// The operation, status, length and immediate data of a completion.
pub type Outcome = (Operation, Status, u32, u32);

pub struct TestQp {
    work: RefCell<Work>,
    rig: RefCell<Rig>,
    registrations: Vec<Registration>,
}

impl TestQp {
    pub fn new() -> Self {
        let rig = Rig::new(Vec::new());
        Self {
            work: Work::new(rig.work_queues()).into(),
            rig: rig.into(),
            registrations: Vec::new(),
        }
    }

    /// Gives a key that serves both as an lkey and as an STag.
    pub fn register(&mut self, address: u64, length: u64, access: Access) -> u32 {
        let registration = self.rig.get_mut().register(address, length, access);
        let key = registration.key.value;
        self.registrations.push(registration);
        key
    }

    pub fn post_receive(&mut self, sges: &[Sge]) {
        (self.work.get_mut().queues).push_receive(Receive::unchecked(0, sges));
    }

    /// Queues a request, without calling a link.
    pub fn queue(&mut self, work: WorkRequest, sges: &[Sge]) {
        let length = sges.iter().map(|sge| sge.length).sum();
        let payload = Payload::Registered(Buffers::new(sges, Buffers::UNCHECKED));
        (self.work.get_mut().queues.unsent).push_back(Unsent {
            work,
            length,
            payload,
        });
    }

    pub fn view(&mut self) -> QpView<'_> {
        self.work.get_mut().view(None)
    }

    /// Every completion so far. Receives are in order, and so are requests.
    pub fn completions(&self) -> Vec<Outcome> {
        self.work.borrow_mut().release_receives();
        let polled = &mut self.rig.borrow_mut().polled;
        polled.take_buffered();
        (polled.completions.iter())
            .map(|it| (it.operation, it.status, it.length, it.immediate))
            .collect()
    }
}

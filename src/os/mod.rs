//! Small safe types over the system calls that the layers above share.

pub mod biased_lock;
pub mod fork;
pub mod interfaces;
pub mod mappings;
pub mod poller;
pub mod rdma;
pub mod thread;
pub mod wakeup;

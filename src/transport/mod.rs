//! The objects of verbs, which the DAT objects are built on, and the rules that all transports share.
//!
//! A transport knows no DAT type. It names its users' objects by the *context* numbers that they
//! give it. It has no thread: it offers one descriptor, and whoever sleeps on that calls
//! [`Device::service`].

mod address;
pub mod ahs;
pub mod buffers;
pub mod completions;
mod description;
pub mod events;
pub mod fifo;
pub mod keys;
pub mod post;
pub mod soft;
pub mod tallies;
mod traits;
#[cfg(feature = "verbs")]
pub mod verbs;
pub mod work;
pub mod work_queues;

pub use self::address::{Address, Manager, port_of};
pub use self::description::{Description, Limits, Port};
pub use self::events::{AsyncEvent, DisconnectReason};
pub use self::traits::*;

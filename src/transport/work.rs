//! Work requests and their completions.

use std::hint::black_box;
use std::ptr::read_volatile;

use crate::os::clock::monotonic_nanoseconds;

/// A piece of registered memory. Laid out as `ibv_sge`, and as the triplets of DAT 2.0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

impl Sge {
    /// A copy of one that may have just been stored in parts. A load that spanned two of those would
    /// wait for all earlier stores, the last message's into shared memory among them.
    #[inline(always)]
    pub fn member_by_member(&self) -> Self {
        // SAFETY: these are references.
        unsafe {
            Self {
                address: read_volatile(&self.address),
                length: read_volatile(&self.length),
                key: read_volatile(&self.key),
            }
        }
    }
}

/// In an order that makes each of the tests below one comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Operation {
    #[default]
    Send,
    Write,
    Receive,
    Read,
    FetchAdd,
    CompareSwap,
    SendInvalidate,
    WriteImmediate,
    Bind,
    /// A receive whose message invalidated one of our keys.
    ReceiveInvalidate,
    /// A receive that the peer's `WriteImmediate` used up.
    ReceiveImmediate,
    SendDatagram,
    ReceiveDatagram,
}

impl Operation {
    pub const COUNT: usize = Self::ReceiveDatagram as usize + 1;

    #[inline(always)]
    pub fn is_receive(self) -> bool {
        use Operation::*;
        matches!(
            self,
            Receive | ReceiveInvalidate | ReceiveImmediate | ReceiveDatagram
        )
    }

    /// Whether DAT has it without any extension or invalidation.
    #[inline(always)]
    pub fn is_ordinary(self) -> bool {
        matches!(self, Self::Send | Self::Write | Self::Read | Self::Receive)
    }

    /// Whether the peer answers with data, which lands in the request's SGEs.
    #[inline(always)]
    pub fn has_response(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd | Self::CompareSwap)
    }

    #[inline(always)]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }
}

bitflags::bitflags! {
    /// The values are DAT's, so that converting is a mask.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// No completion, unless it fails.
        const SUPPRESS = 0x01;
        /// Wakes a receiver that only wants solicited messages.
        const SOLICIT = 0x02;
        /// Its completion wakes no one, unless it fails.
        const QUIET = 0x04;
        /// Starts only after the reads and atomics before it have completed.
        const FENCE = 0x08;
    }
}

/// Anything but a receive, less its SGEs.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkRequest {
    pub cookie: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    /// The key of the remote memory, the one that `SendInvalidate` invalidates, or a datagram's QP number.
    pub remote_key: u32,
    /// For a datagram, the address of the device's AH, which `WorkQueues::ahs` keeps alive.
    pub remote_address: u64,
    /// The immediate data, the value to add, the value to compare with, or a read's `sink_key`.
    pub operand: u64,
    /// What `CompareSwap` stores.
    pub swap: u64,
}

impl WorkRequest {
    /// The key of an RMR that the peer may write, through which a read on iWARP is to land.
    pub fn sink_key(&self) -> Option<u32> {
        (self.operation == Operation::Read && self.operand != 0).then_some(self.operand as u32)
    }

    /// A copy for a function that is not inlined, so that the original can stay in registers. One
    /// member is hidden from the compiler, which would otherwise pass the original after all.
    #[inline(always)]
    pub fn spilled(&self) -> Self {
        let cookie = black_box(self.cookie);
        Self { cookie, ..*self }
    }
}

/// The values are those of `DAT_DTO_COMPLETION_STATUS`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    #[default]
    Success,
    Flushed,
    LocalLength,
    LocalEndpoint,
    LocalProtection,
    BadResponse,
    RemoteAccess,
    RemoteResponder,
    Transport,
    ReceiverNotReady,
    PartialPacket,
    BindFailed,
}

/// Where a timestamp came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// `CLOCK_MONOTONIC`, read when the provider saw the completion.
    Host,
    Device,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Completion {
    /// That of the QP or, for a bind, the one that came with it.
    pub context: u64,
    /// Bytes moved; 0 on failure.
    pub length: u32,
    /// The data of `ReceiveImmediate`, or the key that `ReceiveInvalidate` invalidated.
    pub immediate: u32,
    /// Set on failure too.
    pub operation: Operation,
    pub status: Status,
    /// Wakes no waiter. Never set on failure.
    pub quiet: bool,
    pub clock: Option<Clock>,
    /// Apart from `context`, or the two would be read in one load, which their stores cannot feed.
    pub cookie: u64,
    /// Nanoseconds, or 0 without a clock.
    pub timestamp: u64,
}

impl Completion {
    /// See `WorkRequest::spilled`.
    #[inline(always)]
    pub fn spilled(&self) -> Self {
        let cookie = black_box(self.cookie);
        Self { cookie, ..*self }
    }

    /// Gives it the host's time, unless it has one.
    pub fn stamp(&mut self) {
        if self.clock.is_none() {
            (self.clock, self.timestamp) = (Some(Clock::Host), monotonic_nanoseconds());
        }
    }
}

/// A whole message that has used up a receive.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub operation: Operation,
    pub length: u32,
    pub immediate: u32,
    pub solicited: bool,
}

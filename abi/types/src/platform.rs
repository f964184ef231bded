//! Integer and address types.

use super::*;

use libc::{sockaddr, sockaddr_in6};

pub type DAT_UINT32 = u32;
pub type DAT_UINT64 = u64;
pub type DAT_UVERYLONG = c_ulonglong;
pub type DAT_PVOID = *mut c_void;

/// A number of things; negative values are errors or special constants.
pub type DAT_COUNT = c_int;

/// A physical address.
pub type DAT_PADDR = DAT_UINT64;

/// A file descriptor.
#[cfg(dat2)]
pub type DAT_FD = c_int;
pub type DAT_SOCK_ADDR = sockaddr;
pub type DAT_SOCK_ADDR6 = sockaddr_in6;

/// The arguments of socket(2) that describe a service point or an endpoint.
#[cfg(dat2)]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_COMM {
    pub domain: c_int,
    pub r#type: c_int,
    pub protocol: c_int,
}

/// Buffers aligned to this many bytes suit every provider.
pub const DAT_OPTIMAL_ALIGNMENT: u32 = 256;

pub const DAT_AF_INET: c_int = 2;
pub const DAT_AF_INET6: c_int = 10;

//! The version of the interface.

#[cfg(not(dat2))]
pub const DAT_VERSION_MAJOR: u32 = 1;
#[cfg(not(dat2))]
pub const DAT_VERSION_MINOR: u32 = 2;
#[cfg(dat2)]
pub const DAT_VERSION_MAJOR: u32 = 2;
#[cfg(dat2)]
pub const DAT_VERSION_MINOR: u32 = 0;

//! Reaches a shared object that is already in the process.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_NOW};

/// Opens the shared object that holds `address` once more, adding `flags` to those it has.
pub fn reopen(address: *const c_void, flags: c_int) -> Option<Library> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: dladdr fills `info` when it succeeds, and RTLD_NOLOAD runs no code.
    unsafe {
        if libc::dladdr(address, info.as_mut_ptr()) == 0 {
            return None;
        }
        let file = CStr::from_ptr(info.assume_init().dli_fname.as_ref()?);
        let file = OsStr::from_bytes(file.to_bytes());
        Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD | flags).ok()
    }
}

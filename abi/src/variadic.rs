//! Reads a `va_list`, through abi/link/extension.c.

use crate::types::*;

unsafe extern "C" {
    fn udapl_unpack(args: va_list, letters: *const u8, count: usize, values: *mut u64);
}

/// The next arguments, one for each letter: `i` int, `p` pointer, `c` cookie, `u` 64 bits.
/// The list stays where it was.
#[inline]
pub unsafe fn unpack<const N: usize>(args: va_list, letters: &[u8; N]) -> [u64; N] {
    let mut values = [0; N];
    // SAFETY: the caller knows what the list holds, and both arrays have N members.
    unsafe { udapl_unpack(args, letters.as_ptr(), N, values.as_mut_ptr()) };
    values
}

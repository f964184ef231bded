//! The table of functions through which a provider is called.

use super::calls::with_provider_calls;
use super::*;

/// How C passes a `va_list` argument on x86-64 and AArch64. Only C code reads it.
#[cfg(dat2)]
pub type va_list = *mut c_void;

macro_rules! declare_table {
    ($(
        $(#[doc = $doc:literal])* $(#[cfg($only:meta)])?
        fn $name:ident($($arg:ident: $type:ty),* $(,)?);
    )*) => { pastey::paste! {
        $(
            $(#[doc = $doc])*
            $(#[cfg($only)])?
            pub type [<DAT_ $name:upper _FUNC>] =
                Option<unsafe extern "C" fn($($arg: $type),*) -> DAT_RETURN>;
        )*

        /// A provider's functions for one adapter. The first word of every handle points here.
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct DAT_PROVIDER {
            pub device_name: *const c_char,
            pub extension: DAT_PVOID,
            $($(#[cfg($only)])? pub [<$name _func>]: [<DAT_ $name:upper _FUNC>],)*
        }
    }};
}
with_provider_calls!(declare_table);

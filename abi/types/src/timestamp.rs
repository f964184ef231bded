//! Completion timestamps, an extension of this provider.

use super::*;

/// `dat_extension_op(evd, DAT_TIMESTAMP_ENABLE_OP)` makes a dispatcher stamp its DTO completions.
pub const DAT_TIMESTAMP_ENABLE_OP: DAT_EXTENDED_OP = 0x800;

/// Undoes that.
pub const DAT_TIMESTAMP_DISABLE_OP: DAT_EXTENDED_OP = 0x801;

/// The word of `event_extension_data` that holds a completion's time, in nanoseconds.
pub const DAT_TIMESTAMP_TIME_WORD: usize = 6;

/// The word of `event_extension_data` that holds its `DAT_TIMESTAMP_CLOCK`.
pub const DAT_TIMESTAMP_CLOCK_WORD: usize = 7;

c_enum! {
    /// The clock that stamped a completion: none, `CLOCK_MONOTONIC`, or the adapter's own.
    enum DAT_TIMESTAMP_CLOCK {
        DAT_TIMESTAMP_CLOCK_NONE,
        DAT_TIMESTAMP_CLOCK_HOST,
        DAT_TIMESTAMP_CLOCK_ADAPTER,
    }
}

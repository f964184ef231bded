//! The byte stream under the state machines, which own no socket.

use std::io;

use crate::transport::soft::memory::{Source, Target};

/// No call blocks: each fails with `EAGAIN` instead.
pub trait Wire {
    /// Fills `direct` and then `buffer`, which is not empty. 0 is the end of the stream.
    fn read(&mut self, direct: &mut [Target<'_>], buffer: &mut [u8]) -> io::Result<usize>;
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_gathered(&[bytes.into()])
    }
    fn write_gathered(&mut self, pieces: &[Source<'_>]) -> io::Result<usize>;
    /// Ends our half of the stream, after all that was written.
    fn shut(&mut self);
    /// Bytes written that the peer's host has not confirmed.
    fn unacknowledged(&self) -> usize;
    /// Whether the end of the stream has come, perhaps behind unread bytes.
    fn has_hung_up(&self) -> bool;
}

#[inline(always)]
pub fn would_block(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EAGAIN)
}

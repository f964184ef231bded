//! Hints that two ends of this library exchange in empty RDMA writes.
//!
//! The standard has a receiver ignore the key and address of an empty write, so a note is a valid
//! frame that does nothing. Notes go only to *kin*: a peer that has shown, by a greeting, that it
//! reads them. They give what iWARP lacks and DAT programs expect: a send can wait for its receive
//! without holding up responses, and a disconnect can be told from a death.

use super::frame::{Header, Opcode};

/// "uDA", then the kind of note.
const PREFIX: u32 = 0x7544_4100;
const KIND: u32 = 0xff;
/// The caller greets by giving this as the sink of the empty read that ends the start-up.
pub const GREETING_KEY: u32 = PREFIX | 1;

/// Kin send requests only while they cost less than this beyond the last [`Note::Consumed`].
pub const WINDOW: u64 = 8 << 20;

/// What request frames count against the window: about the memory that holding them takes.
#[inline]
pub fn cost(frames: usize, payload: usize) -> u64 {
    (frames * 96 + payload) as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The answer to the caller's greeting.
    Hello,
    /// The cost of all the requests that have taken effect.
    Consumed(u64),
    /// Asks for a `Consumed`: as a sign of life, or to get spliced pages back.
    Ping,
    /// The end of the stream that follows is meant.
    Goodbye,
}

impl Note {
    pub fn encode(self) -> Header {
        let (kind, value) = match self {
            Self::Hello => (1, 0),
            Self::Consumed(cost) => (2, cost),
            Self::Ping => (3, 0),
            Self::Goodbye => (4, 0),
        };
        Header::new(Opcode::Write, PREFIX | kind, 0, value)
    }

    #[inline]
    pub fn decode(header: &Header) -> Option<Self> {
        if header.length != 0 || header.opcode != Opcode::Write || !is_reserved(header.key) {
            return None;
        }
        match header.key & KIND {
            1 => Some(Self::Hello),
            2 => Some(Self::Consumed(header.offset)),
            3 => Some(Self::Ping),
            4 => Some(Self::Goodbye),
            _ => None,
        }
    }
}

/// Whether an empty write with this key could be taken for a note.
#[inline]
pub fn is_reserved(key: u32) -> bool {
    key & !KIND == PREFIX
}

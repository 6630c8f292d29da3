//! The header of an active message.

use serde::{Deserialize, Serialize};

use crate::{TransportError, VersionMismatch};

const VERSION: u8 = 1;

/// A frame names its call or read by the id that the side which started it chose.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Frame {
    Call(u64),
    Reply(u64),
    /// The payload is a `ServedRead`.
    Read(u64),
    /// The payload is the bytes at this position in the read.
    Data(u64, usize),
    Cancel(u64),
    Refused(u64),
    Ping,
    /// The dialer's first message. The listener answers it with a ping.
    Hello,
}

impl Frame {
    pub(super) fn encode(self) -> Vec<u8> {
        // Writing to a vector cannot fail, and an empty header would be dropped.
        postcard::to_extend(&self, vec![VERSION]).unwrap_or_default()
    }

    pub(crate) fn decode(header: &[u8]) -> Result<Self, TransportError> {
        let name = |version| format!("kvtransfer/ucx/{version}");
        match *header {
            [VERSION, ref frame @ ..] => {
                postcard::from_bytes(frame).or(Err(TransportError::Malformed))
            }
            [version, ..] => Err(VersionMismatch::new(name(version), name(VERSION)).into()),
            [] => Err(TransportError::Malformed),
        }
    }
}

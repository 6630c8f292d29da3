//! Why a transfer failed.

use super::Refusal;
use crate::{ShapeError, TransportError, VersionMismatch};

/// Why a transfer failed. The reader should then compute the blocks itself, or fail the request.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The ticket is of a protocol version that this build does not speak.
    #[error(transparent)]
    Version(VersionMismatch),
    /// The lent blocks are not those of this request.
    #[error("the ticket is for another prompt, model or layout")]
    Mismatch,
    /// The two engines' caches do not fit together.
    #[error(transparent)]
    Shape(#[from] ShapeError),
    /// The lender said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The lender could not be reached, or stopped answering.
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The destination gave too few blocks, or none.
    #[error("there are no blocks to read into")]
    NoRoom,
    /// A destination block is also lent, or is named twice, so it cannot be written.
    #[error("a block to read into is also held elsewhere")]
    BlocksShared,
    /// The bytes that arrived are not those that were lent.
    #[error("the blocks failed their checksum")]
    Checksum,
    /// The reader requires a checksum, and the lender computes none.
    #[error("the lender takes no checksums, and this reader demands them")]
    NoChecksum,
}

impl TransferError {
    /// A word from a closed set, for metrics and logs.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Version(_) | Self::Transport(TransportError::Version(_)) => "version",
            Self::Mismatch | Self::Shape(_) | Self::Refused(Refusal::Mismatch) => "mismatch",
            Self::Refused(Refusal::Expired) => "expired",
            Self::Refused(_) => "refused",
            Self::Transport(TransportError::TimedOut) => "timeout",
            Self::Transport(_) => "transport",
            Self::NoRoom | Self::BlocksShared => "no_room",
            Self::Checksum | Self::NoChecksum => "checksum",
        }
    }
}

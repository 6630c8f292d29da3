//! The lease protocol's messages: a version byte, then postcard.

use std::{fmt::Display, ops::Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Digest, Refusal, ids::SecretId};
use crate::{
    TransportError, VersionMismatch, extents::Extents, ledger::RegionKey, shard::Selection,
};

/// The version of tickets and messages.
pub(crate) const VERSION: u8 = 1;
/// Counts the additions within [`VERSION`]. A ticket has its lender's revision.
pub(crate) const REVISION: u8 = 3;
/// A reader refuses a ticket of a lower revision.
pub(crate) const REVISION_MIN: u8 = 2;
/// The revision that added [`Action::Take`].
pub(crate) const REVISION_WITH_TAKE: u8 = 3;
/// The most bytes in one [`Action::Take`]. Past this, the extra copies cost more than the round
/// trips that it saves.
pub(crate) const TAKE_BYTES_MAX: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) incarnation: SecretId,
    pub(crate) lease: SecretId,
    pub(crate) action: Action,
}

/// Variants are encoded by position, so a new one goes at the end.
#[derive(Serialize, Deserialize)]
pub(crate) enum Action {
    /// Holds the position of revision 0's claim, so that the other variants keep theirs. It is
    /// refused.
    Retired,
    Renew {
        claimant: SecretId,
    },
    Commit {
        claimant: SecretId,
    },
    Release {
        claimant: Option<SecretId>,
    },
    /// Carries a [`Record`](super::Record) as text.
    Report {
        record: String,
    },
    /// Asks for the record that the reader reported. The response holds it in place of a grant.
    GetRecord,
    /// Answered with a [`Grant`], without waiting for the lender's checksum.
    Claim {
        claimant: SecretId,
        digest: Digest,
        blocks: Range<u32>,
    },
    /// Answered with the checksum of these blocks, once the lender has computed it.
    GetChecksum {
        claimant: SecretId,
        blocks: Range<u32>,
    },
    /// Makes a part of a lease into a lease of its own, under the request's id. It is answered with
    /// the number of blocks that the share has.
    OpenShare(Share),
    /// A claim that is answered with the blocks themselves, as an `Option<Taken>`. The lender copies
    /// them while it holds the lease, so its answer is also its confirmation.
    ///
    /// The answer is `None` if the blocks are not as the reader expects, or cannot be copied. The
    /// reader then claims them in the usual way.
    Take {
        claimant: SecretId,
        digest: Digest,
        blocks: Range<u32>,
        expected: Expected,
    },
}

/// The shape that a reader requires of the blocks in an [`Action::Take`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Expected {
    pub(crate) block_size: usize,
    pub(crate) planes: usize,
    pub(crate) has_checksum: bool,
}

/// A copy of some lent blocks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Taken {
    /// Only if the reader expects one.
    pub(crate) checksum: Option<u64>,
    pub(crate) bytes: Bytes,
}

/// What one of a lease's several readers takes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) index: u16,
    /// How many readers the lease has.
    pub(crate) count: u16,
    pub(crate) digest: Digest,
    pub(crate) selection: Selection,
}

/// The response to a request. Renewals, commits, releases and reports are answered with `None`.
pub(crate) type Response<T = Grant> = Result<Option<T>, Refusal>;

/// Where the claimed blocks lie.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) key: RegionKey,
    pub(crate) extents: Extents,
    pub(crate) block_size: usize,
    /// Always zero. The byte is part of the wire format.
    pub(crate) reserved: u8,
    /// How long the claim, and each renewal, lasts.
    pub(crate) ttl_ms: u64,
    pub(crate) checksum: Checksum,
    /// The region's key on each rail after the first.
    pub(crate) rail_keys: Vec<Bytes>,
}

/// What a grant says of the claimed blocks' checksum.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Checksum {
    /// The lender computes none.
    Off,
    /// The lender is still hashing. The reader asks for the result as it reads.
    Pending,
    Ready(u64),
}

pub(crate) fn encode(message: &impl Serialize) -> Bytes {
    // Writing to a vector cannot fail, and an empty message would be refused as malformed.
    postcard::to_extend(message, vec![VERSION]).unwrap_or_default().into()
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, TransportError> {
    match bytes {
        [VERSION, message @ ..] => postcard::from_bytes(message).or(Err(TransportError::Malformed)),
        [version, ..] => Err(mismatch(version).into()),
        [] => Err(TransportError::Malformed),
    }
}

pub(crate) fn mismatch(theirs: impl Display) -> VersionMismatch {
    VersionMismatch::new(
        format!("kvtransfer/lease/{theirs}"),
        format!("kvtransfer/lease/{VERSION}.{REVISION}"),
    )
}

//! The lease protocol's messages: a version byte, then postcard.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Digest, Refusal, ticket::Token};
use crate::{extents::Extents, ledger::RegionKey};

/// The version of tickets and messages.
pub(crate) const VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) incarnation: Token,
    pub(crate) lease: Token,
    pub(crate) action: Action,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Action {
    Claim {
        claimant: Token,
        digest: Digest,
        blocks: Range<u32>,
    },
    Renew {
        claimant: Token,
    },
    Commit {
        claimant: Token,
    },
    Release {
        claimant: Option<Token>,
    },
    Report {
        record: String,
    },
    /// Answered with the record that was reported, if any, in place of a grant.
    Inquire,
}

/// A claim is answered with a grant, and every other request with none.
pub(crate) type Answer<T = Grant> = Result<Option<T>, Refusal>;

/// Where the claimed blocks lie.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) key: RegionKey,
    pub(crate) extents: Extents,
    pub(crate) block_size: usize,
    /// Of the blocks as they were lent, if the lender takes checksums.
    pub(crate) checksum: Option<u64>,
    /// How long the claim, and each renewal, lasts.
    pub(crate) ttl_ms: u64,
}

/// One checksum for a run of blocks, from theirs.
pub(crate) fn combine(checksums: &[u64]) -> u64 {
    let bytes: Vec<u8> = checksums.iter().flat_map(|sum| sum.to_le_bytes()).collect();
    twox_hash::XxHash3_64::oneshot(&bytes)
}

pub(crate) fn encode(message: &impl Serialize) -> Bytes {
    // Writing to a vector cannot fail, and an empty message would be refused as malformed.
    postcard::to_extend(message, vec![VERSION]).unwrap_or_default().into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
}

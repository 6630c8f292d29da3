//! The lease protocol's messages: a version byte, then postcard.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Digest, Refusal, ticket::SecretId};
use crate::{extents::Extents, ledger::RegionKey};

/// The version of tickets and messages.
pub(crate) const VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) incarnation: SecretId,
    pub(crate) lease: SecretId,
    pub(crate) action: Action,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Action {
    Claim {
        claimant: SecretId,
        digest: Digest,
        blocks: Range<u32>,
    },
    Renew {
        claimant: SecretId,
    },
    Commit {
        claimant: SecretId,
    },
    Release {
        claimant: Option<SecretId>,
    },
    Report {
        record: String,
    },
    /// Asks for the record that the reader reported. The response holds it in place of a grant.
    GetRecord,
}

/// A claim is answered with a grant, and every other request with none.
pub(crate) type Response<T = Grant> = Result<Option<T>, Refusal>;

/// Where the claimed blocks lie.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) key: RegionKey,
    pub(crate) extents: Extents,
    pub(crate) block_size: usize,
    /// The checksum of the claimed blocks, if the lender computes checksums.
    pub(crate) checksum: Option<u64>,
    /// How long the claim, and each renewal, lasts.
    pub(crate) ttl_ms: u64,
}

/// Combines the checksums of consecutive blocks into one.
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

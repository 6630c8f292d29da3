//! The names of leases, and of what their blocks hold.

use std::{fmt, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

/// Names what blocks hold, so that a reader can tell whether they are its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] [u8; 32]);

impl Digest {
    /// The digest of all that decides the blocks' bytes: layout, model, adapter, salt, token ids.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
        for part in parts {
            // With lengths, so that bytes cannot move from one part to the next.
            hash.update(&(part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        let mut digest = [0; 32];
        digest.copy_from_slice(hash.finish().as_ref());
        Self(digest)
    }
}

/// An unguessable id. It is a credential, so `Debug` hides it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct SecretId(#[serde(with = "hex")] pub(crate) [u8; 16]);

impl SecretId {
    pub(crate) fn random() -> Self {
        Self(rand::random())
    }

    /// The id of share number `index` of this lease. It is an XOR, so calling it on a share's id
    /// gives the lease's id.
    pub(crate) fn share(self, index: u16) -> Self {
        Self((u128::from_be_bytes(self.0) ^ (u128::from(index) + 1)).to_be_bytes())
    }

    /// The ids of a lease and of all its shares, which differ only in their last two bytes.
    pub(crate) fn with_shares(self) -> RangeInclusive<Self> {
        let id = u128::from_be_bytes(self.0);
        Self((id & !0xffff).to_be_bytes())..=Self((id | 0xffff).to_be_bytes())
    }
}

impl fmt::Debug for SecretId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

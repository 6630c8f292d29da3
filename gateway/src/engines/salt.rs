//! The cache salt of a decode leg. One half names where the KV came from, and the other half is a
//! hash of the request's own salt.

use bytes::Bytes;
use ring::digest::{Context, SHA256};

const PREFIX: &str = "kvgate.";

/// Names a source of KV. Decode shares cached blocks only between requests of one source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KvSource(pub(crate) u128);

impl KvSource {
    /// The source that these parts describe.
    pub(crate) fn of(parts: &[&[u8]]) -> Self {
        Self(digest(parts))
    }

    /// The JSON of `cache_salt` for a request whose own salt is `own`.
    pub(crate) fn salt(self, own: Option<&str>) -> Bytes {
        format!("\"{PREFIX}{:032x}.{:032x}\"", self.0, own_half(own)).into()
    }
}

/// A hash of a request's own salt. Every decode leg's salt that is made from that salt gives the
/// same hash.
pub fn salt_owner(salt: Option<&str>) -> u128 {
    let half = salt.and_then(|salt| salt.strip_prefix(PREFIX)?.split_once('.'));
    half.and_then(|(_, own)| u128::from_str_radix(own, 16).ok()).unwrap_or_else(|| own_half(salt))
}

fn own_half(own: Option<&str>) -> u128 {
    own.map_or(0, |own| digest(&[own.as_bytes()]))
}

/// Cryptographic, so that no client can find a salt that shares another's blocks.
fn digest(parts: &[&[u8]]) -> u128 {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    u128::from_be_bytes(hash.finish().as_ref().first_chunk().copied().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decodes_salt_keeps_its_owner() {
        let owners = [None, Some("a"), Some("b")].map(|own| {
            let salt: String = serde_json::from_slice(&KvSource::of(&[b"p"]).salt(own)).unwrap();
            // vLLM's limit.
            assert!(salt.len() <= 128);
            assert_eq!(salt_owner(Some(&salt)), salt_owner(own));
            salt_owner(own)
        });
        assert!(owners[0] != owners[1] && owners[1] != owners[2]);
    }
}

//! Names that belong to one tenant. They follow from the settings alone, so every replica and every
//! release computes the same ones.

use ring::digest::{Context, SHA256};

const RESPONSE_PREFIX: &str = "resp_";
const NONCE_DIGITS: usize = 32;
/// Keeps a whole id within the 64 characters that OpenAI's API allows.
const SEAL_DIGITS: usize = 24;

/// A set of names, such as cache salts and ids, that no other namespace can produce.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Namespace([u8; 32]);

impl Namespace {
    /// The namespace of this kind and name within `self`.
    #[must_use]
    pub fn child(&self, kind: &'static str, name: &[u8]) -> Self {
        let mut hash = Context::new(&SHA256);
        for part in [&self.0[..], kind.as_bytes(), b"\0", name] {
            hash.update(part);
        }
        let mut child = Self::default();
        child.0.copy_from_slice(hash.finish().as_ref());
        child
    }

    /// What stands for `name` at the engines.
    pub(super) fn hash(&self, kind: &'static str, name: &[u8]) -> u128 {
        let Self(bytes) = self.child(kind, name);
        u128::from_be_bytes(std::array::from_fn(|index| bytes[index]))
    }

    fn seal(&self, unsealed: &str) -> String {
        format!("{:024x}", self.hash("seal", unsealed.as_bytes()) >> (128 - 4 * SEAL_DIGITS))
    }

    /// The id under which a response is stored whose client has chosen the id `chosen`.
    pub(super) fn chosen_response_id(&self, chosen: &str) -> String {
        response_id(self.hash("response", chosen.as_bytes()), Some(self))
    }

    /// The engines' id of the response that this tenant calls `id`. `None` if it is another tenant's.
    pub fn stored_response_id(&self, id: &str) -> Option<String> {
        match split_seal(id) {
            Some((unsealed, seal)) => (self.seal(unsealed) == seal).then(|| id.to_owned()),
            None => Some(self.chosen_response_id(id)),
        }
    }
}

/// A response's id. A tenant's ends in a seal, a hash of the rest that fits only that tenant.
pub fn response_id(nonce: u128, tenant: Option<&Namespace>) -> String {
    let mut id = format!("{RESPONSE_PREFIX}{nonce:032x}");
    id.extend(tenant.map(|tenant| tenant.seal(&id)));
    id
}

/// A response's id without its seal, if it has one.
pub fn unsealed_response_id(id: &str) -> &str {
    split_seal(id).map_or(id, |(unsealed, _)| unsealed)
}

fn split_seal(id: &str) -> Option<(&str, &str)> {
    let digits = id.strip_prefix(RESPONSE_PREFIX)?;
    let is_sealed = digits.len() == NONCE_DIGITS + SEAL_DIGITS
        && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_sealed.then(|| id.split_at(id.len() - SEAL_DIGITS))
}

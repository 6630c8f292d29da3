//! The KV events that vLLM and SGLang publish, in MessagePack.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, Visitor},
};
use twox_hash::XxHash3_64;

const NESTING_MAX: usize = 16;

/// A timestamp, the events, and the data-parallel rank.
#[derive(Deserialize)]
struct Batch(IgnoredAny, Vec<KvEvent>, #[serde(default)] IgnoredAny);

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct KvEvent {
    pub(crate) r#type: String,
    pub(crate) block_hashes: Vec<BlockHash>,
    pub(crate) parent_block_hash: Option<BlockHash>,
    #[serde(deserialize_with = "tokens")]
    pub(crate) token_ids: Vec<u32>,
    pub(crate) block_size: usize,
    pub(crate) lora_name: Option<String>,
    /// SGLang names the salt. vLLM has it among the extra keys.
    cache_salt: Option<String>,
    /// For each block, what its hash covers besides its tokens.
    extra_keys: Option<Vec<Option<Vec<ExtraKey>>>>,
    pub(crate) medium: Option<String>,
    pub(crate) group_idx: Option<u32>,
    pub(crate) kv_cache_spec_kind: Option<String>,
}

impl KvEvent {
    /// `None` if the batch is malformed.
    pub(crate) fn of_batch(batch: &[u8]) -> Option<Vec<Self>> {
        let mut reader = rmp_serde::Deserializer::from_read_ref(batch);
        reader.set_max_depth(NESTING_MAX);
        Some(Batch::deserialize(&mut reader).ok()?.1)
    }

    /// Among the extra keys of a prompt's first block, the strings are the adapter's name, if there
    /// is one, and then the salt.
    pub(crate) fn cache_salt(&self) -> Option<&str> {
        let Some(keys) = &self.extra_keys else { return self.cache_salt.as_deref() };
        let keys = keys.first()?.as_ref()?;
        let mut texts = keys.iter().filter_map(|key| match key {
            ExtraKey::Text(text) => Some(&**text),
            ExtraKey::Other(_) => None,
        });
        texts.nth(usize::from(self.lora_name.is_some()))
    }

    /// How many of its first blocks hold only text. Later ones depend on an image or a sound, which
    /// their tokens do not tell from another.
    pub(crate) fn text_blocks(&self) -> usize {
        let is_medium = |key: &ExtraKey| matches!(key, ExtraKey::Other(_));
        let mut blocks = self.extra_keys.iter().flatten();
        blocks
            .position(|keys| keys.iter().flatten().any(is_medium))
            .unwrap_or(self.block_hashes.len())
    }
}

/// With EAGLE, SGLang gives each token together with the next.
fn tokens<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Token {
        Alone(u32),
        WithNext(u32, IgnoredAny),
    }
    let first = |(Token::Alone(token) | Token::WithNext(token, _))| token;
    Ok(Vec::deserialize(deserializer)?.into_iter().map(first).collect())
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ExtraKey {
    Text(String),
    /// A medium's id and offset, or the digest of embeddings.
    Other(IgnoredAny),
}

/// A number, or bytes with `VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash(u64);

impl<'de> Deserialize<'de> for BlockHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl Visitor<'_> for Either {
            type Value = u64;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a block's hash")
            }

            fn visit_u64<E>(self, hash: u64) -> Result<u64, E> {
                Ok(hash)
            }

            fn visit_i64<E>(self, hash: i64) -> Result<u64, E> {
                Ok(hash.cast_unsigned())
            }

            fn visit_bytes<E>(self, hash: &[u8]) -> Result<u64, E> {
                Ok(XxHash3_64::oneshot(hash))
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

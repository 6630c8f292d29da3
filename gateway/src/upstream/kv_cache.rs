//! One engine's prefix cache, as its KV events describe it.
//!
//! An engine's block hashes cannot be computed outside it. So each block also gets a hash of ours,
//! chained over its tokens, by which a prompt is looked up.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, Visitor},
};
use twox_hash::XxHash3_64;

/// Far more than a GPU holds, in about 70 MB.
const BLOCKS_MAX: usize = 900_000;
const NESTING_MAX: usize = 16;

/// A timestamp, the events, and the data-parallel rank.
#[derive(Deserialize)]
struct Batch(IgnoredAny, Vec<Event>, #[serde(default)] IgnoredAny);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    r#type: String,
    block_hashes: Vec<BlockHash>,
    parent_block_hash: Option<BlockHash>,
    token_ids: Vec<u32>,
    block_size: usize,
    lora_name: Option<String>,
    medium: Option<String>,
    group_idx: Option<u32>,
}

/// A number, or bytes with `VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct BlockHash(u64);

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

#[derive(Default)]
pub(crate) struct KvCache {
    /// By the engine's hash: our hash of the block, and how many copies of it there are. vLLM
    /// announces and removes each copy separately.
    stored: HashMap<BlockHash, (u64, u32)>,
    /// How many of the engine's blocks have each hash of ours. Equal tokens with different cache
    /// salts are different blocks to the engine.
    chained: HashMap<u64, u32>,
    block_size: usize,
    next_sequence: u64,
    has_missed: bool,
}

impl KvCache {
    pub(crate) fn len(&self) -> usize {
        self.stored.len()
    }

    pub(crate) fn next_sequence(&self) -> u64 {
        self.next_sequence
    }

    pub(crate) fn is_complete(&self) -> bool {
        !self.has_missed
    }

    /// 0 until the first block.
    pub(crate) fn block_size(&self) -> usize {
        self.block_size
    }

    /// The tokens that it holds of a prompt, given as its [`chain_hashes`].
    pub(crate) fn cached(&self, chain: &[u64]) -> u64 {
        // Engines evict from a prompt's end, so what they hold is a prefix.
        (chain.partition_point(|hash| self.chained.contains_key(hash)) * self.block_size) as u64
    }

    /// A batch that a replay has brought already is skipped.
    pub(crate) fn apply(&mut self, sequence: u64, batch: &[u8]) {
        if sequence < self.next_sequence {
            return;
        }
        let mut reader = rmp_serde::Deserializer::from_read_ref(batch);
        reader.set_max_depth(NESTING_MAX);
        let batch = Batch::deserialize(&mut reader).inspect_err(|_| {
            metrics::counter!("kvgate_kv_event_errors_total").increment(1);
        });
        if sequence > self.next_sequence || batch.is_err() {
            // Removals may be among what was missed, and such blocks would stay for ever.
            *self = Self { has_missed: true, ..Self::default() };
        }
        self.next_sequence = sequence.saturating_add(1);
        for event in batch.map(|batch| batch.1).unwrap_or_default() {
            // Offloaded copies, and the other layers of a hybrid model, are left out.
            if event.medium.as_ref().is_some_and(|medium| medium != "GPU")
                || event.group_idx > Some(0)
            {
                continue;
            }
            match &*event.r#type {
                "BlockStored" => self.store(&event),
                "BlockRemoved" => event.block_hashes.iter().for_each(|&hash| self.remove(hash)),
                "AllBlocksCleared" => {
                    *self = Self { next_sequence: self.next_sequence, ..Self::default() }
                }
                _ => {}
            }
        }
    }

    fn store(&mut self, event: &Event) {
        let parent = match event.parent_block_hash {
            None => Some(chain_seed(event.lora_name.as_deref())),
            Some(parent) => self.stored.get(&parent).map(|&(ours, _)| ours),
        };
        let tokens = event.block_hashes.len().checked_mul(event.block_size);
        let fits = self.len() + event.block_hashes.len() <= BLOCKS_MAX;
        let is_sound = event.block_size > 0 && tokens == Some(event.token_ids.len());
        let Some(parent) = parent.filter(|_| fits && is_sound) else {
            self.has_missed = true;
            return;
        };
        self.block_size = event.block_size;
        for (&theirs, ours) in
            event.block_hashes.iter().zip(chain_hashes(parent, &event.token_ids, self.block_size))
        {
            let (_, copies) = self.stored.entry(theirs).or_insert_with(|| {
                *self.chained.entry(ours).or_default() += 1;
                (ours, 0)
            });
            *copies = copies.saturating_add(1);
        }
    }

    fn remove(&mut self, hash: BlockHash) {
        let Entry::Occupied(mut stored) = self.stored.entry(hash) else { return };
        stored.get_mut().1 -= 1;
        if stored.get().1 == 0
            && let Entry::Occupied(mut chained) = self.chained.entry(stored.remove().0)
        {
            *chained.get_mut() -= 1;
            if *chained.get() == 0 {
                chained.remove();
            }
        }
    }
}

/// What the chains of an adapter, or of the base model, begin with.
pub(crate) fn chain_seed(adapter: Option<&str>) -> u64 {
    XxHash3_64::oneshot(adapter.unwrap_or_default().as_bytes())
}

/// Our hashes of the whole blocks in `tokens`, which follow `parent`.
pub(crate) fn chain_hashes(mut parent: u64, tokens: &[u32], block_size: usize) -> Vec<u64> {
    let link = |block| {
        parent = XxHash3_64::oneshot_with_seed(parent, bytemuck::cast_slice(block));
        parent
    };
    match block_size {
        0 => Vec::new(),
        _ => tokens.chunks_exact(block_size).map(link).collect(),
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use serde_json::{Value, json};

    use super::*;

    fn batch(event: &Value) -> Vec<u8> {
        rmp_serde::to_vec(&json!([1.5, [event], 0])).unwrap()
    }

    fn stored(hashes: &[u64], parent: Option<u64>, tokens: &[u32]) -> Vec<u8> {
        batch(&json!({"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent,
            "token_ids": tokens, "block_size": 2, "lora_id": null, "medium": "GPU"}))
    }

    fn removed(hash: u64, medium: &str) -> Vec<u8> {
        batch(&json!({"type": "BlockRemoved", "block_hashes": [hash], "medium": medium}))
    }

    fn held(cache: &KvCache) -> (u64, bool) {
        (
            cache.cached(&chain_hashes(chain_seed(None), &[1, 2, 3, 4, 5, 6, 7], 2)),
            cache.is_complete(),
        )
    }

    #[test]
    fn a_block_stays_until_its_last_copy_is_removed() {
        let steps = [
            (stored(&[10, 11], None, &[1, 2, 3, 4]), 4),
            (stored(&[12], Some(11), &[5, 6]), 6),
            (stored(&[12], Some(11), &[5, 6]), 6),
            (removed(12, "GPU"), 6),
            (removed(12, "CPU"), 6),
            (removed(12, "GPU"), 4),
            (batch(&json!({"type": "AllBlocksCleared"})), 0),
        ];
        let mut cache = KvCache::default();
        for (sequence, (batch, tokens)) in (0..).zip(steps) {
            cache.apply(sequence, &batch);
            cache.apply(sequence, &batch);
            assert_eq!(held(&cache), (tokens, true), "{sequence}");
        }
        assert_eq!(cache.chained.len(), 0);
    }

    #[test]
    fn after_a_gap_it_claims_nothing_from_before() {
        let mut cache = KvCache::default();
        cache.apply(0, &stored(&[10], None, &[1, 2]));
        cache.apply(2, &stored(&[11], Some(10), &[3, 4]));
        assert_eq!((held(&cache), cache.len()), ((0, false), 0));
    }

    #[test]
    fn no_damage_to_a_batch_is_a_panic() {
        let mut rng = SmallRng::seed_from_u64(7);
        let mut cache = KvCache::default();
        for sequence in 0..5000 {
            let mut batch = stored(&[10, 11], None, &[1, 2, 3, 4]);
            let at = rng.random_range(0..batch.len());
            batch[at] = rng.random();
            cache.apply(sequence, &batch);
        }
        cache.apply(5000, &[0x91; 100_000]);
        assert_eq!((cache.next_sequence(), cache.is_complete()), (5001, false));
    }
}

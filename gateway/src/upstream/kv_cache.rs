//! One engine's prefix cache, as its KV events describe it.
//!
//! An engine's block hashes cannot be computed outside it. So each block also gets a hash of ours,
//! chained over its tokens, by which a prompt is looked up.

use std::collections::{HashMap, hash_map::Entry};

use twox_hash::XxHash3_64;

use crate::engines::{BlockHash, KvEvent, salt_owner};

/// Far more than a GPU holds, in about 70 MB.
const BLOCKS_MAX: usize = 900_000;
/// The values of vLLM's `KVCacheSpecKind` whose layers attend to all earlier tokens.
const FULL_ATTENTION_KINDS: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];
/// An engine offloads chunks of several blocks, and may name only the last block of each.
const OFFLOAD_CHUNK_BLOCKS_MAX: usize = 64;

/// How many copies of a block the engine has announced and not removed.
#[derive(Clone, Copy, Default, PartialEq)]
struct Copies {
    on_gpu: u32,
    /// In CPU memory or in storage, from where the engine has to load it first.
    offloaded: u32,
}

impl Copies {
    fn of(&mut self, event: &KvEvent) -> &mut u32 {
        match event.medium.as_deref() {
            None | Some("GPU") => &mut self.on_gpu,
            Some(_) => &mut self.offloaded,
        }
    }
}

#[derive(Default)]
pub(crate) struct KvCache {
    /// By the engine's hash: our hash of the block, and its copies.
    stored: HashMap<BlockHash, (u64, Copies)>,
    /// The same copies by our hash. Equal tokens with different images are one block to us, and
    /// several to the engine.
    chained: HashMap<u64, Copies>,
    /// A hybrid model has a group of blocks for each kind of layer. This one is of full attention.
    group: Option<u32>,
    has_other_groups: bool,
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

    /// False if the engine may hold prompts that are not known here.
    pub(crate) fn is_complete(&self) -> bool {
        !self.has_missed && (self.group.is_some() || !self.has_other_groups)
    }

    /// 0 until the first block.
    pub(crate) fn block_size(&self) -> usize {
        self.block_size
    }

    /// The tokens that it holds of a prompt, given as its [`chain_hashes`]. An offloaded token
    /// counts as half of one.
    pub(crate) fn cached(&self, chain: &[u64]) -> u64 {
        let copies = |hash: &u64| self.chained.get(hash).copied().unwrap_or_default();
        // Engines evict from a prompt's end, so what they hold on the GPU is a prefix.
        let on_gpu = chain.partition_point(|hash| copies(hash).on_gpu > 0);
        let mut held = on_gpu;
        while let Some(gap) = chain[held..]
            .iter()
            .take(OFFLOAD_CHUNK_BLOCKS_MAX)
            .position(|hash| copies(hash).offloaded > 0)
        {
            held += gap + 1;
        }
        ((on_gpu + held) * self.block_size / 2) as u64
    }

    /// A batch that a replay has brought already is skipped.
    pub(crate) fn apply(&mut self, sequence: u64, batch: &[u8]) {
        if sequence < self.next_sequence {
            return;
        }
        let events = KvEvent::of_batch(batch);
        if events.is_none() {
            metrics::counter!("kvgate_kv_event_errors_total").increment(1);
        }
        if sequence > self.next_sequence || events.is_none() {
            // Removals may be among what was missed, and such blocks would stay for ever.
            *self = Self { has_missed: true, ..Self::default() };
        }
        self.next_sequence = sequence.saturating_add(1);
        for event in events.unwrap_or_default() {
            match &*event.r#type {
                "AllBlocksCleared" => self.clear_gpu(),
                "BlockStored" if self.follows(&event) => self.store(&event),
                "BlockRemoved" if self.group == Some(event.group_idx.unwrap_or(0)) => {
                    event.block_hashes.iter().for_each(|&hash| self.remove(hash, &event));
                }
                _ => {}
            }
        }
    }

    /// Only full attention keeps a block for every token. Older engines name no kind.
    fn follows(&mut self, event: &KvEvent) -> bool {
        let group = event.group_idx.unwrap_or(0);
        let is_full = match &event.kv_cache_spec_kind {
            Some(kind) => FULL_ATTENTION_KINDS.contains(&&**kind),
            None => group == 0 && !self.has_other_groups,
        };
        self.group = self.group.or(is_full.then_some(group));
        self.has_other_groups |= self.group != Some(group);
        self.group == Some(group)
    }

    fn store(&mut self, event: &KvEvent) {
        // An offloading connector names only the hashes, of blocks that the GPU has announced.
        if event.token_ids.is_empty() {
            for &hash in &event.block_hashes {
                if let Some(&(ours, _)) = self.stored.get(&hash) {
                    self.add(hash, ours, event);
                }
            }
            return;
        }
        let parent = match event.parent_block_hash {
            None => Some(chain_seed(event.lora_name.as_deref(), event.cache_salt())),
            Some(parent) => self.stored.get(&parent).map(|&(ours, _)| ours),
        };
        let tokens = event.block_hashes.len().checked_mul(event.block_size);
        let fits = self.len() + event.block_hashes.len() <= BLOCKS_MAX;
        let Some(parent) = parent.filter(|_| fits && tokens == Some(event.token_ids.len())) else {
            self.has_missed = true;
            return;
        };
        self.block_size = event.block_size;
        let ours = chain_hashes(parent, &event.token_ids, self.block_size);
        for (&hash, ours) in event.block_hashes.iter().zip(ours) {
            self.add(hash, ours, event);
        }
    }

    fn add(&mut self, hash: BlockHash, ours: u64, event: &KvEvent) {
        let (ours, copies) = self.stored.entry(hash).or_insert((ours, Copies::default()));
        for count in [copies.of(event), self.chained.entry(*ours).or_default().of(event)] {
            *count = count.saturating_add(1);
        }
    }

    fn remove(&mut self, hash: BlockHash, event: &KvEvent) {
        let Entry::Occupied(mut stored) = self.stored.entry(hash) else { return };
        let (ours, copies) = stored.get_mut();
        let Entry::Occupied(mut chained) = self.chained.entry(*ours) else { return };
        if *copies.of(event) > 0 {
            *copies.of(event) -= 1;
            *chained.get_mut().of(event) -= 1;
        }
        if *copies == Copies::default() {
            stored.remove();
        }
        if *chained.get() == Copies::default() {
            chained.remove();
        }
    }

    /// The offloaded copies stay.
    fn clear_gpu(&mut self) {
        let keep_offloaded = |copies: &mut Copies| {
            copies.on_gpu = 0;
            copies.offloaded > 0
        };
        self.stored.retain(|_, (_, copies)| keep_offloaded(copies));
        self.chained.retain(|_, copies| keep_offloaded(copies));
        self.has_missed = false;
    }
}

/// What a chain begins with. Prompts share blocks only if their adapters and salts are the same.
/// A decode leg's salt counts as the request's own, whichever prefill worker it names.
pub(crate) fn chain_seed(adapter: Option<&str>, salt: Option<&str>) -> u64 {
    XxHash3_64::oneshot_with_seed(salt_owner(salt) as u64, adapter.unwrap_or_default().as_bytes())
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
            cache.cached(&chain_hashes(chain_seed(None, None), &[1, 2, 3, 4, 5, 6, 7], 2)),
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
    fn a_salt_is_found_among_the_keys_of_an_adapter_and_of_media() {
        for (adapter, keys, salt) in [
            (None, json!(["s"]), Some("s")),
            (None, json!([["image", 0]]), None),
            (Some("s"), json!(["s"]), None),
            (Some("a"), json!(["a", ["image", 0], "s"]), Some("s")),
        ] {
            let event = json!({"type": "BlockStored", "block_hashes": [10], "token_ids": [1, 2],
                "block_size": 2, "lora_name": adapter, "extra_keys": [keys]});
            let mut cache = KvCache::default();
            cache.apply(0, &batch(&event));
            for asked in [None, Some("s"), Some("other")] {
                let cached = cache.cached(&chain_hashes(chain_seed(adapter, asked), &[1, 2], 2));
                assert_eq!(cached > 0, asked == salt, "{event} {asked:?}");
            }
        }
    }

    #[test]
    fn a_hybrid_models_full_attention_is_followed_whichever_group_it_is() {
        let group = |index: u32, kind: &str, hashes: &[u64]| {
            batch(&json!({"type": "BlockStored", "block_hashes": hashes, "token_ids": [1, 2, 3, 4],
                "block_size": 2, "medium": "GPU", "group_idx": index, "kv_cache_spec_kind": kind}))
        };
        let removed = |index: u32| {
            batch(
                &json!({"type": "BlockRemoved", "block_hashes": [11], "medium": "GPU", "group_idx": index}),
            )
        };
        let steps = [
            (group(0, "sliding_window", &[11]), (0, false)),
            (group(1, "full_attention", &[10, 11]), (4, true)),
            (removed(0), (4, true)),
            (removed(1), (2, true)),
        ];
        let mut cache = KvCache::default();
        for (sequence, (batch, expected)) in (0..).zip(steps) {
            cache.apply(sequence, &batch);
            assert_eq!(held(&cache), expected, "{sequence}");
        }
    }

    #[test]
    fn an_offloaded_block_counts_half() {
        let offloaded =
            batch(&json!({"type": "BlockStored", "block_hashes": [12], "token_ids": [],
            "block_size": 0, "medium": "CPU", "group_idx": 0}));
        let steps = [
            (stored(&[10, 11, 12], None, &[1, 2, 3, 4, 5, 6]), 6),
            (offloaded, 6),
            (removed(12, "GPU"), 5),
            (removed(11, "GPU"), 4),
            (batch(&json!({"type": "AllBlocksCleared"})), 3),
            (removed(12, "CPU"), 0),
        ];
        let mut cache = KvCache::default();
        for (sequence, (batch, tokens)) in (0..).zip(steps) {
            cache.apply(sequence, &batch);
            assert_eq!(held(&cache), (tokens, true), "{sequence}");
        }
        assert_eq!((cache.len(), cache.chained.len()), (0, 0));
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

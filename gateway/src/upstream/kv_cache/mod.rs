//! One engine's prefix cache, as its KV events describe it.
//!
//! An engine's block hashes cannot be computed outside it. So each block also gets a hash of ours,
//! chained over its tokens, by which a prompt is looked up.

use std::collections::{HashMap, hash_map::Entry};

use twox_hash::XxHash3_64;

use crate::engines::{BlockHash, KvEvent, salt_owner};

/// Far more blocks than a GPU holds. Tracking them takes about 70 MB.
const BLOCKS_MAX: usize = 900_000;
/// The values of vLLM's `KVCacheSpecKind` whose layers attend to all earlier tokens.
const FULL_ATTENTION_KINDS: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];
/// An engine offloads chunks of several blocks, and may name only the last block of each.
const OFFLOAD_CHUNK_BLOCKS_MAX: usize = 64;
/// Begins the chain of a block whose parent was announced before the gateway listened.
const UNKNOWN_PARENT: u64 = 0x6f72_7068_616e;
/// Such a chain counts only if a prompt matches this many of its tokens. Fewer could be chance.
const ORPHAN_TOKENS_MIN: usize = 64;
/// Begins the chain of a block that depends on an image or a sound. No prompt is looked up by it.
const MEDIUM: u64 = 0x6d65_6469_756d;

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
    /// The same copies by our hash. Equal tokens after different unknown parents are one block to
    /// us, and several to the engine.
    chained: HashMap<u64, Copies>,
    /// A hybrid model has a group of blocks for each kind of layer. This one is of full attention.
    group: Option<u32>,
    has_other_groups: bool,
    block_size: usize,
    next_sequence: u64,
    has_missed: bool,
    has_orphans: bool,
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
        !self.has_missed && !self.has_orphans && (self.group.is_some() || !self.has_other_groups)
    }

    /// 0 until the first block.
    pub(crate) fn block_size(&self) -> usize {
        self.block_size
    }

    /// The tokens that it holds of a prompt, whose [`chain_hashes`] are `chain`.
    pub(crate) fn cached(&self, tokens: &[u32], chain: &[u64]) -> u64 {
        let from_start = self.cached_of_chain(chain);
        if !self.has_orphans {
            return from_start;
        }
        // Engines evict from a prompt's end, so whatever comes before a known block is there too.
        let is_known = |hash: &u64| self.chained.contains_key(hash);
        let first = (from_start as usize).next_multiple_of(self.block_size);
        let after_orphan = (first..tokens.len()).step_by(self.block_size).find_map(|start| {
            let chain = links(UNKNOWN_PARENT, &tokens[start..], self.block_size);
            let held = chain.take_while(is_known).count() * self.block_size;
            (held >= ORPHAN_TOKENS_MIN).then_some((start + held) as u64)
        });
        after_orphan.unwrap_or(from_start)
    }

    /// An offloaded token counts as half of one.
    fn cached_of_chain(&self, chain: &[u64]) -> u64 {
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
        // An engine may also announce a prompt's last, partial block, under a smaller size.
        if event.block_size < self.block_size {
            return;
        }
        if event.block_size > self.block_size {
            (self.stored, self.chained, self.has_orphans) = Default::default();
        }
        let tokens = event.block_hashes.len().checked_mul(event.block_size);
        let fits = self.len() + event.block_hashes.len() <= BLOCKS_MAX;
        if !fits || tokens != Some(event.token_ids.len()) {
            self.has_missed = true;
            return;
        }
        self.block_size = event.block_size;
        let parent = match event.parent_block_hash {
            None => Some(chain_seed(event.lora_name.as_deref(), event.cache_salt())),
            Some(parent) => self.stored.get(&parent).map(|&(ours, _)| ours),
        };
        self.has_orphans |= parent.is_none();
        let (text, rest) = event
            .token_ids
            .split_at(event.text_blocks().min(event.block_hashes.len()) * self.block_size);
        let of_text = links(parent.unwrap_or(UNKNOWN_PARENT), text, self.block_size);
        let ours = of_text.chain(links(MEDIUM, rest, self.block_size));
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
        (self.has_missed, self.has_orphans) = (false, false);
    }
}

/// What a chain begins with. Prompts share blocks only if their adapters and salts are the same.
/// A decode leg's salt counts as the request's own, whichever prefill worker it names.
pub(crate) fn chain_seed(adapter: Option<&str>, salt: Option<&str>) -> u64 {
    XxHash3_64::oneshot_with_seed(salt_owner(salt) as u64, adapter.unwrap_or_default().as_bytes())
}

/// Our hashes of the whole blocks in `tokens`, which follow `parent`.
pub(crate) fn chain_hashes(parent: u64, tokens: &[u32], block_size: usize) -> Vec<u64> {
    if block_size == 0 { Vec::new() } else { links(parent, tokens, block_size).collect() }
}

fn links(mut parent: u64, tokens: &[u32], block_size: usize) -> impl Iterator<Item = u64> {
    tokens.chunks_exact(block_size).map(move |block| {
        parent = XxHash3_64::oneshot_with_seed(parent, bytemuck::cast_slice(block));
        parent
    })
}

#[cfg(test)]
mod tests;

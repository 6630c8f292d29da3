//! A prompt's length, and the hashes of its prefixes.

use twox_hash::XxHash3_64;

/// The gateway has no tokenizer. This is about right for English, for code and for JSON.
pub(crate) const BYTES_PER_TOKEN: usize = 4;
/// What a prompt or its hand-off costs whatever its size, in tokens.
pub(crate) const OVERHEAD_TOKENS: u64 = 1024;
const BLOCK_BYTES_MIN: usize = 256;
/// Blocks grow along a prompt: each is 1/32 of the text before it. So even a long prompt has few
/// blocks, and the length of a match is still known to 3%.
const BLOCK_SHARE: usize = 32;

/// A prompt's length, and the hashes of its prefixes. Make it before locking the scheduler.
#[derive(Clone, Default)]
pub struct Prompt {
    pub(crate) tokens: u64,
    pub(crate) blocks: Vec<Block>,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    /// The hash of the prompt from its start to the end of this block.
    pub(crate) hash: u64,
    /// The tokens up to the end of this block.
    pub(crate) end: u64,
}

impl Prompt {
    /// Estimates the length of the prompt that these parts make up, and hashes nothing. A part that
    /// is no text, such as an image, comes with its number of tokens.
    pub fn measured(parts: &[(&[u8], Option<u64>)]) -> Self {
        let bytes: usize = parts.iter().map(|&(part, tokens)| text_bytes(part, tokens)).sum();
        Self { tokens: (bytes / BYTES_PER_TOKEN) as u64, blocks: Vec::new() }
    }

    /// Also hashes the prefixes. Prompts with different `seeds` have no prefix in common.
    pub fn hashed<'a>(
        seeds: impl Iterator<Item = &'a [u8]>,
        parts: &[(&[u8], Option<u64>)],
    ) -> Self {
        let mut hash = seeds.fold(0, XxHash3_64::oneshot_with_seed);
        let mut blocks = Vec::new();
        let mut offset = 0;
        let mut parts = parts.iter().peekable();
        while let Some(&(mut rest, tokens)) = parts.next() {
            while !rest.is_empty() {
                let size = tokens.map_or(BLOCK_BYTES_MIN.max(offset / BLOCK_SHARE), |_| rest.len());
                let (block, after) = rest.split_at(size.min(rest.len()));
                rest = after;
                offset += text_bytes(block, tokens);
                // Skip the last block: the conversation's next turn extends it, so its hash would
                // never match.
                if rest.is_empty() && parts.peek().is_none() {
                    break;
                }
                hash = XxHash3_64::oneshot_with_seed(hash, block);
                blocks.push(Block { hash, end: (offset / BYTES_PER_TOKEN) as u64 });
            }
        }
        Self { tokens: (offset / BYTES_PER_TOKEN) as u64, blocks }
    }

    /// Its length.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The hashes of its prefixes, the longest first. There are none unless it was hashed.
    pub fn prefixes(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().rev().map(|block| block.hash)
    }

    /// Replaces the estimate of its length with an engine's count.
    pub fn set_tokens(&mut self, tokens: u64) {
        for block in &mut self.blocks {
            block.end = block.end.saturating_mul(tokens) / self.tokens.max(1);
        }
        self.tokens = tokens;
    }
}

/// The length of a text with as many tokens as this part.
fn text_bytes(part: &[u8], tokens: Option<u64>) -> usize {
    tokens.map_or(part.len(), |tokens| tokens as usize * BYTES_PER_TOKEN)
}

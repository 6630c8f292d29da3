//! What a policy knows of a request.

use kvgate_protocol::json::Object;
use twox_hash::XxHash3_64;

/// The gateway has no tokenizer. This is about right for English, for code and for JSON.
const BYTES_PER_TOKEN: usize = 4;
const BLOCK_BYTES_MIN: usize = 256;
/// Further in, a block is this share of all before it. A prompt then has few blocks however long it
/// is, and a match is still known to 3%.
const BLOCK_SHARE: usize = 32;

/// Caches of prompts that differ in these have nothing in common.
const SEEDS: [&str; 2] = ["model", "cache_salt"];
/// The members that make up a prompt, in the order in which templates put them.
const PARTS: [&str; 9] = [
    "tools",
    "system",
    "instructions",
    "messages",
    "prompt",
    "input",
    "text",
    "input_ids",
    "token_ids",
];

/// What a policy knows of a request.
#[derive(Default)]
pub struct Query {
    /// The prompt's length.
    pub tokens: u64,
    /// The hash of the session's name, if it has one.
    pub session: Option<u64>,
    /// What engines say that they hold of the prompt.
    pub reports: Vec<Report>,
    pub(super) blocks: Vec<Block>,
}

/// How much of a prompt a worker's KV events say that it holds.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    /// Its key.
    pub worker: u64,
    /// The tokens.
    pub cached: u64,
    /// If not, events were missed, and it may hold more.
    pub is_whole: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    /// Of the whole prompt up to its end.
    pub(super) hash: u64,
    /// The tokens up to its end.
    pub(super) end: u64,
}

impl Query {
    /// With the prompt's length alone.
    pub fn of_size(body: &Object) -> Self {
        let bytes: usize = PARTS.iter().filter_map(|name| body.get(name)).map(<[u8]>::len).sum();
        Self { tokens: (bytes / BYTES_PER_TOKEN) as u64, ..Self::default() }
    }

    /// With the hashes of its beginnings too. They are of the client's own bytes, unparsed.
    pub fn of_prompt(body: &Object) -> Self {
        let seeds = SEEDS.iter().filter_map(|name| body.get(name));
        let mut hash = seeds.fold(0, XxHash3_64::oneshot_with_seed);
        let (mut query, mut offset) = (Self::of_size(body), 0);
        let mut parts = PARTS.iter().filter_map(|name| body.get(name)).peekable();
        while let Some(mut rest) = parts.next() {
            while !rest.is_empty() {
                let size = BLOCK_BYTES_MIN.max(offset / BLOCK_SHARE);
                // The next turn goes on where this one ends, so that end would never match.
                if rest.len() <= size && parts.peek().is_none() {
                    break;
                }
                let block;
                (block, rest) = rest.split_at(size.min(rest.len()));
                (hash, offset) = (XxHash3_64::oneshot_with_seed(hash, block), offset + block.len());
                query.blocks.push(Block { hash, end: (offset / BYTES_PER_TOKEN) as u64 });
            }
        }
        query
    }

    /// Replaces the estimate of the prompt's length.
    pub fn set_tokens(&mut self, tokens: u64) {
        for block in &mut self.blocks {
            block.end = block.end.saturating_mul(tokens) / self.tokens.max(1);
        }
        self.tokens = tokens;
    }
}

//! What the engine needs of a model.

pub(crate) mod llama;
pub(crate) mod sim;

use std::path::PathBuf;

use http::StatusCode;
use kvgate_protocol::ApiError;
use kvtransfer::Blocks;
use serde_json::{Map, Value};
pub use sim::SimConfig;

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// One of its files is missing or wrong.
    #[error("cannot load {path}: {1}", path = .0.display())]
    File(PathBuf, String),
    /// It is not a plain Llama model.
    #[error("this model is not supported: {0}")]
    Unsupported(String),
    /// Its chat template refused the messages.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// Its tokenizer failed.
    #[error("the tokenizer failed: {0}")]
    Tokenizer(tokenizers::Error),
    /// Its arithmetic failed.
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}

impl From<ModelError> for ApiError {
    fn from(error: ModelError) -> Self {
        match error {
            ModelError::Template(_) => Self::invalid(error.to_string()),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", error.to_string()),
        }
    }
}

pub(crate) struct Model {
    pub(crate) model_info: ModelInfo,
    pub(crate) text: Box<dyn Tokenize>,
    pub(crate) forward: Box<dyn Forward>,
}

pub(crate) struct ModelInfo {
    /// Equal only for models that compute the same KV.
    pub(crate) identity: String,
    pub(crate) bytes_per_token: usize,
    /// The most tokens in a sequence.
    pub(crate) context: usize,
    pub(crate) vocabulary: usize,
    pub(crate) end_tokens: Vec<u32>,
}

/// Converts between text and tokens.
pub(crate) trait Tokenize: Send + Sync {
    fn encode(&self, text: &str) -> Result<Vec<u32>, ModelError>;

    /// The prompt for the assistant's next turn. Each message has a `role` and a `content` string.
    fn encode_chat(&self, messages: &[Map<String, Value>]) -> Result<Vec<u32>, ModelError>;

    /// The text that `token` completes, which is empty in the middle of a character.
    fn decode(&self, state: &mut Detokenizer, token: u32) -> Result<String, ModelError>;

    /// The text of all these tokens. An unfinished character becomes U+FFFD.
    fn decode_all(&self, tokens: &[u32]) -> Result<String, ModelError>;
}

/// What [`Tokenize::decode`] remembers of a sequence.
#[derive(Default)]
pub(crate) struct Detokenizer {
    tokens: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

pub(crate) trait Forward: Send {
    /// Writes the KV of every chunk. Returns the logits of those that want them, in order.
    fn step(&mut self, batch: &mut [Chunk<'_>]) -> Result<Vec<Vec<f32>>, ModelError>;
}

/// The next tokens of one sequence.
pub(crate) struct Chunk<'a> {
    pub(crate) tokens: &'a [u32],
    /// The position of the first token. All earlier tokens have their KV.
    pub(crate) start: usize,
    pub(crate) prompt: &'a [u32],
    /// Whether the next token is to be sampled after this chunk.
    pub(crate) wants_logits: bool,
    pub(crate) kv: Kv<'a>,
}

/// A sequence's paged KV: its blocks hold its tokens in order, each as one run of bytes.
pub(crate) struct Kv<'a> {
    blocks: &'a mut Blocks,
    block_tokens: usize,
}

impl<'a> Kv<'a> {
    pub(crate) fn new(blocks: &'a mut Blocks, block_tokens: usize) -> Self {
        Self { blocks, block_tokens }
    }

    fn token(&self, position: usize) -> &[u8] {
        let block = self.blocks.block(position / self.block_tokens);
        let size = block.len() / self.block_tokens;
        &block[position % self.block_tokens * size..][..size]
    }

    fn token_mut(&mut self, position: usize) -> &mut [u8] {
        let block = self.blocks.block_mut(position / self.block_tokens);
        let size = block.len() / self.block_tokens;
        &mut block[position % self.block_tokens * size..][..size]
    }
}

//! The engine's use of `kvtransfer`: prefill lends a prompt's blocks, and decode fetches them.

use kvtransfer::{Blocks, Digest, Fetch, Record, Ticket, TransferError};

use crate::Engine;

/// A prompt, with all else that decides its KV.
#[derive(Clone)]
pub(crate) struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) salt: String,
}

impl Engine {
    /// Prefill and decode each compute the digest, so a ticket for another prompt or model is never
    /// read.
    fn digest(&self, prompt: &Prompt) -> Digest {
        let tokens: Vec<u8> = prompt.tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let layout = format!("{} x {}", self.config.block_tokens, self.model_info.bytes_per_token);
        Digest::of([
            layout.as_bytes(),
            self.model_info.identity.as_bytes(),
            prompt.salt.as_bytes(),
            &tokens,
        ])
    }

    /// Lends the blocks that hold the prompt, and frees the rest.
    pub(crate) async fn lend(&self, prompt: &Prompt, mut blocks: Blocks) -> Ticket {
        drop(blocks.split_off(self.blocks_for(prompt.tokens.len())));
        self.node.lend(blocks, prompt.tokens.len() as u64, self.digest(prompt)).await
    }

    /// Fetches the prompt's KV into the blocks that `destination` yields.
    pub(crate) async fn fetch(
        &self,
        request_id: &str,
        prompt: &Prompt,
        ticket: &Ticket,
        destination: impl Future<Output = Option<Blocks>>,
    ) -> (Result<Blocks, TransferError>, Record) {
        let blocks = 0..self.blocks_for(prompt.tokens.len()) as u32;
        self.node
            .fetch(Fetch { request_id, ticket, digest: self.digest(prompt), blocks }, destination)
            .await
    }
}

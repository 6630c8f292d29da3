//! Replies in OpenAI's shapes.

use std::{sync::Arc, time::UNIX_EPOCH};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{api::GenerationRequest, sequence::Piece};

/// Builds the replies and stream events of one request.
pub(crate) struct ResponseBuilder {
    id: String,
    model: String,
    created: u64,
    task: Arc<GenerationRequest>,
}

impl ResponseBuilder {
    pub(crate) fn new(request_id: &str, model: &str, task: Arc<GenerationRequest>) -> Self {
        let id = format!("{}-{request_id}", if task.chat { "chatcmpl" } else { "cmpl" });
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { id, model: model.to_owned(), created, task }
    }

    /// A reply that is not streamed, from one piece with all the text of each choice.
    pub(crate) fn whole(&self, choices: &[Piece], completion_tokens: usize) -> Value {
        let choices = choices.iter().map(|piece| self.choice("message", piece));
        let mut reply = self.wrap("chat.completion", choices.collect());
        reply["usage"] = self.usage(completion_tokens);
        reply
    }

    /// One event of a stream.
    pub(crate) fn event(&self, piece: &Piece) -> Bytes {
        let mut chunk = self.wrap("chat.completion.chunk", vec![self.choice("delta", piece)]);
        if self.task.return_token_ids {
            chunk["choices"][0]["token_ids"] = json!(piece.token_ids);
            if piece.is_first {
                let place = if self.task.chat { &mut chunk } else { &mut chunk["choices"][0] };
                place["prompt_token_ids"] = json!(self.task.prompts[piece.choice].tokens);
            }
        }
        event(&chunk)
    }

    pub(crate) fn usage_event(&self, completion_tokens: usize) -> Bytes {
        let mut chunk = self.wrap("chat.completion.chunk", Vec::new());
        chunk["usage"] = self.usage(completion_tokens);
        event(&chunk)
    }

    /// In a chat, the first piece of each choice names the role.
    fn choice(&self, chat_key: &str, piece: &Piece) -> Value {
        let Piece { choice: index, text, finish_reason, .. } = piece;
        let mut choice = json!({"index": index, "logprobs": null, "finish_reason": finish_reason});
        match (self.task.chat, piece.is_first) {
            (true, true) => choice[chat_key] = json!({"role": "assistant", "content": text}),
            (true, false) => choice[chat_key] = json!({"content": text}),
            (false, _) => choice["text"] = json!(text),
        }
        choice
    }

    fn wrap(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = if self.task.chat { chat_object } else { "text_completion" };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn usage(&self, completion_tokens: usize) -> Value {
        json!({
            "prompt_tokens": self.task.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.task.prompt_tokens + completion_tokens,
        })
    }
}

fn event(chunk: &Value) -> Bytes {
    format!("data: {chunk}\n\n").into()
}

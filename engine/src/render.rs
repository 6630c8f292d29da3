//! Replies in OpenAI's shapes.

use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{api::GenerationRequest, sequence::Piece};

/// Builds the replies and stream events of one request.
pub(crate) struct ResponseBuilder {
    id: String,
    model: String,
    chat: bool,
    created: u64,
    prompt_tokens: usize,
}

impl ResponseBuilder {
    pub(crate) fn new(request_id: &str, model: &str, chat: bool, prompt_tokens: usize) -> Self {
        let id = format!("{}-{request_id}", if chat { "chatcmpl" } else { "cmpl" });
        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self { id, model: model.to_owned(), chat, created, prompt_tokens }
    }

    /// A reply that is not streamed, from each choice's text and finish reason.
    pub(crate) fn whole(&self, choices: &[(String, &str)], completion_tokens: usize) -> Value {
        let choices = choices.iter().enumerate().map(|(index, (text, reason))| {
            self.choice(
                index,
                "message",
                json!({"role": "assistant", "content": text}),
                Some(reason),
            )
        });
        let mut reply = self.wrap("chat.completion", choices.collect());
        reply["usage"] = self.usage(completion_tokens);
        reply
    }

    /// One event of a stream. The first event of each choice names the role.
    pub(crate) fn event(
        &self,
        task: &GenerationRequest,
        piece: &Piece,
        first: bool,
        reason: Option<&str>,
    ) -> Bytes {
        let Piece { choice: index, text, token_ids } = piece;
        let delta = if first {
            json!({"role": "assistant", "content": text})
        } else {
            json!({"content": text})
        };
        let mut chunk =
            self.wrap("chat.completion.chunk", vec![self.choice(*index, "delta", delta, reason)]);
        if task.return_token_ids {
            chunk["choices"][0]["token_ids"] = json!(token_ids);
            if first {
                let place = if self.chat { &mut chunk } else { &mut chunk["choices"][0] };
                place["prompt_token_ids"] = json!(task.prompts[*index].tokens);
            }
        }
        event(&chunk)
    }

    pub(crate) fn usage_event(&self, completion_tokens: usize) -> Bytes {
        let mut chunk = self.wrap("chat.completion.chunk", Vec::new());
        chunk["usage"] = self.usage(completion_tokens);
        event(&chunk)
    }

    fn choice(
        &self,
        index: usize,
        chat_key: &str,
        mut message: Value,
        reason: Option<&str>,
    ) -> Value {
        let mut choice = json!({"index": index, "logprobs": null, "finish_reason": reason});
        if self.chat {
            choice[chat_key] = message;
        } else {
            choice["text"] = message["content"].take();
        }
        choice
    }

    fn wrap(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = if self.chat { chat_object } else { "text_completion" };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn usage(&self, completion_tokens: usize) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
        })
    }
}

fn event(chunk: &Value) -> Bytes {
    format!("data: {chunk}\n\n").into()
}

//! A request to a mock engine, and what the engine does about it.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderMap;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// The last event of an OpenAI stream.
pub const DONE: &str = "data: [DONE]\n\n";

/// Holds requests until it is cancelled.
pub type Gate = CancellationToken;

/// What an engine does about a request.
pub enum Act {
    /// What the real engine would do.
    Usual,
    /// The usual act, once the gate opens.
    After(Gate),
    /// The usual act's side effects, with another act's reply.
    UsualThen(Box<Self>),
    /// Another act, once the gate opens.
    Held(Gate, Box<Self>),
    /// The act that this future gives.
    Later(BoxFuture<'static, Self>),
    /// Another act, whose reply carries this record of a transfer.
    Recorded(String, Box<Self>),
    /// What a vLLM decode does after its transfer has failed.
    WithoutBlocks,
    /// An answer from the wrong KV.
    Garbled,
    /// The headers of a stream at once, as vLLM sends them, and then the events of another act.
    Headed(Box<Self>),
    /// Never replies.
    Hang,
    /// Closes the connection with no reply.
    Reset,
    /// A whole reply, with its status.
    Reply(u16, String),
    /// A stream of exactly these chunks.
    Events(Vec<String>),
    /// A stream of the chunks that are sent here. An empty one breaks the connection.
    Live(mpsc::Receiver<String>),
}

impl Act {
    /// An error with this status.
    pub fn status(status: u16) -> Self {
        let error = json!({"error": {"message": "from the engine", "code": status}});
        Self::Reply(status, error.to_string())
    }

    /// The engine does its part of the hand-off, and replies with this.
    pub fn answers(reply: impl ToString) -> Self {
        Self::UsualThen(Box::new(Self::Reply(200, reply.to_string())))
    }

    pub(crate) fn after(self, delay: Duration) -> Self {
        if delay.is_zero() {
            return self;
        }
        Self::Later(Box::pin(async move {
            tokio::time::sleep(delay).await;
            self
        }))
    }

    /// The engine takes its blocks, and streams what is sent here.
    pub fn live() -> (Self, mpsc::Sender<String>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self::UsualThen(Box::new(Self::Live(receiver))), sender)
    }
}

/// A request as an engine got it.
#[derive(Clone)]
pub struct Seen {
    /// Whether it is a GET.
    pub is_page: bool,
    /// Its path and query, after the engine's prefix.
    pub path: String,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub text: String,
    /// Its body parsed, or null.
    pub json: Value,
}

impl Seen {
    /// A header's value. A repeated header reads as `(repeated)`, so that it matches nothing.
    pub fn header(&self, name: &str) -> &str {
        match Vec::from_iter(self.headers.get_all(name))[..] {
            [] => "",
            [value] => value.to_str().unwrap_or("(not text)"),
            _ => "(repeated)",
        }
    }

    /// Whether it is a gateway's call to free blocks.
    pub fn is_cleanup(&self) -> bool {
        self.path == "/abort_request" || self.json["prompt"] == json!([1])
    }
}

/// The right text for a prompt.
pub fn answer_to(prompt: &str) -> String {
    format!("the answer to {}", json!(prompt))
}

/// An event of a completion's stream.
pub fn event(text: &str) -> String {
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "text": text, "finish_reason": null}]}))
}

/// The prompt of each sequence.
pub(super) fn sequences(body: &Value) -> Vec<Value> {
    let prompt =
        ["prompt", "messages", "input", "text", "token_ids"].iter().find_map(|name| body.get(name));
    let prompts = match prompt.cloned().unwrap_or_default() {
        Value::Array(list) if list.first().is_some_and(Value::is_string) => list,
        prompt => vec![prompt],
    };
    let samples = body["n"].as_u64().unwrap_or(1) as usize;
    prompts.into_iter().flat_map(|prompt| vec![prompt; samples]).collect()
}

/// Every choice is computed from the `transferred` KV, whichever prompt that is of.
pub(super) fn reply(seen: &Seen, transferred: Option<Value>) -> Act {
    let texts = sequences(&seen.json)
        .into_iter()
        .map(|own| format!("the answer to {}", transferred.as_ref().unwrap_or(&own)));
    if seen.json["stream"] == true {
        let end = match &*seen.path {
            "/v1/messages" => "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n",
            "/v1/responses" => {
                "event: response.completed\ndata: {\"type\":\"response.completed\"}\n\n"
            }
            _ => DONE,
        };
        return Act::Events(texts.map(|text| event(&text)).chain([end.to_owned()]).collect());
    }
    let choices: Vec<_> =
        texts.enumerate().map(|(index, text)| json!({"index": index, "text": text})).collect();
    let source = if transferred.is_some() { "transferred" } else { "local" };
    Act::Reply(200, json!({"choices": choices, "system_fingerprint": source}).to_string())
}

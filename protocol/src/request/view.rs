//! The routes, and what a request's top-level members say.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    internal::strip_internal_fields,
    prompt::{self, PromptPart},
};
use crate::{
    ApiError,
    json::{Edit, JsonError, Object},
};

/// The POST routes that clients may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// `/v1/responses`
    Responses,
    /// Anthropic's `/v1/messages`
    Messages,
    /// vLLM's `/inference/v1/generate`
    VllmGenerate,
    /// SGLang's `/generate`
    SglangGenerate,
    /// Embeddings, scores and the like: one worker runs its model once, and generates nothing.
    Pooling,
    /// Tokenize and the like: one worker answers without its model.
    Tokenizer,
}

impl Route {
    /// The route of a path. An engine's admin routes have none.
    pub fn of(path: &str) -> Option<Self> {
        Some(match path {
            "/v1/chat/completions" => Self::Chat,
            "/v1/completions" => Self::Completions,
            "/v1/responses" => Self::Responses,
            "/v1/messages" => Self::Messages,
            "/inference/v1/generate" => Self::VllmGenerate,
            "/generate" => Self::SglangGenerate,
            "/tokenize"
            | "/detokenize"
            | "/v1/tokenize"
            | "/v1/detokenize"
            | "/v1/messages/count_tokens" => Self::Tokenizer,
            "/v1/embeddings" | "/v2/embed" | "/pooling" | "/classify" | "/v1/classify"
            | "/score" | "/v1/score" | "/rerank" | "/v1/rerank" | "/v2/rerank" => Self::Pooling,
            _ => return None,
        })
    }

    /// The name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Completions => "completions",
            Self::Responses => "responses",
            Self::Messages => "messages",
            Self::VllmGenerate | Self::SglangGenerate => "generate",
            Self::Pooling | Self::Tokenizer => "single",
        }
    }

    /// Whether it generates text, and so has a prefill and a decode.
    pub fn generates(self) -> bool {
        !matches!(self, Self::Pooling | Self::Tokenizer)
    }
}

impl From<JsonError> for ApiError {
    fn from(error: JsonError) -> Self {
        Self { cause: "invalid_json", ..Self::invalid(error.to_string()) }
    }
}

/// A request body, without the fields that only a router may set.
#[derive(Clone)]
pub struct ClientRequest {
    /// Where it was sent.
    pub route: Route,
    /// The client's own bytes, but for those fields.
    pub body: Object,
}

impl ClientRequest {
    /// Checks the JSON, and strips those fields.
    pub fn parse(route: Route, bytes: Bytes) -> Result<Self, JsonError> {
        Ok(Self { route, body: strip_internal_fields(Object::parse(bytes)?)? })
    }

    /// The model that it names.
    pub fn model(&self) -> Option<Cow<'_, str>> {
        let value = self.body.get("model")?;
        let borrowed = serde_json::from_slice::<&str>(value).map(Cow::Borrowed);
        borrowed.or_else(|_| serde_json::from_slice::<String>(value).map(Cow::Owned)).ok()
    }

    /// The same request, for another model.
    pub fn with_model(&self, name: &str) -> Result<Self, JsonError> {
        self.with_text("model", name)
    }

    /// The same request, with this text in one member.
    pub fn with_text(&self, member: &str, text: &str) -> Result<Self, JsonError> {
        let edit = Edit::Set(member, serde_json::Value::from(text).to_string().into());
        Ok(Self { route: self.route, body: Object::parse(self.body.splice(&[edit]).into_bytes())? })
    }

    /// Its cache salt, if that is one string.
    pub fn cache_salt(&self) -> Option<String> {
        serde_json::from_slice(self.body.get("cache_salt")?).ok()
    }

    /// What sets its prompt's cache apart from that of an equal prompt.
    pub fn prompt_seeds(&self) -> impl Iterator<Item = &[u8]> {
        prompt::seeds(&self.body)
    }

    /// Its prompt, as the client's own JSON.
    pub fn prompt_parts(&self) -> Vec<PromptPart<'_>> {
        prompt::parts(&self.body)
    }

    /// Whether it plainly asks for a stream.
    pub fn is_streamed(&self) -> bool {
        self.body.get("stream") == Some(b"true")
    }

    /// Whether the engine may generate for long without sending anything. Its parsers hold a tool
    /// call back until it is whole, and send no reasoning that the client has turned off.
    pub fn may_hide_output(&self) -> bool {
        let has = |name| self.body.get(name).is_some_and(|value| value != b"[]");
        let is_off = |name| self.body.get(name) == Some(b"false");
        ["tools", "functions", "reasoning", "thinking"].into_iter().any(has)
            || ["include_reasoning", "stream_reasoning"].into_iter().any(is_off)
    }

    /// Whether its answer holds data about the prompt's tokens, which only prefill has.
    pub fn wants_prompt_data(&self) -> bool {
        let asks = ["return_logprob", "return_routed_experts", "return_meta_info"];
        self.echoes_logprobs() || asks.iter().any(|name| self.may_be_true(name))
    }

    /// Whether its answer begins with the log probabilities of the prompt's tokens.
    pub fn echoes_logprobs(&self) -> bool {
        self.may_be_true("echo") && self.may_be_true("logprobs")
    }

    /// Whether the member is there and may mean true. Engines take `1` and `"yes"` as well.
    pub fn may_be_true(&self, name: &str) -> bool {
        self.body.get(name).is_some_and(|value| value != b"false")
    }

    /// Whether it may draw several sequences from one prompt. Engines take `"2"` and `2.0` as well.
    pub fn may_fork(&self) -> bool {
        let forks = |object: &Object| {
            ["n", "best_of"].iter().any(|name| object.get(name).is_some_and(|count| count != b"1"))
        };
        let sampling = match self.body.get("sampling_params") {
            Some(list @ [b'[', ..]) => serde_json::from_slice::<Vec<SamplingParams>>(list)
                .map_or(true, |list| list.iter().any(|item| item.n.is_some_and(|n| n != 1))),
            _ => self
                .body
                .child("sampling_params")
                .map_or(true, |child| child.as_ref().is_some_and(forks)),
        };
        sampling || forks(&self.body) || self.may_be_true("use_beam_search")
    }

    /// Whether it has more than one prompt. A flat list of numbers is one prompt's tokens.
    pub fn is_batch(&self) -> bool {
        self.route == Route::Completions
            && self.body.get("prompt").is_some_and(|prompt| {
                let first =
                    prompt.strip_prefix(b"[").and_then(|rest| rest.trim_ascii_start().first());
                matches!(first, Some(b'"' | b'['))
                    && serde_json::from_slice::<[IgnoredAny; 1]>(prompt).is_err()
            })
    }
}

#[derive(Deserialize)]
struct SamplingParams {
    n: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(text: &'static str) -> ClientRequest {
        ClientRequest::parse(Route::Completions, Bytes::from_static(text.as_bytes())).unwrap()
    }

    #[test]
    fn handoff_fields_go_wherever_an_engine_would_find_them() {
        let stripped = request(
            r#"{"kv_transfer_p\u0061rams":{},"bootstrap_room":1,"a":{"kv_transfer_params":1},
            "vllm_xargs":{"kv_transfer_params":{},"b":2},
            "sampling_params":{"extra_args":{"kv_transfer_params":null}}}"#,
        );
        let left = r#"{"a":{"kv_transfer_params":1},"vllm_xargs":{"b":2},"sampling_params":{"extra_args":{}}}"#;
        assert_eq!(stripped.body.bytes(), left);
    }

    #[test]
    fn a_doubtful_count_is_taken_as_several() {
        for text in [
            r#"{"n":2}"#,
            r#"{"n":"2"}"#,
            r#"{"n":2.0}"#,
            r#"{"use_beam_search":1}"#,
            r#"{"sampling_params":{"n":3}}"#,
            r#"{"sampling_params":[{},{"n":3}]}"#,
        ] {
            assert!(request(text).may_fork(), "{text}");
        }
        assert!(!request(r#"{"n":1,"best_of":null,"use_beam_search":false}"#).may_fork());
    }

    #[test]
    fn token_ids_are_no_batch() {
        assert!(request(r#"{"prompt":[ "a","b"]}"#).is_batch());
        assert!(request(r#"{"prompt":[[1],[2]]}"#).is_batch());
        for text in [r#"{"prompt":[1,2]}"#, r#"{"prompt":["a"]}"#, r#"{"prompt":[[1,2]]}"#] {
            assert!(!request(text).is_batch(), "{text}");
        }
    }
}

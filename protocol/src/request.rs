//! A client's request, as far as routing needs to understand it.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    ApiError,
    json::{Edit, JsonError, Object},
};

/// Every dialect's hand-off fields. From a client they could kill an engine, or read another's KV.
const HANDOFF_FIELDS: [&str; 9] = [
    "kv_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "disagg_prefill_dp_rank",
    "routed_dp_rank",
    "data_parallel_rank",
];
/// The objects from which vLLM also takes `kv_transfer_params`.
const HANDOFF_CARRIERS: [&[&str]; 2] = [&["vllm_xargs"], &["sampling_params", "extra_args"]];

/// Prompts that differ in these members share no cache.
const PROMPT_SEEDS: [&str; 2] = ["model", "cache_salt"];
/// The members that make up a prompt, in the order in which chat templates put them.
const PROMPT_PARTS: [&str; 9] = [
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
    /// Embeddings, tokenize and the like, which one worker serves.
    Single,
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
            "/v1/embeddings"
            | "/v2/embed"
            | "/tokenize"
            | "/detokenize"
            | "/v1/tokenize"
            | "/v1/detokenize"
            | "/v1/messages/count_tokens"
            | "/pooling"
            | "/classify"
            | "/v1/classify"
            | "/score"
            | "/v1/score"
            | "/rerank"
            | "/v1/rerank"
            | "/v2/rerank" => Self::Single,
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
            Self::Single => "single",
        }
    }

    /// Whether its stream's events have an `event:` line.
    pub fn names_events(self) -> bool {
        matches!(self, Self::Responses | Self::Messages)
    }
}

impl From<JsonError> for ApiError {
    fn from(error: JsonError) -> Self {
        Self { cause: "invalid_json", ..Self::invalid(error.to_string()) }
    }
}

/// A request body with no hand-off field left in it.
pub struct ClientRequest {
    /// Where it was sent.
    pub route: Route,
    /// The client's own bytes, but for those fields.
    pub body: Object,
}

impl ClientRequest {
    /// Checks the JSON, and strips the hand-off fields.
    pub fn parse(route: Route, bytes: Bytes) -> Result<Self, JsonError> {
        let mut body = Object::parse(bytes)?;
        if HANDOFF_FIELDS.iter().any(|name| body.has(name)) {
            body = Object::parse(body.splice(&HANDOFF_FIELDS.map(Edit::Remove)).into_bytes())?;
        }
        for path in HANDOFF_CARRIERS {
            if let Some(stripped) = without_params(&body, path)? {
                body = Object::parse(stripped)?;
            }
        }
        Ok(Self { route, body })
    }

    /// The model that it names.
    pub fn model(&self) -> Option<Cow<'_, str>> {
        let value = self.body.get("model")?;
        let borrowed = serde_json::from_slice::<&str>(value).map(Cow::Borrowed);
        borrowed.or_else(|_| serde_json::from_slice::<String>(value).map(Cow::Owned)).ok()
    }

    /// What sets its prompt's cache apart from that of an equal prompt.
    pub fn prompt_seeds(&self) -> impl Iterator<Item = &[u8]> {
        PROMPT_SEEDS.iter().filter_map(|name| self.body.get(name))
    }

    /// Its prompt, as the client's own JSON.
    pub fn prompt_parts(&self) -> impl Iterator<Item = &[u8]> {
        PROMPT_PARTS.iter().filter_map(|name| self.body.get(name))
    }

    /// Whether it plainly asks for a stream.
    pub fn is_streamed(&self) -> bool {
        self.body.get("stream") == Some(b"true")
    }

    /// Whether the member is there and may mean true. Engines take `1` and `"yes"` as well.
    pub(crate) fn may_be_true(&self, name: &str) -> bool {
        self.body.get(name).is_some_and(|value| value != b"false")
    }

    /// Whether it may draw several sequences from one prompt. Engines take `"2"` and `2.0` as well.
    pub(crate) fn may_fork(&self) -> bool {
        let forks = |object: &Object| {
            ["n", "best_of"].iter().any(|name| object.get(name).is_some_and(|count| count != b"1"))
        };
        let sampling = match self.body.get("sampling_params") {
            Some(list @ [b'[', ..]) => serde_json::from_slice::<Vec<Samples>>(list)
                .map_or(true, |list| list.iter().any(|item| item.n.is_some_and(|n| n != 1))),
            _ => self
                .body
                .child("sampling_params")
                .map_or(true, |child| child.as_ref().is_some_and(forks)),
        };
        sampling || forks(&self.body) || self.may_be_true("use_beam_search")
    }

    /// Whether it has more than one prompt. A flat list of numbers is one prompt's tokens.
    pub(crate) fn is_batch(&self) -> bool {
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
struct Samples {
    n: Option<u64>,
}

/// `object` without the `kv_transfer_params` under `path`, if there are any.
fn without_params(object: &Object, path: &[&str]) -> Result<Option<Bytes>, JsonError> {
    const PARAMS: &str = HANDOFF_FIELDS[0];
    let edit = match path.split_first() {
        None => object.has(PARAMS).then_some(Edit::Remove(PARAMS)),
        Some((name, rest)) => match object.child(name)? {
            Some(child) => without_params(&child, rest)?.map(|child| Edit::Set(name, child)),
            None => None,
        },
    };
    Ok(edit.map(|edit| object.splice(&[edit]).into_bytes()))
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
    fn tools_come_first_in_a_prompt_and_the_salt_sets_it_apart() {
        let request = request(r#"{"messages":[1],"cache_salt":"s","tools":[2],"model":"m","n":3}"#);
        assert_eq!(Vec::from_iter(request.prompt_parts()), [b"[2]", b"[1]"]);
        assert_eq!(Vec::from_iter(request.prompt_seeds()), [b"\"m\"", b"\"s\""]);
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

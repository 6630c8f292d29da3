//! What a request's top-level members say.

use std::borrow::Cow;

use bytes::Bytes;

use super::{
    internal::strip_internal_fields,
    parts::is_sign_of_part,
    prompt::{self, PromptPart},
    route::Route,
};
use crate::{
    ApiError,
    json::{self, Edit, JsonError, Object},
};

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
        Ok(Self {
            route,
            body: strip_internal_fields(Object::parse_marking(bytes, is_sign_of_part)?)?,
        })
    }

    /// The model that it names.
    pub fn model(&self) -> Option<Cow<'_, str>> {
        json::string(self.body.get("model")?)
    }

    /// The same request with these edits. It shares its bytes with this one.
    #[must_use]
    pub fn edited(&self, edits: &[Edit<'_>]) -> Self {
        Self { route: self.route, body: self.body.edited(edits) }
    }

    /// The same request, with this text in one member.
    #[must_use]
    pub fn with_text(&self, member: &str, text: &str) -> Self {
        self.edited(&[Edit::Set(member, json::quoted(text))])
    }

    /// Its cache salt, if that is one string.
    pub fn cache_salt(&self) -> Option<Cow<'_, str>> {
        json::string(self.body.get("cache_salt")?)
    }

    /// What sets its prompt's cache apart from that of an equal prompt.
    pub fn prompt_seeds(&self) -> impl Iterator<Item = &[u8]> {
        prompt::seeds(&self.body)
    }

    /// Its prompt, as the client's own JSON.
    pub fn prompt_parts(&self) -> Vec<PromptPart<'_>> {
        prompt::parts(self.route, &self.body)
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
        const COUNTS: [&str; 2] = ["n", "best_of"];
        let forks =
            |counts: [Option<&[u8]>; 2]| counts.into_iter().flatten().any(|count| count != b"1");
        forks(COUNTS.map(|name| self.body.get(name)))
            || self.may_be_true("use_beam_search")
            || self.sampling_params().any(|params| forks(json::pick(params, COUNTS)))
    }

    /// `/generate` takes one object of parameters, or a list with one for each prompt.
    pub(super) fn sampling_params(&self) -> impl Iterator<Item = &[u8]> {
        self.body
            .get("sampling_params")
            .into_iter()
            .flat_map(json::each)
            .filter(|params| params.starts_with(b"{"))
    }

    /// Whether it has more than one prompt. A flat list of numbers is one prompt's tokens.
    pub fn is_batch(&self) -> bool {
        let prompt = self.body.get("prompt").filter(|_| self.route == Route::Completions);
        prompt.and_then(json::items).is_some_and(|mut prompts| {
            matches!(prompts.next(), Some([b'"' | b'[', ..])) && prompts.next().is_some()
        })
    }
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
        let text = String::from_utf8(stripped.body.to_bytes().into()).unwrap();
        assert_eq!(text.replace([' ', '\n'], ""), left);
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

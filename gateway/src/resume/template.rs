//! Which requests can be continued, and the request that continues one.

use bytes::{Buf, Bytes};
use kvgate_protocol::{
    ClientRequest, Route,
    json::{self, Edit, Object},
};
use serde::de::DeserializeOwned;

use super::obstacle::Obstacle;

/// Members that mean the same for the rest of an answer as for its beginning, or that are adjusted.
/// An engine may know others, which are not guessed at.
const SAFE_MEMBERS: [&str; 47] = [
    "add_generation_prompt",
    "add_special_tokens",
    "allowed_token_ids",
    "cache_salt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "extra_key",
    "ignore_eos",
    "include_reasoning",
    "include_stop_str_in_output",
    "input_ids",
    "logit_bias",
    "lora_path",
    "max_completion_tokens",
    "max_new_tokens",
    "max_tokens",
    "metadata",
    "min_new_tokens",
    "min_p",
    "min_tokens",
    "model",
    "no_stop_trim",
    "parallel_tool_calls",
    "priority",
    "prompt",
    "reasoning_effort",
    "request_id",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "rid",
    "sampling_params",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
    "store",
    "stream",
    "stream_interval",
    "stream_options",
    "temperature",
    "text",
    "tools",
    "top_k",
    "top_p",
    "user",
];
/// A chat's ids replace its messages, but vLLM still requires one.
const STAND_IN_MESSAGES: &str = r#"[{"role":"user","content":""}]"#;
const COMPLETIONS_DEFAULT_TOKENS: u64 = 16;
const GENERATE_DEFAULT_TOKENS: u64 = 128;
/// Each seam is checked against every beginning of every stop string.
const STOP_BYTES_MAX: usize = 16 << 10;
/// What is left of a request is copied, so that its prompt is freed, unless it is longer than this.
const COPIED_BYTES_MAX: usize = 1 << 20;

/// What is kept of a request in order to continue it.
pub(super) struct Template {
    pub(super) route: Route,
    /// Without its prompt, except on `/generate`, whose stream would repeat the prompt's ids in every event.
    pub(super) body: Object,
    /// The memory that `body` keeps.
    pub(super) bytes: usize,
    pub(super) stops: Vec<String>,
    /// How many characters vLLM holds back for them.
    pub(super) held_chars: usize,
    pub(super) skips_special_tokens: bool,
    max_tokens: Option<u64>,
    min_tokens: u64,
    /// Whether the client has asked for the token ids.
    pub(super) wants_ids: bool,
    /// Whether the client sees each token, so that none can be taken back.
    pub(super) shows_tokens: bool,
    pub(super) wants_usage: bool,
}

impl Template {
    pub(super) fn of(request: &ClientRequest) -> Result<Self, Obstacle> {
        let ClientRequest { route, body } = request;
        if !matches!(route, Route::Chat | Route::Completions | Route::SglangGenerate) {
            return Err(Obstacle::Route);
        }
        let has_list = |name| body.get(name).is_some_and(|value| value.starts_with(b"["));
        if request.may_fork()
            || request.is_batch()
            || has_list("text")
            || has_list("sampling_params")
        {
            return Err(Obstacle::Samples);
        }
        let nested = body.child("sampling_params").map_err(|_| Obstacle::Option)?;
        let sampling = nested.as_ref().filter(|_| *route == Route::SglangGenerate).unwrap_or(body);
        let is_greedy = sampling.get("temperature").and_then(json::number) == Some(0.0);
        for (name, value) in body.members().chain(nested.iter().flat_map(Object::members)) {
            check_member(*route, name, value, is_greedy)?;
        }

        let (limits, minimum, default): (&[_], _, _) = match route {
            Route::Chat => (&["max_completion_tokens", "max_tokens"], "min_tokens", None),
            Route::Completions => (&["max_tokens"], "min_tokens", Some(COMPLETIONS_DEFAULT_TOKENS)),
            _ => (&["max_new_tokens"], "min_new_tokens", Some(GENERATE_DEFAULT_TOKENS)),
        };
        let limit = limits.iter().find_map(|name| sampling.get(name));
        // Engines differ on whether a limit of null means the default or no limit.
        if limit.is_none() && default.is_some() && sampling.has(limits[0]) {
            return Err(Obstacle::Option);
        }
        let stops: Vec<String> = match sampling.get("stop") {
            Some(long) if long.len() > STOP_BYTES_MAX => return Err(Obstacle::Option),
            Some(one @ [b'"', ..]) => Vec::from_iter(parse(Some(one))?),
            many => parse(many)?.unwrap_or_default(),
        };
        let longest_stop = stops.iter().map(|stop| stop.chars().count()).max();
        let held_stop = longest_stop.filter(|_| !request.may_be_true("include_stop_str_in_output"));
        let wants_ids = request.may_be_true("return_token_ids");
        let usage =
            body.get("stream_options").and_then(|options| json::get(options, &["include_usage"]));
        let edits = match route {
            Route::Chat => {
                vec![Edit::set("messages", STAND_IN_MESSAGES), Edit::Remove("documents")]
            }
            Route::Completions => vec![Edit::Remove("prompt")],
            _ => Vec::new(),
        };
        let rest = body.splice(&edits);
        let (bytes, kept) = match rest.remaining() {
            length @ ..=COPIED_BYTES_MAX => {
                let copy = Bytes::copy_from_slice(&rest.into_bytes());
                (length, Object::parse(copy).map_err(|_| Obstacle::Option)?)
            }
            _ => (body.splice(&[]).remaining(), body.edited(&edits)),
        };
        Ok(Self {
            route: *route,
            body: kept,
            bytes,
            stops,
            held_chars: held_stop.unwrap_or(0).saturating_sub(1),
            skips_special_tokens: parse(sampling.get("skip_special_tokens"))?.unwrap_or(true),
            max_tokens: parse(limit)?.or(default),
            min_tokens: parse(sampling.get(minimum))?.unwrap_or(0),
            wants_ids,
            shows_tokens: wants_ids || request.may_be_true("logprobs"),
            wants_usage: usage.is_some_and(|usage| usage != b"false"),
        })
    }

    /// The request whose prompt is `ids`, of which the last `generated` are the answer so far.
    pub(super) fn continuation(
        &self,
        ids: &[u32],
        generated: u64,
    ) -> Result<ClientRequest, Obstacle> {
        let ids = Bytes::from(serde_json::to_vec(ids).map_err(|_| Obstacle::NoTokenIds)?);
        let max_tokens = self.max_tokens.map(|limit| limit.saturating_sub(generated));
        if max_tokens == Some(0) {
            return Err(Obstacle::Seam);
        }
        let limits = |max_name, min_name| {
            let min_tokens = self.min_tokens.saturating_sub(generated);
            let min = match min_tokens {
                0 => Edit::Remove(min_name),
                _ => Edit::Set(min_name, min_tokens.to_string().into()),
            };
            let max = max_tokens.map(|limit| Edit::Set(max_name, limit.to_string().into()));
            Vec::from_iter(max.into_iter().chain([min]))
        };
        let mut edits = Vec::new();
        match self.route {
            Route::Chat => {
                let params = [br#"{"prompt_token_ids":"#, &ids[..], b"}"].concat();
                edits.extend([
                    Edit::Set("kv_transfer_params", params.into()),
                    Edit::Remove("max_completion_tokens"),
                ]);
                edits.extend(limits("max_tokens", "min_tokens"));
            }
            Route::Completions => {
                edits.push(Edit::Set("prompt", ids));
                edits.extend(limits("max_tokens", "min_tokens"));
            }
            _ => {
                let sampling =
                    self.body.child("sampling_params").ok().flatten().unwrap_or_default();
                let sampling =
                    sampling.splice(&limits("max_new_tokens", "min_new_tokens")).into_bytes();
                edits.extend([
                    Edit::Remove("text"),
                    Edit::Set("input_ids", ids),
                    Edit::Set("sampling_params", sampling),
                ]);
            }
        }
        Ok(ClientRequest { route: self.route, body: self.body.edited(&edits) })
    }
}

fn check_member(route: Route, name: &str, value: &[u8], is_greedy: bool) -> Result<(), Obstacle> {
    let is_empty = matches!(value, b"null" | b"false" | b"[]" | b"{}" | b"\"\"");
    let (is_safe, otherwise) = match name {
        _ if is_empty || SAFE_MEMBERS.contains(&name) => return Ok(()),
        "n" | "best_of" => (value == b"1", Obstacle::Samples),
        "messages" => (has_only_text(value), Obstacle::Media),
        "image_data" | "video_data" | "audio_data" | "prompt_embeds" | "input_embeds" => {
            (false, Obstacle::Media)
        }
        "response_format" => (json::get(value, &["type"]) == Some(br#""text""#), Obstacle::Grammar),
        "tool_choice" => (matches!(value, br#""auto""# | br#""none""#), Obstacle::Grammar),
        "structured_outputs" | "json_schema" | "regex" | "ebnf" | "structural_tag" => {
            (false, Obstacle::Grammar)
        }
        "presence_penalty" | "frequency_penalty" => {
            (json::number(value) == Some(0.0), Obstacle::Penalty)
        }
        // vLLM's penalty covers the prompt too, so it is the same after a seam, and only vLLM
        // continues chats. SGLang's covers only the output.
        "repetition_penalty" => {
            (route == Route::Chat || json::number(value) == Some(1.0), Obstacle::Penalty)
        }
        "seed" | "sampling_seed" => (is_greedy, Obstacle::Seed),
        // The log probabilities of a completion have offsets into the text, which would start
        // again.
        "logprobs" | "top_logprobs" => (route == Route::Chat, Obstacle::Option),
        _ => (false, Obstacle::Option),
    };
    if is_safe { Ok(()) } else { Err(otherwise) }
}

fn has_only_text(messages: &[u8]) -> bool {
    let is_text =
        |part: &[u8]| part.starts_with(b"\"") || json::get(part, &["type"]) == Some(br#""text""#);
    let contents = json::each(messages).filter_map(|message| json::get(message, &["content"]));
    contents.flat_map(json::each).all(is_text)
}

fn parse<T: DeserializeOwned>(value: Option<&[u8]>) -> Result<Option<T>, Obstacle> {
    value.map(serde_json::from_slice).transpose().map_err(|_| Obstacle::Option)
}

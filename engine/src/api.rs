//! OpenAI's completion and chat requests, checked and tokenized.

use kvgate_protocol::ApiError;
use kvtransfer::{Sharding, Ticket};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    Engine, Role,
    handoff::{Handoff, Prompt},
    sampler::Sampling,
};

const DEFAULT_COMPLETION_TOKENS: usize = 16;
const CHOICES_MAX: usize = 128;
const STOPS_MAX: usize = 16;
const STOP_BYTES_MAX: usize = 256;

/// Options that change the answer and that this engine lacks. Ignoring one would answer wrongly.
const UNSUPPORTED: [&str; 15] = [
    "echo",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "prompt_logprobs",
    "repetition_penalty",
    "response_format",
    "stop_token_ids",
    "structured_outputs",
    "suffix",
    "tools",
    "use_beam_search",
];

/// Which part of a split request this is.
pub(crate) enum Leg {
    Whole,
    Prefill,
    Decode(Box<Handoff>),
}

/// A request that can be run.
pub(crate) struct GenerationRequest {
    pub(crate) chat: bool,
    /// One prompt for each choice.
    pub(crate) prompts: Vec<Prompt>,
    pub(crate) prompt_tokens: usize,
    pub(crate) max_tokens: usize,
    pub(crate) sampling: Sampling,
    pub(crate) stops: Vec<String>,
    pub(crate) ignore_eos: bool,
    pub(crate) stream: bool,
    pub(crate) include_usage: bool,
    pub(crate) return_token_ids: bool,
    pub(crate) leg: Leg,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, token ids, or a list of either")]
enum PromptField {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Default, Deserialize)]
struct TransferParams {
    do_remote_decode: Option<bool>,
    do_remote_prefill: Option<bool>,
    /// One for each rank, and this engine has one.
    tickets: Option<[Ticket; 1]>,
    sharding: Option<Sharding>,
    /// As in vLLM, these take the place of a chat's messages.
    prompt_token_ids: Option<Vec<u32>>,
}

/// The request's members. Each is taken by name, so that an error can name it.
struct Fields(Map<String, Value>);

impl Fields {
    fn parse(body: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(body).map(Self).map_err(|error| {
            let column = error.column();
            ApiError::invalid(format!("the body is not a JSON object, at column {column}"))
        })
    }

    fn take<T: serde::de::DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.remove(name).unwrap_or_default();
        kvgate_stored::from_json(value).map_err(|error| {
            ApiError::invalid(format!("{name}: {}", error.chars().take(200).collect::<String>()))
        })
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        let is_neutral = |name: &str, value: &Value| match value {
            Value::Null | Value::Bool(false) => true,
            Value::Number(number) if name == "repetition_penalty" => number.as_f64() == Some(1.0),
            Value::Number(number) => !name.ends_with("logprobs") && number.as_f64() == Some(0.0),
            Value::Array(list) => list.is_empty(),
            Value::Object(map) => map.is_empty() || value["type"] == "text",
            _ => false,
        };
        let is_used = |&name: &&str| self.0.get(name).is_some_and(|value| !is_neutral(name, value));
        let Some(name) = UNSUPPORTED.into_iter().find(is_used) else { return Ok(()) };
        Err(ApiError::invalid(format!("{name}: this engine does not support it")))
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ApiError::invalid(otherwise)) }
}

impl GenerationRequest {
    pub(crate) fn parse(engine: &Engine, body: &[u8], chat: bool) -> Result<Self, ApiError> {
        let mut fields = Fields::parse(body)?;
        if fields.take::<String>("model")?.is_some_and(|name| name != engine.config.served_name) {
            return Err(ApiError::no_model());
        }
        fields.refuse_unsupported()?;

        let samples: usize = fields.take("n")?.unwrap_or(1);
        let mut params: TransferParams = fields.take("kv_transfer_params")?.unwrap_or_default();
        let distinct = match params.prompt_token_ids.take() {
            Some(tokens) if chat => vec![tokens],
            None if chat => vec![chat_prompt(engine, &mut fields)?],
            _ => prompts(engine, &mut fields)?,
        };
        let choices = distinct.len().saturating_mul(samples);
        require((1..=CHOICES_MAX).contains(&choices), "a request can have 1 to 128 choices")?;
        distinct.iter().try_for_each(|tokens| check_prompt(engine, tokens))?;
        let salt: String = fields.take("cache_salt")?.unwrap_or_default();
        require(salt.len() <= 1024, "cache_salt: it can have 1024 bytes at most")?;
        let prompt_tokens = distinct.iter().map(Vec::len).sum();
        let prompts = distinct
            .into_iter()
            .flat_map(|tokens| std::iter::repeat_n(Prompt { tokens, salt: salt.clone() }, samples))
            .collect();

        let limit = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
        let max_tokens = limit.unwrap_or(if chat { usize::MAX } else { DEFAULT_COMPLETION_TOKENS });
        require(max_tokens > 0, "max_tokens: it must be at least 1")?;
        let stream = fields.take("stream")?.unwrap_or(false);
        let options: Option<StreamOptions> = fields.take("stream_options")?;
        let leg = leg(engine.config.role, params)?;
        require(choices == 1 || matches!(leg, Leg::Whole), "a hand-off serves one choice only")?;
        require(!(stream && matches!(leg, Leg::Prefill)), "a prefill leg cannot be streamed")?;
        Ok(Self {
            chat,
            prompts,
            prompt_tokens,
            max_tokens,
            sampling: sampling(&mut fields)?,
            stops: stops(&mut fields)?,
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
            stream,
            include_usage: options.and_then(|options| options.include_usage).unwrap_or(false),
            return_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
            leg,
        })
    }
}

/// The text of a request to `/detokenize`.
pub(crate) fn detokenize(engine: &Engine, body: &[u8]) -> Result<String, ApiError> {
    let tokens: Vec<u32> = Fields::parse(body)?.take("tokens")?.unwrap_or_default();
    Ok(engine.text.decode_all(&tokens)?)
}

fn prompts(engine: &Engine, fields: &mut Fields) -> Result<Vec<Vec<u32>>, ApiError> {
    let texts =
        match fields.take("prompt")?.ok_or_else(|| ApiError::invalid("prompt: it is missing"))? {
            PromptField::Tokens(tokens) => return Ok(vec![tokens]),
            PromptField::TokenLists(lists) => return Ok(lists),
            PromptField::Text(text) => vec![text],
            PromptField::Texts(texts) => texts,
        };
    Ok(texts.iter().map(|text| engine.text.encode(text)).collect::<Result<_, _>>()?)
}

fn chat_prompt(engine: &Engine, fields: &mut Fields) -> Result<Vec<u32>, ApiError> {
    let mut messages: Vec<Map<String, Value>> = fields.take("messages")?.unwrap_or_default();
    require(!messages.is_empty(), "messages: there must be at least one")?;
    for message in &mut messages {
        require(message.get("role").is_some_and(Value::is_string), "messages: each needs a role")?;
        let text = match message.remove("content").unwrap_or_default() {
            Value::Null => Some(String::new()),
            Value::String(text) => Some(text),
            Value::Array(parts) => {
                let texts: Option<Vec<_>> =
                    parts.iter().map(|part| part["text"].as_str()).collect();
                texts.map(|texts| texts.join("\n"))
            }
            _ => None,
        };
        let text =
            text.ok_or_else(|| ApiError::invalid("messages: this engine takes only text"))?;
        message.insert("content".into(), text.into());
    }
    Ok(engine.text.encode_chat(&messages)?)
}

fn check_prompt(engine: &Engine, tokens: &[u32]) -> Result<(), ApiError> {
    let context = engine.model_info.context;
    let vocabulary = engine.model_info.vocabulary;
    require(!tokens.is_empty(), "the prompt is empty")?;
    require(tokens.iter().all(|&id| (id as usize) < vocabulary), "a token id is out of range")?;
    if tokens.len() >= context {
        let message =
            format!("the prompt has {} tokens, and must have fewer than {context}", tokens.len());
        return Err(ApiError { cause: "prompt_too_long", ..ApiError::invalid(message) });
    }
    Ok(())
}

fn sampling(fields: &mut Fields) -> Result<Sampling, ApiError> {
    let temperature = fields.take("temperature")?.unwrap_or(1.0);
    let top_p = fields.take("top_p")?.unwrap_or(1.0);
    require((0.0..=2.0).contains(&temperature), "temperature: it must be from 0 to 2")?;
    require(top_p > 0.0 && top_p <= 1.0, "top_p: it must be above 0, and 1 at most")?;
    // As in vLLM, 0 and -1 mean no limit.
    let top_k = fields.take::<i64>("top_k")?.and_then(|k| k.try_into().ok()).filter(|&k| k > 0);
    let seed = fields.take::<i64>("seed")?.map_or_else(rand::random, i64::cast_unsigned);
    Ok(Sampling { temperature, top_p, top_k: top_k.unwrap_or(usize::MAX), seed })
}

fn stops(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    let stops = match fields.take("stop")? {
        None => Vec::new(),
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
    };
    let fits = stops.len() <= STOPS_MAX
        && stops.iter().all(|stop| (1..=STOP_BYTES_MAX).contains(&stop.len()));
    require(fits, "stop: give up to 16 strings, of 1 to 256 bytes").map(|()| stops)
}

fn leg(role: Role, params: TransferParams) -> Result<Leg, ApiError> {
    let TransferParams { do_remote_decode, do_remote_prefill, tickets, sharding, .. } = params;
    match (do_remote_decode == Some(true), do_remote_prefill == Some(true), tickets) {
        (false, false, _) => Ok(Leg::Whole),
        (true, false, _) => require(role != Role::Decode, "a decode engine was sent a prefill leg")
            .map(|()| Leg::Prefill),
        (false, true, Some(tickets)) => {
            require(role != Role::Prefill, "a prefill engine was sent a decode leg")?;
            Ok(Leg::Decode(Box::new(Handoff { tickets, sharding })))
        }
        _ => Err(ApiError::invalid(
            "kv_transfer_params: give do_remote_decode, or else do_remote_prefill with tickets",
        )),
    }
}

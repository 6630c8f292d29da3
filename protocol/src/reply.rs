//! What an engine's reply says beyond its status: that it failed, or what only prefill knows.

use std::sync::LazyLock;

use bytes::Bytes;
use http::StatusCode;
use memchr::memmem::Finder;
use serde_json::Value;

use crate::{
    json::{self, Object},
    sse::{self, Line},
};

/// A failure that an engine reported under status 200.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The status that it names, or else 500.
    pub status: StatusCode,
    /// Whether clients see it as an error. They take a `finish_reason` of `error` for an answer.
    pub is_explicit: bool,
}

/// The failure in a reply or an event, if there is one.
pub fn failure(json: &[u8]) -> Option<Failure> {
    // Whole JSON strings, which cannot stand inside generated text. Few replies get past this.
    static SIGNS: LazyLock<[Finder<'_>; 3]> =
        LazyLock::new(|| [r#""error""#, r#""abort""#, r#""response.failed""#].map(Finder::new));
    SIGNS.iter().find_map(|sign| sign.find(json))?;

    let field =
        |path: &[&str]| serde_json::from_slice::<Value>(&json[json::find(json, path)?]).ok();
    let is = |path: &[&str], text: &str| field(path).is_some_and(|value| value == text);
    let status = |code: Option<&Value>| {
        let status =
            code.and_then(|code| StatusCode::from_u16(code.as_u64()?.try_into().ok()?).ok());
        status.filter(|status| status.as_u16() >= 400).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    };
    if let Some(error) = field(&["error"]).filter(|error| !error.is_null()) {
        return Some(Failure { status: status(error.get("code")), is_explicit: true });
    }
    if is(&["object"], "error") || is(&["type"], "error") || is(&["type"], "response.failed") {
        return Some(Failure { status: status(field(&["code"]).as_ref()), is_explicit: true });
    }
    if let Some(reason) =
        field(&["meta_info", "finish_reason"]).filter(|reason| reason["type"] == "abort")
    {
        return Some(Failure { status: status(reason.get("status_code")), is_explicit: false });
    }
    let choices =
        serde_json::from_slice::<Vec<Choice>>(&json[json::find(json, &["choices"])?]).ok()?;
    let failed =
        |choice: &Choice| matches!(choice.finish_reason.as_deref(), Some("error" | "abort"));
    choices.iter().any(failed).then(|| Failure { status: status(None), is_explicit: false })
}

#[derive(serde::Deserialize)]
pub(crate) struct Choice {
    pub(crate) finish_reason: Option<String>,
}

/// What some whole events of a stream hold.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Events {
    /// Whether there is more than comments.
    pub has_data: bool,
    /// Whether there is more than the events that open a stream before the engine has begun.
    pub has_output: bool,
    /// Whether the stream's proper end is among them.
    pub is_complete: bool,
    /// The first failure, and where its event ends.
    pub failure: Option<(Failure, usize)>,
}

impl Events {
    /// Reads up to the first failure.
    pub fn inspect(events: &[u8]) -> Self {
        let mut found = Self::default();
        let mut failed = None;
        let mut is_opening_event = false;
        for line in sse::lines(events) {
            match line {
                Line::Data(at) if &events[at.clone()] == b"[DONE]" => {
                    found.has_data = true;
                    found.is_complete = true;
                }
                Line::Data(at) => {
                    found.has_data = true;
                    found.has_output |= !is_opening_event;
                    failed = failed.or_else(|| failure(&events[at]));
                }
                Line::Name(at) => {
                    let name = &events[at];
                    is_opening_event = matches!(
                        name,
                        b"response.created" | b"response.queued" | b"response.in_progress"
                    );
                    found.is_complete |= matches!(
                        name,
                        b"message_stop" | b"response.completed" | b"response.incomplete"
                    );
                }
                Line::End(end) if failed.is_some() => {
                    found.failure = failed.map(|failure| (failure, end));
                    break;
                }
                Line::End(_) => is_opening_event = false,
            }
        }
        found
    }
}

/// Where replies count cached prompt tokens. Anthropic's `input_tokens` leaves those out.
const CACHE_COUNTS: [&[&str]; 6] = [
    &["usage", "prompt_tokens_details", "cached_tokens"],
    &["usage", "input_tokens_details", "cached_tokens"],
    &["usage", "cache_read_input_tokens"],
    &["usage", "cache_creation_input_tokens"],
    &["usage", "input_tokens"],
    &["meta_info", "cached_tokens"],
];
const INPUT_LOGPROBS: &[&str] = &["meta_info", "input_token_logprobs"];
/// Events of the Responses and Messages APIs wrap what a whole reply has at its top.
const WRAPPERS: [&[&str]; 3] = [&[], &["response"], &["message"]];

/// Puts what only prefill knows into decode's reply.
///
/// To decode, every transferred token looks cached, which would distort billing. And with SGLang
/// only prefill has the prompt's log probabilities.
pub struct Correction {
    /// Prefill's reply, cut down to the members above.
    prefill: Box<[u8]>,
}

impl Correction {
    /// Keeps the little that is needed of prefill's reply.
    pub fn from_prefill(reply: &Object) -> Self {
        let member = |name| reply.get(name).unwrap_or(b"null");
        let parts =
            [br#"{"usage":"#, member("usage"), br#","meta_info":"#, member("meta_info"), b"}"];
        Self { prefill: parts.concat().into() }
    }

    /// Corrects a whole JSON reply.
    pub fn reply(&self, json: Bytes) -> Bytes {
        self.corrected(&json).map_or(json, Bytes::from)
    }

    /// Corrects whole events.
    pub fn events(&self, events: Bytes) -> Bytes {
        if !concerns(&events) {
            return events;
        }
        let mut out = Vec::with_capacity(events.len());
        let mut copied = 0;
        for line in sse::lines(&events) {
            if let Line::Data(at) = line
                && let Some(corrected) = self.corrected(&events[at.clone()])
            {
                out.extend_from_slice(&events[copied..at.start]);
                out.extend_from_slice(&corrected);
                copied = at.end;
            }
        }
        out.extend_from_slice(&events[copied..]);
        out.into()
    }

    fn corrected(&self, reply: &[u8]) -> Option<Vec<u8>> {
        if !concerns(reply) {
            return None;
        }
        let known = |path| json::find(&self.prefill, path).map(|at| &self.prefill[at]);
        let mut out = reply.to_vec();
        for wrapper in WRAPPERS {
            let Some(within) = json::find(&out, wrapper) else { continue };
            let mut object = out[within.clone()].to_vec();
            for path in CACHE_COUNTS {
                // An engine that reports no cache hits had none that we know of.
                let count = known(path).or((path != CACHE_COUNTS[4]).then_some(b"0"));
                if let Some((at, count)) = json::find(&object, path).zip(count) {
                    object.splice(at, count.iter().copied());
                }
            }
            out.splice(within, object);
        }
        if let Some((at, earlier)) = json::find(&out, INPUT_LOGPROBS).zip(known(INPUT_LOGPROBS)) {
            let parts = [earlier, &out[at.clone()]].map(list_items);
            let joined =
                parts.into_iter().filter(|items| !items.is_empty()).collect::<Vec<_>>().join(&b',');
            out.splice(at, [b"[", &joined[..], b"]"].concat());
        }
        Some(out)
    }
}

fn concerns(json: &[u8]) -> bool {
    static KEYS: LazyLock<[Finder<'_>; 2]> =
        LazyLock::new(|| [r#""cached_tokens""#, r#""cache_read_input_tokens""#].map(Finder::new));
    KEYS.iter().any(|key| key.find(json).is_some())
}

fn list_items(list: &[u8]) -> &[u8] {
    list.strip_prefix(b"[")
        .and_then(|rest| rest.strip_suffix(b"]"))
        .unwrap_or_default()
        .trim_ascii()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn correction(prefill: &'static str) -> Correction {
        Correction::from_prefill(&Object::parse(prefill.into()).unwrap())
    }

    #[test]
    fn each_way_of_failing_under_200_is_seen() {
        for (json, status, is_explicit) in [
            (r#"{"error": {"message": "Internal server error", "code": 500}}"#, 500, true),
            (r#"{"error":{"code":400}}"#, 400, true),
            (r#"{"object":"error","code":404}"#, 404, true),
            (r#"{"type":"response.failed","response":{}}"#, 500, true),
            (r#"{"choices":[{"finish_reason":"error"}]}"#, 500, false),
            (r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":503}}}"#, 503, false),
        ] {
            let found = failure(json.as_bytes()).unwrap();
            assert_eq!((found.status.as_u16(), found.is_explicit), (status, is_explicit), "{json}");
        }
    }

    #[test]
    fn text_about_errors_is_no_failure_and_no_end() {
        let events = concat!(
            "data: {\"error\":null,\"choices\":[{\"text\":\"error\",\"finish_reason\":null}]}\n\n",
            "data: {\"choices\":[{\"text\":\"\\ndata: [DONE]\"}]}\n\n",
        );
        assert_eq!(
            Events::inspect(events.as_bytes()),
            Events { has_data: true, has_output: true, ..Events::default() }
        );
    }

    #[test]
    fn anthropic_counts_come_from_prefill_inside_their_wrapper() {
        let correction =
            correction(r#"{"usage":{"input_tokens":68,"cache_read_input_tokens":32}}"#);
        let event = |input, cached| {
            let usage = format!(r#"{{"input_tokens":{input},"cache_read_input_tokens":{cached}}}"#);
            format!("event: message_start\ndata: {{\"message\":{{\"usage\":{usage}}}}}\n\n")
        };
        assert_eq!(correction.events(event(0, 100).into()), event(68, 32));
    }

    #[test]
    fn sglangs_prompt_logprobs_come_first() {
        let correction =
            correction(r#"{"meta_info":{"input_token_logprobs":[[null,1],[-0.5,2]]}}"#);
        let reply = r#"{"meta_info":{"cached_tokens":9,"input_token_logprobs":[[-1.0,3]]}}"#;
        let merged = r#"{"meta_info":{"cached_tokens":0,"input_token_logprobs":[[null,1],[-0.5,2],[-1.0,3]]}}"#;
        assert_eq!(correction.reply(reply.into()), merged);
    }
}

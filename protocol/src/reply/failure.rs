//! Finds the failures that engines report under status 200, and the end of a stream.

use std::sync::LazyLock;

use http::StatusCode;
use memchr::memmem::Finder;
use serde_json::Value;

use crate::{
    json,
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
///
/// A plain `abort` is none. An operator asked for it, so the request must not be run again.
pub fn failure(json: &[u8]) -> Option<Failure> {
    // Whole JSON strings, which cannot stand inside generated text. Few replies get past this.
    static SIGNS: LazyLock<[Finder<'_>; 3]> =
        LazyLock::new(|| [r#""error""#, r#""abort""#, r#""response.failed""#].map(Finder::new));
    SIGNS.iter().find_map(|sign| sign.find(json))?;

    let field =
        |path: &[&str]| serde_json::from_slice::<Value>(&json[json::find(json, path)?]).ok();
    let is = |name: &str, text: &str| field(&[name]).is_some_and(|value| value == text);
    let explicit = |error: Option<Value>| Failure {
        status: error.as_ref().and_then(status_of).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        is_explicit: true,
    };
    if let Some(error) = field(&["error"]).filter(|error| !error.is_null()) {
        return Some(explicit(Some(error)));
    }
    if is("type", "response.failed") {
        return Some(explicit(field(&["response", "error"])));
    }
    if is("object", "error") || is("type", "error") {
        return Some(explicit(field(&[])));
    }
    if let Some(reason) = field(&["meta_info", "finish_reason"]) {
        let status = error_status(&reason["status_code"]).filter(|_| reason["type"] == "abort");
        return status.map(|status| Failure { status, is_explicit: false });
    }
    let choices =
        serde_json::from_slice::<Vec<Choice>>(&json[json::find(json, &["choices"])?]).ok()?;
    let has_failed = choices.iter().any(|choice| choice.finish_reason.as_deref() == Some("error"));
    has_failed.then_some(Failure { status: StatusCode::INTERNAL_SERVER_ERROR, is_explicit: false })
}

fn error_status(code: &Value) -> Option<StatusCode> {
    let status = StatusCode::from_u16(code.as_u64()?.try_into().ok()?).ok();
    status.filter(|status| status.as_u16() >= 400)
}

/// OpenAI's errors have a numeric `code`. Anthropic's have only a `type`, and those of the Responses
/// API have a word for a `code`.
fn status_of(error: &Value) -> Option<StatusCode> {
    let of_word = |word: &Value| {
        Some(match word.as_str()? {
            "invalid_request_error" | "invalid_prompt" => StatusCode::BAD_REQUEST,
            "authentication_error" => StatusCode::UNAUTHORIZED,
            "permission_error" => StatusCode::FORBIDDEN,
            "not_found_error" => StatusCode::NOT_FOUND,
            "request_too_large" => StatusCode::PAYLOAD_TOO_LARGE,
            "rate_limit_error" | "rate_limit_exceeded" => StatusCode::TOO_MANY_REQUESTS,
            "overloaded_error" => StatusCode::SERVICE_UNAVAILABLE,
            _ => return None,
        })
    };
    error_status(&error["code"])
        .or_else(|| of_word(&error["code"]))
        .or_else(|| of_word(&error["type"]))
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
    /// How many have data, without `[DONE]` and those that open a stream before the engine has begun.
    pub outputs: u64,
    /// Whether the stream's proper end is among them.
    pub is_complete: bool,
    /// The first failure, and where its event ends.
    pub failure: Option<(Failure, usize)>,
}

impl Events {
    /// Where the first of these events begins that belongs to the answer's ending: one with the
    /// final `usage`, or the stream's last.
    pub fn start_of_ending(events: &[u8]) -> Option<usize> {
        let mut start = 0;
        for line in sse::lines(events) {
            let Line::End(end) = line else { continue };
            let event = &events[start..end];
            let is_usage = |data| {
                json::get(data, &["usage"]).is_some()
                    && json::get(data, &["choices"]) == Some(b"[]")
            };
            if Self::inspect(event).is_complete || sse::data(event).any(is_usage) {
                return Some(start);
            }
            start = end;
        }
        None
    }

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
                    found.outputs += u64::from(!is_opening_event);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_failing_under_200_is_seen() {
        for (json, status, is_explicit) in [
            (r#"{"error": {"message": "Internal server error", "code": 500}}"#, 500, true),
            (r#"{"error":{"code":400}}"#, 400, true),
            (r#"{"object":"error","code":404}"#, 404, true),
            (r#"{"type":"response.failed","response":{}}"#, 500, true),
            (r#"{"type":"error","error":{"type":"invalid_request_error"}}"#, 400, true),
            (r#"{"type":"error","error":{"type":"overloaded_error"}}"#, 503, true),
            (
                r#"{"type":"response.failed","response":{"error":{"code":"invalid_prompt"}}}"#,
                400,
                true,
            ),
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
            Events { has_data: true, outputs: 2, ..Events::default() }
        );
    }
}

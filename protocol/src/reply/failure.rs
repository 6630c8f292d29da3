//! Finds the failures that engines report under status 200.

use std::sync::LazyLock;

use http::StatusCode;
use memchr::memmem::Finder;
use serde_json::Value;

use crate::json;

/// An answer that ends early with no error in it.
const CUT_SHORT: Failure =
    Failure { status: StatusCode::INTERNAL_SERVER_ERROR, is_explicit: false };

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
/// An `abort` is a failure: it is how vLLM ends its requests when it shuts down. The exception is
/// SGLang's own `/generate`, whose callers abort requests in order to collect their partial output.
pub fn failure(json: &[u8]) -> Option<Failure> {
    // Whole JSON strings, which cannot stand inside generated text. Few replies get past this.
    const SIGNS: [&str; 6] = [
        r#""error""#,
        r#""abort""#,
        r#""response.failed""#,
        r#""cancelled""#,
        r#""type":"message""#,
        r#""message_delta""#,
    ];
    static FINDERS: LazyLock<[Finder<'_>; 6]> = LazyLock::new(|| SIGNS.map(Finder::new));
    FINDERS.iter().find_map(|sign| sign.find(json))?;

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
    // In the Messages API, vLLM shows an abort only by giving no reason for the end.
    let lacks = |path: &[&str]| field(path).is_none_or(|value| value.is_null());
    if (is("type", "message") && lacks(&["stop_reason"]))
        || (is("type", "message_delta") && lacks(&["delta", "stop_reason"]))
        || is("status", "cancelled")
        || field(&["response", "status"]).is_some_and(|status| status == "cancelled")
    {
        return Some(CUT_SHORT);
    }
    if let Some(reason) = field(&["meta_info", "finish_reason"]) {
        let status = error_status(&reason["status_code"]).filter(|_| reason["type"] == "abort");
        return status.map(|status| Failure { status, is_explicit: false });
    }
    let choices =
        serde_json::from_slice::<Vec<Choice>>(&json[json::find(json, &["choices"])?]).ok()?;
    let has_failed =
        |choice: &Choice| matches!(choice.finish_reason.as_deref(), Some("error" | "abort"));
    choices.iter().any(has_failed).then_some(CUT_SHORT)
}

/// The status of the server's error that a 400 stands for, if it does. SGLang's Responses API makes
/// a 400 of any exception, such as that of a failed transfer, and keeps its status in the message.
pub fn disguised_status(status: StatusCode, json: &[u8]) -> Option<StatusCode> {
    let message = json::get(json, &["error", "message"]).filter(|_| status == 400)?;
    let digits = message.strip_prefix(b"\"")?.get(..5)?.strip_suffix(b": ")?;
    StatusCode::from_bytes(digits).ok().filter(StatusCode::is_server_error)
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

/// One answer of a reply to a chat or a completion.
#[derive(serde::Deserialize)]
pub struct Choice {
    /// Why it ended.
    pub finish_reason: Option<String>,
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
            (r#"{"choices":[{"finish_reason":"abort"}]}"#, 500, false),
            (r#"{"type":"message","content":[]}"#, 500, false),
            (r#"{"type":"message_delta","delta":{"stop_reason":null}}"#, 500, false),
            (r#"{"object":"response","status":"cancelled"}"#, 500, false),
            (r#"{"type":"response.completed","response":{"status":"cancelled"}}"#, 500, false),
            (r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":503}}}"#, 503, false),
        ] {
            let found = failure(json.as_bytes()).unwrap();
            assert_eq!((found.status.as_u16(), found.is_explicit), (status, is_explicit), "{json}");
        }
    }

    #[test]
    fn whole_answers_and_text_about_errors_are_no_failures() {
        for json in [
            r#"{"error":null,"choices":[{"text":"error","finish_reason":null}]}"#,
            r#"{"choices":[{"text":"abort","finish_reason":"stop"}]}"#,
            r#"{"type":"message","stop_reason":"end_turn"}"#,
            r#"{"type":"message_start","message":{"type":"message","stop_reason":null}}"#,
            r#"{"type":"message_delta","delta":{"stop_reason":"max_tokens"}}"#,
            r#"{"status":"completed","output":[{"type":"message","text":"cancelled"}]}"#,
            r#"{"meta_info":{"finish_reason":{"type":"abort"}}}"#,
        ] {
            assert_eq!(failure(json.as_bytes()), None, "{json}");
        }
    }
}

//! Finds the failures that engines report under status 200.

use http::StatusCode;

use super::outline::Outline;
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
pub fn failure(json: &[u8]) -> Option<Failure> {
    Failure::of(&Outline::of(json))
}

impl Failure {
    /// An `abort` is a failure: it is how vLLM ends its requests when it shuts down. The exception is
    /// SGLang's own `/generate`, whose callers abort requests in order to collect their partial output.
    pub(super) fn of(reply: &Outline<'_>) -> Option<Self> {
        let explicit = |[code, kind]: [Option<&[u8]>; 2]| {
            let status = code
                .and_then(error_status)
                .or_else(|| [code, kind].into_iter().flatten().find_map(status_of_word));
            Some(Self { status: status.unwrap_or(CUT_SHORT.status), is_explicit: true })
        };
        let of_error = |error: Option<&[u8]>| {
            explicit(json::pick(error.unwrap_or_default(), ["code", "type"]))
        };
        let delta_reason = || json::get(reply.delta?, &["stop_reason"]);
        match (reply.kind.unwrap_or_default(), reply.object.unwrap_or_default()) {
            _ if reply.error.is_some() => of_error(reply.error),
            (br#""response.failed""#, _) => of_error(reply.wrapped_error),
            (br#""error""#, _) | (_, br#""error""#) => explicit([reply.code, reply.kind]),
            // In the Messages API, vLLM shows an abort only by giving no reason for the end.
            (br#""message""#, _) if reply.stop_reason.is_none() => Some(CUT_SHORT),
            (br#""message_delta""#, _) if delta_reason().is_none() => Some(CUT_SHORT),
            _ if reply.status == Some(br#""cancelled""#) => Some(CUT_SHORT),
            _ if reply.choices.is_some_and(|choices| choices.have_failed) => Some(CUT_SHORT),
            _ => {
                let reason = json::get(reply.meta_info?, &["finish_reason"])?;
                let [kind, code] = json::pick(reason, ["type", "status_code"]);
                let status = error_status(code.filter(|_| kind == Some(br#""abort""#))?)?;
                Some(Self { status, is_explicit: false })
            }
        }
    }
}

/// The status of the server's error that a 400 stands for, if it does. SGLang's Responses API makes
/// a 400 of any exception, such as that of a failed transfer, and keeps its status in the message.
pub fn disguised_status(status: StatusCode, json: &[u8]) -> Option<StatusCode> {
    let message = json::get(json, &["error", "message"]).filter(|_| status == 400)?;
    let digits = message.strip_prefix(b"\"")?.get(..5)?.strip_suffix(b": ")?;
    StatusCode::from_bytes(digits).ok().filter(StatusCode::is_server_error)
}

fn error_status(code: &[u8]) -> Option<StatusCode> {
    StatusCode::from_bytes(code).ok().filter(|status| status.as_u16() >= 400)
}

/// OpenAI's errors have a numeric `code`. Anthropic's have only a `type`, and those of the Responses
/// API have a word for a `code`.
fn status_of_word(word: &[u8]) -> Option<StatusCode> {
    Some(match &*json::string(word)? {
        "invalid_request_error" | "invalid_prompt" => StatusCode::BAD_REQUEST,
        "authentication_error" => StatusCode::UNAUTHORIZED,
        "permission_error" => StatusCode::FORBIDDEN,
        "not_found_error" => StatusCode::NOT_FOUND,
        "request_too_large" => StatusCode::PAYLOAD_TOO_LARGE,
        "rate_limit_error" | "rate_limit_exceeded" => StatusCode::TOO_MANY_REQUESTS,
        "overloaded_error" => StatusCode::SERVICE_UNAVAILABLE,
        _ => return None,
    })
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

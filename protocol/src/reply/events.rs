//! What the events of a stream say: that its answer has begun, has failed, or is complete.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

use super::failure::{Failure, failure};
use crate::{
    json,
    sse::{self, Line},
};

/// The events of the Responses API that an engine sends before it has scheduled the request.
const ANNOUNCEMENTS: [&[u8]; 3] =
    [b"response.created", b"response.queued", b"response.in_progress"];
/// The other named events that can come before the first token.
const OPENINGS: [&[u8]; 5] = [
    b"response.output_item.added",
    b"response.content_part.added",
    b"message_start",
    b"content_block_start",
    b"ping",
];

/// What some whole events of a stream hold.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Events {
    /// How many have data, and so are more than comments.
    pub count: u64,
    /// The same, without `[DONE]` and those that open a stream before the engine has begun.
    pub outputs: u64,
    /// Whether the stream's proper end is among them.
    pub is_complete: bool,
    /// The first failure.
    pub failure: Option<FailedEvent>,
}

/// An event that reports a failure.
#[derive(Debug, PartialEq, Eq)]
pub struct FailedEvent {
    /// What it reports.
    pub failure: Failure,
    /// Where it stands among the events.
    pub at: std::ops::Range<usize>,
}

impl Events {
    /// Reads up to the first failure.
    pub fn inspect(events: &[u8]) -> Self {
        let mut found = Self::default();
        let mut failed = None;
        let mut start = 0;
        let mut is_announcement = false;
        for line in sse::lines(events) {
            match line {
                Line::Data(at) if &events[at.clone()] == b"[DONE]" => {
                    found.count += 1;
                    found.is_complete = true;
                }
                Line::Data(at) => {
                    found.count += 1;
                    found.outputs += u64::from(!is_announcement);
                    failed = failed.or_else(|| failure(&events[at]));
                }
                Line::Name(at) => {
                    let name = &events[at];
                    is_announcement = ANNOUNCEMENTS.contains(&name);
                    found.is_complete |= matches!(
                        name,
                        b"message_stop" | b"response.completed" | b"response.incomplete"
                    );
                }
                Line::End(end) => {
                    if let Some(failure) = failed {
                        found.failure = Some(FailedEvent { failure, at: start..end });
                        break;
                    }
                    start = end;
                    is_announcement = false;
                }
            }
        }
        found
    }

    /// Whether the answer has begun by the end of these events: one has a token, or ends the answer.
    pub fn have_token(events: &[u8]) -> bool {
        let mut name: &[u8] = b"";
        sse::lines(events).any(|line| {
            match line {
                Line::Name(at) => name = &events[at],
                Line::End(_) => name = b"",
                Line::Data(_) if ANNOUNCEMENTS.contains(&name) || OPENINGS.contains(&name) => {}
                Line::Data(at) => return !is_empty_chunk(&events[at]),
            }
            false
        })
    }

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
}

/// Whether a chunk of chat or completions has nothing but, at most, a role.
fn is_empty_chunk(data: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Choice {
        text: Option<String>,
        delta: Option<Map<String, Value>>,
        token_ids: Option<Vec<IgnoredAny>>,
        finish_reason: Option<IgnoredAny>,
    }
    let is_empty = |choice: &Choice| {
        let mut delta = choice.delta.iter().flatten();
        choice.finish_reason.is_none()
            && choice.text.as_ref().is_none_or(String::is_empty)
            && choice.token_ids.as_ref().is_none_or(Vec::is_empty)
            && delta.all(|(name, value)| {
                name == "role"
                    || value.is_null()
                    || value == ""
                    || value.as_array().is_some_and(Vec::is_empty)
            })
    };
    json::get(data, &["choices"])
        .and_then(|choices| serde_json::from_slice::<Vec<Choice>>(choices).ok())
        .is_some_and(|choices| choices.iter().all(is_empty))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_about_errors_is_no_failure_and_no_end() {
        let events = concat!(
            "data: {\"error\":null,\"choices\":[{\"text\":\"error\",\"finish_reason\":null}]}\n\n",
            "data: {\"choices\":[{\"text\":\"\\ndata: [DONE]\"}]}\n\n",
        );
        assert_eq!(
            Events::inspect(events.as_bytes()),
            Events { count: 2, outputs: 2, ..Events::default() }
        );
    }

    #[test]
    fn only_output_begins_an_answer() {
        let chunk = |choice: &str| format!("data: {{\"choices\":[{choice}]}}\n\n");
        let named = |name: &str| format!("event: {name}\ndata: {{\"type\":\"{name}\"}}\n\n");
        let opening = [
            ": ping\n\n".into(),
            chunk(r#"{"delta":{"role":"assistant","content":""},"finish_reason":null}"#),
            chunk(r#"{"delta":{"role":"assistant","content":null,"tool_calls":[]}}"#),
            chunk(r#"{"text":"","prompt_token_ids":[1,2],"token_ids":[]}"#),
            chunk(""),
            named("response.created"),
            named("response.output_item.added"),
            named("message_start"),
            named("content_block_start"),
        ]
        .concat();
        assert!(!Events::have_token(opening.as_bytes()));
        for output in [
            chunk(r#"{"delta":{"role":"assistant","content":"a"}}"#),
            chunk(r#"{"delta":{"reasoning":"a"}}"#),
            chunk(r#"{"delta":{"tool_calls":[{"index":0}]}}"#),
            chunk(r#"{"text":" "}"#),
            chunk(r#"{"text":"","token_ids":[7]}"#),
            chunk(r#"{"text":"","finish_reason":"stop"}"#),
            "data: {\"text\":\"a\",\"meta_info\":{}}\n\n".into(),
            "data: [DONE]\n\n".into(),
            named("response.output_text.delta"),
            named("response.completed"),
            named("content_block_delta"),
        ] {
            assert!(Events::have_token((opening.clone() + &output).as_bytes()), "{output}");
        }
    }
}

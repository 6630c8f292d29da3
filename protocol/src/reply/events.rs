//! What the events of a stream say: that its answer has begun, has failed, or is complete.

use super::{failure::Failure, outline::Outline, usage::Usage};
use crate::sse::{self, Line};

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
    /// Whether the answer has begun by their end: one has a token, or ends the answer.
    pub has_token: bool,
    /// Where the first begins that belongs to the answer's ending: one with the final `usage`, or
    /// the stream's last.
    pub start_of_ending: Option<usize>,
    /// Their counts of tokens.
    pub usage: Usage,
    pub(super) has_handoff: bool,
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
    /// Reads them once, up to the first failure.
    pub fn inspect(events: &[u8]) -> Self {
        let mut found = Self::default();
        let (mut start, mut name) = (0, &b""[..]);
        let (mut failed, mut is_final_usage) = (None, false);
        for line in sse::lines(events) {
            match line {
                Line::Data(at) if &events[at.clone()] == b"[DONE]" => {
                    found.count += 1;
                    (found.has_token, found.is_complete) = (true, true);
                }
                Line::Data(at) => {
                    let data = Outline::of(&events[at]);
                    let is_output = !ANNOUNCEMENTS.contains(&name);
                    found.count += 1;
                    found.outputs += u64::from(is_output);
                    found.has_token |= is_output
                        && !OPENINGS.contains(&name)
                        && data.choices.is_none_or(|choices| choices.have_output);
                    found.usage.update(data.usage);
                    found.has_handoff |= data.has_handoff;
                    is_final_usage |=
                        data.has_usage && data.choices.is_some_and(|choices| choices.count == 0);
                    failed = failed.or_else(|| Failure::of(&data));
                }
                Line::Name(at) => {
                    name = &events[at];
                    found.is_complete |= matches!(
                        name,
                        b"message_stop" | b"response.completed" | b"response.incomplete"
                    );
                }
                Line::End(end) => {
                    if found.is_complete || is_final_usage {
                        found.start_of_ending.get_or_insert(start);
                    }
                    if let Some(failure) = failed {
                        found.failure = Some(FailedEvent { failure, at: start..end });
                        break;
                    }
                    (start, name) = (end, b"");
                }
            }
        }
        found
    }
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
            Events { count: 2, outputs: 2, has_token: true, ..Events::default() }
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
        assert!(!Events::inspect(opening.as_bytes()).has_token);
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
            assert!(Events::inspect((opening.clone() + &output).as_bytes()).has_token, "{output}");
        }
    }
}

//! Ends a stream that has failed, in the protocol of its route.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::events::Events;
use crate::{ApiError, Route, json, sse};

/// Longer members of a response repeat the request, and are not kept for the length of a stream.
const MEMBER_BYTES_MAX: usize = 288;
const MEMBERS_MAX: usize = 128;

/// What a stream's last event must know of those before it.
pub struct Ending {
    route: Route,
    /// The response that a stream of the Responses API began with, without its long members.
    response: Option<Box<str>>,
    sent: u64,
}

impl Ending {
    /// For a stream of which nothing has been sent.
    pub fn new(route: Route) -> Self {
        Self { route, response: None, sent: 0 }
    }

    /// These whole events, of which `count` have data, go to the client.
    pub fn on_sent(&mut self, events: &Bytes, count: u64) {
        if self.sent == 0 && self.route == Route::Responses {
            self.response = opening_response(events);
        }
        self.sent += count;
    }

    /// The stream's last bytes. `events` are the worker's last, which have not been sent. If they
    /// end in an error that the route's clients see as one, nothing is added.
    pub fn finish(&mut self, events: Bytes, error: &ApiError) -> Bytes {
        let events = match Events::inspect(&events).failure {
            None => events,
            Some(failed) => {
                let event = &events[failed.at.clone()];
                let has_type = |name: &[u8]| {
                    sse::data(event).any(|data| json::get(data, &["type"]) == Some(name))
                };
                let is_proper = match self.route {
                    Route::Responses => has_type(br#""response.failed""#),
                    Route::Messages => has_type(br#""error""#),
                    _ => failed.failure.is_explicit,
                };
                if is_proper {
                    // What follows, such as `[DONE]`, would make it look like a proper end.
                    return events.slice(..failed.at.end);
                }
                // A chunk that fails may have text. A named event that fails has none.
                let has_text = !matches!(self.route, Route::Responses | Route::Messages);
                events.slice(..if has_text { failed.at.end } else { failed.at.start })
            }
        };
        self.on_sent(&events, sse::data(&events).count() as u64);
        [events, self.error_event(error)].concat().into()
    }

    fn error_event(&self, error: &ApiError) -> Bytes {
        let mut event = error.json();
        let name = match self.route {
            Route::Responses => {
                let kept =
                    self.response.as_deref().and_then(|kept| serde_json::from_str(kept).ok());
                let mut response = kept.unwrap_or_else(|| json!({"object": "response"}));
                response["status"] = "failed".into();
                response["output"] = json!([]);
                if response["tools"].is_null() {
                    response["tools"] = json!([]);
                }
                response["error"] = event["error"].take();
                response["error"]["code"] = match error.status.as_u16() {
                    429 => "rate_limit_exceeded",
                    400..500 => "invalid_prompt",
                    _ => "server_error",
                }
                .into();
                event = json!({"type": "response.failed", "sequence_number": self.sent, "response": response});
                "response.failed"
            }
            Route::Messages => {
                if error.status.is_server_error() {
                    event["error"]["type"] = "api_error".into();
                }
                "error"
            }
            _ => return error.event(),
        };
        format!("event: {name}\ndata: {event}\n\n").into()
    }
}

fn opening_response(events: &Bytes) -> Option<Box<str>> {
    let response = json::get(sse::data(events).next()?, &["response"])?;
    let is_short = |name: &[u8], value: &[u8]| name.len() + value.len() <= MEMBER_BYTES_MAX;
    let short = json::members(response).filter(|(name, value)| is_short(name, value));
    let members: Map<String, Value> = short
        .take(MEMBERS_MAX)
        .filter_map(|(name, value)| {
            Some((str::from_utf8(&name).ok()?.into(), serde_json::from_slice(value).ok()?))
        })
        .collect();
    Some(Value::Object(members).to_string().into())
}

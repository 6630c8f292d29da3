//! Makes decode's reply what a single engine's would have been.

use std::sync::{LazyLock, Once};

use bytes::Bytes;
use memchr::memmem::Finder;

use super::{prompt_data::PromptData, usage::Usage};
use crate::{
    ClientRequest,
    json::{self, Edit, Object},
    sse,
};

/// Where replies count cached prompt tokens.
const CACHE_COUNTS: [&[&str]; 5] = [
    &["usage", "prompt_tokens_details", "cached_tokens"],
    &["usage", "input_tokens_details", "cached_tokens"],
    &["usage", "cache_read_input_tokens"],
    &["usage", "cache_creation_input_tokens"],
    &["meta_info", "cached_tokens"],
];
/// Anthropic's count of the prompt leaves the cached tokens out.
const UNCACHED_COUNT: &[&str] = &["usage", "input_tokens"];
/// Events of the Responses and Messages APIs wrap what a whole reply has at its top.
const WRAPPERS: [&[&str]; 3] = [&[], &["response"], &["message"]];
/// With these, vLLM tells a peer where to fetch blocks. They hold its address.
const HANDOFF_MEMBERS: [&str; 2] = ["kv_transfer_params", "ec_transfer_params"];

/// Puts what only prefill knows into decode's reply, and takes decode's own hand-off out.
///
/// To decode, every transferred token looks cached, which would distort billing. The default value
/// is for a request that had no prefill leg.
#[derive(Default)]
pub struct Correction {
    /// Prefill's reply, cut down to its counts of cached tokens.
    counts: Option<Box<[u8]>>,
    prompt_data: Option<Box<PromptData>>,
}

impl Correction {
    /// Keeps what is needed of prefill's reply to `request`, which is an object or a list of them.
    pub fn from_prefill(request: &ClientRequest, reply: &Bytes, parsed: Option<&Object>) -> Self {
        let counts = parsed.map(|reply| {
            let usage = reply.get("usage").unwrap_or(b"null");
            let meta = reply.get("meta_info");
            let cached = meta.and_then(|meta| json::get(meta, &["cached_tokens"])).unwrap_or(b"0");
            [br#"{"usage":"#, usage, br#","meta_info":{"cached_tokens":"#, cached, b"}}"]
                .concat()
                .into()
        });
        Self { counts, prompt_data: PromptData::of(request, reply).map(Box::new) }
    }

    /// Prefill's count of the prompt's tokens.
    pub fn prompt_tokens(&self) -> Option<u64> {
        let mut usage = Usage::default();
        usage.read(self.counts.as_deref()?);
        usage.prompt_tokens()
    }

    /// Corrects a whole JSON reply.
    pub fn reply(&mut self, json: Bytes) -> Bytes {
        self.corrected(&json).map_or(json, Bytes::from)
    }

    /// Corrects whole events.
    pub fn events(&mut self, events: Bytes) -> Bytes {
        if self.prompt_data.is_none() && !has_counts(&events) && !has_handoff(&events) {
            return events;
        }
        sse::map_data(&events, |data| self.corrected(data))
    }

    fn corrected(&mut self, reply: &[u8]) -> Option<Vec<u8>> {
        let mut out = self.prompt_data.as_mut().and_then(|data| data.merge(reply));
        let counts = self.counts.as_deref().filter(|_| has_counts(reply));
        let has_handoff = has_handoff(reply);
        if counts.is_none() && !has_handoff {
            return out;
        }
        let json = out.get_or_insert_with(|| reply.to_vec());
        for wrapper in WRAPPERS {
            let Some(within) = json::find(json, wrapper) else { continue };
            let mut object = json[within.clone()].to_vec();
            if let Some(counts) = counts {
                copy_counts(counts, &mut object);
            }
            if has_handoff {
                remove_handoff(&mut object);
            }
            json.splice(within, object);
        }
        out
    }
}

fn copy_counts(prefill: &[u8], decode: &mut Vec<u8>) {
    for path in CACHE_COUNTS {
        // An engine that reports no cache hits had none that we know of.
        json::replace(decode, path, json::get(prefill, path).unwrap_or(b"0"));
    }
    if let Some(count) = json::get(prefill, UNCACHED_COUNT) {
        json::replace(decode, UNCACHED_COUNT, count);
    }
}

fn remove_handoff(json: &mut Vec<u8>) {
    static WARNING: Once = Once::new();
    let Ok(object) = Object::parse(Bytes::copy_from_slice(json)) else { return };
    if object.get(HANDOFF_MEMBERS[0]).is_some() {
        WARNING.call_once(|| {
            tracing::warn!(
                "a decode worker keeps finished requests' KV blocks for a reader that never comes, \
                 which fills its cache: turn bidirectional_kv_xfer off"
            );
        });
    }
    if HANDOFF_MEMBERS.iter().any(|name| object.get(name).is_some()) {
        *json = object.splice(&HANDOFF_MEMBERS.map(Edit::Remove)).into_bytes().into();
    }
}

fn has_counts(json: &[u8]) -> bool {
    static KEYS: LazyLock<[Finder<'_>; 2]> =
        LazyLock::new(|| [r#""cached_tokens""#, r#""cache_read_input_tokens""#].map(Finder::new));
    KEYS.iter().any(|key| key.find(json).is_some())
}

/// vLLM's usual reply has these members as `null`.
fn has_handoff(json: &[u8]) -> bool {
    static KEY_END: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#"_transfer_params":"#));
    let mut values = KEY_END.find_iter(json).map(|start| &json[start + KEY_END.needle().len()..]);
    values.any(|value| value.trim_ascii_start().starts_with(b"{"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Route;

    #[test]
    fn anthropic_counts_come_from_prefill_inside_their_wrapper() {
        let request = ClientRequest::parse(Route::Messages, "{}".into()).unwrap();
        let reply = Bytes::from(r#"{"usage":{"input_tokens":68,"cache_read_input_tokens":32}}"#);
        let parsed = Object::parse(reply.clone()).unwrap();
        let mut correction = Correction::from_prefill(&request, &reply, Some(&parsed));
        let event = |input, cached| {
            let usage = format!(r#"{{"input_tokens":{input},"cache_read_input_tokens":{cached}}}"#);
            format!("event: message_start\ndata: {{\"message\":{{\"usage\":{usage}}}}}\n\n")
        };
        assert_eq!(correction.events(event(0, 100).into()), event(68, 32));
    }
}

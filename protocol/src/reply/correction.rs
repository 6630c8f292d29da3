//! Makes decode's reply what a single engine's would have been.

use std::sync::Once;

use bytes::Bytes;

use super::{
    events::Events,
    prompt_data::{Patches, PromptData},
    usage::Usage,
    whole::Reply,
};
use crate::{ClientRequest, Pieces, json, sse};

/// The members that are corrected. The last two tell a peer where to fetch blocks, and so hold the
/// engine's address.
const MEMBERS: [&str; 4] = ["usage", "meta_info", "kv_transfer_params", "ec_transfer_params"];
/// Where replies count cached prompt tokens: a path within `usage`, or for the last, within `meta_info`.
const CACHE_COUNTS: [&[&str]; 6] = [
    // Anthropic's count of the prompt leaves the cached tokens out.
    &["input_tokens"],
    &["prompt_tokens_details", "cached_tokens"],
    &["input_tokens_details", "cached_tokens"],
    &["cache_read_input_tokens"],
    &["cache_creation_input_tokens"],
    &["cached_tokens"],
];

/// Puts what only prefill knows into decode's reply, and takes decode's own hand-off out.
///
/// To decode, every transferred token looks cached, which would distort billing. The default value
/// is for a request that had no prefill leg.
#[derive(Default)]
pub struct Correction {
    /// Prefill's value for each of [`CACHE_COUNTS`].
    counts: [Option<u32>; 6],
    usage: Usage,
    prompt_data: Option<Box<PromptData>>,
}

impl Correction {
    /// Keeps what is needed of prefill's reply to `request`, which is an object or a list of them.
    pub fn from_prefill(request: &ClientRequest, reply: &Reply) -> Self {
        let prompt_data = PromptData::of(request, &reply.bytes).map(Box::new);
        let Some(object) = &reply.object else { return Self { prompt_data, ..Self::default() } };
        let places = places_of_counts(object.get("usage"), object.get("meta_info"));
        let mut counts = places.map(|count| json::number(count?));
        // An engine that reports no cache hits had none that we know of.
        counts[1..].iter_mut().for_each(|count| *count = count.or(Some(0)));
        Self { counts, usage: reply.usage, prompt_data }
    }

    /// Prefill's counts of tokens.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// Corrects a whole reply. Long runs of it are not copied.
    pub fn reply(&mut self, reply: &Reply) -> Pieces {
        let mut patches = Patches::new();
        if let Some(object) =
            reply.object.as_ref().filter(|_| reply.usage.counts_cache || reply.has_handoff)
        {
            self.correct(MEMBERS.map(|name| object.get(name)), &mut patches);
        }
        if let Some(data) = &mut self.prompt_data {
            data.merge(&reply.bytes, &mut patches);
        }
        apply(&reply.bytes, patches)
    }

    /// Corrects whole events, in which `found` was found.
    pub fn events(&mut self, events: Bytes, found: &Events) -> Bytes {
        let has_members =
            (found.usage.counts_cache && self.counts[1].is_some()) || found.has_handoff;
        if !has_members && self.prompt_data.is_none() {
            return events;
        }
        let mut patches = Patches::new();
        for data in sse::data(&events) {
            // Events of the Responses and Messages APIs wrap what a whole reply has at its top.
            let wrapped = json::pick(data, ["response", "message"]);
            for object in wrapped.into_iter().flatten().chain([data]).filter(|_| has_members) {
                self.correct(json::pick(object, MEMBERS), &mut patches);
            }
            if let Some(prompt_data) = &mut self.prompt_data {
                prompt_data.merge(data, &mut patches);
            }
        }
        apply(&events, patches).into_bytes()
    }

    fn correct<'a>(
        &self,
        [usage, meta_info, kv, ec]: [Option<&'a [u8]>; 4],
        patches: &mut Patches<'a>,
    ) {
        static WARNING: Once = Once::new();
        let places = places_of_counts(usage, meta_info);
        if places[1..].iter().any(Option::is_some) {
            let counts = places.into_iter().zip(self.counts);
            patches.extend(counts.filter_map(|(old, new)| Some((old?, new?.to_string().into()))));
        }
        if kv.is_some() {
            WARNING.call_once(|| {
                tracing::warn!(
                    "a decode worker keeps finished requests' KV blocks for a reader that never comes, \
                     which fills its cache: turn bidirectional_kv_xfer off"
                );
            });
        }
        patches.extend([kv, ec].into_iter().flatten().map(|handoff| (handoff, b"null".into())));
    }
}

/// The text of each of [`CACHE_COUNTS`] that is there, even as null.
fn places_of_counts<'a>(
    usage: Option<&'a [u8]>,
    meta_info: Option<&'a [u8]>,
) -> [Option<&'a [u8]>; 6] {
    CACHE_COUNTS.map(|path| {
        let within = if path == ["cached_tokens"] { meta_info? } else { usage? };
        Some(&within[json::find(within, path)?])
    })
}

fn apply<'a>(json: &'a Bytes, mut patches: Patches<'a>) -> Pieces {
    if patches.is_empty() {
        return json.clone().into();
    }
    patches.sort_by_key(|(old, _)| old.as_ptr());
    json::patch(json, patches)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Route;

    #[test]
    fn anthropic_counts_come_from_prefill_inside_their_wrapper() {
        let request = ClientRequest::parse(Route::Messages, "{}".into()).unwrap();
        let reply = r#"{"usage":{"input_tokens":68,"cache_read_input_tokens":32}}"#;
        let mut correction = Correction::from_prefill(&request, &Reply::read(reply.into()));
        let event = |input, cached| {
            let usage = format!(r#"{{"input_tokens":{input},"cache_read_input_tokens":{cached}}}"#);
            format!("event: message_start\ndata: {{\"message\":{{\"usage\":{usage}}}}}\n\n")
        };
        let found = Events::inspect(event(0, 100).as_bytes());
        assert_eq!(correction.events(event(0, 100).into(), &found), event(68, 32));
    }
}

//! A request's prompt, as routing weighs and hashes it. It stays the client's own JSON.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{
    parts::{HOLDERS, visit_parts},
    route::Route,
};
use crate::json::{self, Object};

/// Prompts that differ in these members share no cache.
const SEEDS: [&str; 4] = ["model", "cache_salt", "lora_path", "extra_key"];
/// The members that an engine may make a prompt of, in the order in which chat templates put them.
const TEXT_MEMBERS: [&str; 31] = [
    "chat_template",
    "chat_template_kwargs",
    "tools",
    "functions",
    "system",
    "instructions",
    "instruction",
    "instruct",
    "query",
    "queries",
    "text_1",
    "data_1",
    "documents",
    "items",
    "text_2",
    "data_2",
    "previous_input_messages",
    "content_parts",
    "messages",
    "prompt",
    "suffix",
    "input",
    "inputs",
    "text",
    "texts",
    "input_ids",
    "token_ids",
    "response_format",
    "output_config",
    "tool_choice",
    "reasoning_effort",
];
/// These hold media, or embeddings in base64: one item, a list, or a list for each prompt.
const MEDIA_MEMBERS: [&str; 5] =
    ["image_data", "video_data", "audio_data", "images", "prompt_embeds"];
/// An engine's count depends on its model and on the resolution, and not on the file's size. Usual
/// models take from 256 to a few thousand tokens for an image.
const MEDIA_TOKENS: u64 = 1024;
/// More media than any model's context holds. It bounds the number of a prompt's pieces.
const MEDIA_MAX: usize = 4096;

/// Claude Code begins its system prompt with this line, which changes with each request. It must not
/// hide the prefix that follows it, so it becomes the last piece.
const BILLING_HEADER: &str = "x-anthropic-billing-header";
const BILLING_HEADER_WITHIN: usize = 256;

/// A piece of a prompt, and its tokens if they do not follow from its length.
pub type PromptPart<'a> = (&'a [u8], Option<u64>);

pub(super) fn seeds(body: &Object) -> impl Iterator<Item = &[u8]> {
    SEEDS.iter().filter_map(|name| body.get(name))
}

pub(super) fn parts(route: Route, body: &Object) -> Vec<PromptPart<'_>> {
    let mut parts = Vec::new();
    let mut headers = Vec::new();
    for (name, value) in body.members().filter(|(_, value)| *value != b"null") {
        if MEDIA_MEMBERS.contains(&name) {
            let items = json::each(value).flat_map(json::each).take(MEDIA_MAX).count();
            parts.push((value, Some(MEDIA_TOKENS * items as u64)));
        } else if name == "input_embeds" {
            // SGLang takes a list of numbers for each token.
            parts.push((value, Some(memchr::memchr_iter(b'[', value).count() as u64)));
        }
    }
    for (name, member) in TEXT_MEMBERS.into_iter().filter_map(|name| Some((name, body.get(name)?)))
    {
        let (header, mut rest) = member.split_at(end_of_billing_header(member).unwrap_or(0));
        headers.extend((!header.is_empty()).then_some((header, None)));
        if HOLDERS.contains(&name) && body.get_marked(name).is_some() {
            // The body has been checked, and what a fault would leave over counts as text.
            let _ = visit_parts(route, (name, member), |part| {
                if let Some((_, media)) = part.media().filter(|_| parts.len() < 2 * MEDIA_MAX)
                    && let Some(start) = media.as_ptr().addr().checked_sub(rest.as_ptr().addr())
                {
                    parts.extend([(&rest[..start], None), (media, Some(MEDIA_TOKENS))]);
                    rest = &rest[start + media.len()..];
                }
            });
        }
        parts.push((rest, None));
    }
    parts.extend(headers);
    parts
}

/// Where the header's line ends, if the member begins with one.
fn end_of_billing_header(member: &[u8]) -> Option<usize> {
    static HEADER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(BILLING_HEADER));
    let start = HEADER.find(&member[..member.len().min(BILLING_HEADER_WITHIN)])?;
    // The string's closing quote ends the line, or else the backslash of `\n`.
    Some(start + memchr::memchr2(b'"', b'\\', &member[start..])?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The text's bytes, and the tokens of each piece that is no text.
    fn weigh(body: &Value) -> (usize, Vec<u64>) {
        let body = Object::parse(body.to_string().into()).unwrap();
        let parts = parts(Route::Chat, &body);
        let text = parts.iter().filter(|(_, tokens)| tokens.is_none()).map(|(text, _)| text.len());
        (text.sum(), parts.iter().filter_map(|&(_, tokens)| tokens).collect())
    }

    #[test]
    fn tools_come_first_and_the_salt_sets_a_prompt_apart() {
        let body = r#"{"messages":[1],"cache_salt":"s","tools":[2],"model":"m","n":3}"#;
        let body = Object::parse(body.into()).unwrap();
        assert_eq!(parts(Route::Chat, &body), [(&b"[2]"[..], None), (b"[1]", None)]);
        assert_eq!(Vec::from_iter(seeds(&body)), [b"\"m\"", b"\"s\""]);
    }

    #[test]
    fn an_image_weighs_the_same_in_every_form() {
        let data = "A".repeat(100_000);
        let text = json!({"type": "text", "text": r#"about {"type": "image"}"#});
        let anthropic = json!({"source": {"type": "base64", "data": data}, "type": "image"});
        for body in [
            json!({"messages": [{"content": [text, {"type": "image_url", "image_url": {"url": data}}]}]}),
            json!({"messages": [{"content": [{"type": "image_url", "image_url": {"url": "http://x/y"}}]}]}),
            json!({"messages": [{"content": [{"type": "tool_result", "content": [anthropic]}]}]}),
            json!({"input": [{"content": [{"type": "input_image", "image_url": data}, text]}]}),
            json!({"messages": [{"content": [{"image_url": data}]}]}),
            json!({"content_parts": [{"type": "image_url", "url": data}]}),
            json!({"text": "what is it?", "image_data": data}),
        ] {
            let (text_bytes, media) = weigh(&body);
            assert!(text_bytes < 150 && media == [MEDIA_TOKENS], "{text_bytes} {media:?}");
        }
        assert!(weigh(&json!({"messages": [{"content": [text]}]})).1.is_empty());
    }
}

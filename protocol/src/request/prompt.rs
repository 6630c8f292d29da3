//! A request's prompt, as routing weighs and hashes it. It stays the client's own JSON.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::json::{self, Object};

/// Prompts that differ in these members share no cache.
const SEEDS: [&str; 4] = ["model", "cache_salt", "lora_path", "extra_key"];
/// The members that make up a prompt, in the order in which chat templates put them.
const TEXT_MEMBERS: [&str; 9] = [
    "tools",
    "system",
    "instructions",
    "messages",
    "prompt",
    "input",
    "text",
    "input_ids",
    "token_ids",
];
/// On SGLang's `/generate`, media stand beside the text.
const MEDIA_MEMBERS: [&str; 3] = ["image_data", "video_data", "audio_data"];
/// The `type` of a content part that is no text, in OpenAI's, Anthropic's and vLLM's words.
const MEDIA_TYPES: [&str; 11] = [
    "image_url",
    "image",
    "input_image",
    "image_embeds",
    "video_url",
    "audio_url",
    "input_audio",
    "audio_embeds",
    "document",
    "file",
    "input_file",
];
/// An engine's count depends on its model and on the resolution, and not on the file's size. Usual
/// models take from 256 to a few thousand tokens for an image.
const MEDIA_TOKENS: u64 = 1024;
/// A message holds parts, and a part may be a tool's result that holds parts.
const CONTENT_DEPTH_MAX: usize = 3;

/// Claude Code begins its system prompt with this line, which changes with each request. vLLM drops it.
const BILLING_HEADER: &str = "x-anthropic-billing-header";
const BILLING_HEADER_WITHIN: usize = 256;

/// A piece of a prompt, and its tokens if they do not follow from its length.
pub type PromptPart<'a> = (&'a [u8], Option<u64>);

pub(super) fn seeds(body: &Object) -> impl Iterator<Item = &[u8]> {
    SEEDS.iter().filter_map(|name| body.get(name))
}

pub(super) fn parts(body: &Object) -> Vec<PromptPart<'_>> {
    let mut parts = Vec::new();
    for media in MEDIA_MEMBERS.iter().filter_map(|name| body.get(name)) {
        let count = json::items(media).map_or(1, |items| items.len());
        parts.push((media, Some(MEDIA_TOKENS * count as u64)));
    }
    for member in TEXT_MEMBERS.iter().filter_map(|name| body.get(name)) {
        let mut media = Vec::new();
        if may_hold_media(member) {
            find_media(member, CONTENT_DEPTH_MAX, &mut media);
        }
        let mut rest = after_billing_header(member);
        for part in media {
            let Some(start) = part.as_ptr().addr().checked_sub(rest.as_ptr().addr()) else {
                continue;
            };
            parts.extend([(&rest[..start], None), (part, Some(MEDIA_TOKENS))]);
            rest = &rest[start + part.len()..];
        }
        parts.push((rest, None));
    }
    parts
}

/// All that follows the header's line, if the member begins with one.
fn after_billing_header(member: &[u8]) -> &[u8] {
    static HEADER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(BILLING_HEADER));
    let Some(start) = HEADER.find(&member[..member.len().min(BILLING_HEADER_WITHIN)]) else {
        return member;
    };
    let line = &member[start..];
    // The string's closing quote ends the line, or else the backslash of `\n`.
    &line[memchr::memchr2(b'"', b'\\', line).unwrap_or(0)..]
}

/// One quick search, so that a prompt of plain text is not parsed again.
fn may_hold_media(member: &[u8]) -> bool {
    static TYPE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""type""#));
    TYPE.find_iter(member).any(|start| {
        let after_key = member[start + TYPE.needle().len()..].trim_ascii_start();
        after_key.strip_prefix(b":").is_some_and(|value| is_media_type(value.trim_ascii_start()))
    })
}

fn is_media_type(json: &[u8]) -> bool {
    let is_value = |kind: &&str| {
        let rest = json.strip_prefix(b"\"").and_then(|text| text.strip_prefix(kind.as_bytes()));
        rest.is_some_and(|rest| rest.starts_with(b"\""))
    };
    MEDIA_TYPES.iter().any(is_value)
}

fn find_media<'a>(list: &'a [u8], depth: usize, found: &mut Vec<&'a [u8]>) {
    for item in json::items(list).into_iter().flatten() {
        if json::get(item, &["type"]).is_some_and(is_media_type) {
            found.push(item);
        } else if depth > 1
            && let Some(inner) =
                ["content", "output"].iter().find_map(|name| json::get(item, &[name]))
        {
            find_media(inner, depth - 1, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The text's bytes, and the tokens of each piece that is no text.
    fn weigh(body: &Value) -> (usize, Vec<u64>) {
        let body = Object::parse(body.to_string().into()).unwrap();
        let parts = parts(&body);
        let text = parts.iter().filter(|(_, tokens)| tokens.is_none()).map(|(text, _)| text.len());
        (text.sum(), parts.iter().filter_map(|&(_, tokens)| tokens).collect())
    }

    #[test]
    fn tools_come_first_and_the_salt_sets_a_prompt_apart() {
        let body = r#"{"messages":[1],"cache_salt":"s","tools":[2],"model":"m","n":3}"#;
        let body = Object::parse(body.into()).unwrap();
        assert_eq!(parts(&body), [(&b"[2]"[..], None), (b"[1]", None)]);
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
            json!({"text": "what is it?", "image_data": data}),
        ] {
            let (text_bytes, media) = weigh(&body);
            assert!(text_bytes < 100 && media == [MEDIA_TOKENS], "{text_bytes} {media:?}");
        }
        assert!(weigh(&json!({"messages": [{"content": [text]}]})).1.is_empty());
    }
}

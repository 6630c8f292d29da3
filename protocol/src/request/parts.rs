//! Finds the content parts of a request: its images, sounds and videos, and their ids.

use super::route::Route;
use crate::json::{self, Scanned, Scanner};

/// The members in which engines look for content parts: those of chats, responses, tokens and scores.
pub(super) const HOLDERS: [&str; 12] = [
    "messages",
    "input",
    "inputs",
    "content_parts",
    "query",
    "queries",
    "documents",
    "items",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
];
/// A batch holds chats, a chat holds messages, and a message may hold a tool's result that has parts.
const DEPTH_MAX: usize = 8;
/// The members that hold a part's media, and the `type`s under which engines read each. vLLM reads
/// those that are named after their type even from a part that has none.
const MEDIA: [(&str, &[&str]); 12] = [
    ("image_url", &["image_url", "input_image"]),
    ("image_embeds", &["image_embeds"]),
    ("audio_embeds", &["audio_embeds"]),
    ("video_embeds", &["video_embeds"]),
    ("audio_url", &["audio_url"]),
    ("input_audio", &["input_audio"]),
    ("video_url", &["video_url"]),
    ("file", &["file"]),
    ("file_data", &["input_file"]),
    ("source", &["image", "document"]),
    ("data", &["prompt_embeds"]),
    ("url", &["image_url", "audio_url", "video_url"]),
];

#[derive(Default)]
pub(super) struct Part<'a> {
    pub(super) text: &'a [u8],
    /// Even if it is null.
    pub(super) uuid: Option<&'a [u8]>,
    pub(super) repeats_uuid: bool,
    kind: Option<&'a [u8]>,
    media: [Option<&'a [u8]>; MEDIA.len()],
}

impl<'a> Part<'a> {
    /// The name and the value of the member that an engine takes for media. All else may be text.
    pub(super) fn media(&self) -> Option<(&'static str, &'a [u8])> {
        let kind = self.kind.and_then(json::string);
        MEDIA.iter().zip(self.media).find_map(|(&(name, kinds), value)| {
            let value = value?;
            // With an id, vLLM goes by the members and not by the type.
            let is_untyped = kind.is_none() || self.uuid.is_some_and(|uuid| uuid != b"null");
            let has_kind = kind.as_deref().is_some_and(|kind| kinds.contains(&kind));
            (has_kind || (is_untyped && kinds[0] == name)).then_some((name, value))
        })
    }

    /// Whether an id could make vLLM read other media than it does without one.
    pub(super) fn has_several_media(&self) -> bool {
        self.media.iter().flatten().count() > 1
    }
}

/// Whether an object with this key may be a part that has media or an id.
pub(super) fn is_sign_of_part(key: &[u8]) -> bool {
    key == b"uuid" || MEDIA.iter().any(|(name, _)| name.as_bytes() == key)
}

/// Shows `visit` each part in the member `holder`, in one pass. A part comes after those inside it.
pub(super) fn visit_parts<'a>(
    route: Route,
    (holder, json): (&str, &'a [u8]),
    mut visit: impl FnMut(&Part<'a>),
) -> Scanned {
    // SGLang's rerank takes bare lists of parts.
    let has_parts = holder == "content_parts"
        || (route == Route::Pooling && matches!(holder, "query" | "documents"));
    walk(&mut Scanner::new(json), has_parts, 0, &mut visit)
}

fn walk<'a>(
    scanner: &mut Scanner<'a>,
    is_part: bool,
    depth: usize,
    visit: &mut impl FnMut(&Part<'a>),
) -> Scanned {
    // Checking is the faster way over a long string.
    let pass = |scanner: &mut Scanner<'a>| scanner.check(depth, &mut |_| {});
    match scanner.peek().filter(|_| depth < DEPTH_MAX) {
        Some(b'[') => scanner.list(|scanner| walk(scanner, is_part, depth + 1, visit)),
        Some(b'{') => {
            let mut part = Part::default();
            let mut read = |scanner: &mut Scanner<'a>, key: &[u8]| {
                if matches!(key, b"content" | b"output" | b"content_parts") {
                    return walk(scanner, true, depth + 1, visit);
                }
                let value = scanner.text_of(pass)?;
                match (key, MEDIA.iter().position(|(name, _)| name.as_bytes() == key)) {
                    (b"type", _) => part.kind = Some(value),
                    (b"uuid", _) => part.repeats_uuid |= part.uuid.replace(value).is_some(),
                    (_, Some(index)) => part.media[index] = Some(value),
                    _ => {}
                }
                Ok(())
            };
            part.text = scanner
                .text_of(|scanner| scanner.object(|scanner, key| read(scanner, &key.name)))?;
            if is_part {
                visit(&part);
            }
            Ok(())
        }
        _ => pass(scanner),
    }
}

//! The parts of a stream's event that resuming needs, in OpenAI's shapes and in that of SGLang's `/generate`.

use std::borrow::Cow;

use kvgate_protocol::json::{self, Edit, Object};
use serde_json::Value;

use super::obstacle::Obstacle;

pub(super) struct Event<'a> {
    pub(super) text: Cow<'a, str>,
    pub(super) ids: Option<&'a [u8]>,
    pub(super) prompt_ids: Option<&'a [u8]>,
    /// Only `/generate` has it, and its clients get the ids without asking.
    pub(super) meta_info: Option<MetaInfo>,
    /// Whether a parser has found reasoning or a tool call.
    pub(super) is_parsed: bool,
    pub(super) is_last_token: bool,
    pub(super) is_final_usage: bool,
}

pub(super) struct MetaInfo {
    pub(super) prompt_tokens: usize,
    pub(super) completion_tokens: usize,
}

impl<'a> Event<'a> {
    pub(super) fn parse(data: &'a [u8]) -> Option<Self> {
        let [choices, prompt_ids, usage, text, output_ids, meta_info] = json::pick(
            data,
            ["choices", "prompt_token_ids", "usage", "text", "output_ids", "meta_info"],
        );
        let choice = choices.and_then(|choices| json::items(choices)?.next());
        let [own_text, delta, ids, own_prompt_ids, finish] = json::pick(
            choice.unwrap_or_default(),
            ["text", "delta", "token_ids", "prompt_token_ids", "finish_reason"],
        );
        let [content, parsed @ ..] = json::pick(
            delta.unwrap_or_default(),
            ["content", "reasoning", "reasoning_content", "tool_calls"],
        );
        let [prompt_tokens, completion_tokens, meta_finish] = json::pick(
            meta_info.unwrap_or_default(),
            ["prompt_tokens", "completion_tokens", "finish_reason"],
        );
        data.starts_with(b"{").then_some(Self {
            text: json::string(own_text.or(content).or(text).unwrap_or(b"\"\""))?,
            ids: if choice.is_some() { ids } else { output_ids },
            // Chat has these beside its choices, and completions inside them.
            prompt_ids: prompt_ids.or(own_prompt_ids),
            meta_info: match meta_info {
                Some(_) => Some(MetaInfo {
                    prompt_tokens: json::number(prompt_tokens?)?,
                    completion_tokens: json::number(completion_tokens?)?,
                }),
                None => None,
            },
            is_parsed: !parsed.into_iter().flatten().all(json::is_blank),
            is_last_token: finish.or(meta_finish).is_some(),
            is_final_usage: choice.is_none() && usage.is_some(),
        })
    }

    /// The event's text with `null` in place of its token ids, if it has any.
    pub(super) fn without_ids(&self, data: &[u8]) -> Option<Vec<u8>> {
        let mut lists = [self.ids.filter(|_| self.meta_info.is_none()), self.prompt_ids];
        lists.sort_by_key(|list| list.map(<[u8]>::as_ptr));
        let mut out = Vec::new();
        let mut copied = 0;
        for list in lists.into_iter().flatten() {
            let start = list.as_ptr().addr() - data.as_ptr().addr();
            out.extend_from_slice(&data[copied..start]);
            out.extend_from_slice(b"null");
            copied = start + list.len();
        }
        (copied > 0).then(|| [&out, &data[copied..]].concat())
    }
}

/// Makes the events of a continuation look like the rest of the first stream.
pub(super) struct Splice {
    pub(super) prompt_tokens: usize,
    /// The tokens of the answer that the continuation's prompt holds.
    pub(super) generated: usize,
    /// That prompt, until the engine has shown that it has taken it.
    pub(super) unconfirmed_prompt: Option<Vec<u32>>,
    /// What goes before the next event's text.
    pub(super) text_before: String,
    /// If each event repeats the whole answer: the ids that go before its own.
    pub(super) ids_before: Option<Vec<u32>>,
}

impl Splice {
    /// `identity` has the first stream's `id` and `created`.
    pub(super) fn apply(
        &mut self,
        data: &[u8],
        identity: &Value,
    ) -> Result<Option<Vec<u8>>, Obstacle> {
        if json::pick(data, ["choices", "meta_info"]) == [None, None] {
            return Ok(None);
        }
        let prompts: [&[_]; 2] = [&["prompt_token_ids"], &["choices", "0", "prompt_token_ids"]];
        // An engine that ignored our ids would answer the stand-in messages, and with status 200.
        if let Some(expected) = self.unconfirmed_prompt.take() {
            let shown = prompts.iter().find_map(|path| json::items(json::get(data, path)?));
            let count = json::get(data, &["meta_info", "prompt_tokens"]).and_then(json::number);
            let is_shown = shown
                .is_some_and(|ids| ids.map(json::number).eq(expected.iter().copied().map(Some)));
            if !is_shown && count != Some(expected.len()) {
                return Err(Obstacle::NoTokenIds);
            }
        }
        let mut event = data.to_vec();
        prompts.iter().for_each(|path| json::replace(&mut event, path, b"null"));
        for path in [&["id"][..], &["meta_info", "id"], &["created"]] {
            json::replace(&mut event, path, identity[path[path.len() - 1]].to_string().as_bytes());
        }
        self.join_answer(&mut event);
        self.correct_counts(&mut event);
        Ok(Some(event))
    }

    fn join_answer(&mut self, event: &mut Vec<u8>) {
        change(event, &["choices", "0", "delta"], |delta| {
            let delta = Object::parse(delta.to_vec().into()).ok()?;
            Some(delta.splice(&[Edit::Remove("role")]).into_bytes())
        });
        for path in
            [&["text"][..], &["choices", "0", "text"], &["choices", "0", "delta", "content"]]
        {
            change(event, path, |text| {
                let joined = json::quoted(&[&*self.text_before, &json::string(text)?].concat());
                if self.ids_before.is_none() {
                    self.text_before.clear();
                }
                Some(joined)
            });
        }
        change(event, &["output_ids"], |own| {
            let before = serde_json::to_vec(self.ids_before.as_ref()?).ok()?;
            Some(json::list(json::items(&before)?.chain(json::items(own)?)))
        });
    }

    fn correct_counts(&self, event: &mut Vec<u8>) {
        let (prompt, generated) = (self.prompt_tokens as u64, self.generated as u64);
        let mut correct = |path: &[&str], correct: &dyn Fn(u64) -> u64| {
            change(event, path, |count| Some(correct(json::number(count)?).to_string()));
        };
        for counts in ["usage", "meta_info"] {
            correct(&[counts, "prompt_tokens"], &|_| prompt);
            correct(&[counts, "completion_tokens"], &|count| count.saturating_add(generated));
        }
        correct(&["meta_info", "finish_reason", "length"], &|count| {
            count.saturating_add(generated)
        });
        correct(&["meta_info", "cached_tokens"], &|count| count.min(prompt));
        correct(&["usage", "prompt_tokens_details", "cached_tokens"], &|count| count.min(prompt));
    }
}

/// Replaces the value at `path`, if there is one and `new` gives another.
fn change<T: AsRef<[u8]>>(json: &mut Vec<u8>, path: &[&str], new: impl FnOnce(&[u8]) -> Option<T>) {
    if let Some(value) = json::get(json, path).and_then(new) {
        json::replace(json, path, value.as_ref());
    }
}

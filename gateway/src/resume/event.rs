//! The parts of a stream's event that resuming needs, in OpenAI's shapes and in that of SGLang's `/generate`.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};

use super::obstacle::Obstacle;

#[derive(Deserialize)]
pub(super) struct Event<'a> {
    #[serde(borrow, default)]
    choices: Vec<Choice<'a>>,
    /// Chat has these beside its choices, and completions inside them.
    #[serde(borrow)]
    prompt_token_ids: Option<&'a RawValue>,
    usage: Option<IgnoredAny>,
    text: Option<String>,
    #[serde(borrow)]
    output_ids: Option<&'a RawValue>,
    pub(super) meta_info: Option<MetaInfo>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    text: Option<String>,
    delta: Option<Delta>,
    #[serde(borrow)]
    token_ids: Option<&'a RawValue>,
    #[serde(borrow)]
    prompt_token_ids: Option<&'a RawValue>,
    finish_reason: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
pub(super) struct MetaInfo {
    pub(super) prompt_tokens: usize,
    pub(super) completion_tokens: usize,
    finish_reason: Option<IgnoredAny>,
}

impl<'a> Event<'a> {
    pub(super) fn text(&self) -> &str {
        let choice = self.choices.first();
        let of_choice = choice.and_then(|choice| {
            choice.text.as_ref().or_else(|| choice.delta.as_ref()?.content.as_ref())
        });
        of_choice.or(self.text.as_ref()).map_or("", String::as_str)
    }

    pub(super) fn ids(&self) -> Option<&'a RawValue> {
        self.choices.first().map_or(self.output_ids, |choice| choice.token_ids)
    }

    pub(super) fn prompt_ids(&self) -> Option<&'a RawValue> {
        self.prompt_token_ids.or_else(|| self.choices.first()?.prompt_token_ids)
    }

    pub(super) fn is_parsed(&self) -> bool {
        let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        self.choices.first().and_then(|choice| choice.delta.as_ref()).is_some_and(|delta| {
            has_text(&delta.reasoning)
                || has_text(&delta.reasoning_content)
                || delta.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty())
        })
    }

    pub(super) fn is_last_token(&self) -> bool {
        self.choices.first().is_some_and(|choice| choice.finish_reason.is_some())
            || self.meta_info.as_ref().is_some_and(|meta| meta.finish_reason.is_some())
    }

    pub(super) fn is_final_usage(&self) -> bool {
        self.choices.is_empty() && self.usage.is_some()
    }

    /// The event's text with `null` in place of its token ids, if it has any.
    pub(super) fn without_ids(&self, data: &[u8]) -> Option<Vec<u8>> {
        let mut lists = [self.ids().filter(|_| self.output_ids.is_none()), self.prompt_ids()];
        lists.sort_by_key(|list| list.map(|list| list.get().as_ptr()));
        let mut out = Vec::new();
        let mut copied = 0;
        for list in lists.into_iter().flatten().map(RawValue::get) {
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
        let Ok(mut event) = serde_json::from_slice::<Value>(data) else { return Ok(None) };
        if event.get("choices").is_none() && event.get("meta_info").is_none() {
            return Ok(None);
        }
        let prompts = ["/prompt_token_ids", "/choices/0/prompt_token_ids"];
        let prompts = prompts.map(|path| event.pointer_mut(path).map(Value::take));
        // An engine that ignored our ids would answer the stand-in messages, and with status 200.
        if let Some(expected) = self.unconfirmed_prompt.take()
            && !prompts.contains(&Some(json!(expected)))
            && event["meta_info"]["prompt_tokens"] != expected.len()
        {
            return Err(Obstacle::NoTokenIds);
        }
        for (path, name) in [("/id", "id"), ("/meta_info/id", "id"), ("/created", "created")] {
            event.pointer_mut(path).into_iter().for_each(|value| value.clone_from(&identity[name]));
        }
        self.join_answer(&mut event);
        ["usage", "meta_info"].into_iter().for_each(|name| {
            event.get_mut(name).into_iter().for_each(|counts| self.correct(counts))
        });
        Ok(Some(event.to_string().into_bytes()))
    }

    fn join_answer(&mut self, event: &mut Value) {
        if let Some(Value::Object(delta)) = event.pointer_mut("/choices/0/delta") {
            delta.remove("role");
        }
        let paths = ["/text", "/choices/0/text", "/choices/0/delta/content"];
        let path = paths.into_iter().find(|path| event.pointer(path).is_some_and(Value::is_string));
        if let Some(Value::String(text)) = path.and_then(|path| event.pointer_mut(path)) {
            text.insert_str(0, &self.text_before);
            if self.ids_before.is_none() {
                self.text_before.clear();
            }
        }
        if let (Some(before), Some(Value::Array(ids))) =
            (&self.ids_before, event.get_mut("output_ids"))
        {
            ids.splice(..0, before.iter().map(|&id| json!(id)));
        }
    }

    fn correct(&self, counts: &mut Value) {
        let prompt = self.prompt_tokens as u64;
        let mut change = |path, change: &dyn Fn(u64) -> u64| {
            if let Some(value) = counts.pointer_mut(path)
                && let Some(count) = value.as_u64()
            {
                *value = change(count).into();
            }
        };
        change("/prompt_tokens", &|_| prompt);
        for path in ["/completion_tokens", "/finish_reason/length"] {
            change(path, &|count| count.saturating_add(self.generated as u64));
        }
        for path in ["/cached_tokens", "/prompt_tokens_details/cached_tokens"] {
            change(path, &|count| count.min(prompt));
        }
    }
}

//! What an engine returns about each token of the prompt: log probabilities and routed experts.
//! Decode never computes the prompt, so its reply has gaps or zeros there, and prefill's has the data.

use std::{collections::HashSet, sync::LazyLock};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use memchr::memmem::Finder;

use crate::{
    ClientRequest,
    json::{self, Edit, Object},
};

const EXPERTS: &str = "routed_experts";
/// The lists in a completion's `logprobs`, each with an entry for every token.
const LOGPROB_LISTS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

pub(super) struct PromptData {
    /// Prefill's whole reply, or for a batch on `/generate` each prompt's.
    replies: Vec<Bytes>,
    /// With `echo`, the choices whose prompt has been added. A stream has it in one chunk only.
    echoed: Option<HashSet<usize>>,
}

impl PromptData {
    /// `None` if prefill's reply has no such data.
    pub(super) fn of(request: &ClientRequest, reply: &Bytes) -> Option<Self> {
        static KEYS: LazyLock<[Finder<'_>; 2]> = LazyLock::new(|| {
            [r#""input_token_logprobs""#, r#""routed_experts":""#].map(Finder::new)
        });
        let echoes = request.echoes_logprobs();
        if !echoes && KEYS.iter().all(|key| key.find(reply).is_none()) {
            return None;
        }
        let replies = match json::items(reply) {
            Some(items) => items.into_iter().map(|item| reply.slice_ref(item)).collect(),
            None => vec![reply.clone()],
        };
        Some(Self { replies, echoed: echoes.then(HashSet::new) })
    }

    /// Decode's whole reply, or one of its events, with the prompt's data.
    pub(super) fn merge(&mut self, decode: &[u8]) -> Option<Vec<u8>> {
        let Some(items) = json::items(decode) else {
            return self.merge_one(index_of(decode), decode);
        };
        let merged = items.into_iter().enumerate();
        let merged =
            merged.map(|(index, item)| self.merge_one(index, item).unwrap_or_else(|| item.into()));
        Some(json::list(merged))
    }

    fn merge_one(&mut self, index: usize, decode: &[u8]) -> Option<Vec<u8>> {
        let prefill = self.replies.get(index)?.clone();
        let mut out = decode.to_vec();
        merge_meta_info(&prefill, &mut out);
        merge_experts(&prefill, &mut out, &["sglext", EXPERTS]);
        let choices_of = |reply| json::items(json::get(reply, &["choices"])?);
        let (Some(prefill_choices), Some(choices)) = (choices_of(&prefill), choices_of(decode))
        else {
            return Some(out);
        };
        // Prefill generates one token for each choice, or none if `max_tokens` is 0.
        let generated =
            usize::from(json::get(&prefill, &["usage", "completion_tokens"]) != Some(b"0"));
        let merged = choices.into_iter().map(|choice| {
            let index = index_of(choice);
            let mut choice = choice.to_vec();
            if let Some(prefill) = prefill_choices.iter().find(|other| index_of(other) == index) {
                merge_meta_info(prefill, &mut choice);
                merge_experts(prefill, &mut choice, &[EXPERTS]);
                let has_logprobs = json::get(&choice, &["logprobs"]).is_some();
                if has_logprobs && self.echoed.as_mut().is_some_and(|echoed| echoed.insert(index)) {
                    prepend_echo(prefill, generated, &mut choice);
                }
            }
            choice
        });
        json::replace(&mut out, &["choices"], &json::list(merged));
        Some(out)
    }
}

fn index_of(object: &[u8]) -> usize {
    json::get(object, &["index"]).and_then(|index| serde_json::from_slice(index).ok()).unwrap_or(0)
}

/// SGLang names every member of `meta_info` that is about the prompt `input_…`.
fn merge_meta_info(prefill: &[u8], decode: &mut Vec<u8>) -> Option<()> {
    merge_experts(prefill, decode, &["meta_info", EXPERTS]);
    let parse =
        |reply| Object::parse(Bytes::copy_from_slice(json::get(reply, &["meta_info"])?)).ok();
    let prefill_meta = parse(prefill)?;
    let decode_meta = parse(decode).filter(|meta| meta.has("input_token_logprobs"))?;
    let members = prefill_meta.members().filter(|(name, _)| name.starts_with("input_"));
    let edits = members.map(|(name, value)| {
        let lists = json::items(value).zip(decode_meta.get(name).and_then(json::items));
        let merged = lists.map(|(first, rest)| json::list(first.into_iter().chain(rest)));
        Edit::Set(name, merged.unwrap_or_else(|| value.into()).into())
    });
    let first_entries = prefill_meta.members().filter_map(|(name, value)| {
        Some(Edit::Set(name, with_first_entry(name, value, &decode_meta)?.into()))
    });
    let merged = decode_meta.splice(&Vec::from_iter(edits.chain(first_entries))).into_bytes();
    json::replace(decode, &["meta_info"], &merged);
    Some(())
}

/// Prefill generates the first token, and passes only part of what it knows about it on to decode,
/// whose list then begins with `null`.
fn with_first_entry(name: &str, prefill_list: &[u8], decode_meta: &Object) -> Option<Vec<u8>> {
    let mut entries = json::items(decode_meta.get(name).filter(|_| name.starts_with("output_"))?)?;
    let first = entries.first_mut().filter(|first| **first == b"null")?;
    *first = json::items(prefill_list)?.first()?;
    Some(json::list(entries))
}

/// The value is an array in base64, with a row for each token. Prefill's rows replace decode's first
/// ones. SGLang sends the bare rows, and vLLM a `.npy` file.
fn merge_experts(prefill: &[u8], decode: &mut Vec<u8>, path: &[&str]) -> Option<()> {
    let bytes_of = |reply| {
        BASE64_STANDARD.decode(serde_json::from_slice::<String>(json::get(reply, path)?).ok()?).ok()
    };
    let prefill_bytes = bytes_of(prefill)?;
    let mut merged = bytes_of(decode)?;
    let rows = prefill_bytes.get(npy_header_len(&prefill_bytes)..)?;
    let start = npy_header_len(&merged).min(merged.len());
    let end = merged.len().min(start + rows.len());
    merged.splice(start..end, rows.iter().copied());
    json::replace(decode, path, format!("\"{}\"", BASE64_STANDARD.encode(merged)).as_bytes());
    Some(())
}

/// 0 for anything but version 1 of the format, which numpy writes for every plain array.
fn npy_header_len(bytes: &[u8]) -> usize {
    match bytes.strip_prefix(b"\x93NUMPY\x01\x00") {
        Some(&[low, high, ..]) => 10 + usize::from(u16::from_le_bytes([low, high])),
        _ => 0,
    }
}

fn prepend_echo(prefill: &[u8], generated: usize, decode: &mut Vec<u8>) {
    for name in LOGPROB_LISTS {
        let path = ["logprobs", name];
        let list_of = |choice| json::items(json::get(choice, &path)?);
        let (Some(mut prompt), Some(output)) = (list_of(prefill), list_of(decode)) else {
            continue;
        };
        prompt.truncate(prompt.len().saturating_sub(generated));
        let merged = json::list(prompt.into_iter().chain(output));
        json::replace(decode, &path, &merged);
    }
}

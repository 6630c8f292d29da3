//! What an engine returns about each token of the prompt: log probabilities and routed experts.
//! Decode never computes the prompt, so its reply has gaps or zeros there, and prefill's has the data.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use memchr::memmem::Finder;

use crate::{ClientRequest, json};

/// SGLang has a few dozen.
const META_MEMBERS_MAX: usize = 1024;
const EXPERTS: &str = "routed_experts";
/// The lists in a completion's `logprobs`, each with an entry for every token.
const LOGPROB_LISTS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

/// Slices of a reply, each with the text that takes its place.
pub(super) type Patches<'a> = Vec<(&'a [u8], Vec<u8>)>;

pub(super) struct PromptData {
    /// Prefill's outputs by their index: its choices, or on `/generate` its reply to each prompt.
    outputs: HashMap<usize, Bytes>,
    /// SGLang's own member of a reply in OpenAI's shape.
    extension: Option<Bytes>,
    /// Prefill generates one token for each choice, or none if `max_tokens` is 0.
    generated: usize,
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
        let [choices, extension, usage] = json::pick(reply, ["choices", "sglext", "usage"]);
        let outputs = outputs(choices.unwrap_or(reply));
        let generated = usage.and_then(|usage| json::get(usage, &["completion_tokens"]));
        Some(Self {
            outputs: outputs.map(|(index, output)| (index, reply.slice_ref(output))).collect(),
            extension: extension.map(|extension| reply.slice_ref(extension)),
            generated: usize::from(generated != Some(b"0")),
            echoed: echoes.then(HashSet::new),
        })
    }

    /// Adds the patches that give decode's whole reply, or one of its events, the prompt's data.
    pub(super) fn merge<'a>(&mut self, decode: &'a [u8], patches: &mut Patches<'a>) {
        let [choices, extension] = json::pick(decode, ["choices", "sglext"]);
        patches.extend(self.extension.as_deref().zip(extension).and_then(merged_experts));
        for (index, output) in outputs(choices.unwrap_or(decode)) {
            let Some(prefill) = self.outputs.get(&index) else { continue };
            patches.extend(merged_experts((prefill, output)));
            let [prefill_meta, prefill_logprobs] = json::pick(prefill, ["meta_info", "logprobs"]);
            let [meta, logprobs] = json::pick(output, ["meta_info", "logprobs"]);
            if let Some((prefill, decode)) = prefill_meta.zip(meta) {
                patches.extend(merged_experts((prefill, decode)));
                merge_meta_info(prefill, decode, patches);
            }
            if let Some((prefill, decode)) = prefill_logprobs.zip(logprobs)
                && self.echoed.as_mut().is_some_and(|echoed| echoed.insert(index))
            {
                let lists = json::pick(prefill, LOGPROB_LISTS)
                    .into_iter()
                    .zip(json::pick(decode, LOGPROB_LISTS));
                patches.extend(
                    lists.filter_map(|(prompt, output)| joined(prompt?, self.generated, output?)),
                );
            }
        }
    }
}

/// Each output of a list, or a lone one, with its `index` or else its position.
fn outputs(json: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let index = |output| json::number(json::get(output, &["index"])?);
    json::each(json)
        .enumerate()
        .map(move |(position, output)| (index(output).unwrap_or(position), output))
}

/// The patch that puts prefill's list, without its last `dropped` items, before decode's.
fn joined<'a>(prefill: &[u8], dropped: usize, decode: &'a [u8]) -> Option<(&'a [u8], Vec<u8>)> {
    let kept = json::items(prefill)?.count().saturating_sub(dropped);
    Some((decode, json::list(json::items(prefill)?.take(kept).chain(json::items(decode)?))))
}

/// SGLang names every member of `meta_info` that is about the prompt `input_…`.
fn merge_meta_info<'a>(prefill: &[u8], decode: &'a [u8], patches: &mut Patches<'a>) {
    let decode_members: HashMap<_, _> = json::members(decode).take(META_MEMBERS_MAX).collect();
    if !decode_members.contains_key(&b"input_token_logprobs"[..]) {
        return;
    }
    let prefill_members: HashMap<_, _> = json::members(prefill).take(META_MEMBERS_MAX).collect();
    for (name, value) in prefill_members {
        match (name.starts_with(b"input_"), decode_members.get(&*name)) {
            (true, Some(&own)) => {
                patches.push(joined(value, 0, own).unwrap_or((own, value.into())))
            }
            (true, None) => {
                let member = [b",", &*json::quoted(&String::from_utf8_lossy(&name)), b":", value];
                patches.push((&decode[decode.len() - 1..][..0], member.concat()));
            }
            // Prefill generates the first token, and passes only part of what it knows about it on
            // to decode, whose list then begins with `null`.
            (false, Some(&own)) if name.starts_with(b"output_") => {
                let gap = json::items(own)
                    .and_then(|mut items| items.next())
                    .filter(|first| *first == b"null");
                patches.extend(gap.zip(json::get(value, &["0"]).map(Vec::from)));
            }
            (false, _) => {}
        }
    }
}

/// `routed_experts` is an array in base64, with a row for each token. Prefill's rows replace decode's first
/// ones. SGLang sends the bare rows, and vLLM a `.npy` file.
fn merged_experts<'a>((prefill, decode): (&[u8], &'a [u8])) -> Option<(&'a [u8], Vec<u8>)> {
    let bytes_of = |text| BASE64_STANDARD.decode(&*json::string(text)?).ok();
    let own = json::get(decode, &[EXPERTS])?;
    let prefill_bytes = bytes_of(json::get(prefill, &[EXPERTS])?)?;
    let mut merged = bytes_of(own)?;
    let rows = prefill_bytes.get(npy_header_len(&prefill_bytes)..)?;
    let start = npy_header_len(&merged).min(merged.len());
    let end = merged.len().min(start + rows.len());
    merged.splice(start..end, rows.iter().copied());
    Some((own, format!("\"{}\"", BASE64_STANDARD.encode(merged)).into()))
}

/// 0 for anything but version 1 of the format, which numpy writes for every plain array.
fn npy_header_len(bytes: &[u8]) -> usize {
    match bytes.strip_prefix(b"\x93NUMPY\x01\x00") {
        Some(&[low, high, ..]) => 10 + usize::from(u16::from_le_bytes([low, high])),
        _ => 0,
    }
}

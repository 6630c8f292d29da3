//! The fields and headers that only a router may set. From a client they could kill an engine, read
//! another request's KV, or make the engine dial any host.

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use crate::json::{Edit, JsonError, Object};

const FIELDS: [&str; 17] = [
    // vLLM
    "kv_transfer_params",
    "ec_transfer_params",
    // SGLang: `GenerateReqInput` in `managers/io_struct.py`
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "disagg_prefill_dp_rank",
    "routed_dp_rank",
    "data_parallel_rank",
    "kv_hints",
    "http_worker_ipc",
    "lora_id",
    "encoder_urls",
    "encoder_handoff",
    "need_wait_for_mm_inputs",
    "num_items_assigned",
];
/// The objects that become vLLM's `extra_args`.
const EXTRA_ARGS: [&[&str]; 2] = [&["vllm_xargs"], &["sampling_params", "extra_args"]];
/// The last makes vLLM announce cached blocks again, which would spoil our count of their copies.
const EXTRA_FIELDS: [&str; 3] =
    ["kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"];

/// llm-d's sidecar reads these.
const SIDECAR_HEADERS: [&str; 4] = [
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-kv-cache-source-host-port",
    "x-data-parallel-host-port",
];
/// With these, SGLang replaces a request's room, host, ranks and id.
const OVERRIDE_PREFIX: &str = "x-override-";

/// Removes the headers with which a client could steer a hand-off.
pub fn strip_internal_headers(headers: &mut HeaderMap) {
    let is_internal = |name: &&HeaderName| {
        name.as_str().starts_with(OVERRIDE_PREFIX) || SIDECAR_HEADERS.contains(&name.as_str())
    };
    for name in Vec::from_iter(headers.keys().filter(is_internal).cloned()) {
        headers.remove(name);
    }
}

pub(super) fn strip_internal_fields(mut body: Object) -> Result<Object, JsonError> {
    if let Some(stripped) = without(&body, &[], &FIELDS)? {
        body = Object::parse(stripped)?;
    }
    for path in EXTRA_ARGS {
        if let Some(stripped) = without(&body, path, &EXTRA_FIELDS)? {
            body = Object::parse(stripped)?;
        }
    }
    Ok(body)
}

/// `object` without the `fields` under `path`, if it has any.
fn without(object: &Object, path: &[&str], fields: &[&str]) -> Result<Option<Bytes>, JsonError> {
    let edits: Vec<_> = match path.split_first() {
        None => object
            .members()
            .filter(|(name, _)| fields.contains(name))
            .map(|(name, _)| Edit::Remove(name))
            .collect(),
        Some((name, rest)) => match object.child(name)? {
            Some(child) => {
                Vec::from_iter(without(&child, rest, fields)?.map(|child| Edit::Set(name, child)))
            }
            None => Vec::new(),
        },
    };
    Ok((!edits.is_empty()).then(|| object.splice(&edits).into_bytes()))
}

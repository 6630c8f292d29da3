//! The fields and headers that only a router may set. From a client they could kill an engine, read
//! another request's KV, or make the engine dial any host.

use http::{HeaderMap, HeaderName};

use crate::json::{self, Edit, JsonError, Object};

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
    for path in EXTRA_ARGS {
        let mut args = body.child(path[0])?;
        for name in &path[1..] {
            args = args.map(|parent| parent.child(name)).transpose()?.flatten();
        }
        if let Some(args) = args.filter(|args| EXTRA_FIELDS.iter().any(|name| args.has(name))) {
            let stripped = args.splice(&EXTRA_FIELDS.map(Edit::Remove)).into_bytes();
            let whole = json::patch(&body.to_bytes(), [(&*args.to_bytes(), stripped)]);
            body = Object::parse(whole.into_bytes())?;
        }
    }
    let has_any = body.members().any(|(name, _)| FIELDS.contains(&name));
    Ok(if has_any { body.edited(&FIELDS.map(Edit::Remove)) } else { body })
}

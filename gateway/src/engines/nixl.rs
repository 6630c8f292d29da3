//! vLLM's `NixlConnector` and `NixlPushConnector`.

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest, Route,
    json::{Edit, Object},
};

use super::{Counter, Dialect, Engine, Legs, Pair, Plan, Release, Traits, object_of, vllm};

/// Counts the leases that ran out before a decode had read their blocks. It rises in the step that
/// frees the blocks, and so before any other request can be given them.
pub const EXPIRED_LEASES: Counter = Counter {
    name: "vllm:nixl_num_kv_expired_reqs",
    label: None,
    others: &[LATE_READS_METRIC],
    short_page: "/metrics/?name[]=vllm:nixl_num_kv_expired_reqs_total\
        &name[]=vllm:nixl_num_kv_expired_reqs_created\
        &name[]=vllm:nixl_num_notifications_after_expiry_total",
};
/// Counts the reads of blocks that prefill no longer held, whether their lease had run out or they
/// had been read before.
pub const LATE_READS_METRIC: &str = "vllm:nixl_num_notifications_after_expiry_total";

/// Older versions of vLLM look for all of these.
const PREFILL_PARAMS: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null}"#;

/// Decode reads the blocks that prefill's reply names.
pub struct NixlPull;

impl NixlPull {
    /// The id of the engine that made a hand-off. It does not parse the list of blocks, which is long.
    pub fn engine_id(handoff: &Object) -> Option<&[u8]> {
        const KEY: &[u8] = br#""remote_engine_id":"#;
        let bytes = handoff.bytes();
        let value = &bytes[memchr::memmem::find(bytes, KEY)? + KEY.len()..];
        value.trim_ascii_start().strip_prefix(b"\"")?.split(|&byte| byte == b'"').next()
    }
}

impl Dialect for NixlPull {
    fn traits(&self) -> Traits {
        Traits {
            name: "nixl",
            engine: Engine::Vllm,
            release: Release::TinyDecode,
            needs_unique_id: false,
            needs_engine_id: false,
            may_read_late: true,
        }
    }

    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        Ok(vllm::plan(request))
    }

    fn legs(&self, request: &ClientRequest, _: &Pair<'_>) -> Result<Legs, ApiError> {
        let prefill = vllm::prefill_body(request, Bytes::from_static(PREFILL_PARAMS.as_bytes()))?;
        Ok(Legs { prefill, handoff: None, abort: None })
    }

    fn handoff(&self, _: Option<Object>, prefill_reply: &Object) -> Option<Object> {
        vllm::relayed_params(prefill_reply)
    }
}

/// Decode announces its blocks, and prefill writes to them. The legs could run together, but only
/// prefill's reply tells its engine id and side channel, and a guess at them can kill decode.
pub struct NixlPush;

impl Dialect for NixlPush {
    fn traits(&self) -> Traits {
        Traits {
            name: "nixl-push",
            release: Release::CappedDecode,
            needs_unique_id: true,
            ..NixlPull.traits()
        }
    }

    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        NixlPull.plan(request)
    }

    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError> {
        if request.route != Route::Responses {
            return NixlPull.legs(request, pair);
        }
        // This route takes its id from the body, not from the header.
        let id = serde_json::json!(kvgate_protocol::response_id(pair.nonce, pair.tenant));
        let edits = vec![
            Edit::set(vllm::PARAMS, PREFILL_PARAMS),
            Edit::Set("request_id", id.to_string().into()),
        ];
        let handoff = Some(object_of(&serde_json::json!({"request_id": id}))?);
        Ok(Legs { prefill: vllm::capped(request, edits)?, handoff, abort: None })
    }

    fn handoff(&self, planned: Option<Object>, prefill_reply: &Object) -> Option<Object> {
        let params = vllm::relayed_params(prefill_reply)?;
        match planned {
            Some(id) => Object::parse(id.merge(&params).into_bytes()).ok(),
            None => Some(params),
        }
    }
}

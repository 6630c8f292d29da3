//! vLLM's `NixlConnector` and `NixlPushConnector`.

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest, Route,
    json::{Edit, Object},
    response_id,
};
use kvtransfer::Address;

use super::{
    dialect::{Capabilities, Dialect, LateReads, Legs, Orphan, Pair, Release, Taps, object_of},
    engine::Counter,
    kvtransfer::KvTransfer,
    vllm::{self, VLLM},
};

const READS_METRIC: &str = "vllm:nixl_num_notifications_after_expiry_total";

const LATE_READS: LateReads = LateReads {
    expired_leases: Counter {
        name: "vllm:nixl_num_kv_expired_reqs",
        label: None,
        others: &[READS_METRIC],
        short_page: "/metrics/?name[]=vllm:nixl_num_kv_expired_reqs_total\
            &name[]=vllm:nixl_num_kv_expired_reqs_created\
            &name[]=vllm:nixl_num_notifications_after_expiry_total",
    },
    reads_metric: READS_METRIC,
    // This dialect is the default, so the engines may have our connector.
    lender: |handoff| {
        engine_id(handoff).or_else(|| KvTransfer.tickets(handoff).is_none().then_some(b""))
    },
    closing_strands_blocks: false,
};

/// Older versions of vLLM look for all of these.
const PREFILL_PARAMS: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null}"#;

/// Finds the id without parsing the list of blocks, which is long.
fn engine_id(handoff: &Object) -> Option<&[u8]> {
    const KEY: &[u8] = br#""remote_engine_id":"#;
    let params = handoff.get(vllm::PARAMS)?;
    let value = &params[memchr::memmem::find(params, KEY)? + KEY.len()..];
    value.trim_ascii_start().strip_prefix(b"\"")?.split(|&byte| byte == b'"').next()
}

/// Decode reads the blocks that prefill's reply names.
pub(super) struct NixlPull;

impl Dialect for NixlPull {
    fn capabilities(&self) -> &'static Capabilities {
        &const {
            Capabilities {
                late_reads: Some(&LATE_READS),
                transfer_counters: Some(&vllm::COUNTED_BY_DECODE),
                ..Capabilities::plain("nixl", &VLLM)
            }
        }
    }

    fn legs(&self, request: &ClientRequest, _: &Pair<'_>) -> Result<Legs, ApiError> {
        let prefill = vllm::prefill_body(request, Bytes::from_static(PREFILL_PARAMS.as_bytes()))?;
        Ok(Legs { prefill, handoff: None, abort: None })
    }

    fn handoff(
        &self,
        request: &ClientRequest,
        _: Option<Object>,
        reply: &Object,
    ) -> Option<Object> {
        vllm::relayed_params(request, reply)
    }

    fn release(&self, orphan: &Orphan<'_>) -> Option<Release> {
        vllm::tiny_fetch(orphan.request, true)
    }

    fn taps(&self, handoff: &Object, _: Option<&Address>) -> Option<Taps> {
        Taps::in_params(handoff)
    }
}

/// Decode announces its blocks, and prefill writes to them. The legs could run together, but only
/// prefill's reply tells its engine id and side channel, and a guess at them can kill decode.
pub(super) struct NixlPush;

impl Dialect for NixlPush {
    fn capabilities(&self) -> &'static Capabilities {
        &const {
            Capabilities {
                needs_unique_id: true,
                late_reads: Some(&LateReads { closing_strands_blocks: true, ..LATE_READS }),
                transfer_counters: Some(&vllm::COUNTED_BY_PREFILL),
                ..Capabilities::plain("nixl-push", &VLLM)
            }
        }
    }

    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError> {
        if request.route != Route::Responses {
            return NixlPull.legs(request, pair);
        }
        // This route takes its id from the body, not from the header.
        let id = serde_json::json!(response_id(pair.nonce, pair.tenant));
        let edits = vec![
            Edit::set(vllm::PARAMS, PREFILL_PARAMS),
            Edit::Set("request_id", id.to_string().into()),
        ];
        let handoff = Some(object_of(&serde_json::json!({"request_id": id}))?);
        Ok(Legs { prefill: vllm::capped(request, edits)?, handoff, abort: None })
    }

    fn handoff(
        &self,
        request: &ClientRequest,
        planned: Option<Object>,
        reply: &Object,
    ) -> Option<Object> {
        let params = vllm::relayed_params(request, reply)?;
        match planned {
            Some(id) => Some(id.edited(&params.as_edits())),
            None => Some(params),
        }
    }

    /// Only the request itself matches the blocks. If they have been fetched already, the decode
    /// that gets it waits for them for minutes.
    fn release(&self, orphan: &Orphan<'_>) -> Option<Release> {
        let body = vllm::capped(orphan.request, Vec::new()).ok().filter(|_| orphan.is_untouched)?;
        let body = Object::parse(body.into_bytes()).ok()?;
        Some(Release::Fetch { path: None, body, may_repeat: true })
    }

    fn taps(&self, handoff: &Object, _: Option<&Address>) -> Option<Taps> {
        Taps::in_params(handoff)
    }
}

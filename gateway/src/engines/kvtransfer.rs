//! Engines that embed `kvtransfer`. The hand-off is `{"do_remote_prefill": true, "tickets": [...]}`,
//! with a ticket for each tensor-parallel rank.

use bytes::Bytes;
use kvgate_protocol::{ApiError, ClientRequest, json::Object};

use super::{Dialect, Engine, Legs, Pair, Plan, Release, Traits, vllm};

/// Decode claims, reads and commits the lease that prefill's ticket names.
pub struct KvTransfer;

impl KvTransfer {
    /// The JSON of the list of tickets in a hand-off.
    pub fn tickets(handoff: &Object) -> Option<&[u8]> {
        let bytes = handoff.bytes();
        kvgate_protocol::json::find(bytes, &[vllm::PARAMS, "tickets"]).map(|at| &bytes[at])
    }
}

impl Dialect for KvTransfer {
    fn traits(&self) -> Traits {
        Traits {
            name: "kvtransfer",
            engine: Engine::Vllm,
            release: Release::Ticket,
            needs_unique_id: false,
            needs_engine_id: false,
            may_read_late: false,
        }
    }

    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        Ok(vllm::plan(request))
    }

    fn legs(&self, request: &ClientRequest, _: &Pair<'_>) -> Result<Legs, ApiError> {
        let params = Bytes::from_static(br#"{"do_remote_decode":true}"#);
        Ok(Legs { prefill: vllm::prefill_body(request, params)?, handoff: None, abort: None })
    }

    fn handoff(&self, _: Option<Object>, prefill_reply: &Object) -> Option<Object> {
        vllm::relayed_params(prefill_reply)
    }
}

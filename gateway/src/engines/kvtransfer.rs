//! Engines that embed `kvtransfer`. The hand-off is `{"do_remote_prefill": true, "tickets": [...]}`,
//! with a ticket for each tensor-parallel rank.

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest,
    json::{self, Object},
};

use super::{
    dialect::{Capabilities, Dialect, Legs, Orphan, Pair, Release},
    vllm::{self, VLLM},
};

/// Decode claims, reads and commits the lease that prefill's ticket names.
pub(super) struct KvTransfer;

impl Dialect for KvTransfer {
    fn capabilities(&self) -> &'static Capabilities {
        &const { Capabilities { has_tickets: true, ..Capabilities::plain("kvtransfer", &VLLM) } }
    }

    fn legs(&self, request: &ClientRequest, _: &Pair<'_>) -> Result<Legs, ApiError> {
        let params = Bytes::from_static(br#"{"do_remote_decode":true}"#);
        Ok(Legs { prefill: vllm::prefill_body(request, params)?, handoff: None, abort: None })
    }

    fn handoff(
        &self,
        request: &ClientRequest,
        _: Option<Object>,
        reply: &Object,
    ) -> Option<Object> {
        vllm::relayed_params(request, reply)
    }

    fn release(&self, _: &Orphan<'_>) -> Option<Release> {
        Some(Release::Tickets)
    }

    fn tickets<'a>(&self, handoff: &'a Object) -> Option<&'a [u8]> {
        json::get(handoff.get(vllm::PARAMS)?, &["tickets"])
    }
}

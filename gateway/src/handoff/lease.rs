//! The KV blocks that a prefill worker holds for one request.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::Request;
use kvgate_http::set_header;
use kvgate_protocol::{
    Pieces,
    json::{Edit, Object},
    shim::SLOT_HEADER,
};

use super::{failure::Failure, inbound::Inbound};
use crate::{
    dispatch::LeaseGuard,
    upstream::{ShimSlot, Worker},
};

/// The part of a lease in which its hand-off may be sent. vLLM's decode may take the last sixth to
/// send its first heartbeat.
pub(super) fn less_margin(lease: Duration) -> Duration {
    lease - lease / 6
}

/// All that it takes to give the blocks to a decode worker, or to free them.
pub(super) struct Lease {
    pub(super) inbound: Arc<Inbound>,
    pub(super) guard: LeaseGuard,
    pub(super) prefill_rank: Option<u32>,
    pub(super) prefill_time: Duration,
    /// The request id that prefill was given.
    pub(super) request_id: String,
    /// The JSON members that tell decode where the blocks are.
    pub(super) members: Object,
    /// The JSON of decode's `cache_salt`, in dialects that replace it.
    pub(super) salt: Option<Bytes>,
    /// The body that aborts both legs, in dialects that have one.
    pub(super) abort: Option<Bytes>,
    /// The decode worker that has been sent the hand-off, and so may have used it.
    pub(super) sent_to: Option<Arc<Worker>>,
    /// Whether it is certain that no engine has begun to fetch the blocks, even if it was sent.
    pub(super) is_untouched: bool,
    /// When prefill frees the blocks by itself, less a margin.
    pub(super) deadline: Instant,
}

impl Lease {
    pub(super) fn prefill(&self) -> &Arc<Worker> {
        self.guard.prefill()
    }

    /// A request for decode. The hand-off and `salt` ride in its body, or are first offered to the shim.
    pub(super) async fn decode_request(
        &self,
        salt: Option<Bytes>,
        body: &Object,
        shim_slot: Option<&ShimSlot>,
        rank: Option<u32>,
    ) -> Result<Request<Pieces>, Failure> {
        let salt = salt.map(|salt| Edit::Set("cache_salt", salt));
        let body = match shim_slot {
            None => {
                let bytes = self.members.bytes();
                let members = self.members.members();
                let edits = members.map(|(name, value)| Edit::Set(name, bytes.slice_ref(value)));
                body.splice(&Vec::from_iter(edits.chain(salt)))
            }
            Some(slot) => {
                let ttl = self.deadline.saturating_duration_since(Instant::now());
                let members = self.members.splice(salt.as_slice()).into_bytes();
                let offer = slot.offer(&self.request_id, members, ttl);
                // Boxed, so that requests without a shim do not carry the link's large future.
                Box::pin(offer).await.map_err(|error| Failure::offer_failed(&error))?;
                body.bytes().clone().into()
            }
        };
        let mut request = self.inbound.upstream(body, &self.request_id, rank);
        set_header(request.headers_mut(), SLOT_HEADER, shim_slot.map(ShimSlot::name));
        Ok(request)
    }
}

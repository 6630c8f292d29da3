//! The blocks that a prefill worker holds for one request. Unless decode took them, they are
//! released on drop.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use kvgate_protocol::{json::Object, reply::Correction};

use super::{inbound::Inbound, release};
use crate::{
    Shared,
    fleet::{Count, Hold, Worker},
};

/// A hand-off must be on its way with this share of its lease left. It is as long as vLLM's decode
/// may take to send its first heartbeat.
const LEASE_MARGIN_SHARE: u32 = 6;

/// All that it takes to give the blocks to a decode, or to free them.
pub(super) struct Lease {
    pub(super) shared: Arc<Shared>,
    pub(super) inbound: Arc<Inbound>,
    pub(super) prefill: Hold,
    /// The request id that prefill was given.
    pub(super) id: String,
    /// What to add to decode's body.
    pub(super) members: Object,
    pub(super) abort: Option<Bytes>,
    /// The decode worker that may have used it.
    pub(super) sent_to: Option<Arc<Worker>>,
    /// Whether it is known that no engine has begun on it, even if it was sent.
    pub(super) is_untouched: bool,
    /// When prefill frees the blocks by itself, less a margin.
    pub(super) deadline: Instant,
}

pub(super) struct Handoff {
    /// `None` only as the hand-off is consumed.
    lease: Option<Box<Lease>>,
    prefill: Arc<Worker>,
    correction: Option<Correction>,
    made: Instant,
    sent: Option<Instant>,
}

impl Handoff {
    /// For blocks whose lease began with prefill's reply, just now.
    pub(super) fn leased(
        shared: Arc<Shared>,
        inbound: Arc<Inbound>,
        prefill: &Arc<Worker>,
        id: String,
        members: Object,
        correction: Correction,
    ) -> Self {
        let lease = shared.config.kv_lease;
        let (prefill, deadline) =
            (prefill.hold(Count::Leases), Instant::now() + lease - lease / LEASE_MARGIN_SHARE);
        Self::new(
            Lease {
                shared,
                inbound,
                prefill,
                id,
                members,
                abort: None,
                sent_to: None,
                is_untouched: true,
                deadline,
            },
            Some(correction),
        )
    }

    /// For legs that run together, where prefill holds its blocks for as long as its request lasts.
    pub(super) fn concurrent(
        shared: Arc<Shared>,
        inbound: Arc<Inbound>,
        [prefill, decode]: [&Arc<Worker>; 2],
        id: String,
        members: Object,
        abort: Option<Bytes>,
    ) -> Self {
        let (prefill, sent_to) = (prefill.hold(Count::Leases), Some(Arc::clone(decode)));
        let deadline = Instant::now() + shared.config.timeouts.request;
        Self::new(
            Lease {
                shared,
                inbound,
                prefill,
                id,
                members,
                abort,
                sent_to,
                is_untouched: false,
                deadline,
            },
            None,
        )
    }

    fn new(lease: Lease, correction: Option<Correction>) -> Self {
        let prefill = Arc::clone(&lease.prefill);
        Self { lease: Some(Box::new(lease)), prefill, correction, made: Instant::now(), sent: None }
    }

    pub(super) fn prefill(&self) -> &Arc<Worker> {
        &self.prefill
    }

    /// The lease, while there is time left to send it.
    pub(super) fn lease(&self) -> Option<&Lease> {
        self.lease.as_deref().filter(|lease| Instant::now() < lease.deadline)
    }

    pub(super) fn members(&self) -> Option<Object> {
        self.lease.as_ref().map(|lease| lease.members.clone())
    }

    pub(super) fn is_expired(&self) -> bool {
        self.lease().is_none()
    }

    /// From here on, `decode` may use the blocks and free them.
    pub(super) fn on_sent(&mut self, decode: &Arc<Worker>) {
        self.sent = Some(Instant::now());
        if let Some(lease) = &mut self.lease {
            lease.sent_to = Some(Arc::clone(decode));
            // An engine sends a stream's head before it begins. Other replies tell nothing.
            lease.is_untouched &= lease.inbound.request.is_streamed();
        }
    }

    /// Decode has sent its head, or has broken the connection.
    pub(super) fn on_reaction(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.is_untouched = false;
        }
    }

    pub(super) fn made(&self) -> Instant {
        self.made
    }

    pub(super) fn sent(&self) -> Option<Instant> {
        self.sent
    }

    /// Decode has answered, so it has had the blocks.
    pub(super) fn consumed(mut self) -> Option<Correction> {
        self.lease = None;
        self.correction.take()
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            release::start(lease);
        }
    }
}

//! A hand-off on its way from prefill to decode. Unless decode has taken the blocks, they are
//! released on drop.

use std::{sync::Arc, time::Instant};

use kvgate_protocol::{json::Object, reply::Correction};

use super::{lease::Lease, release::Releaser};
use crate::upstream::Worker;

pub(crate) struct Handoff {
    /// `None` once decode has taken the blocks.
    lease: Option<Box<Lease>>,
    releaser: Arc<Releaser>,
    prefill: Arc<Worker>,
    correction: Correction,
    deadline: Instant,
    created: Instant,
    sent: Option<Instant>,
}

impl Handoff {
    pub(super) fn new(lease: Lease, releaser: Arc<Releaser>, correction: Correction) -> Self {
        Self {
            prefill: Arc::clone(lease.prefill()),
            deadline: lease.deadline,
            lease: Some(Box::new(lease)),
            releaser,
            correction,
            created: Instant::now(),
            sent: None,
        }
    }

    pub(crate) fn prefill(&self) -> &Arc<Worker> {
        &self.prefill
    }

    /// After this time it must not be sent.
    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }

    pub(crate) fn is_expired(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// The lease, while there is time left to send it.
    pub(super) fn lease(&self) -> Option<&Lease> {
        self.lease.as_deref().filter(|_| !self.is_expired())
    }

    pub(crate) fn members(&self) -> Option<Object> {
        self.lease.as_ref().map(|lease| lease.members.clone())
    }

    /// From here on, `decode` may use the blocks and free them.
    pub(super) fn on_sent(&mut self, decode: &Arc<Worker>) {
        self.sent = Some(Instant::now());
        if let Some(lease) = &mut self.lease {
            lease.sent_to = Some(Arc::clone(decode));
            // An engine sends a stream's headers before it fetches anything. Without a stream,
            // there is no such sign.
            lease.is_untouched &= lease.inbound.request.is_streamed();
        }
    }

    /// Decode has sent its headers, or has broken the connection.
    pub(super) fn on_decode_reacted(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.is_untouched = false;
        }
    }

    pub(crate) fn created(&self) -> Instant {
        self.created
    }

    /// When it was sent to a decode worker, if it was.
    pub(crate) fn sent(&self) -> Option<Instant> {
        self.sent
    }

    /// Decode has answered, so it has taken the blocks. Returns what prefill adds to the answer.
    pub(crate) fn consume(mut self) -> Correction {
        self.lease = None;
        std::mem::take(&mut self.correction)
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            self.releaser.release(lease);
        }
    }
}

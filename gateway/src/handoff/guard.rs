//! A hand-off on its way from prefill to decode. Unless decode has taken the blocks, they are
//! released on drop.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use http::Response;
use kvgate_http::{Call, ClientError, Download};
use kvgate_protocol::{json::Object, reply::Correction};

use super::{
    evidence::Evidence, late_close::OpenLeg, lease::Lease, lenders::Lenders, release::Releaser,
};
use crate::{
    dispatch::DecodeSlot,
    engines::for_tapped_decode,
    upstream::{Arrival, PendingTransfer, Worker},
};

pub(crate) struct Handoff {
    /// `None` once decode has taken the blocks.
    lease: Option<Box<Lease>>,
    /// Decode's leg until its reply begins, if simply closing it would do harm.
    open_leg: Option<Box<Call>>,
    /// The leg's place in decode's queue, in a dialect that has a `LateClose`.
    arrival: Option<Arrival>,
    transfer: Option<PendingTransfer>,
    releaser: Arc<Releaser>,
    correction: Correction,
    pub(crate) prefill: Arc<Worker>,
    evidence: Evidence,
    /// What decode gets in place of the lease's members and salt, if the taps confirm its read.
    pub(super) tapped_members: Option<Object>,
    /// After this time it must not be sent.
    pub(crate) deadline: Instant,
    pub(crate) created: Instant,
    /// When it was sent to a decode worker, if it was.
    pub(crate) sent: Option<Instant>,
}

impl Handoff {
    pub(super) fn new(
        lease: Lease,
        releaser: Arc<Releaser>,
        correction: Correction,
        evidence: Evidence,
    ) -> Self {
        Self {
            prefill: Arc::clone(lease.prefill()),
            deadline: lease.deadline,
            lease: Some(Box::new(lease)),
            releaser,
            correction,
            evidence,
            tapped_members: None,
            open_leg: None,
            arrival: None,
            transfer: None,
            created: Instant::now(),
            sent: None,
        }
    }

    pub(crate) fn is_expired(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Whether another attempt could get an answer from it.
    pub(crate) fn is_usable(&self) -> bool {
        !self.is_expired() && !self.evidence.is_void()
    }

    /// The lease, while there is time left to send it.
    pub(super) fn lease(&self) -> Option<&Lease> {
        self.lease.as_deref().filter(|_| !self.is_expired())
    }

    /// The lenders that will have the records of its transfers, if any will.
    pub(crate) fn lenders(&self) -> Option<Lenders> {
        let lease = self.lease.as_ref()?;
        lease.tickets().map(Lenders::Tickets).or_else(|| lease.taps().map(Lenders::Taps))
    }

    /// Prepares the hand-off for `decode`, and returns the evidence that must confirm the answer.
    /// None is needed if both workers have a tap.
    pub(crate) fn prepare_for(&mut self, decode: &Worker) -> Evidence {
        let lease = self.lease.as_ref().filter(|_| decode.confirms_reads.load(Relaxed));
        let lease = lease.filter(|lease| lease.taps().is_some_and(|taps| taps.confirms));
        self.tapped_members = lease.and_then(|lease| for_tapped_decode(&lease.members));
        if self.tapped_members.is_some() { Evidence::NotNeeded } else { self.evidence.clone() }
    }

    /// Sends decode's leg, and returns its reply's head. From here on, decode may use the blocks
    /// and free them.
    pub(super) async fn send(
        &mut self,
        call: Call,
        decode: &DecodeSlot,
    ) -> Result<Response<Download>, ClientError> {
        self.sent = Some(Instant::now());
        self.transfer = PendingTransfer::begin(&self.prefill, decode.worker());
        let Some(lease) = &mut self.lease else { return call.await };
        let is_streamed = lease.inbound.request.is_streamed();
        lease.sent_to = Some(Arc::clone(decode.worker()));
        // An engine sends a stream's headers before it fetches anything. Without a stream, there
        // is no such sign.
        lease.is_untouched &= is_streamed;
        let closes_late = self.prefill.dialect.capabilities().late_close.is_some();
        let rank = || decode.rank().map(|rank| decode.worker().global_rank(rank));
        self.arrival = closes_late.then(|| Arrival::new(&decode.worker().arrivals, rank()));
        let head = match closes_late && !is_streamed {
            true => self.open_leg.insert(Box::new(call)).await,
            false => call.await,
        };
        self.open_leg = None;
        lease.is_untouched = false;
        head
    }

    /// Decode has answered, so it has taken the blocks. Returns what prefill adds to the answer.
    pub(crate) fn consume(mut self, slot: &mut DecodeSlot) -> Correction {
        slot.news.used_lease = self.lease.take().map(|lease| lease.guard);
        if let Some(arrival) = self.arrival.take() {
            arrival.on_answered();
        }
        if let Some(transfer) = self.transfer.take() {
            transfer.on_answered();
        }
        std::mem::take(&mut self.correction)
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            let open_leg = self.open_leg.take().zip(self.arrival.take());
            self.releaser.release(lease, open_leg.map(|(call, arrival)| OpenLeg { call, arrival }));
        }
    }
}

//! The engine's slots: who has them, who waits for one, and whether a drain has closed them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvgate_protocol::{
    json::Object,
    shim::{LinkStatus, Offer, Phase},
};
use kvtransfer::PeerId;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch},
    time::sleep,
};

use crate::reservations::Reservations;

/// Requests that only free an orphan's blocks have this many slots to themselves.
const RELEASE_SLOTS: usize = 256;

pub(crate) struct Slots {
    pub(crate) phase: watch::Sender<Phase>,
    count: usize,
    /// It serves its waiters in order, so gateways take turns at a full shim.
    pub(crate) free: Arc<Semaphore>,
    free_for_releases: Arc<Semaphore>,
    reservations: Mutex<Reservations<oneshot::Sender<()>, OwnedSemaphorePermit, Object>>,
}

impl Slots {
    pub(crate) fn new(count: usize) -> Self {
        Self {
            phase: watch::Sender::new(Phase::Serving),
            count,
            free: Arc::new(Semaphore::new(count)),
            free_for_releases: Arc::new(Semaphore::new(RELEASE_SLOTS)),
            reservations: Mutex::new(Reservations::new()),
        }
    }

    /// Changes the phase only if it is `from`, since grants and operators' requests come at any time.
    pub(crate) fn advance(&self, from: Phase, to: Phase) {
        self.phase.send_if_modified(|phase| {
            let moves = *phase == from && from != to;
            *phase = if moves { to } else { *phase };
            moves
        });
    }

    /// Call this after taking a permit. A drain then either sees the permit, or is seen here.
    pub(crate) fn is_closed(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Draining | Phase::Drained)
    }

    pub(crate) fn in_use(&self) -> usize {
        self.count - self.free.available_permits()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_use() == 0 && self.free_for_releases.available_permits() == RELEASE_SLOTS
    }

    /// Notes the request before it returns, so that a cancel or the gateway's end that comes next
    /// finds it. The future then waits up to `wait` for a slot, which is kept for `ttl`.
    pub(crate) fn reserve(
        self: Arc<Self>,
        name: String,
        peer: PeerId,
        ttl: Duration,
        wait: Duration,
    ) -> impl Future<Output = LinkStatus> {
        let (wanted, given_up) = oneshot::channel();
        let is_new = self.reservations.lock().ask(&name, peer, wanted);
        async move {
            if !is_new {
                return LinkStatus::Full;
            }
            let permit = tokio::select! {
                biased;
                _ = given_up => None,
                permit = Arc::clone(&self.free).acquire_owned() => permit.ok(),
                () = sleep(wait) => None,
            };
            let is_closed = self.is_closed();
            if let Some(permit) = permit.filter(|_| !is_closed)
                && self.reservations.lock().grant(&name, permit, Instant::now() + ttl)
            {
                return LinkStatus::Ok;
            }
            self.reservations.lock().refuse(&name);
            if is_closed {
                // A gateway that has not heard of the drain might ask again without a pause.
                sleep(wait).await;
            }
            LinkStatus::Full
        }
    }

    pub(crate) fn offer(
        &self,
        name: &str,
        peer: PeerId,
        ttl: Duration,
        offer: Offer,
    ) -> LinkStatus {
        let Ok(members) = Object::parse(offer.members) else { return LinkStatus::Rejected };
        tracing::debug!(request_id = offer.request_id, "offer");
        let now = Instant::now();
        let mut reservations = self.reservations.lock();
        if offer.without_slot {
            let Ok(permit) = Arc::clone(&self.free_for_releases).try_acquire_owned() else {
                return LinkStatus::Full;
            };
            reservations.ask(name, peer, oneshot::channel().0);
            reservations.grant(name, permit, now + ttl);
        }
        known(reservations.offer(name, members, now, now + ttl))
    }

    pub(crate) fn cancel(&self, name: &str) -> LinkStatus {
        known(self.reservations.lock().cancel(name, Instant::now()))
    }

    /// The slot's permit and offer, for the HTTP request that names it.
    pub(crate) fn take(&self, name: &str) -> Option<(OwnedSemaphorePermit, Option<Object>)> {
        self.reservations.lock().take(name, Instant::now())
    }

    pub(crate) fn peer_gone(&self, peer: PeerId) {
        self.reservations.lock().peer_gone(peer);
    }

    pub(crate) fn expire(&self) {
        let expired = self.reservations.lock().expire(Instant::now());
        metrics::counter!("kvgate_shim_slots_expired_total").increment(expired as u64);
    }
}

fn known(is_known: bool) -> LinkStatus {
    if is_known { LinkStatus::Ok } else { LinkStatus::UnknownSlot }
}

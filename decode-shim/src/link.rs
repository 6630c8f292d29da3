//! Answers gateways on the link: reserve, offer, cancel, and the grant of a drain.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvgate_protocol::{
    json::Object,
    shim::{Action, LinkKey, LinkRequest, LinkStatus, Offer, Phase},
};
use kvtransfer::{PeerId, Reply};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{sleep, timeout},
};

use crate::slots::Slots;

const TTL_MAX: Duration = Duration::from_secs(3600);
const WAIT_MAX: Duration = Duration::from_secs(5);
const WAITING_MAX: usize = 4096;
/// Requests that only free an orphan's blocks have these slots to themselves.
const RELEASE_SLOTS: usize = 256;

pub(crate) struct Desk {
    key: LinkKey,
    pub(crate) phase: watch::Sender<Phase>,
    slots: usize,
    pub(crate) free: Arc<Semaphore>,
    free_for_releases: Arc<Semaphore>,
    waiting_room: Arc<Semaphore>,
    reserved: Mutex<Slots<OwnedSemaphorePermit, Object>>,
    /// The link may call from a thread of its own.
    runtime: Handle,
}

impl Desk {
    pub(crate) fn new(secret: &[u8], slots: usize) -> Arc<Self> {
        let [free, free_for_releases, waiting_room] =
            [slots, RELEASE_SLOTS, WAITING_MAX].map(|count| Arc::new(Semaphore::new(count)));
        let (key, reserved) = (LinkKey::new(secret), Mutex::new(Slots::new()));
        Arc::new(Self {
            key,
            phase: watch::Sender::new(Phase::Serving),
            slots,
            free,
            free_for_releases,
            waiting_room,
            reserved,
            runtime: Handle::current(),
        })
    }

    /// Moves on only from the phase `from`, since grants and requests come at any time.
    pub(crate) fn advance(&self, from: Phase, to: Phase) {
        self.phase.send_if_modified(|phase| {
            let moves = *phase == from && from != to;
            *phase = if moves { to } else { *phase };
            moves
        });
    }

    /// Ask after taking a permit: a drain then either sees the permit, or is seen here.
    pub(crate) fn is_closed(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Draining | Phase::Drained)
    }

    pub(crate) fn slots_in_use(&self) -> usize {
        self.slots - self.free.available_permits()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.slots_in_use() == 0 && self.free_for_releases.available_permits() == RELEASE_SLOTS
    }

    /// The slot's permit and offer, for the HTTP request that names it.
    pub(crate) fn take(&self, slot: &str) -> Option<(OwnedSemaphorePermit, Option<Object>)> {
        self.reserved.lock().take(slot, Instant::now())
    }

    pub(crate) fn expire(&self) {
        let expired = self.reserved.lock().expire(Instant::now());
        metrics::counter!("kvgate_shim_slots_expired_total").increment(expired as u64);
    }

    async fn reserve(
        &self,
        slot: String,
        peer: PeerId,
        ttl: Duration,
        wait: Duration,
    ) -> LinkStatus {
        let Ok(Ok(permit)) = timeout(wait, Arc::clone(&self.free).acquire_owned()).await else {
            return LinkStatus::Full;
        };
        if self.is_closed() {
            drop(permit);
            // A gateway that has not heard of the drain would otherwise ask again without a pause.
            sleep(wait).await;
            return LinkStatus::Full;
        }
        self.reserved.lock().reserve(slot, permit, peer, Instant::now() + ttl);
        LinkStatus::Ok
    }

    fn offer(&self, slot: &str, peer: PeerId, ttl: Duration, offer: Offer) -> LinkStatus {
        let Ok(members) = Object::parse(offer.members) else { return LinkStatus::Rejected };
        tracing::debug!(request_id = offer.request_id, "offer");
        let (now, mut reserved) = (Instant::now(), self.reserved.lock());
        if offer.without_slot {
            let Ok(permit) = Arc::clone(&self.free_for_releases).try_acquire_owned() else {
                return LinkStatus::Full;
            };
            reserved.reserve(slot.to_owned(), permit, peer, now + ttl);
        }
        if reserved.offer(slot, members, now, now + ttl) {
            LinkStatus::Ok
        } else {
            LinkStatus::UnknownSlot
        }
    }
}

pub(crate) struct Service(pub(crate) Arc<Desk>);

impl kvtransfer::Service for Service {
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply) {
        let desk = &self.0;
        let Some(LinkRequest { slot, ttl_ms, action: Some(action) }) = desk.key.open(request)
        else {
            return reply.send(LinkStatus::Rejected.to_reply());
        };
        let ttl = Duration::from_millis(ttl_ms).min(TTL_MAX);
        let status = match action {
            Action::Offer(offer) => desk.offer(&slot, peer, ttl, offer),
            Action::Cancel(_) => {
                desk.take(&slot).map_or(LinkStatus::UnknownSlot, |_| LinkStatus::Ok)
            }
            Action::GrantDrain(_) => {
                desk.advance(Phase::WantsDrain, Phase::Draining);
                LinkStatus::Ok
            }
            Action::Reserve(reserve) => match Arc::clone(&desk.waiting_room).try_acquire_owned() {
                Err(_) => LinkStatus::Full,
                Ok(place) => {
                    let (desk, wait) = (Arc::clone(desk), Duration::from_millis(reserve.wait_ms));
                    self.0.runtime.spawn(async move {
                        reply.send(
                            desk.reserve(slot, peer, ttl, wait.min(WAIT_MAX)).await.to_reply(),
                        );
                        drop(place);
                    });
                    return;
                }
            },
        };
        reply.send(status.to_reply());
    }

    fn peer_gone(&self, peer: PeerId) {
        self.0.reserved.lock().peer_gone(peer);
    }
}

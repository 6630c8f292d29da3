//! Answers gateways on the link: reserve, offer, cancel, and the grant of a drain.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kvgate_protocol::shim::{Action, LinkKey, LinkRequest, LinkStatus, Phase};
use kvtransfer::{PeerId, Reply};
use tokio::{runtime::Handle, sync::Semaphore};

use crate::slots::Slots;

const TTL_MAX: Duration = Duration::from_secs(3600);
const WAIT_MAX: Duration = Duration::from_secs(5);
const WAITERS_MAX: usize = 4096;

pub(crate) struct LinkService {
    key: LinkKey,
    slots: Arc<Slots>,
    waiters: Arc<Semaphore>,
    /// The link may call from a thread of its own.
    runtime: Handle,
}

impl LinkService {
    pub(crate) fn new(secret: &[u8], slots: &Arc<Slots>) -> Self {
        Self {
            key: LinkKey::new(secret),
            slots: Arc::clone(slots),
            waiters: Arc::new(Semaphore::new(WAITERS_MAX)),
            runtime: Handle::current(),
        }
    }
}

impl kvtransfer::Service for LinkService {
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply) {
        let Some(LinkRequest { slot, ttl_ms, action: Some(action) }) = self.key.open(request)
        else {
            return reply.send(LinkStatus::Rejected.to_reply());
        };
        let ttl = Duration::from_millis(ttl_ms).min(TTL_MAX);
        let status = match action {
            Action::Offer(offer) => self.slots.offer(&slot, peer, ttl, offer),
            Action::Cancel(_) => self.slots.cancel(&slot),
            Action::GrantDrain(_) => {
                self.slots.advance(Phase::WantsDrain, Phase::Draining);
                LinkStatus::Ok
            }
            Action::Reserve(reserve) => match Arc::clone(&self.waiters).try_acquire_owned() {
                Err(_) => LinkStatus::Full,
                Ok(waiter) => {
                    let wait = Duration::from_millis(reserve.wait_ms).min(WAIT_MAX);
                    let status = Arc::clone(&self.slots).reserve(slot, peer, ttl, wait);
                    self.runtime.spawn(async move {
                        reply.send(status.await.to_reply());
                        drop(waiter);
                    });
                    return;
                }
            },
        };
        reply.send(status.to_reply());
    }

    fn peer_gone(&self, peer: PeerId) {
        self.slots.peer_gone(peer);
    }
}

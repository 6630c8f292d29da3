//! Drives the lease table with the link's messages and the real clock.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    Digest, Issuer, Refusal, Ticket,
    record_cache::RecordCache,
    table::LeaseTable,
    ticket::SecretId,
    wire::{self, Action, Grant, Request, Response},
};
use crate::{
    Address, Blocks, PeerId, Reply, Service,
    ledger::{Holder, Region},
};

/// A claim can be renewed for this many times the lease's time to live.
const CLAIM_MAX_TTLS: u32 = 10;

struct LentBlocks {
    region: Region,
    blocks: Blocks,
    digest: Digest,
    checksums: Option<Vec<u64>>,
}

pub(crate) struct Lender {
    incarnation: SecretId,
    ttl: Duration,
    table: Mutex<LeaseTable<LentBlocks>>,
    record_cache: Mutex<RecordCache>,
}

impl Lender {
    pub(crate) fn new(ttl: Duration) -> Self {
        let table = Mutex::new(LeaseTable::new(ttl, ttl * CLAIM_MAX_TTLS));
        Self { incarnation: SecretId::random(), ttl, table, record_cache: Mutex::default() }
    }

    pub(crate) fn issuer(&self, address: Address) -> Issuer {
        Issuer { address, incarnation: self.incarnation, ttl_ms: self.ttl.as_millis() as u64 }
    }

    pub(crate) fn offer(&self, ticket: &Ticket, blocks: Blocks, checksums: Option<Vec<u64>>) {
        let region = blocks.region().hold(Holder::Lease);
        let lent = LentBlocks { region, blocks, digest: ticket.digest, checksums };
        self.table.lock().offer(ticket.lease, lent, now());
    }

    /// Expires leases on a timer, so that they end even when no request arrives.
    pub(crate) async fn expire_forever(&self) {
        loop {
            let now = now();
            // A lease made during the sleep expires after `now + ttl`, so no wake-up is needed.
            let next = self.table.lock().expire(now).unwrap_or(now + self.ttl);
            tokio::time::sleep_until(next.into()).await;
        }
    }

    fn handle_request(&self, peer: PeerId, request: &[u8]) -> Result<Bytes, Refusal> {
        let Request { incarnation, lease, action } =
            wire::decode(request).ok_or(Refusal::Malformed)?;
        if incarnation != self.incarnation {
            return Err(Refusal::Restarted);
        }
        let mut table = self.table.lock();
        let now = now();
        let mut grant = None;
        match action {
            Action::Claim { claimant, digest, blocks } => {
                let granting = |lent: &LentBlocks| self.grant(lent, digest, blocks);
                grant = Some(table.claim(lease, claimant, peer, now, granting)?);
            }
            Action::Renew { claimant } => table.renew(lease, claimant, now)?,
            Action::Commit { claimant } => table.commit(lease, claimant, now)?,
            Action::Release { claimant } => table.release(lease, claimant, now),
            Action::Report { record } => self.record_cache.lock().add(lease, record),
            Action::GetRecord => {
                return Ok(wire::encode(&Response::Ok(self.record_cache.lock().get(lease))));
            }
        }
        drop(table);
        Ok(wire::encode(&Response::Ok(grant)))
    }

    fn grant(&self, lent: &LentBlocks, digest: Digest, blocks: Range<u32>) -> Option<Grant> {
        let blocks = blocks.start as usize..blocks.end as usize;
        let matches =
            digest == lent.digest && !blocks.is_empty() && blocks.end <= lent.blocks.len();
        matches.then(|| Grant {
            key: lent.region.key().clone(),
            checksum: lent.checksums.as_ref().map(|sums| wire::combine(&sums[blocks.clone()])),
            extents: lent.blocks.extents(blocks),
            block_size: lent.blocks.block_size(),
            ttl_ms: self.ttl.as_millis() as u64,
        })
    }
}

impl Service for Lender {
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply) {
        let refuse = |refusal| wire::encode(&Response::<Grant>::Err(refusal));
        reply.send(self.handle_request(peer, &request).unwrap_or_else(refuse));
    }

    fn peer_gone(&self, peer: PeerId) {
        self.table.lock().peer_gone(peer);
    }
}

/// Tokio's clock, which tests can make virtual.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

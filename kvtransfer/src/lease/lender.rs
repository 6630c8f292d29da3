//! Drives the lease table with the link's messages and the real clock.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    Digest, Issuer, Refusal, Ticket,
    reports::Reports,
    table::Table,
    ticket::Token,
    wire::{self, Action, Answer, Grant, Request},
};
use crate::{
    Address, Blocks, PeerId, Reply, Service,
    ledger::{Holder, Region},
};

/// A claim can be renewed for this many times the lease's time to live.
const CLAIM_MAX_TTLS: u32 = 10;

struct Lent {
    region: Region,
    blocks: Blocks,
    digest: Digest,
    checksums: Option<Vec<u64>>,
}

pub(crate) struct Lender {
    incarnation: Token,
    ttl: Duration,
    table: Mutex<Table<Lent>>,
    reports: Mutex<Reports>,
}

impl Lender {
    pub(crate) fn new(ttl: Duration) -> Self {
        let table = Mutex::new(Table::new(ttl, ttl * CLAIM_MAX_TTLS));
        Self { incarnation: Token::random(), ttl, table, reports: Mutex::default() }
    }

    pub(crate) fn issuer(&self, address: Address) -> Issuer {
        Issuer { address, incarnation: self.incarnation, ttl_ms: self.ttl.as_millis() as u64 }
    }

    pub(crate) fn offer(&self, ticket: &Ticket, blocks: Blocks, checksums: Option<Vec<u64>>) {
        let region = blocks.region().hold(Holder::Lease);
        let lent = Lent { region, blocks, digest: ticket.digest, checksums };
        self.table.lock().offer(ticket.lease, lent, now());
    }

    /// Ends leases as they fall due, with no traffic needed.
    pub(crate) async fn expire_forever(&self) {
        loop {
            let now = now();
            // No lease made meanwhile can be due before `now + ttl`, so nothing has to wake this.
            let next = self.table.lock().expire(now).unwrap_or(now + self.ttl);
            tokio::time::sleep_until(next.into()).await;
        }
    }

    fn answer(&self, peer: PeerId, request: &[u8]) -> Result<Bytes, Refusal> {
        let Request { incarnation, lease, action } =
            wire::decode(request).ok_or(Refusal::Malformed)?;
        if incarnation != self.incarnation {
            return Err(Refusal::Restarted);
        }
        let mut table = self.table.lock();
        let (now, mut grant) = (now(), None);
        match action {
            Action::Claim { claimant, digest, blocks } => {
                let granting = |lent: &Lent| self.grant(lent, digest, blocks);
                grant = Some(table.claim(lease, claimant, peer, now, granting)?);
            }
            Action::Renew { claimant } => table.renew(lease, claimant, now)?,
            Action::Commit { claimant } => table.commit(lease, claimant, now)?,
            Action::Release { claimant } => table.release(lease, claimant, now),
            Action::Report { record } => self.reports.lock().add(lease, record),
            Action::Inquire => {
                return Ok(wire::encode(&Answer::Ok(self.reports.lock().get(lease))));
            }
        }
        drop(table);
        Ok(wire::encode(&Answer::Ok(grant)))
    }

    fn grant(&self, lent: &Lent, digest: Digest, blocks: Range<u32>) -> Option<Grant> {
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
        let refuse = |refusal| wire::encode(&Answer::<Grant>::Err(refusal));
        reply.send(self.answer(peer, &request).unwrap_or_else(refuse));
    }

    fn peer_gone(&self, peer: PeerId) {
        self.table.lock().peer_gone(peer);
    }
}

/// Tokio's clock, which tests can make virtual.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

//! Drives the lease table with the link's messages and the real clock.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{runtime::Handle, sync::Semaphore};

use super::{
    Digest, Issuer, Record, Refusal, Ticket,
    ids::SecretId,
    table::LeaseTable,
    ticket::ControlAddress,
    wire::{self, Action, Checksum, Expected, Grant, Request, Response, Share, Taken},
};
use crate::{
    Address, Blocks, MemoryKind, PeerId, Reply, Service, Shard, TransportError,
    checksum::LenderChecksums,
    ledger::{Holder, Region},
    recent::Recent,
};

/// A claim can be renewed for this many times the lease's time to live.
const CLAIM_MAX_TTLS: u32 = 10;
/// The most requests that may wait for checksums. Others get no response, and are sent again.
const WAITING_MAX: usize = 16_384;

/// What an open lease holds.
enum Held {
    Blocks(LentBlocks),
    /// The blocks were taken, and are free again. The response is kept until the commit, in case it
    /// was lost.
    Response(Bytes),
}

struct LentBlocks {
    region: Region,
    /// Shared with the threads that hash them, so that they stay lent until hashing has stopped.
    blocks: Arc<Blocks>,
    digest: Digest,
    checksums: Option<LenderChecksums>,
    shard: Option<LentShard>,
}

/// What the lender needs to open shares of a lease.
pub(crate) struct LentShard {
    pub(crate) shard: Arc<Shard>,
    /// How many of the blocks each cache group has.
    pub(crate) counts: Vec<usize>,
    /// What the readers of shares must present.
    pub(crate) digest: Digest,
    /// The runtime that hashes the shares. `None` if checksums are off.
    pub(crate) hashing: Option<Handle>,
}

/// A response, or a future that waits for a checksum and yields `None` if the lease ends first.
enum Answer {
    Now(Bytes),
    Later(Handle, BoxFuture<'static, Option<Bytes>>),
}

pub(crate) struct Lender {
    incarnation: SecretId,
    ttl: Duration,
    table: Arc<Mutex<LeaseTable<Held>>>,
    /// The readers' records. A gateway asks for one if the engine's reply cannot carry it.
    records: Mutex<Recent<SecretId, Record>>,
    waiting: Arc<Semaphore>,
}

impl Lender {
    pub(crate) fn new(ttl: Duration) -> Self {
        Self {
            incarnation: SecretId::random(),
            ttl,
            table: Arc::new(Mutex::new(LeaseTable::new(ttl, ttl * CLAIM_MAX_TTLS))),
            records: Mutex::new(Recent::new()),
            waiting: Arc::new(Semaphore::new(WAITING_MAX)),
        }
    }

    pub(crate) fn issuer(&self, address: Address, control: Option<ControlAddress>) -> Issuer {
        let ttl_ms = self.ttl.as_millis() as u64;
        Issuer { address, incarnation: self.incarnation, ttl_ms, control }
    }

    pub(crate) fn offer(
        &self,
        ticket: &Ticket,
        blocks: Arc<Blocks>,
        checksums: Option<LenderChecksums>,
        shard: Option<LentShard>,
    ) {
        let region = blocks.region().hold(Holder::Lease);
        let lent = LentBlocks { region, blocks, digest: ticket.digest, checksums, shard };
        self.table.lock().offer(ticket.lease, Held::Blocks(lent), now());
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

    fn handle_request(&self, peer: PeerId, request: Request) -> Result<Answer, Refusal> {
        let Request { incarnation, lease, action } = request;
        if incarnation != self.incarnation {
            return Err(Refusal::Restarted);
        }
        let mut table = self.table.lock();
        let now = now();
        match action {
            Action::Retired => return Err(refuse(wire::mismatch("1.0").into())),
            Action::Claim { claimant, digest, blocks } => {
                return table.claim(lease, claimant, peer, now, |held| {
                    self.grant(held.blocks()?, digest, to_usize(blocks))
                });
            }
            Action::GetChecksum { claimant, blocks } => {
                return table.claim(lease, claimant, peer, now, |held| {
                    held.blocks()?.checksum_when_ready(to_usize(blocks))
                });
            }
            Action::Take { claimant, digest, blocks, expected } => {
                return table.claim(lease, claimant, peer, now, |held| {
                    held.take(digest, to_usize(blocks), expected).map(Answer::Now)
                });
            }
            Action::OpenShare(share) => {
                let whole = lease.share(share.index);
                let select = |held: &Held| held.blocks()?.share(&share).map(Held::Blocks);
                let held = table.open_share(whole, share.index, share.count, now, select)?;
                let lent = held.blocks().ok_or(Refusal::Taken)?;
                return Ok(Answer::Now(encode(Some(lent.blocks.len() as u32))));
            }
            Action::Renew { claimant } => table.renew(lease, claimant, peer, now)?,
            Action::Commit { claimant } => table.commit(lease, claimant, now)?,
            Action::Release { claimant } => table.release(lease, claimant, now),
            Action::Report { record } => {
                let record = Record::parse(record.as_bytes()).ok_or(Refusal::Malformed)?;
                self.records.lock().add(lease, record);
            }
            Action::GetRecord => {
                let record = Record::total(self.records.lock().range(lease.with_shares()));
                return Ok(Answer::Now(encode(record.as_ref().map(Record::to_string))));
            }
        }
        Ok(Answer::Now(encode(None::<()>)))
    }

    fn grant(&self, lent: &LentBlocks, digest: Digest, blocks: Range<usize>) -> Option<Answer> {
        if digest != lent.digest || !lent.has(&blocks) {
            return None;
        }
        let checksum = match &lent.checksums {
            None => Checksum::Off,
            Some(checksums) => {
                checksums.poll(blocks.clone()).map_or(Checksum::Pending, Checksum::Ready)
            }
        };
        let key = lent.region.key();
        Some(Answer::Now(encode(Some(Grant {
            key: key.clone(),
            extents: lent.blocks.extents(blocks),
            block_size: lent.blocks.block_size(),
            reserved: 0,
            ttl_ms: self.ttl.as_millis() as u64,
            checksum,
            rail_keys: key.rail_keys.clone(),
        }))))
    }

    fn respond(&self, peer: PeerId, request: Result<Request, TransportError>, reply: Reply) {
        let request = match request {
            Ok(request) => request,
            Err(error) => return reply.send(encode_refusal(refuse(error))),
        };
        let lease = request.lease;
        match self.handle_request(peer, request) {
            Err(refusal) => reply.send(encode_refusal(refusal)),
            Ok(Answer::Now(response)) => reply.send(response),
            Ok(Answer::Later(runtime, response)) => {
                let Ok(permit) = Arc::clone(&self.waiting).try_acquire_owned() else { return };
                // Weak, so that a waiting request does not keep the leases of a dropped node.
                let table = Arc::downgrade(&self.table);
                runtime.spawn(async move {
                    let refusal = || Some(encode_refusal(table.upgrade()?.lock().why_ended(lease)));
                    if let Some(response) = response.await.or_else(refusal) {
                        reply.send(response);
                    }
                    drop(permit);
                });
            }
        }
    }
}

impl Held {
    fn blocks(&self) -> Option<&LentBlocks> {
        match self {
            Self::Blocks(lent) => Some(lent),
            Self::Response(_) => None,
        }
    }

    /// The response to [`Action::Take`], or `None` for the wrong digest or range.
    fn take(&mut self, digest: Digest, blocks: Range<usize>, expected: Expected) -> Option<Bytes> {
        let taken = match self {
            Self::Response(response) => return Some(response.clone()),
            Self::Blocks(lent) if digest != lent.digest || !lent.has(&blocks) => return None,
            Self::Blocks(lent) => lent.copy(blocks, expected),
        };
        let response = encode(Some(&taken));
        if taken.is_some() {
            *self = Self::Response(response.clone());
        }
        Some(response)
    }
}

impl LentBlocks {
    fn copy(&self, blocks: Range<usize>, expected: Expected) -> Option<Taken> {
        let memory = self.region.memory();
        let len = blocks.len() * self.blocks.block_size();
        let shape = (self.blocks.block_size(), self.blocks.planes());
        if shape != (expected.block_size, expected.planes)
            || len > wire::TAKE_BYTES_MAX
            || memory.kind() != MemoryKind::Host
        {
            return None;
        }
        let checksum = match expected.has_checksum {
            true => Some(self.checksums.as_ref()?.compute(blocks.clone())),
            false => None,
        };
        let mut bytes = Vec::with_capacity(len);
        for (_, range) in self.blocks.extents(blocks).slice(0..len) {
            memory.copy_to(range, &mut bytes);
        }
        Some(Taken { checksum, bytes: bytes.into() })
    }

    fn share(&self, share: &Share) -> Option<Self> {
        let lent = self.shard.as_ref().filter(|lent| lent.digest == share.digest)?;
        let blocks = Arc::new(lent.shard.view(&self.blocks, &lent.counts, &share.selection)?);
        let checksums =
            lent.hashing.as_ref().map(|runtime| LenderChecksums::start(&blocks, runtime));
        let region = self.region.hold(Holder::Lease);
        Some(Self { region, blocks, digest: lent.digest, checksums, shard: None })
    }

    fn has(&self, blocks: &Range<usize>) -> bool {
        !blocks.is_empty() && blocks.end <= self.blocks.len()
    }

    fn checksum_when_ready(&self, blocks: Range<usize>) -> Option<Answer> {
        let checksums = self.checksums.as_ref().filter(|_| self.has(&blocks))?;
        if let Some(checksum) = checksums.poll(blocks.clone()) {
            return Some(Answer::Now(encode(Some(checksum))));
        }
        let response = checksums.wait(blocks).map(|checksum| Some(encode(Some(checksum?))));
        Some(Answer::Later(checksums.runtime.clone(), response.boxed()))
    }
}

impl Service for Lender {
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply) {
        self.respond(peer, wire::decode(&request), reply);
    }

    fn peer_gone(&self, peer: PeerId) {
        self.table.lock().peer_gone(peer);
    }
}

/// What a lender offers at its control address: releases and records, and no claims.
pub(crate) struct ControlService(pub(crate) Arc<Lender>);

impl Service for ControlService {
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply) {
        let request = wire::decode(&request).and_then(|request: Request| match request.action {
            Action::Release { .. } | Action::GetRecord => Ok(request),
            _ => Err(TransportError::Malformed),
        });
        self.0.respond(peer, request, reply);
    }

    fn peer_gone(&self, _: PeerId) {}
}

/// A reader of another version learns ours from the first byte of the refusal.
fn refuse(error: TransportError) -> Refusal {
    error.log_refusal("a reader");
    Refusal::Malformed
}

fn encode<T: Serialize>(value: Option<T>) -> Bytes {
    wire::encode(&Response::Ok(value))
}

fn encode_refusal(refusal: Refusal) -> Bytes {
    wire::encode(&Response::<()>::Err(refusal))
}

fn to_usize(blocks: Range<u32>) -> Range<usize> {
    blocks.start as usize..blocks.end as usize
}

/// Tokio's clock, which tests can make virtual.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

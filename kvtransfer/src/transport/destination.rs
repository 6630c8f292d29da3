//! Cancel safety: a read owns its destination, and only its own completion gives that back.
#![allow(unsafe_code, reason = "a destination is its blocks' only owner")]

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use scopeguard::ScopeGuard;
use tokio::{runtime::Handle, sync::oneshot, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{Connection, ReadRequest, TransportError};
use crate::{
    Blocks, MemoryKind,
    checksum::ReaderChecksum,
    extents::Extents,
    ledger::{Holder, Region, RegionKey},
    threads,
};

/// How long an abandoned read may take to end before its connection is closed. After the same time
/// again, its blocks are shown as quarantined.
const CANCEL_GRACE: Duration = Duration::from_secs(2);

/// The blocks, and the checksum of what arrived if one was asked for and every byte came once.
type Outcome = Result<(Blocks, Option<u64>), TransportError>;
/// How a part of a read ended, and how many of its bytes had arrived.
pub(super) type PartOutcome = (Result<(), TransportError>, usize);
/// An injected fault: the part of the stream that it hits, and what it does to those bytes.
type Corruption = (Range<usize>, Box<dyn Fn(&mut [u8]) + Send + Sync>);

/// What the parts of one read share. The read completes when the last reference is released.
struct Target {
    blocks: Blocks,
    extents: Extents,
    region: Region,
    checksum: Option<ReaderChecksum>,
    corruption: OnceLock<Corruption>,
    result: OnceLock<Result<(), TransportError>>,
    responder: oneshot::Sender<Outcome>,
    runtime: Handle,
}

impl Target {
    /// # Safety
    ///
    /// Nothing else may touch `part` of the stream during the call.
    unsafe fn edit(&self, part: Range<usize>, mut each: impl FnMut(&mut [u8])) {
        let memory = self.region.memory();
        for (_, range) in self.extents.slice(part).filter(|_| memory.kind() == MemoryKind::Host) {
            // SAFETY: the caller has the range to itself, and one slice lives at a time.
            each(unsafe { memory.slice_mut(range) });
        }
    }

    /// # Safety
    ///
    /// The transport must have finished writing to `part` of the stream.
    unsafe fn on_received(&self, part: Range<usize>) {
        if let Some((range, corrupt)) = self.corruption.get() {
            let overlap = part.start.max(range.start)..part.end.min(range.end);
            // SAFETY: the transport is done with `part`, and none of it has been hashed.
            unsafe { self.edit(overlap, corrupt) };
        }
        if let Some(checksum) = &self.checksum {
            // SAFETY: a cell is hashed once the transport has finished writing to all its parts.
            unsafe { checksum.add(&self.blocks, part) };
        }
    }

    fn release(self: Arc<Self>) {
        let Some(Self { mut blocks, region, checksum, result, responder, .. }) =
            Arc::into_inner(self)
        else {
            return;
        };
        drop(region);
        blocks.end_write();
        let result = result.into_inner().unwrap_or_else(|| Err(stopped()));
        // If the reader has gone, this drops the blocks, which returns them to their pool.
        let _ =
            responder.send(result.map(|()| (blocks, checksum.and_then(ReaderChecksum::finish))));
    }
}

/// The destination of a read, or of a part of one. A transport keeps it for as long as anything may
/// write there, reports each range that has arrived, and then calls [`Self::finish`].
pub(crate) struct Destination {
    target: Arc<Target>,
    extents: Extents,
    /// Where this part starts in the whole read's stream.
    start: usize,
    received: AtomicUsize,
    /// Set for a part. The result of the whole read goes to the target.
    part_responder: Option<oneshot::Sender<PartOutcome>>,
}

impl Destination {
    fn new(target: Arc<Target>, extents: Extents, start: usize) -> Self {
        Self { target, extents, start, received: 0.into(), part_responder: None }
    }

    /// The first `count` of `blocks`, and the receiver of the read's outcome.
    fn whole(
        blocks: Blocks,
        count: usize,
        checksum: Option<ReaderChecksum>,
    ) -> (Self, oneshot::Receiver<Outcome>) {
        let (responder, completion) = oneshot::channel();
        let extents = blocks.extents(0..count);
        let target = Target {
            region: blocks.region().hold(Holder::Operation),
            blocks,
            extents: extents.clone(),
            checksum,
            corruption: OnceLock::new(),
            result: OnceLock::new(),
            responder,
            runtime: Handle::current(),
        };
        (Self::new(Arc::new(target), extents, 0), completion)
    }

    /// Where the bytes go, in the region.
    pub(crate) fn extents(&self) -> &Extents {
        &self.extents
    }

    pub(crate) fn region(&self) -> &Region {
        &self.target.region
    }

    /// A destination for `part` of the stream, and the receiver of its outcome.
    ///
    /// # Safety
    ///
    /// Until the part has finished, nothing else may write to its range.
    pub(super) unsafe fn part(&self, part: Range<usize>) -> (Self, oneshot::Receiver<PartOutcome>) {
        let (responder, outcome) = oneshot::channel();
        let start = self.start + part.start;
        let destination = Self::new(Arc::clone(&self.target), self.extents.part(part), start);
        (Self { part_responder: Some(responder), ..destination }, outcome)
    }

    /// Copies in the bytes that stand at `position` in the stream, and reports them as received.
    pub(crate) fn write(
        &mut self,
        position: usize,
        mut bytes: &[u8],
    ) -> Result<(), TransportError> {
        let end = position.checked_add(bytes.len()).filter(|&end| end <= self.extents.len());
        let part = position..end.ok_or(TransportError::Malformed)?;
        self.edit(part.clone(), |range| {
            let (head, rest) = bytes.split_at(range.len());
            range.copy_from_slice(head);
            bytes = rest;
        });
        // SAFETY: the copy is over, and `self` is borrowed mutably.
        unsafe { self.on_received(part) };
        Ok(())
    }

    /// Calls `each` on the memory of `part` of the stream, range by range. For GPU memory it does
    /// nothing.
    pub(crate) fn edit(&mut self, part: Range<usize>, each: impl FnMut(&mut [u8])) {
        // SAFETY: the range belongs to this destination, which is borrowed mutably.
        unsafe { self.target.edit(self.in_whole_read(part), each) };
    }

    /// Reports that `part` has arrived, and hashes it on this thread, whose cache still holds it.
    ///
    /// # Safety
    ///
    /// Nothing may write to `part` again.
    pub(super) unsafe fn on_received(&self, part: Range<usize>) {
        self.received.fetch_add(part.len(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.target.on_received(self.in_whole_read(part)) };
    }

    /// Reports that a device has written `part`. Another thread hashes it, so that the caller can
    /// keep the device busy.
    ///
    /// # Safety
    ///
    /// Nothing may write to `part` again.
    pub(super) unsafe fn on_received_by_device(&self, part: Range<usize>) {
        self.received.fetch_add(part.len(), Relaxed);
        if self.target.checksum.is_none() && self.target.corruption.get().is_none() {
            return;
        }
        let target = Arc::clone(&self.target);
        let part = self.in_whole_read(part);
        self.target.runtime.spawn(threads::run_hashing(move || {
            // SAFETY: the caller's promise.
            unsafe { target.on_received(part) };
            target.release();
        }));
    }

    fn in_whole_read(&self, part: Range<usize>) -> Range<usize> {
        let len = self.extents.len();
        self.start + part.start.min(len)..self.start + part.end.min(len)
    }

    /// For fault injection: applies `corrupt` to the bytes of `part` as they arrive.
    pub(crate) fn corrupt_on_arrival(
        &self,
        part: Range<usize>,
        corrupt: impl Fn(&mut [u8]) + Send + Sync + 'static,
    ) {
        let _ = self.target.corruption.set((self.in_whole_read(part), Box::new(corrupt)));
    }

    /// Completes the read. The transport must not write to the blocks after this call.
    pub(crate) fn finish(self, result: Result<(), TransportError>) {
        let Self { target, received, part_responder, .. } = self;
        if let Some(responder) = part_responder {
            target.release();
            let _ = responder.send((result, received.into_inner()));
        } else {
            let _ = target.result.set(result);
            target.release();
        }
    }
}

fn stopped() -> TransportError {
    TransportError::connection("the transport has stopped")
}

/// Copies bytes that came in a reply into the first `count` of `blocks`.
pub(crate) async fn copy_in(
    bytes: &[u8],
    blocks: Blocks,
    count: usize,
    checksum: Option<ReaderChecksum>,
) -> Outcome {
    let (mut destination, completion) = Destination::whole(blocks, count, checksum);
    let result = destination.write(0, bytes);
    destination.finish(result);
    completion.await.unwrap_or_else(|_| Err(stopped()))
}

/// Reads `source` into the first `count` of `blocks`. The future may be dropped at any time.
pub(crate) async fn read(
    connection: &Arc<dyn Connection>,
    key: RegionKey,
    source: Extents,
    blocks: Blocks,
    count: usize,
    checksum: Option<ReaderChecksum>,
) -> Outcome {
    let block_count = blocks.len() as u64;
    let pool = blocks.pool().clone();
    let (destination, completion) = Destination::whole(blocks, count, checksum);
    let cancelled = CancellationToken::new();
    connection.read(ReadRequest { key, source, destination, cancelled: cancelled.clone() });
    let connection = Arc::clone(connection);
    let in_flight = InFlight { completion, cancelled, connection, pool, block_count };
    let runtime = Handle::current();
    let mut abandon_on_drop =
        scopeguard::guard(in_flight, |read| drop(runtime.spawn(read.abandon())));
    let outcome = (&mut abandon_on_drop.completion).await;
    ScopeGuard::into_inner(abandon_on_drop);
    outcome.unwrap_or_else(|_| Err(stopped()))
}

struct InFlight {
    completion: oneshot::Receiver<Outcome>,
    cancelled: CancellationToken,
    connection: Arc<dyn Connection>,
    pool: crate::Pool,
    block_count: u64,
}

impl InFlight {
    /// Cancels the read, then closes its connection, then quarantines its blocks. The blocks are
    /// never freed before the read completes.
    async fn abandon(mut self) {
        self.cancelled.cancel();
        self.connection.on_read_cancelled();
        if timeout(CANCEL_GRACE, &mut self.completion).await.is_ok() {
            return;
        }
        self.connection.close();
        if timeout(CANCEL_GRACE, &mut self.completion).await.is_ok() {
            return;
        }
        tracing::warn!(
            blocks = self.block_count,
            "quarantined the blocks of a read that will not end"
        );
        let quarantined = &self.pool.region().counts().blocks_quarantined;
        quarantined.fetch_add(self.block_count, Relaxed);
        let _ = self.completion.await;
        quarantined.fetch_sub(self.block_count, Relaxed);
    }
}

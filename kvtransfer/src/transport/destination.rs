//! Cancel safety: a read owns its destination, and only its own completion gives that back.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{runtime::Handle, sync::oneshot, time::timeout};

use super::{Cancel, Connection, TransportError};
use crate::{
    Blocks, MemoryKind,
    extents::Extents,
    ledger::{Holder, Region, RegionKey},
};

/// How long an abandoned read may take to end before its connection is closed. After the same time
/// again, its blocks are shown as quarantined.
pub(crate) const CANCEL_GRACE: Duration = Duration::from_secs(2);

type Outcome = Result<Blocks, TransportError>;
type FinishHook = Box<dyn FnOnce(&mut Destination) + Send + Sync>;

/// The destination of a read. A transport keeps it for as long as anything may write there.
pub(crate) struct Destination {
    blocks: Blocks,
    extents: Extents,
    region: Region,
    responder: oneshot::Sender<Outcome>,
    finish_hook: Option<FinishHook>,
}

impl Destination {
    /// Where the bytes go, in the region.
    pub(crate) fn extents(&self) -> &Extents {
        &self.extents
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    /// Copies in the bytes that stand at `position` in the stream.
    pub(crate) fn write(
        &mut self,
        position: usize,
        mut bytes: &[u8],
    ) -> Result<(), TransportError> {
        let end = position.checked_add(bytes.len()).filter(|&end| end <= self.extents.len());
        self.edit(position..end.ok_or(TransportError::Malformed)?, |part| {
            let (head, rest) = bytes.split_at(part.len());
            part.copy_from_slice(head);
            bytes = rest;
        });
        Ok(())
    }

    /// Calls `each` on the memory of `part` of the stream, range by range. For GPU memory it does
    /// nothing.
    #[allow(unsafe_code, reason = "a destination is its blocks' only owner")]
    pub(crate) fn edit(&mut self, part: Range<usize>, mut each: impl FnMut(&mut [u8])) {
        let memory = self.region.memory();
        for (_, range) in self.extents.slice(part).filter(|_| memory.kind() == MemoryKind::Host) {
            // SAFETY: the range is of its blocks, it is borrowed mutably, and one slice lives at a time.
            each(unsafe { memory.slice_mut(range) });
        }
    }

    /// Runs `hook` when the transport has finished, before the reader is told. Only fault injection
    /// uses this.
    pub(crate) fn on_finish(&mut self, hook: impl FnOnce(&mut Self) + Send + Sync + 'static) {
        self.finish_hook = Some(Box::new(hook));
    }

    /// Completes the read. The transport must not write to the blocks after this call.
    pub(crate) fn finish(mut self, outcome: Result<(), TransportError>) {
        if let Some(hook) = self.finish_hook.take() {
            hook(&mut self);
        }
        let Self { blocks, region, responder, .. } = self;
        drop(region);
        // If the reader has gone, this drops the blocks, which returns them to their pool.
        let _ = responder.send(outcome.map(|()| blocks));
    }
}

/// Reads `source` into the first `count` of `blocks`. The future may be dropped at any time.
pub(crate) async fn read(
    connection: &Arc<dyn Connection>,
    key: RegionKey,
    source: Extents,
    blocks: Blocks,
    count: usize,
) -> Outcome {
    let (sender, responder) = oneshot::channel();
    let block_count = blocks.len() as u64;
    let pool = blocks.pool().clone();
    let extents = blocks.extents(0..count);
    let region = blocks.region().hold(Holder::Operation);
    let destination = Destination { blocks, extents, region, responder: sender, finish_hook: None };
    let cancel = connection.read(key, source, destination);
    let connection = Arc::clone(connection);
    let mut guard = AbandonOnDrop(
        Some(InFlight { responder, cancel, connection, pool, block_count }),
        Handle::current(),
    );
    let outcome = match &mut guard.0 {
        Some(in_flight) => (&mut in_flight.responder).await.ok(),
        None => None,
    };
    guard.0 = None;
    outcome.unwrap_or_else(|| Err(TransportError::connection("the transport has stopped")))
}

struct InFlight {
    responder: oneshot::Receiver<Outcome>,
    cancel: Cancel,
    connection: Arc<dyn Connection>,
    pool: crate::Pool,
    block_count: u64,
}

impl InFlight {
    /// Cancels the read, then closes its connection, then quarantines its blocks. The blocks are
    /// never freed before the read completes.
    async fn abandon(mut self) {
        (self.cancel)();
        if timeout(CANCEL_GRACE, &mut self.responder).await.is_ok() {
            return;
        }
        self.connection.close();
        if timeout(CANCEL_GRACE, &mut self.responder).await.is_ok() {
            return;
        }
        tracing::warn!(
            blocks = self.block_count,
            "quarantined the blocks of a read that will not end"
        );
        let quarantined = &self.pool.region().counts().blocks_quarantined;
        quarantined.fetch_add(self.block_count, Relaxed);
        let _ = self.responder.await;
        quarantined.fetch_sub(self.block_count, Relaxed);
    }
}

struct AbandonOnDrop(Option<InFlight>, Handle);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        if let Some(in_flight) = self.0.take() {
            self.1.spawn(in_flight.abandon());
        }
    }
}

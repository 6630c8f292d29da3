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

/// How long an abandoned read has to end, before its connection is closed; and then as long again,
/// before its blocks are shown as quarantined.
pub(crate) const CANCEL_GRACE: Duration = Duration::from_secs(2);

type Outcome = Result<Blocks, TransportError>;
type LastTouch = Box<dyn FnOnce(&mut Landing) + Send + Sync>;

/// The destination of a read. A transport keeps it for as long as anything may write there.
pub(crate) struct Landing {
    blocks: Blocks,
    extents: Extents,
    region: Region,
    done: oneshot::Sender<Outcome>,
    last_touch: Option<LastTouch>,
}

impl Landing {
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

    /// Hands over this part of the stream, piece by piece; or nothing, if it is on a device.
    #[allow(unsafe_code, reason = "a landing is its blocks' only owner")]
    pub(crate) fn edit(&mut self, part: Range<usize>, mut each: impl FnMut(&mut [u8])) {
        let memory = self.region.memory();
        for (_, range) in self.extents.slice(part).filter(|_| memory.kind() == MemoryKind::Host) {
            // SAFETY: the range is of its blocks, it is borrowed mutably, and one slice lives at a time.
            each(unsafe { memory.slice_mut(range) });
        }
    }

    /// For faults: `touch` runs when the transport has finished, before anyone else hears of it.
    pub(crate) fn on_finish(&mut self, touch: impl FnOnce(&mut Self) + Send + Sync + 'static) {
        self.last_touch = Some(Box::new(touch));
    }

    /// Declares that nothing will write here any more.
    pub(crate) fn finish(mut self, outcome: Result<(), TransportError>) {
        if let Some(touch) = self.last_touch.take() {
            touch(&mut self);
        }
        let Self { blocks, region, done, .. } = self;
        drop(region);
        // With nobody waiting, the blocks return to their pool.
        let _ = done.send(outcome.map(|()| blocks));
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
    let (sender, done) = oneshot::channel();
    let (held, pool) = (blocks.len() as u64, blocks.pool().clone());
    let (extents, region) = (blocks.extents(0..count), blocks.region().hold(Holder::Operation));
    let landing = Landing { blocks, extents, region, done: sender, last_touch: None };
    let cancel = connection.read(key, source, landing);
    let connection = Arc::clone(connection);
    let mut guard =
        Guard(Some(InFlight { done, cancel, connection, pool, held }), Handle::current());
    let outcome = match &mut guard.0 {
        Some(in_flight) => (&mut in_flight.done).await.ok(),
        None => None,
    };
    guard.0 = None;
    outcome.unwrap_or_else(|| Err(TransportError::connection("the transport has stopped")))
}

struct InFlight {
    done: oneshot::Receiver<Outcome>,
    cancel: Cancel,
    connection: Arc<dyn Connection>,
    pool: crate::Pool,
    held: u64,
}

impl InFlight {
    /// Presses ever harder for the completion, but never frees the blocks without it.
    async fn abandon(mut self) {
        (self.cancel)();
        if timeout(CANCEL_GRACE, &mut self.done).await.is_ok() {
            return;
        }
        self.connection.close();
        if timeout(CANCEL_GRACE, &mut self.done).await.is_ok() {
            return;
        }
        tracing::warn!(blocks = self.held, "quarantined the blocks of a read that will not end");
        let quarantined = &self.pool.region().counts().blocks_quarantined;
        quarantined.fetch_add(self.held, Relaxed);
        let _ = self.done.await;
        quarantined.fetch_sub(self.held, Relaxed);
    }
}

struct Guard(Option<InFlight>, Handle);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(in_flight) = self.0.take() {
            self.1.spawn(in_flight.abandon());
        }
    }
}

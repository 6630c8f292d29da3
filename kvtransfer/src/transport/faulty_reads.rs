//! What each fault does to a read.

use std::sync::Arc;

use tokio::{runtime::Handle, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    TransportError,
    extents::Extents,
    faults::{Fault, FaultKind},
    ledger::RegionKey,
    transport::{Cancel, Connection, Destination},
};

/// The byte that a short read leaves in its missing part, and that a late write writes everywhere.
const JUNK: u8 = 0xa5;

pub(super) struct Read {
    pub(super) connection: Arc<dyn Connection>,
    pub(super) key: RegionKey,
    pub(super) source: Extents,
    pub(super) destination: Destination,
}

impl Read {
    pub(super) fn start_with_fault(mut self, fault: Fault, runtime: &Handle) -> Cancel {
        let position = fault.place as usize % self.source.len().max(1);
        match fault.kind {
            FaultKind::Delay | FaultKind::Stall | FaultKind::LateWrite => {
                let token = CancellationToken::new();
                runtime.spawn(self.delay_or_stall(fault, token.clone()));
                return Box::new(move || token.cancel());
            }
            FaultKind::QueuePairError => {
                let connection = Arc::clone(&self.connection);
                let cancel = self.start();
                connection.close();
                return cancel;
            }
            FaultKind::FlipBit => {
                let flip = move |byte: &mut [u8]| byte[0] ^= 1 << (fault.place >> 61);
                self.destination.corrupt_on_arrival(position..position + 1, flip);
            }
            FaultKind::ShortRead => {
                self.destination.corrupt_on_arrival(position..usize::MAX, |part| part.fill(JUNK));
            }
            FaultKind::StaleKey => {
                self.key.secret ^= 1;
                // Cut to the length of a verbs key. UCX would parse a corrupt key of its own length
                // without any check.
                for key in self.key.rail_keys.iter_mut().chain([&mut self.key.packed]) {
                    *key = key.iter().take(4).map(|byte| !byte).collect();
                }
            }
            _ => {}
        }
        self.start()
    }

    fn start(self) -> Cancel {
        self.connection.read(self.key, self.source, self.destination)
    }

    async fn delay_or_stall(mut self, fault: Fault, cancelled: CancellationToken) {
        if fault.kind == FaultKind::Delay
            && cancelled.run_until_cancelled(sleep(fault.time)).await.is_some()
        {
            let finished = CancellationToken::new();
            self.destination.keep_until_finished(finished.clone().drop_guard());
            let cancel = self.start();
            if finished.run_until_cancelled(cancelled.cancelled()).await.is_some() {
                cancel();
            }
            return;
        }
        cancelled.cancelled().await;
        if fault.kind == FaultKind::LateWrite {
            sleep(fault.time).await;
            self.destination.edit(0..usize::MAX, |part| part.fill(JUNK));
        }
        self.destination.finish(Err(TransportError::Cancelled));
    }
}

//! What each fault does to a read.

use std::sync::Arc;

use tokio::{runtime::Handle, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Fault, FaultKind};
use crate::{
    TransportError,
    extents::Extents,
    ledger::RegionKey,
    transport::{Cancel, Connection, Landing},
};

/// What a short read leaves in its end, and a late write everywhere.
const JUNK: u8 = 0xa5;

pub(super) struct Read {
    pub(super) connection: Arc<dyn Connection>,
    pub(super) key: RegionKey,
    pub(super) source: Extents,
    pub(super) landing: Landing,
}

impl Read {
    pub(super) fn suffer(mut self, fault: Fault, runtime: &Handle) -> Cancel {
        let position = fault.place as usize % self.source.len().max(1);
        match fault.kind {
            FaultKind::Delay | FaultKind::Stall | FaultKind::LateWrite => {
                let token = CancellationToken::new();
                runtime.spawn(self.hold_up(fault, token.clone()));
                return Box::new(move || token.cancel());
            }
            FaultKind::QueuePairError => {
                let connection = Arc::clone(&self.connection);
                let cancel = self.start();
                connection.close();
                return cancel;
            }
            FaultKind::FlipBit => self.landing.on_finish(move |landing| {
                landing.edit(position..position + 1, |byte| byte[0] ^= 1 << (fault.place >> 61));
            }),
            FaultKind::ShortRead => self.landing.on_finish(move |landing| {
                landing.edit(position..usize::MAX, |part| part.fill(JUNK));
            }),
            FaultKind::StaleKey => {
                self.key.secret ^= 1;
                // As long as a verbs key. UCX would parse a spoilt key of its own unchecked.
                self.key.packed = self.key.packed.iter().take(4).map(|byte| !byte).collect();
            }
            _ => {}
        }
        self.start()
    }

    fn start(self) -> Cancel {
        self.connection.read(self.key, self.source, self.landing)
    }

    async fn hold_up(mut self, fault: Fault, cancelled: CancellationToken) {
        if fault.kind == FaultKind::Delay
            && cancelled.run_until_cancelled(sleep(fault.time)).await.is_some()
        {
            let over = CancellationToken::new();
            let guard = over.clone().drop_guard();
            self.landing.on_finish(|_| drop(guard));
            let cancel = self.start();
            if over.run_until_cancelled(cancelled.cancelled()).await.is_some() {
                cancel();
            }
            return;
        }
        cancelled.cancelled().await;
        if fault.kind == FaultKind::LateWrite {
            sleep(fault.time).await;
            self.landing.edit(0..usize::MAX, |part| part.fill(JUNK));
        }
        self.landing.finish(Err(TransportError::Cancelled));
    }
}

//! A place at a decode worker. It is taken before prefill, so no request queues on a running lease.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvgate_protocol::Leg;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{detached::Detached, failure::Failure};
use crate::{
    Shared,
    fleet::{Hold, ShimSlot},
};

/// After waiting this long at a full worker, a request looks for another.
pub(super) const WAIT_SLICE: Duration = Duration::from_millis(250);

pub(super) struct Seat {
    pub(super) worker: Hold,
    /// The key of the prefill worker whose hand-off it was given.
    pub(super) partner: Option<u64>,
    pub(super) shim_slot: Option<ShimSlot>,
    _slot: OwnedSemaphorePermit,
}

impl Seat {
    /// Takes a slot of this gateway's, and then one of the shim's. `None` if none came free.
    pub(super) async fn take(
        shared: &Shared,
        worker: Hold,
        wait: Duration,
    ) -> Result<Option<Self>, Failure> {
        let start = Instant::now();
        let Ok(Ok(slot)) = timeout(wait, Arc::clone(&worker.slots).acquire_owned()).await else {
            return Ok(None);
        };
        let mut seat = Self { worker, partner: None, shim_slot: None, _slot: slot };
        let Some(shim) = seat.worker.facts.read().shim.clone() else { return Ok(Some(seat)) };

        // It has to outlast the prefill.
        let ttl = shared.config.timeouts.first_token + shared.config.timeouts.connect;
        let wait = wait.saturating_sub(start.elapsed());
        let reserved = Detached::new(shared, |_| ShimSlot::reserve(shim, ttl, wait)).await;
        seat.shim_slot = reserved.map_err(|error| Failure::shim(&error))?;
        Ok(seat.shim_slot.is_some().then_some(seat))
    }

    pub(super) fn on_success(&self) {
        self.worker.on_success(self.partner);
    }

    pub(super) fn none_free() -> Failure {
        crate::admission::refusal("no_slot", "no decode slot came free in time")
            .on(Leg::Decode)
            .into()
    }
}

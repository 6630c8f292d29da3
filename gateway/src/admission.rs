//! Admission by count and by bytes, behind a bounded queue.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use kvgate_protocol::ApiError;
use metrics::gauge;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::Limits;

/// Bytes are counted in these, so that any body fits a semaphore's 32 bits.
const UNIT: usize = 1024;

pub(crate) struct Admission {
    limits: Limits,
    requests: Arc<Semaphore>,
    units: Arc<Semaphore>,
    queue: Semaphore,
}

/// Room for one request's body.
pub(crate) struct BodyPermit(OwnedSemaphorePermit);

impl Admission {
    pub(crate) fn new(limits: &Limits) -> Self {
        // Never less than one body, which could then wait for ever.
        let buffered_bytes = limits.buffered_bytes.max(limits.payload_bytes);
        Self {
            requests: Arc::new(Semaphore::new(limits.requests)),
            units: Arc::new(Semaphore::new(units(buffered_bytes) as usize)),
            queue: Semaphore::new(limits.queue),
            limits: Limits { buffered_bytes, ..limits.clone() },
        }
    }

    /// Admits a request whose body is said to have `bytes`, before any of it is read.
    pub(crate) async fn admit(
        &self,
        bytes: usize,
        patience: Duration,
    ) -> Result<(OwnedSemaphorePermit, BodyPermit), ApiError> {
        if let Ok(request) = Arc::clone(&self.requests).try_acquire_owned()
            && let Ok(body) = Arc::clone(&self.units).try_acquire_many_owned(units(bytes))
        {
            return Ok((request, BodyPermit(body)));
        }
        let _place =
            self.queue.try_acquire().map_err(|_| refusal("queue_full", "the queue is full"))?;
        let both = async {
            let request = Arc::clone(&self.requests).acquire_owned().await.ok()?;
            let body = Arc::clone(&self.units).acquire_many_owned(units(bytes)).await.ok()?;
            Some((request, BodyPermit(body)))
        };
        let admitted = timeout(patience, both).await.ok().flatten();
        admitted.ok_or_else(|| refusal("queue_timeout", "the request waited too long in the queue"))
    }

    pub(crate) fn publish_gauges(&self) {
        let Limits { requests, queue, buffered_bytes, .. } = self.limits;
        let units_in_use = units(buffered_bytes) as usize - self.units.available_permits();
        gauge!("kvgate_requests_open").set((requests - self.requests.available_permits()) as f64);
        gauge!("kvgate_requests_queued").set((queue - self.queue.available_permits()) as f64);
        gauge!("kvgate_buffered_bytes").set((units_in_use * UNIT) as f64);
    }
}

impl BodyPermit {
    /// For a body that did not say its size. It does not wait: two such could wait for each other.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        if let more @ 1.. = units(bytes).saturating_sub(self.0.num_permits() as u32) {
            let granted = Arc::clone(self.0.semaphore()).try_acquire_many_owned(more);
            self.0.merge(
                granted.map_err(|_| refusal("buffers_full", "there is no room for the body"))?,
            );
        }
        Ok(())
    }
}

fn units(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT).try_into().unwrap_or(u32::MAX)
}

pub(crate) fn refusal(cause: &'static str, message: &'static str) -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, cause, message)
}

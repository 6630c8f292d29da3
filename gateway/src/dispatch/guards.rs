//! What a request holds at the scheduler. Each guard gives its part back on drop.

use std::{sync::Arc, time::Duration};

use kvgate_scheduler::{Fleet, Load, Outcome, PickReason, RequestId, Role, Time, Upload};

use super::dispatcher::Dispatcher;
use crate::upstream::{ShimSlot, Worker};

/// A request's body, in the budget of buffered bytes.
pub(crate) struct BodyGuard {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) request: RequestId,
}

impl BodyGuard {
    /// The guard for the same request's reply.
    pub(crate) fn reply_guard(&self) -> ReplyGuard {
        ReplyGuard { dispatcher: Arc::clone(&self.dispatcher), request: self.request }
    }
}

impl Drop for BodyGuard {
    fn drop(&mut self) {
        self.dispatcher.update(|state, _| state.scheduler.release_body(self.request));
    }
}

/// A request's reply, in the budget of buffered replies.
pub(crate) struct ReplyGuard {
    dispatcher: Arc<Dispatcher>,
    request: RequestId,
}

impl ReplyGuard {
    /// Waits until there is room for the reply so far. Meanwhile the rest stays with its worker.
    pub(crate) async fn buffer(&self, reply: Upload) {
        let Self { dispatcher, request } = self;
        loop {
            let room = dispatcher.reply_room.notified();
            if dispatcher.update(|state, _| state.scheduler.buffer_reply(*request, reply)) {
                break;
            }
            room.await;
        }
        // A reply of unknown length holds others back until it is whole.
        if reply.received >= reply.expected {
            dispatcher.reply_room.notify_waiters();
        }
    }
}

impl Drop for ReplyGuard {
    fn drop(&mut self) {
        self.dispatcher.update(|state, _| state.scheduler.release_reply(self.request));
        self.dispatcher.reply_room.notify_waiters();
    }
}

/// What is kept of a stream in order to resume it, in the budget of buffered bytes.
pub(crate) struct TranscriptGuard {
    dispatcher: Arc<Dispatcher>,
    bytes: usize,
}

impl TranscriptGuard {
    /// Charges are rounded to this, so that few events take the scheduler's lock.
    const STEP: usize = 4096;

    pub(crate) fn new(dispatcher: &Arc<Dispatcher>) -> Self {
        Self { dispatcher: Arc::clone(dispatcher), bytes: 0 }
    }

    /// Changes the charge to `bytes`. Returns false if there is no room for that.
    pub(crate) fn cover(&mut self, bytes: usize) -> bool {
        let bytes = bytes.next_multiple_of(Self::STEP);
        let fits = bytes == self.bytes
            || self
                .dispatcher
                .update(|state, _| state.scheduler.resize_transcript(self.bytes, bytes));
        if fits {
            self.bytes = bytes;
        }
        fits
    }
}

impl Drop for TranscriptGuard {
    fn drop(&mut self) {
        self.cover(0);
    }
}

/// One request's share of one worker. If it is dropped before the answer has begun, the scheduler
/// may count the wait against the request's workers.
pub(crate) struct LoadGuard {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) worker: Arc<Worker>,
    /// `None` only during the drop.
    pub(super) load: Option<Load>,
}

impl LoadGuard {
    pub(crate) fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    /// The data-parallel rank, counted from 0, if the worker has several.
    pub(crate) fn rank(&self) -> Option<u32> {
        self.load.as_ref()?.rank()
    }

    /// The worker has served its leg.
    pub(crate) fn on_success(&self) {
        self.worker.liveness.on_replied();
        let worker = self.worker.id;
        self.dispatcher.with_fleet(|fleet, now| {
            fleet.on_outcome(worker, Outcome::Success, now);
            if let Some(load) = self.load.as_ref().filter(|_| self.worker.role() == Role::Prefill) {
                fleet.on_prefilled(load, now);
            }
        });
    }

    /// Why the policy picked the worker.
    pub(crate) fn reason(&self) -> Option<PickReason> {
        self.load.as_ref().map(Load::reason)
    }

    /// This prefill worker now holds blocks for a hand-off.
    pub(crate) fn begin_lease(&self) -> LeaseGuard {
        self.dispatcher.with_fleet(|fleet, _| fleet.begin_lease(self.worker.id));
        LeaseGuard { dispatcher: Arc::clone(&self.dispatcher), prefill: Arc::clone(&self.worker) }
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        if let Some(load) = self.load.take() {
            self.dispatcher.update(|state, now| {
                report_tokens(&self.worker, state.scheduler.fleet_mut(), now);
                state.scheduler.release(load, now);
            });
        }
    }
}

/// A stream's tokens do not take the scheduler's lock, so it is told of them when a wait begins or ends.
pub(super) fn report_tokens(worker: &Worker, fleet: &mut Fleet, now: Time) {
    if worker.liveness.take_has_streamed() {
        fleet.on_tokens(worker.id, now);
    }
}

/// A hand-off that is neither fetched nor released. Its prefill worker is not drained before it ends.
pub(crate) struct LeaseGuard {
    dispatcher: Arc<Dispatcher>,
    prefill: Arc<Worker>,
}

impl LeaseGuard {
    pub(crate) fn prefill(&self) -> &Arc<Worker> {
        &self.prefill
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        self.dispatcher.with_fleet(|fleet, _| fleet.end_lease(self.prefill.id));
    }
}

/// Room at a decode worker. It is taken before prefill starts, so that no request waits in a queue
/// while its lease runs.
pub(crate) struct DecodeSlot {
    /// Until the shim has answered the request that names it.
    pub(crate) shim_slot: Option<ShimSlot>,
    /// The worker whose hand-off the request has.
    pub(crate) prefill: Option<Arc<Worker>>,
    pub(super) load: LoadGuard,
}

impl DecodeSlot {
    pub(crate) fn worker(&self) -> &Arc<Worker> {
        &self.load.worker
    }

    /// The data-parallel rank as the engine numbers it, if the worker has several.
    pub(crate) fn rank(&self) -> Option<u32> {
        self.load.rank().and_then(|index| self.worker().rank(Some(index)).number)
    }

    /// Whether the worker passes its health checks.
    pub(crate) fn is_healthy(&self) -> bool {
        let status =
            self.load.dispatcher.with_fleet(|fleet, now| fleet.status(self.worker().id, now));
        status.is_some_and(|status| status.is_healthy)
    }

    /// The first token has come, or the whole reply.
    pub(crate) fn on_answer_begun(&mut self) {
        let LoadGuard { dispatcher, load: Some(load), .. } = &mut self.load else { return };
        dispatcher.with_fleet(|fleet, now| fleet.on_first_output(load, now));
    }

    /// The first event came `elapsed` after a hand-off of `tokens`.
    pub(crate) fn on_first_event(&self, elapsed: Duration, tokens: u64) {
        let Some(prefill) = &self.prefill else { return };
        self.load.dispatcher.with_fleet(|fleet, now| {
            fleet.on_first_event(prefill.id, self.worker().id, elapsed, tokens, now);
        });
    }

    pub(crate) fn reason(&self) -> Option<PickReason> {
        self.load.reason()
    }

    /// A stream has ended, with this mean time for each token after its first.
    pub(crate) fn on_token_time(&self, time: Duration) {
        self.load.dispatcher.with_fleet(|fleet, _| fleet.on_token_time(self.worker().id, time));
    }

    /// The answer is complete.
    pub(crate) fn on_success(&self) {
        let Some(prefill) = &self.prefill else { return self.load.on_success() };
        self.worker().liveness.on_replied();
        self.load.dispatcher.with_fleet(|fleet, now| {
            fleet.on_pair_outcome(prefill.id, self.worker().id, Outcome::Success, now);
        });
    }

    /// The answer has broken off.
    pub(crate) fn on_failure(&self) {
        self.load.dispatcher.on_failure(self.worker(), self.prefill.as_deref());
    }
}

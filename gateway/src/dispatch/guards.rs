//! What a request holds at the scheduler. Each guard gives its part back on drop.

use std::{future::poll_fn, mem::take, sync::Arc, time::Duration};

use kvgate_protocol::reply::Usage;
use kvgate_scheduler::{Fleet, Load, Outcome, PickReason, RequestId, Scheduler, Time, Upload};

use super::dispatcher::Dispatcher;
use crate::upstream::{ShimSlot, Worker};

/// A request's body, in the budget of buffered bytes.
pub(crate) struct BodyGuard {
    pub(super) dispatcher: Arc<Dispatcher>,
    /// `None` once it has been given back.
    pub(super) request: Option<RequestId>,
}

impl Drop for BodyGuard {
    fn drop(&mut self) {
        if let Some(request) = self.request {
            self.dispatcher.update(|state, _| state.scheduler.release_body(request));
        }
    }
}

/// Takes a request out of the queue if its future is dropped.
pub(super) struct Wait<'a>(pub(super) &'a Arc<Dispatcher>, pub(super) RequestId);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.update(|state, now| state.cancel_wait(self.1, now));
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
        let (dispatcher, id) = (&self.dispatcher, self.request);
        let must_wait = dispatcher.update(|state, now| {
            state.scheduler.buffer_reply(id, reply, now).is_none().then(|| state.begin_wait(id))
        });
        if must_wait.is_some() {
            let _cancel_on_drop = Wait(dispatcher, id);
            poll_fn(|cx| dispatcher.update(|state, _| state.poll_wait(id, cx.waker()))).await;
        }
    }
}

impl Drop for ReplyGuard {
    fn drop(&mut self) {
        self.dispatcher.update(|state, _| state.scheduler.release_reply(self.request));
    }
}

/// Charges the budget of buffered bytes for what a request keeps of its answer, to resume it or to
/// merge its samples.
pub(crate) struct KeptGuard {
    dispatcher: Arc<Dispatcher>,
    bytes: usize,
}

impl KeptGuard {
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

impl Drop for KeptGuard {
    fn drop(&mut self) {
        self.cover(0);
    }
}

/// One request's share of one worker. If it is dropped before the answer has begun, the scheduler
/// may count the wait against the request's workers.
pub(crate) struct LoadGuard {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) worker: Arc<Worker>,
    /// `None` once it has been given back.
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

    /// Why the policy picked the worker.
    pub(crate) fn reason(&self) -> Option<PickReason> {
        self.load.as_ref().map(Load::reason)
    }

    /// This prefill worker has computed the prompt. With `keeps_blocks`, a lease begins.
    pub(crate) fn on_prefilled(mut self, usage: Usage, keeps_blocks: bool) -> Option<LeaseGuard> {
        let load = self.load.take()?;
        self.worker.liveness.on_replied();
        self.dispatcher.update(|state, now| {
            let fleet = state.scheduler.fleet_mut();
            fleet.on_outcome(self.worker.id, Outcome::Success, now);
            fleet.on_prefilled(&load, usage.cached_share(), now);
            let lease = keeps_blocks.then(|| self.lease(fleet));
            state.scheduler.release(load, now);
            lease
        })
    }

    /// For a prefill worker that holds blocks while its leg runs.
    pub(crate) fn begin_lease(&self) -> LeaseGuard {
        self.dispatcher.with_fleet(|fleet, _| self.lease(fleet))
    }

    fn lease(&self, fleet: &mut Fleet) -> LeaseGuard {
        fleet.begin_lease(self.worker.id);
        let (dispatcher, prefill) = (Arc::clone(&self.dispatcher), Arc::clone(&self.worker));
        LeaseGuard { dispatcher, prefill, is_open: true }
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        if let Some(load) = self.load.take() {
            self.dispatcher
                .update(|state, now| release(&self.worker, load, &mut state.scheduler, now));
        }
    }
}

pub(super) fn release(worker: &Worker, load: Load, scheduler: &mut Scheduler, now: Time) {
    report_tokens(worker, scheduler.fleet_mut(), now);
    scheduler.release(load, now);
}

/// Tells the scheduler whether the worker has streamed since the last call. Relaying a token does
/// not take the scheduler's lock, so this is called when a request gets or leaves a worker, and at
/// each check.
pub(crate) fn report_tokens(worker: &Worker, fleet: &mut Fleet, now: Time) {
    if worker.liveness.take_has_streamed() {
        fleet.on_tokens(worker.id, now);
    }
}

/// A hand-off that is neither fetched nor released. Its prefill worker is not drained before it ends.
pub(crate) struct LeaseGuard {
    dispatcher: Arc<Dispatcher>,
    pub(crate) prefill: Arc<Worker>,
    is_open: bool,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        if self.is_open {
            self.dispatcher.with_fleet(|fleet, _| fleet.end_lease(self.prefill.id));
        }
    }
}

/// Room at a decode worker. It is taken before prefill starts, so that no request waits in a queue
/// while its lease runs.
pub(crate) struct DecodeSlot {
    /// Held until the shim has answered the request that names this slot.
    pub(crate) shim_slot: Option<ShimSlot>,
    /// The worker whose hand-off the request has.
    pub(crate) prefill: Option<Arc<Worker>>,
    pub(crate) news: News,
    pub(super) load: LoadGuard,
    pub(super) request: RequestId,
}

/// A slot's events that the scheduler has not had yet. They are passed on together, to take its
/// lock only once.
#[derive(Default)]
pub(crate) struct News {
    /// The lease whose blocks decode has taken.
    pub(crate) used_lease: Option<LeaseGuard>,
    /// How long after its hand-off the first event came, and the tokens of that hand-off.
    pub(crate) first_event: Option<(Duration, u64)>,
    /// Whether the answer is complete.
    pub(crate) has_succeeded: bool,
    /// A stream's mean time for each token after its first.
    pub(crate) token_time: Option<Duration>,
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

    pub(crate) fn reason(&self) -> Option<PickReason> {
        self.load.reason()
    }

    pub(crate) fn reply_guard(&self) -> ReplyGuard {
        ReplyGuard { dispatcher: Arc::clone(&self.load.dispatcher), request: self.request }
    }

    /// Tells the scheduler that the answer has begun, and the news.
    pub(super) fn report(&mut self, fleet: &mut Fleet, now: Time) {
        let News { used_lease, first_event, has_succeeded, token_time } = take(&mut self.news);
        let decode = self.load.worker.id;
        let prefill = self.prefill.as_ref().map(|prefill| prefill.id);
        self.load.load.iter_mut().for_each(|load| fleet.on_first_output(load, now));
        if let Some(mut lease) = used_lease {
            lease.is_open = false;
            fleet.end_lease(lease.prefill.id);
        }
        if let Some((prefill, (elapsed, tokens))) = prefill.zip(first_event) {
            fleet.on_first_event(prefill, decode, elapsed, tokens, now);
        }
        match prefill {
            _ if !has_succeeded => {}
            Some(prefill) => fleet.on_pair_outcome(prefill, decode, Outcome::Success, now),
            None => fleet.on_outcome(decode, Outcome::Success, now),
        }
        token_time.inspect(|&time| fleet.on_token_time(decode, time));
    }
}

//! A request's place at the scheduler, and its waits in the queue.

use std::{future::poll_fn, sync::Arc, time::Duration};

use http::StatusCode;
use kvgate_protocol::{ApiError, Leg};
use kvgate_scheduler::{
    Decision, Prefill, Quota, Refusal, RequestId, RoutingRequest, Scheduler, Sender, SkipReason,
    Time, Upload,
};

use super::{
    dispatcher::{Dispatcher, State},
    guards::{BodyGuard, DecodeSlot, LoadGuard, report_tokens},
};
use crate::upstream::{ShimSlot, Worker, leg_of};

/// A request that has arrived, until it is dropped.
pub(crate) struct RequestPermit {
    dispatcher: Arc<Dispatcher>,
    id: RequestId,
    /// The length of its answer, which its tenant is charged for.
    pub(crate) output_tokens: u64,
}

/// The workers for one attempt.
pub(crate) struct Assigned {
    pub(crate) decode: DecodeSlot,
    pub(crate) prefill: AssignedPrefill,
}

/// Who computes the prompt.
pub(crate) enum AssignedPrefill {
    On(LoadGuard),
    /// Nobody: an earlier attempt's blocks are still there.
    Done,
    /// The decode worker.
    Skipped(SkipReason),
}

pub(crate) enum DispatchError {
    Refused(ApiError),
    /// The shim of this decode worker did not answer. Another attempt may do better.
    ShimFailed(Option<Arc<Worker>>),
}

/// `None` is [`Decision::Buffered`].
type Granted = Result<Option<Assigned>, DispatchError>;

impl RequestPermit {
    /// Counts a call of any kind against its tenant's rates.
    pub(crate) fn take_request(
        dispatcher: &Arc<Dispatcher>,
        sender: Sender,
        quota: Quota,
    ) -> Result<(), ApiError> {
        dispatcher
            .update(|state, now| state.scheduler.take_request(sender.tenant, quota, now))
            .map_err(error_of)
    }

    pub(crate) fn arrive(
        dispatcher: &Arc<Dispatcher>,
        sender: Sender,
        quota: Option<Quota>,
    ) -> Result<Self, ApiError> {
        let arrived = dispatcher.update(|state, now| {
            state.last_arrival = Some(now);
            match quota {
                Some(quota) => state.scheduler.arrive_with_quota(sender, quota),
                None => state.scheduler.arrive(sender),
            }
        });
        let id = arrived.map_err(error_of)?;
        Ok(Self { dispatcher: Arc::clone(dispatcher), id, output_tokens: 0 })
    }

    /// The guard for all that [`Self::buffer`] is going to charge.
    pub(crate) fn body_guard(&self) -> BodyGuard {
        BodyGuard { dispatcher: Arc::clone(&self.dispatcher), request: self.id }
    }

    /// Waits until there is room for the body so far.
    pub(crate) async fn buffer(&self, upload: Upload) -> Result<(), ApiError> {
        match self.ask(|scheduler, now| scheduler.buffer(self.id, upload, now)).await {
            Err(DispatchError::Refused(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits for workers. If the future is dropped, a later call still has the request's place.
    pub(crate) async fn schedule(
        &self,
        request: &RoutingRequest,
    ) -> Result<Assigned, DispatchError> {
        loop {
            let granted =
                self.ask(|scheduler, now| scheduler.schedule(self.id, request, now)).await;
            if let Some(assigned) = granted? {
                return Ok(assigned);
            }
        }
    }

    async fn ask(&self, ask: impl FnOnce(&mut Scheduler, Time) -> Option<Decision>) -> Granted {
        let at_once = self.dispatcher.update(|state, now| {
            let decision = ask(&mut state.scheduler, now);
            if decision.is_none() {
                state.begin_wait(self.id);
            }
            decision.map(|decision| self.guard(state, decision, None, now))
        });
        if let Some(granted) = at_once {
            return granted;
        }
        let _cancel_on_drop = Wait(self);
        poll_fn(|cx| {
            self.dispatcher.update(|state, now| {
                let decided = state.poll_wait(self.id, cx.waker());
                decided.map(|(decision, shim_slot)| self.guard(state, decision, shim_slot, now))
            })
        })
        .await
    }

    /// Puts what the scheduler has handed out under guards.
    fn guard(
        &self,
        state: &mut State,
        decision: Decision,
        shim_slot: Option<ShimSlot>,
        now: Time,
    ) -> Granted {
        let assignment = match decision {
            Decision::Buffered => return Ok(None),
            Decision::Assigned(assignment) => assignment,
            Decision::Refused(refusal) => return Err(DispatchError::Refused(error_of(refusal))),
            Decision::ShimFailed(id) => {
                return Err(DispatchError::ShimFailed(state.workers.get(&id).cloned()));
            }
        };
        let guard = |load: kvgate_scheduler::Load| LoadGuard {
            dispatcher: Arc::clone(&self.dispatcher),
            worker: state.worker(load.worker()),
            load: Some(load),
        };
        let prefill = match assignment.prefill {
            Prefill::On(load) => AssignedPrefill::On(guard(load)),
            Prefill::Done => AssignedPrefill::Done,
            Prefill::Skipped(reason) => AssignedPrefill::Skipped(reason),
        };
        let decode = DecodeSlot { load: guard(assignment.decode), shim_slot, prefill: None };
        report_tokens(decode.worker(), state.scheduler.fleet_mut(), now);
        Ok(Some(Assigned { decode, prefill }))
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        self.dispatcher
            .update(|state, now| state.scheduler.finish(self.id, self.output_tokens, now));
    }
}

/// Takes a request out of the queue if its future is dropped.
struct Wait<'a>(&'a RequestPermit);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.dispatcher.update(|state, now| state.cancel_wait(self.0.id, now));
    }
}

fn error_of(refusal: Refusal) -> ApiError {
    let too_many = |cause, message| ApiError::new(StatusCode::TOO_MANY_REQUESTS, cause, message);
    let after = |wait: Duration, error| {
        let seconds = u32::try_from(wait.as_secs() + 1).unwrap_or(u32::MAX);
        ApiError { retry_after: Some(seconds), ..error }
    };
    match refusal {
        Refusal::QueueFull => too_many("queue_full", "the queue is full"),
        Refusal::Shed => too_many(
            "shed",
            "the queue is full, and a request of a higher class or of a tenant with fewer waiting took this one's place",
        ),
        Refusal::TooLate(wait) => after(
            wait,
            too_many("too_late", "the request would wait in the queue past its deadline"),
        ),
        Refusal::OverRequestRate(wait) => {
            after(wait, too_many("rate_limited", "this tenant is over its rate of requests"))
        }
        Refusal::OverTokenRate(wait) => {
            after(wait, too_many("token_limited", "this tenant is over its rate of tokens"))
        }
        Refusal::TooManyOpen => {
            too_many("too_many_open", "this tenant has as many requests open as it may")
        }
        Refusal::QueueTimeout => {
            too_many("queue_timeout", "the request waited too long in the queue")
        }
        Refusal::NoSlot => too_many("no_slot", "no decode slot came free in time").on(Leg::Decode),
        Refusal::NoWorker(role) => {
            let message = format!("no {} worker is available", role.name());
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message).on(leg_of(role))
        }
        Refusal::UnknownModel => ApiError::no_model(),
        Refusal::ModelRequired => ApiError::invalid("model: several are served, so name one"),
    }
}

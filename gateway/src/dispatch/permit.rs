//! A request's place at the scheduler, and its waits in the queue.

use std::{future::poll_fn, sync::Arc, time::Duration};

use http::StatusCode;
use kvgate_protocol::{ApiError, Leg};
use kvgate_scheduler::{
    Decision, Fleet, Prefill, Quota, Refusal, RequestId, RoutingRequest, Scheduler, Sender,
    SkipReason, Time, Upload,
};

use super::{
    caller::Caller,
    dispatcher::{Dispatcher, State},
    guards::{BodyGuard, DecodeSlot, LoadGuard, News, Wait, release, report_tokens},
};
use crate::upstream::{ShimSlot, Worker, leg_of};

/// A request's place at the scheduler, from the first time that it asks for anything until it is dropped.
pub(crate) struct RequestPermit {
    dispatcher: Arc<Dispatcher>,
    sender: Sender,
    quota: Option<Quota>,
    id: Option<RequestId>,
    /// For a sample, the request as a whole. That ends with its last sample.
    whole: Option<Arc<Self>>,
    /// The body stays charged until this and every clone of it are gone.
    pub(crate) body: Option<Arc<BodyGuard>>,
}

/// How far a request has come with its answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The answer has begun, so the request's body is no longer needed.
    Begun,
    /// The whole answer has come, so the worker is no longer needed either.
    Answered,
    /// The request has ended, and its tenant is charged for this many tokens of output.
    Finished(u64),
    /// The request has ended with an error, so its tenant is not charged.
    Unanswered,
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
    pub(crate) fn new(dispatcher: &Arc<Dispatcher>, caller: &Caller) -> Self {
        let (sender, quota) = (caller.sender(), caller.quota());
        Self {
            dispatcher: Arc::clone(dispatcher),
            sender,
            quota,
            id: None,
            whole: None,
            body: None,
        }
    }

    /// Returns the permit of a further sample. The first call turns this permit into that of the
    /// first sample. All samples share the charge for the body.
    pub(crate) fn for_sample(&mut self) -> Self {
        let (sender, quota) = (self.sender, self.quota);
        let permit = |id, whole, body| Self {
            dispatcher: Arc::clone(&self.dispatcher),
            sender,
            quota,
            id,
            whole,
            body,
        };
        self.whole.get_or_insert_with(|| Arc::new(permit(self.id.take(), None, None)));
        permit(None, self.whole.clone(), self.body.clone())
    }

    /// Counts a call of any kind against its tenant's rates.
    pub(crate) fn take_request(
        dispatcher: &Arc<Dispatcher>,
        caller: &Caller,
    ) -> Result<(), ApiError> {
        let Some(quota) = caller.quota() else { return Ok(()) };
        dispatcher
            .update(|state, now| state.scheduler.take_request(caller.sender().tenant, quota, now))
            .map_err(error_of)
    }

    /// Waits until there is room for the body so far. Under the same lock, `read` may look at the workers.
    pub(crate) async fn buffer<T: Default>(
        &mut self,
        upload: Upload,
        read: impl FnOnce(&mut Fleet) -> T,
    ) -> Result<T, ApiError> {
        let mut seen = T::default();
        let granted = self.ask(true, |scheduler, id, now| {
            seen = read(scheduler.fleet_mut());
            match upload.received {
                0 => Some(Decision::Buffered),
                _ => scheduler.buffer(id, upload, now),
            }
        });
        match granted.await {
            Err(DispatchError::Refused(error)) => Err(error),
            _ => Ok(seen),
        }
    }

    /// Waits for workers. If the future is dropped, a later call still has the request's place.
    pub(crate) async fn schedule(
        &mut self,
        request: &RoutingRequest,
    ) -> Result<Assigned, DispatchError> {
        loop {
            let granted =
                self.ask(false, |scheduler, id, now| scheduler.schedule(id, request, now));
            if let Some(assigned) = granted.await? {
                return Ok(assigned);
            }
        }
    }

    /// Gives back all that `stage` no longer needs, and tells the news of `slot`, under one lock.
    pub(crate) fn report(&mut self, stage: Stage, mut slot: Option<&mut DecodeSlot>) {
        let Some(id) = self.id else { return };
        let body = self.body.take().and_then(Arc::into_inner).and_then(|mut it| it.request.take());
        self.dispatcher.update(|State { scheduler, .. }, now| {
            body.inspect(|&body| scheduler.release_body(body));
            if let Some(slot) = &mut slot {
                slot.report(scheduler.fleet_mut(), now);
                if let Some(load) = slot.load.load.take_if(|_| stage != Stage::Begun) {
                    release(slot.worker(), load, scheduler, now);
                }
            }
            let output_tokens = match stage {
                Stage::Begun | Stage::Answered => return,
                Stage::Finished(output_tokens) => output_tokens,
                Stage::Unanswered => {
                    scheduler.on_unanswered(id);
                    0
                }
            };
            self.id = None;
            scheduler.finish(id, output_tokens, now);
        });
    }

    async fn ask(
        &mut self,
        is_for_body: bool,
        ask: impl FnOnce(&mut Scheduler, RequestId, Time) -> Option<Decision>,
    ) -> Granted {
        let asked = self.dispatcher.update(|state, now| {
            state.last_arrival = Some(now);
            let id = match (self.id, self.whole.as_ref().and_then(|whole| whole.id)) {
                (Some(id), _) => id,
                (None, Some(whole)) => state.scheduler.arrive_as_sample(whole)?,
                (None, None) => state
                    .scheduler
                    .arrive_with_quota(self.sender, self.quota.unwrap_or_default())?,
            };
            let decision = ask(&mut state.scheduler, id, now);
            if decision.is_none() {
                state.begin_wait(id);
            }
            Ok((id, decision.map(|decision| self.guard(id, state, decision, None, now))))
        });
        let (id, at_once) = asked.map_err(|refusal| DispatchError::Refused(error_of(refusal)))?;
        self.id = Some(id);
        if is_for_body && self.body.is_none() {
            let dispatcher = Arc::clone(&self.dispatcher);
            self.body = Some(Arc::new(BodyGuard { dispatcher, request: Some(id) }));
        }
        if let Some(granted) = at_once {
            return granted;
        }
        let _cancel_on_drop = Wait(&self.dispatcher, id);
        poll_fn(|cx| {
            self.dispatcher.update(|state, now| {
                let decided = state.poll_wait(id, cx.waker());
                decided.map(|(decision, shim_slot)| self.guard(id, state, decision, shim_slot, now))
            })
        })
        .await
    }

    /// Puts what the scheduler has handed out under guards.
    fn guard(
        &self,
        request: RequestId,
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
        let decode = DecodeSlot {
            load: guard(assignment.decode),
            shim_slot,
            prefill: None,
            news: News::default(),
            request,
        };
        report_tokens(decode.worker(), state.scheduler.fleet_mut(), now);
        Ok(Some(Assigned { decode, prefill }))
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        self.report(Stage::Finished(0), None);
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
            "the queue or the buffer is full, and a request of a higher class or of a tenant with fewer waiting took this one's place",
        ),
        Refusal::TooLate(wait) => after(
            wait,
            too_many(
                "too_late",
                "the request would wait past its deadline, or past the target for its first token",
            ),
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

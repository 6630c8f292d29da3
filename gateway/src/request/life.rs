//! The one owner of what a request holds. The proxy and the picker both drive it.
//!
//! It meets the scheduler when it is admitted, assigned, prefilled and finished. A stream also says
//! when it has begun, and a body that comes in pieces is charged for each.

use std::{sync::Arc, time::Instant};

use http::{HeaderMap, StatusCode};
use kvgate_protocol::{
    ClientRequest, Leg, Route,
    reply::{Events, Usage},
};
use kvgate_scheduler::{RoutingRequest, WorkerId};

use super::transfers::AwaitedTransfers;
use crate::{
    dispatch::{
        Assigned, AssignedPrefill, Caller, DecodeSlot, DispatchError, Dispatcher, RequestPermit,
        Stage,
    },
    handoff::{Blame, Failure, Releaser},
    observe::{Observer, Phase, RequestRecord, count_first_token, count_token_gap},
};

/// What all requests share.
pub(crate) struct Services {
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) releaser: Arc<Releaser>,
    pub(crate) observer: Observer,
}

/// When it is dropped, the scheduler gets everything back and the record is published.
pub(crate) struct OpenRequest {
    pub(super) services: Arc<Services>,
    pub(crate) permit: RequestPermit,
    /// The slot at the worker whose answer has begun. Until then, each attempt holds its own slot.
    slot: Option<DecodeSlot>,
    pub(crate) record: RequestRecord,
    pub(super) transfers: AwaitedTransfers,
    /// Whether the engine of the latest attempt may be silent for long while it generates.
    pub(super) may_hide_output: bool,
    last_event: Option<Instant>,
}

impl OpenRequest {
    pub(crate) fn new(
        services: &Arc<Services>,
        route: Route,
        caller: Caller,
        headers: &mut HeaderMap,
    ) -> Box<Self> {
        let permit = RequestPermit::new(&services.dispatcher, &caller);
        Self::with(services, permit, services.observer.begin(route, caller, headers))
    }

    fn with(services: &Arc<Services>, permit: RequestPermit, record: RequestRecord) -> Box<Self> {
        Box::new(Self {
            services: Arc::clone(services),
            permit,
            slot: None,
            record,
            transfers: AwaitedTransfers::default(),
            may_hide_output: false,
            last_event: None,
        })
    }

    /// One request for each sample, with its own place in the queue and its own log line.
    pub(super) fn split(mut self: Box<Self>, count: usize) -> impl Iterator<Item = Box<Self>> {
        let sample =
            |n| Self::with(&self.services, self.permit.for_sample(), self.record.for_sample(n));
        let others = Vec::from_iter((1..count).map(sample));
        std::iter::once(self).chain(others)
    }

    /// Waits for the workers of an attempt. If the future is dropped, the request keeps its place.
    pub(super) async fn assign(&mut self, routing: &RoutingRequest) -> Result<Assigned, Failure> {
        let queued = self.record.phases.enter(Phase::Queue);
        let assigned = self.permit.schedule(routing).await.map_err(|error| match error {
            DispatchError::Refused(error) => error.into(),
            DispatchError::ShimFailed(worker) => {
                self.record.decode_worker = worker;
                Failure::shim_failed(Blame::Worker)
            }
        });
        self.record.span("slot", queued, assigned.as_ref().err().map(Failure::cause));
        assigned
    }

    /// Like [`Self::assign`], for a request that another proxy forwards. Only a shim's failure
    /// shows before that proxy has the request, so nothing else can be retried.
    pub(crate) async fn assign_despite_shims(
        &mut self,
        routing: &mut RoutingRequest,
        mut retries: u32,
    ) -> Result<Assigned, Failure> {
        loop {
            self.record.attempts += 1;
            let assigned = self.assign(routing).await;
            let Err(failure) = &assigned else { return assigned };
            self.on_attempt_failed(failure, &mut routing.tried);
            if retries == 0 || !matches!(failure, Failure::Error(_, Blame::Worker)) {
                return assigned;
            }
            retries -= 1;
            routing.is_retry = true;
        }
    }

    /// An attempt takes `request` to these workers.
    pub(crate) fn on_assigned(&mut self, assigned: &mut Assigned, request: &ClientRequest) {
        let Assigned { decode, prefill } = assigned;
        self.may_hide_output = request.may_hide_output();
        let record = &mut self.record;
        record.reasons.on_assigned(record.route, decode, prefill);
        record.has_workers = true;
        record.decode_worker = Some(Arc::clone(decode.worker()));
        match prefill {
            AssignedPrefill::On(load) => record.prefill_worker = Some(Arc::clone(load.worker())),
            AssignedPrefill::Done => {}
            AssignedPrefill::Skipped(_) => record.prefill_worker = None,
        }
        decode.prefill.clone_from(&record.prefill_worker);
    }

    /// Tells the breakers, and adds to `avoided` the workers that a retry is to keep away from.
    pub(crate) fn on_attempt_failed(&mut self, failure: &Failure, avoided: &mut Vec<WorkerId>) {
        let Failure::Error(error, blame) = failure else {
            return self.record.end_decode(Some(failure.cause()));
        };
        self.record.on_attempt_failed(error.leg, error.cause);
        let prefill = self.record.prefill_worker.as_deref();
        let decode = self.record.decode_worker.as_deref();
        let Some(worker) = (if error.leg == Leg::Prefill { prefill } else { decode }) else {
            return;
        };
        match blame {
            Blame::Final | Blame::StaleConnection | Blame::Gateway | Blame::NoEvidence => return,
            Blame::Load | Blame::Lease => {}
            Blame::Worker => self.services.dispatcher.on_failure(worker, None),
            Blame::Pair => {
                self.services.dispatcher.on_failure(worker, prefill);
                avoided.extend(prefill.map(|prefill| prefill.id));
            }
        }
        avoided.push(worker.id);
    }

    pub(super) fn slot(&self) -> Option<&DecodeSlot> {
        self.slot.as_ref()
    }

    /// A stream has its first token. The slot of any worker that had it before is given back.
    pub(super) fn on_stream_begun(&mut self, slot: DecodeSlot) {
        self.permit.report(Stage::Begun, Some(self.slot.insert(slot)));
    }

    /// These events of the stream go to the client.
    pub(super) fn on_events(&mut self, found: &Events, now: Instant) {
        let (Some(slot), record) = (&mut self.slot, &mut self.record) else { return };
        if found.count > 0 {
            slot.worker().liveness.on_served();
            record.tokens.events += found.outputs;
            record.tokens.usage.update(found.usage);
            match self.last_event.replace(now) {
                Some(last) => count_token_gap(now - last),
                None => count_first_token(*record.first_token.insert(now - record.arrived)),
            }
        }
        if found.is_complete {
            record.outcome = "ok";
            slot.news.has_succeeded = true;
            // The pause of a stream that was resumed says nothing about this worker.
            let time = record.time_per_token(now - record.arrived);
            slot.news.token_time = time.filter(|_| record.resumes == 0);
        }
    }

    /// The stream's worker will send no more of it.
    pub(super) fn on_stream_broken(&mut self, is_workers_fault: bool) {
        if let Some(slot) = self.slot.take().filter(|_| is_workers_fault) {
            self.services.dispatcher.on_failure(slot.worker(), slot.prefill.as_deref());
        }
    }

    /// The whole reply has come. With `is_large`, the client may be slow to take it.
    pub(super) fn on_reply(&mut self, slot: DecodeSlot, usage: Usage, is_large: bool) {
        let slot = self.slot.insert(slot);
        slot.worker().liveness.on_replied();
        slot.news.has_succeeded = true;
        self.record.tokens.usage.update(usage);
        match is_large {
            true => self.permit.report(Stage::Answered, Some(slot)),
            false => self.record.outcome = "ok",
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        // After a timeout, the workers have had the request all that time.
        let stage = match self.record.status.filter(|status| !status.is_success()) {
            None | Some(StatusCode::GATEWAY_TIMEOUT) => {
                Stage::Finished(self.record.tokens.output())
            }
            Some(_) => Stage::Unanswered,
        };
        self.permit.report(stage, self.slot.as_mut());
        self.record.end();
        if !self.transfers.are_awaited() {
            return self.services.observer.publish(&mut self.record);
        }
        let mut late =
            LateRecord { services: Arc::clone(&self.services), record: self.record.clone() };
        let transfers = std::mem::take(&mut self.transfers);
        late.record.is_logged_late = true;
        self.services.releaser.spawn(async move {
            let LateRecord { services, record } = &mut late;
            transfers.fetch(&services.releaser.links, &services.dispatcher, record).await;
        });
    }
}

/// A request's record that waits for its transfers' records. It is published even if its task is dropped.
struct LateRecord {
    services: Arc<Services>,
    record: RequestRecord,
}

impl Drop for LateRecord {
    fn drop(&mut self) {
        self.services.observer.publish(&mut self.record);
    }
}

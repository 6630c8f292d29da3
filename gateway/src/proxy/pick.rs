//! A request that another proxy forwards. It gets its workers as any other does, and holds them
//! until that proxy reports the end of the answer.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use kvgate_http::{BodyReader, REQUEST_ID, RequestBody, set_header};
use kvgate_protocol::{ApiError, Leg, Pieces, Route, reply::Events, sse::Framer};
use kvgate_scheduler::{RoutingRequest, SkipReason, WorkerId};
use tokio::time::timeout_at;

use super::{
    caller::Caller,
    locked::unlock_workers,
    phases::Phase,
    plan::plan,
    read_check::ReadCheck,
    record::RequestRecord,
    serve::{Admitted, Proxy, SERVER_TIMING, request_timeout},
};
use crate::{
    config::Config,
    dispatch::{
        Assigned, AssignedPrefill, BodyGuard, DecodeSlot, DispatchError, LoadGuard, RequestPermit,
    },
    engines::{Plan, RANK_HEADER},
    handoff::{Evidence, Inbound},
    picker::messages::PREFILL_HEADER,
};

/// A reply's `usage` is read across two pieces if it begins this near the end of the first.
const USAGE_OVERLAP_BYTES: usize = 64;

/// A request as its worker is to get it.
pub(crate) struct Outbound {
    /// The worker's `ip:port`.
    pub(crate) destination: String,
    pub(crate) request: Request<Bytes>,
    pub(crate) budget: BodyGuard,
}

/// A request that is with its workers.
pub(crate) struct Picked {
    slot: DecodeSlot,
    /// Until the answer begins.
    prefill: Option<LoadGuard>,
    /// `Some` if the answer is a stream.
    framer: Option<Framer>,
    /// The end of the last piece of a reply that is not streamed.
    tail: Vec<u8>,
    check: Option<ReadCheck>,
    record: RequestRecord,
    permit: RequestPermit,
}

/// What the proxy has sent of a request.
pub(crate) struct Arrival<B> {
    pub(crate) route: Route,
    pub(crate) caller: Caller,
    pub(crate) request: Request<BodyReader<B>>,
    /// The only workers that the proxy allows as the destination.
    pub(crate) subset: Option<Box<[WorkerId]>>,
}

impl Proxy {
    pub(crate) async fn pick(
        &self,
        config: &Arc<Config>,
        arrival: Arrival<impl RequestBody>,
    ) -> Result<(Outbound, Picked), ApiError> {
        let Arrival { route, caller, request, subset } = arrival;
        let (mut head, body) = request.into_parts();
        let mut record = self.new_record(route, caller, &mut head.headers);
        let deadline = record.arrived + config.timeouts.request;
        let picking = async {
            let Admitted { request, mut kinds, permit, budget, .. } =
                self.admit(config, body, &mut record).await?;
            unlock_workers(&self.dispatcher, config, &head.headers, &request, &mut kinds).await?;
            let plan = plan(&request, kinds, config.dialect)?;
            if matches!(plan, Plan::Split(_)) {
                return Err(ApiError::invalid(
                    "n: SGLang's pairs give one sample for each request",
                ));
            }
            let inbound =
                Inbound::new(config, head, request, &record.id, record.caller.namespace(), budget);
            let mut routing = self.routing_for(&inbound, kinds, plan, &mut record).await?;
            routing.subset = subset;
            routing.is_forwarded = true;
            let mut assigned = wait_for_workers(config, &permit, routing, &mut record).await?;
            let evidence = evidence_for(&mut assigned, config).await;
            let request = inbound.for_decode(&assigned.decode, evidence.salt(&inbound))?;
            let check = ReadCheck::new(evidence, config, route);
            Ok((request.map(Pieces::into_bytes), inbound.budget, assigned, permit, check))
        };
        let picked = timeout_at(deadline.into(), picking).await;
        match picked.unwrap_or_else(|_| Err(request_timeout())) {
            Ok((request, budget, assigned, permit, check)) => {
                let picked = Picked::new(assigned, record, permit, check);
                Ok((picked.outbound(request, budget), picked))
            }
            Err(error) => {
                record.on_error(&error);
                record.status = Some(error.status);
                Err(error)
            }
        }
    }
}

async fn wait_for_workers(
    config: &Config,
    permit: &RequestPermit,
    mut routing: RoutingRequest,
    record: &mut RequestRecord,
) -> Result<Assigned, ApiError> {
    record.phases.enter(Phase::Queue);
    for _ in 0..=config.retries {
        record.attempts += 1;
        match permit.schedule(&routing).await {
            Ok(assigned) => return Ok(assigned),
            Err(DispatchError::Refused(error)) => return Err(error),
            Err(DispatchError::ShimFailed(worker)) => {
                routing.tried.extend(worker.map(|worker| worker.id));
                routing.is_retry = true;
            }
        }
    }
    let message = "the decode worker's shim did not answer";
    Err(ApiError::new(StatusCode::BAD_GATEWAY, "shim_failed", message).on(Leg::Decode))
}

/// Takes the prefill worker away if its leg would not run, or could not be confirmed.
async fn evidence_for(assigned: &mut Assigned, config: &Config) -> Evidence {
    let AssignedPrefill::On(load) = &assigned.prefill else { return Evidence::NotNeeded };
    // Only llm-d's sidecar runs a prefill leg. Behind our shim, decode computes the prompt.
    let evidence = match assigned.decode.worker().shim() {
        None => Evidence::of_forwarded(load.worker(), config).await,
        Some(_) => None,
    };
    evidence.unwrap_or_else(|| {
        assigned.prefill = AssignedPrefill::Skipped(SkipReason::NoPrefill);
        Evidence::NotNeeded
    })
}

impl Picked {
    fn new(
        assigned: Assigned,
        mut record: RequestRecord,
        permit: RequestPermit,
        check: Option<ReadCheck>,
    ) -> Self {
        let Assigned { decode: mut slot, prefill } = assigned;
        record.reasons.on_assigned(record.route, &slot, &prefill);
        let prefill = match prefill {
            AssignedPrefill::On(load) => Some(load),
            _ => None,
        };
        slot.prefill = prefill.as_ref().map(|load| Arc::clone(load.worker()));
        record.prefill_worker.clone_from(&slot.prefill);
        record.decode_worker = Some(Arc::clone(slot.worker()));
        record.decode_began = Some(record.phases.enter(Phase::Decode));
        Self { slot, prefill, framer: None, tail: Vec::new(), check, record, permit }
    }

    fn outbound(&self, mut request: Request<Bytes>, budget: BodyGuard) -> Outbound {
        if let Some(prefill) = &self.prefill {
            let headers = request.headers_mut();
            set_header(headers, PREFILL_HEADER, Some(prefill.worker().spec.url.authority()));
            // The sidecar would send decode's rank to prefill as well.
            headers.remove(RANK_HEADER);
        }
        Outbound { destination: self.slot.worker().spec.url.authority(), request, budget }
    }

    /// The answer has begun. Returns the headers to add to it, or the error to send in its place.
    pub(crate) async fn on_head(
        &mut self,
        status: StatusCode,
        is_stream: bool,
    ) -> Result<HeaderMap, ApiError> {
        if let Some(check) = self.check.as_mut().filter(|_| status.is_success() && !is_stream)
            && let Err(error) = check.confirm().await
        {
            self.record.on_error(&error);
            self.record.status = Some(error.status);
            return Err(error);
        }
        self.record.status = Some(status);
        self.framer = (is_stream && status.is_success()).then(Framer::default);
        // Only a stream begins as soon as prefill has ended, and so shows prefill's speed.
        if let Some(prefill) = self.prefill.take().filter(|_| self.framer.is_some()) {
            prefill.on_success();
        }
        if status.is_server_error() {
            // It may be the proxy's own answer, so the shim's slot is cancelled.
            self.fail("engine_failed");
        } else if let Some(shim_slot) = self.slot.shim_slot.take() {
            shim_slot.mark_used();
        }
        if status.is_client_error() {
            self.record.outcome = "rejected";
        }
        let mut added = HeaderMap::new();
        set_header(&mut added, REQUEST_ID, Some(&self.record.id));
        set_header(&mut added, SERVER_TIMING, Some(self.record.server_timing()));
        Ok(added)
    }

    /// Returns what the client is to get of `piece`. The error is the stream's last event.
    pub(crate) async fn on_piece(&mut self, piece: Bytes) -> Result<Bytes, Bytes> {
        let Some(framer) = &mut self.framer else {
            self.tail.drain(..self.tail.len().saturating_sub(USAGE_OVERLAP_BYTES));
            self.tail.extend_from_slice(&piece);
            self.record.tokens.usage.read(&self.tail);
            return Ok(piece);
        };
        let events = framer.push(piece.clone()).unwrap_or_default();
        if let Some(check) = &mut self.check
            && let Err((error, last_event)) = check.on_events(&events).await
        {
            self.record.on_error(&error);
            return Err(last_event);
        }
        self.on_events(&events);
        // Only whole events go on, so that an error event can follow them.
        Ok(if self.check.is_some() { events } else { piece })
    }

    fn on_events(&mut self, events: &[u8]) {
        let found = Events::inspect(events);
        if self.record.first_token.is_none()
            && found.failure.is_none()
            && Events::have_token(events)
        {
            self.record.on_first_token();
            self.slot.on_answer_begun();
        }
        self.record.tokens.events += found.outputs;
        // An engine's server opens a stream even if its model is stuck.
        match self.record.first_token {
            Some(_) if found.outputs > 0 => self.slot.worker().liveness.on_served(),
            _ => self.slot.worker().liveness.on_replied(),
        }
        self.record.tokens.usage.read(events);
        match found.failure {
            Some(failed) if failed.failure.status.is_client_error() => {
                self.record.outcome = "rejected";
            }
            Some(_) => self.fail("engine_failed"),
            None if found.is_complete => self.succeed(),
            None => {}
        }
    }

    /// The answer has ended. A stream that had no last event was cut short.
    pub(crate) fn on_end(mut self) {
        match self.framer {
            Some(_) => self.fail("stream_broken"),
            None => self.succeed(),
        }
    }

    fn succeed(&mut self) {
        if self.record.has_outcome() {
            return;
        }
        self.record.outcome = "ok";
        self.slot.on_answer_begun();
        self.slot.on_success();
        let total = self.record.arrived.elapsed();
        self.record.time_per_token(total).inspect(|&time| self.slot.on_token_time(time));
    }

    fn fail(&mut self, cause: &'static str) {
        if !self.record.has_outcome() {
            self.record
                .on_error(&ApiError::new(StatusCode::BAD_GATEWAY, cause, "").on(Leg::Decode));
            self.slot.on_failure();
        }
    }
}

impl Drop for Picked {
    fn drop(&mut self) {
        self.permit.output_tokens = self.record.tokens.output();
    }
}

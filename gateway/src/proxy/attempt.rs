//! The attempts at one request. Each waits for workers, and runs the prefill leg and the decode leg.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{BoxFuture, Either, FutureExt, select};
use http::Response;
use kvgate_protocol::{Leg, reply::Correction};
use kvgate_scheduler::{PrefillNeed, Role, RoutingRequest, SkipReason};
use metrics::counter;
use tokio::time::{error::Elapsed, sleep, timeout, timeout_at};

use super::{
    phases::Phase,
    record::RequestRecord,
    retries::{Retries, Retry},
    traces::{Span, SpanKind},
};
use crate::{
    dispatch::{Assigned, AssignedPrefill, DecodeSlot, DispatchError, Dispatcher, RequestPermit},
    engines::{Engine, Release},
    handoff::{
        Blame, Content, Evidence, Failure, Handoff, Inbound, PrefillLeg, Releaser, run_decode,
    },
    upstream::{Worker, leg_of},
};

/// A retry that goes back to the same worker should not reach it in the same instant.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// When the legs run together, decode's first token waits this long for prefill's reply. A prefill
/// that refuses a prompt does so at once, and its decode may still generate nonsense.
const PREFILL_REPLY_GRACE: Duration = Duration::from_millis(50);

/// A reply that is not streamed does not show when decode has fetched its blocks. It is taken to
/// have them if prefill was alive this long after the hand-off.
const TRANSFER_TIME_MAX: Duration = Duration::from_secs(2);

/// What lasts from one attempt to the next.
pub(super) struct Attempts<'a> {
    pub(super) dispatcher: &'a Arc<Dispatcher>,
    pub(super) releaser: &'a Arc<Releaser>,
    pub(super) permit: &'a RequestPermit,
    pub(super) record: &'a mut RequestRecord,
    pub(super) inbound: Arc<Inbound>,
    /// What it needs when it has no hand-off.
    pub(super) prefill_need: PrefillNeed,
    pub(super) routing: RoutingRequest,
    /// A hand-off that no decode worker has seen. A retry can use it without prefilling again.
    pub(super) handoff: Option<Handoff>,
}

/// A decode worker's reply, which has begun well.
pub(super) struct Answer {
    pub(super) reply: Response<Content>,
    pub(super) slot: DecodeSlot,
    pub(super) prefill: PrefillOutcome,
    pub(super) may_hide_output: bool,
}

pub(super) enum PrefillOutcome {
    Done(Correction),
    /// Decode's stream has begun before prefill's reply has come.
    Pending(BoxFuture<'static, Result<Correction, Failure>>),
}

impl Attempts<'_> {
    /// Tries until an answer begins, or the retries are used up.
    pub(super) async fn run(mut self) -> Result<Answer, Failure> {
        let mut retries = Retries::new(self.inbound.config.retries);
        let mut earlier_error = None;
        loop {
            self.record.attempts += 1;
            let assigned = self.wait_for_workers().await;
            let had_workers = assigned.is_ok();
            let outcome = match assigned {
                Ok(assigned) => self.attempt(assigned).await,
                Err(failure) => Err(failure),
            };
            let failure = match outcome {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            if let Some(start) = self.record.decode_began.take() {
                self.record.span("decode", start, Some(failure.cause()));
            }
            if let Failure::Error(error, _) = &failure {
                self.record.on_attempt_failed(error, had_workers);
            }
            let (error, blame) = match failure {
                // That no worker is left tells the client less than how the last one failed.
                Failure::Error(error, Blame::Final) if error.cause == "no_worker" => {
                    return Err(earlier_error.unwrap_or(error).into());
                }
                Failure::Error(error, blame) if blame != Blame::Final => (error, blame),
                failure => return Err(failure),
            };
            let worker = match error.leg {
                Leg::Prefill => &self.record.prefill_worker,
                _ => &self.record.decode_worker,
            };
            let is_dead_end = error.cause == "unreachable"
                && worker.as_ref().is_some_and(|worker| !self.routing.tried.contains(&worker.id));
            self.assign_blame(error.leg, blame);
            match retries.after(blame, is_dead_end) {
                Some(Retry::AtOnce) => {}
                Some(Retry::AfterPause) => sleep(RETRY_PAUSE).await,
                Some(Retry::WithoutPrefill) => self.prefill_need = PrefillNeed::None,
                None => return Err(error.into()),
            }
            counter!("kvgate_retries_total", "leg" => error.leg.name(), "cause" => error.cause)
                .increment(1);
            self.routing.is_retry = true;
            earlier_error = Some(error);
        }
    }

    async fn attempt(&mut self, assigned: Assigned) -> Result<Answer, Failure> {
        let Assigned { decode: mut slot, prefill } = assigned;
        self.record.decode_worker = Some(Arc::clone(slot.worker()));
        self.record.reasons.on_assigned(self.record.route, &slot, &prefill);

        let mut evidence = Evidence::NotNeeded;
        let leg = match prefill {
            AssignedPrefill::On(load) => {
                self.record.prefill_worker = Some(Arc::clone(load.worker()));
                Some(PrefillLeg::new(&self.inbound, load, &slot)?)
            }
            AssignedPrefill::Done => None,
            AssignedPrefill::Skipped(reason) => {
                use SkipReason::{Cached, Short, Slack};
                if matches!(reason, Cached | Short | Slack) && !self.routing.is_retry {
                    evidence = Evidence::of_earlier_turn(slot.worker(), &self.routing.prompt);
                }
                self.record.prefill_worker = None;
                None
            }
        };
        slot.prefill.clone_from(&self.record.prefill_worker);
        let (reply, prefill) = match leg {
            Some(leg) if slot.worker().dialect.traits().engine == Engine::Sglang => {
                Box::pin(self.together(leg, &mut slot)).await?
            }
            leg => self.in_turn(leg, &mut slot, evidence).await?,
        };
        slot.on_answer_begun();
        Ok(Answer { reply, slot, prefill, may_hide_output: self.inbound.request.may_hide_output() })
    }

    async fn wait_for_workers(&mut self) -> Result<Assigned, Failure> {
        let queued = self.record.phases.enter(Phase::Queue);
        let assigned = loop {
            self.handoff.take_if(|handoff| !handoff.is_usable());
            let Some(handoff) = &self.handoff else {
                self.routing.prefill = self.prefill_need;
                break self.permit.schedule(&self.routing).await;
            };
            self.routing.prefill = PrefillNeed::DoneBy(handoff.prefill().id);
            let wait = timeout_at(handoff.deadline().into(), self.permit.schedule(&self.routing));
            match Box::pin(wait).await {
                // The hand-off's pool has no decode worker left. Another pool may have.
                Ok(Err(DispatchError::Refused(error))) if error.cause == "no_worker" => {
                    self.handoff = None
                }
                Ok(assigned) => break assigned,
                Err(_) => {}
            }
        };
        let assigned = assigned.map_err(|error| match error {
            DispatchError::Refused(error) => error.into(),
            DispatchError::ShimFailed(worker) => {
                self.record.decode_worker = worker;
                Failure::shim_failed(Blame::Worker)
            }
        });
        self.record.span("slot", queued, assigned.as_ref().err().map(Failure::cause));
        assigned
    }

    /// Without `leg`, decode gets the hand-off of an earlier attempt, or computes the prompt itself.
    /// `evidence` is for the last case.
    async fn in_turn(
        &mut self,
        leg: Option<PrefillLeg>,
        slot: &mut DecodeSlot,
        evidence: Evidence,
    ) -> Result<(Response<Content>, PrefillOutcome), Failure> {
        let decode = Arc::clone(slot.worker());
        let prefill = slot.prefill.clone();
        if let Some((leg, prefill)) = leg.zip(prefill.as_ref()) {
            let limit = self.inbound.config.timeouts.first_token;
            let start = self.record.phases.enter(Phase::Prefill);
            let prefilled = tokio::select! {
                biased;
                prefilled = timeout(limit, leg.in_turn(self.releaser)) => prefilled.unwrap_or_else(too_slow),
                failure = until_lost(prefill) => Err(failure),
            };
            self.record.on_prefilled(start, prefilled.as_ref().err());
            self.handoff = prefilled?;
        }
        let began = *self.record.decode_began.insert(self.record.phases.enter(Phase::Decode));
        let lender = prefill.filter(|_| self.handoff.is_some());
        let is_streamed = self.inbound.request.is_streamed();
        let evidence = self.handoff.as_ref().map_or(evidence, |it| it.evidence().clone());
        // A hand-off is not sent to a worker that is lost already, so that another can have it.
        let reply = tokio::select! {
            biased;
            failure = until_lost(&decode) => Err(failure),
            failure = until_blocks_are_lost(lender.as_deref(), began, is_streamed) => Err(failure),
            failure = evidence.until_void(&self.inbound.config) => Err(failure),
            reply = run_decode(&self.inbound, slot, self.handoff.as_mut(), &evidence) => reply,
        };
        self.handoff
            .take_if(|handoff| handoff.sent().is_none() && handoff.prefill().liveness.is_lost());
        // A hand-off that was sent is never used again: its blocks may be another request's by now.
        let handoff = self.handoff.take_if(|handoff| handoff.sent().is_some());
        if let Some(handoff) = &handoff {
            let has_token = matches!(reply.as_ref().map(Response::body), Ok(Content::Stream(_)));
            self.record_handoff(handoff, slot, began, has_token);
        }
        let reply = reply?;
        // The hand-off lasts until then, so that a prefill worker that is draining stays to be asked.
        let confirmed = evidence.confirm(&self.inbound.config).await;
        let correction = handoff.map(Handoff::consume).unwrap_or_default();
        confirmed?;
        let routing = &self.inbound.config.scheduler.routing;
        let may_skip_prefill = routing.prefill_min_tokens > 0 || routing.targets.are_set();
        if may_skip_prefill && routing.policy(Role::Decode).reads_prompt() {
            evidence.remember(&decode, &self.routing.prompt);
        }
        Ok((reply, PrefillOutcome::Done(correction)))
    }

    fn record_handoff(
        &mut self,
        handoff: &Handoff,
        slot: &DecodeSlot,
        began: Instant,
        has_token: bool,
    ) {
        let Some(sent) = handoff.sent() else { return };
        self.record.handoff = Some(sent - handoff.created());
        self.record.phases.reassign_until(sent, Phase::Handoff);
        if let Some(trace) = self.record.trace() {
            let offer = Span::since("offer", SpanKind::Internal, began);
            trace.add(Span { length: sent - began, ..offer });
            trace.handed_off = Some(sent);
        }
        if has_token {
            slot.on_first_event(sent.elapsed(), self.routing.prompt.tokens());
        }
        if slot.worker().dialect.traits().release == Release::Ticket
            && let Some(members) = handoff.members()
        {
            self.record.expect_transfer(members, self.releaser);
        }
    }

    /// A failure of either leg ends the other at once. Decode's first token comes from prefill, so a
    /// stream that has begun need not wait for prefill's reply, unless it is to hold prefill's data.
    async fn together(
        &mut self,
        leg: PrefillLeg,
        slot: &mut DecodeSlot,
    ) -> Result<(Response<Content>, PrefillOutcome), Failure> {
        let (mut handoff, prefill) = leg.together(self.releaser, slot.worker())?;
        let start = *self.record.decode_began.insert(self.record.phases.enter(Phase::Prefill));
        let prefill = timeout(self.inbound.config.timeouts.first_token, prefill);
        let prefill = prefill.map(|prefilled| prefilled.unwrap_or_else(too_slow));
        let mut prefill = Box::pin(unless_lost(Arc::clone(handoff.prefill()), prefill));
        let decode_worker = Arc::clone(slot.worker());
        let decode = run_decode(&self.inbound, slot, Some(&mut handoff), &Evidence::NotNeeded);
        let mut decode = Box::pin(unless_lost(decode_worker, decode));
        let (prefilled, reply) = match select(&mut prefill, &mut decode).await {
            Either::Left((prefilled, _)) => (Some(prefilled), None),
            Either::Right((reply, _)) => {
                let reply = reply?;
                let may_go_ahead = matches!(reply.body(), Content::Stream(_))
                    && !self.inbound.request.wants_prompt_data();
                let grace = if may_go_ahead { PREFILL_REPLY_GRACE } else { Duration::MAX };
                (timeout(grace, &mut prefill).await.ok(), Some(reply))
            }
        };
        self.record.phases.enter(Phase::Decode);
        let prefill = match prefilled {
            Some(prefilled) => {
                self.record.on_prefilled(start, prefilled.as_ref().err());
                PrefillOutcome::Done(prefilled?)
            }
            None => PrefillOutcome::Pending(prefill),
        };
        let reply = match reply {
            Some(reply) => reply,
            None => (&mut decode).await?,
        };
        drop(decode);
        handoff.consume();
        Ok((reply, prefill))
    }

    /// Tells the breakers, and keeps the next attempt away from the workers concerned.
    fn assign_blame(&mut self, leg: Leg, blame: Blame) {
        let prefill = self.record.prefill_worker.as_deref();
        let decode = self.record.decode_worker.as_deref();
        let Some(worker) = (if leg == Leg::Prefill { prefill } else { decode }) else { return };
        match blame {
            Blame::Final | Blame::StaleConnection | Blame::Gateway | Blame::NoEvidence => return,
            Blame::Load | Blame::Lease => {}
            Blame::Worker => self.dispatcher.on_failure(worker, None),
            Blame::Pair => {
                self.dispatcher.on_failure(worker, prefill);
                self.routing.tried.extend(prefill.map(|prefill| prefill.id));
            }
        }
        self.routing.tried.push(worker.id);
    }
}

fn too_slow<T>(_: Elapsed) -> Result<T, Failure> {
    Err(Failure::too_slow(Leg::Prefill))
}

async fn until_lost(worker: &Worker) -> Failure {
    worker.liveness.until_lost().await;
    Failure::worker_lost(leg_of(worker.role()))
}

async fn unless_lost<T>(
    worker: Arc<Worker>,
    leg: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        outcome = leg => outcome,
        failure = until_lost(&worker) => Err(failure),
    }
}

/// Ends if the prefill worker is lost while decode may still be waiting for its blocks.
async fn until_blocks_are_lost(
    prefill: Option<&Worker>,
    sent: Instant,
    is_streamed: bool,
) -> Failure {
    if let Some(prefill) = prefill {
        let failure = until_lost(prefill).await;
        if is_streamed || !prefill.liveness.was_alive_after(sent + TRANSFER_TIME_MAX) {
            return failure;
        }
    }
    std::future::pending().await
}

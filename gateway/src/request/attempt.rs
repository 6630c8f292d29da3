//! The attempts at one request. Each waits for workers, and runs the prefill leg and the decode leg.

use std::{
    mem::replace,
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
    life::OpenRequest,
    retries::{Retries, Retry},
};
use crate::{
    dispatch::{Assigned, AssignedPrefill, DecodeSlot},
    handoff::{Blame, Content, Evidence, Failure, Handoff, Inbound, PrefillLeg, run_decode},
    observe::Phase,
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
    open: &'a mut OpenRequest,
    inbound: Arc<Inbound>,
    /// Whether an attempt needs a prefill worker, if no earlier hand-off can be used.
    prefill_need: PrefillNeed,
    routing: RoutingRequest,
    /// A hand-off that no decode worker has seen. A retry can use it without prefilling again.
    handoff: Option<Handoff>,
}

/// A decode worker's reply, which has begun well.
pub(crate) struct Answer {
    pub(crate) reply: Response<Content>,
    pub(crate) slot: DecodeSlot,
    pub(crate) prefill: PrefillOutcome,
}

pub(crate) enum PrefillOutcome {
    Done(Correction),
    /// Decode's stream has begun before prefill's reply has come.
    Pending(BoxFuture<'static, Result<Correction, Failure>>),
}

impl<'a> Attempts<'a> {
    pub(super) fn new(
        open: &'a mut OpenRequest,
        inbound: Inbound,
        routing: RoutingRequest,
    ) -> Self {
        Self {
            open,
            inbound: inbound.into(),
            prefill_need: routing.prefill,
            routing,
            handoff: None,
        }
    }

    /// Tries until an answer begins, or the retries are used up.
    pub(super) async fn run(&mut self) -> Result<Answer, Failure> {
        let mut retries = Retries::new(self.inbound.config.retries);
        let mut earlier_error = None;
        loop {
            self.open.record.attempts += 1;
            let failure = match self.attempt().await {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let tried = &mut self.routing.tried;
            let tried_before = tried.len();
            self.open.on_attempt_failed(&failure, tried);
            let (error, blame) = match failure {
                // The last worker's failure tells the client more than "no worker is left".
                Failure::Error(error, Blame::Final) if error.cause == "no_worker" => {
                    return Err(earlier_error.unwrap_or(error).into());
                }
                Failure::Error(error, blame) if blame != Blame::Final => (error, blame),
                failure => return Err(failure),
            };
            let (earlier, added) = tried.split_at(tried_before);
            let is_dead_end =
                error.cause == "unreachable" && added.iter().any(|id| !earlier.contains(id));
            match retries.after(blame, is_dead_end) {
                Some(Retry::AtOnce) => {}
                Some(Retry::AfterPause) => sleep(RETRY_PAUSE).await,
                Some(Retry::WithoutPrefill) => self.prefill_need = PrefillNeed::None,
                None => return Err(error.into()),
            }
            counter!("kvgate_retries_total", "leg" => error.leg.name(), "cause" => error.cause)
                .increment(1);
            self.routing.is_retry = true;
            self.routing.has_given_up_handoffs |= blame == Blame::Pair && retries.is_last();
            earlier_error = Some(error);
        }
    }

    async fn attempt(&mut self) -> Result<Answer, Failure> {
        let mut assigned = self.wait_for_workers().await?;
        self.open.on_assigned(&mut assigned, &self.inbound.request);
        let Assigned { decode: slot, prefill } = &mut assigned;
        let mut evidence = Evidence::NotNeeded;
        let leg = match replace(prefill, AssignedPrefill::Done) {
            AssignedPrefill::On(load) => {
                Some(Box::new(PrefillLeg::new(&self.inbound, load, slot)?))
            }
            AssignedPrefill::Skipped(
                SkipReason::Cached | SkipReason::Short | SkipReason::Slack,
            ) if !self.routing.is_retry => {
                evidence = Evidence::of_earlier_turn(slot.worker(), &self.routing.prompt);
                None
            }
            AssignedPrefill::Skipped(_) | AssignedPrefill::Done => None,
        };
        let (reply, prefill) = match leg {
            Some(leg) if slot.worker().dialect.capabilities().runs_legs_together => {
                Box::pin(self.together(leg, slot)).await?
            }
            leg => self.in_turn(leg, slot, evidence).await?,
        };
        let OpenRequest { transfers, services, record, .. } = &mut *self.open;
        transfers.on_reply(reply.headers(), &services.dispatcher, record);
        Ok(Answer { reply, slot: assigned.decode, prefill })
    }

    async fn wait_for_workers(&mut self) -> Result<Assigned, Failure> {
        loop {
            self.handoff.take_if(|handoff| !handoff.is_usable());
            let Some(handoff) = &self.handoff else {
                self.routing.prefill = self.prefill_need;
                return self.open.assign(&self.routing).await;
            };
            self.routing.prefill = PrefillNeed::DoneBy(handoff.prefill.id);
            let wait = timeout_at(handoff.deadline.into(), self.open.assign(&self.routing));
            match Box::pin(wait).await {
                // The hand-off's pool has no decode worker left. Another pool may have.
                Ok(Err(failure)) if failure.cause() == "no_worker" => self.handoff = None,
                Ok(assigned) => return assigned,
                Err(_) => {}
            }
        }
    }

    /// Runs prefill's leg and then decode's. Without `leg`, decode gets the hand-off of an earlier
    /// attempt, or computes the prompt itself. `evidence` is used only if there is no hand-off.
    async fn in_turn(
        &mut self,
        leg: Option<Box<PrefillLeg>>,
        slot: &mut DecodeSlot,
        evidence: Evidence,
    ) -> Result<(Response<Content>, PrefillOutcome), Failure> {
        let decode = Arc::clone(slot.worker());
        let prefill = slot.prefill.clone();
        if let Some((leg, prefill)) = leg.zip(prefill.as_ref()) {
            let limit = self.inbound.config.timeouts.first_token;
            let start = self.open.record.phases.enter(Phase::Prefill);
            let prefilled = tokio::select! {
                biased;
                prefilled = timeout(limit, leg.in_turn(&self.open.services.releaser)) => prefilled.unwrap_or_else(too_slow),
                failure = until_lost(prefill) => Err(failure),
            };
            self.open.record.on_prefilled(start, prefilled.as_ref().err().map(Failure::cause));
            self.handoff = prefilled?;
        }
        let began =
            *self.open.record.decode_began.insert(self.open.record.phases.enter(Phase::Decode));
        let lender = prefill.filter(|_| self.handoff.is_some());
        let is_streamed = self.inbound.request.is_streamed();
        let evidence = self.handoff.as_mut().map_or(evidence, |it| it.prepare_for(&decode));
        self.open.transfers.expect(self.handoff.as_ref(), self.open.record.attempts);
        // A hand-off is not sent to a worker that is lost already, so that another can have it.
        let reply = tokio::select! {
            biased;
            failure = until_lost(&decode) => Err(failure),
            failure = until_blocks_are_lost(lender.as_deref(), began, is_streamed) => Err(failure),
            failure = evidence.until_void(&self.inbound.config) => Err(failure),
            reply = run_decode(&self.inbound, slot, self.handoff.as_mut(), &evidence) => reply,
        };
        self.handoff
            .take_if(|handoff| handoff.sent.is_none() && handoff.prefill.liveness.is_lost());
        // A hand-off that was sent is never used again: its blocks may be another request's by now.
        let handoff = self.handoff.take_if(|handoff| handoff.sent.is_some());
        if let Some(handoff @ Handoff { sent: Some(sent), .. }) = &handoff {
            self.open.record.on_handed_off(handoff.created, *sent);
            let has_token = matches!(reply.as_ref().map(Response::body), Ok(Content::Stream(_)));
            slot.news.first_event =
                has_token.then(|| (sent.elapsed(), self.routing.prompt.tokens()));
        }
        let reply = reply?;
        // The hand-off is kept until the answer is confirmed, so that a prefill worker that is
        // draining is still there to be scraped.
        let confirmed = evidence.confirm(&self.inbound.config).await;
        let correction = handoff.map(|handoff| handoff.consume(slot)).unwrap_or_default();
        confirmed?;
        let routing = &self.inbound.config.scheduler.routing;
        let may_skip_prefill = routing.prefill_min_tokens > 0 || routing.targets.are_set();
        if may_skip_prefill && routing.policy(Role::Decode).reads_prompt() {
            evidence.remember(&decode, &self.routing.prompt);
        }
        Ok((reply, PrefillOutcome::Done(correction)))
    }

    /// A failure of either leg ends the other at once. Decode's first token comes from prefill, so a
    /// stream that has begun need not wait for prefill's reply, unless it is to hold prefill's data.
    async fn together(
        &mut self,
        leg: Box<PrefillLeg>,
        slot: &mut DecodeSlot,
    ) -> Result<(Response<Content>, PrefillOutcome), Failure> {
        let (mut handoff, prefill) = leg.together(&self.open.services.releaser, slot.worker())?;
        self.open.transfers.expect(Some(&handoff), self.open.record.attempts);
        let start =
            *self.open.record.decode_began.insert(self.open.record.phases.enter(Phase::Prefill));
        let prefill = timeout(self.inbound.config.timeouts.first_token, prefill);
        let prefill = prefill.map(|prefilled| prefilled.unwrap_or_else(too_slow));
        let mut prefill = Box::pin(unless_lost(Arc::clone(&handoff.prefill), prefill));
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
        self.open.record.phases.enter(Phase::Decode);
        let prefill = match prefilled {
            Some(prefilled) => {
                self.open.record.on_prefilled(start, prefilled.as_ref().err().map(Failure::cause));
                PrefillOutcome::Done(prefilled?)
            }
            None => PrefillOutcome::Pending(prefill),
        };
        let reply = match reply {
            Some(reply) => reply,
            None => (&mut decode).await?,
        };
        drop(decode);
        handoff.consume(slot);
        Ok((reply, prefill))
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

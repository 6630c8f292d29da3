//! One attempt at a request: a decode seat, the prefill leg, the decode leg.

use std::{sync::Arc, time::Instant};

use http::Response;
use kvgate_protocol::{
    Leg, Route,
    dialect::{Plan, Release},
    reply::Correction,
};
use tokio::time::timeout;

use super::{
    decode::{self, Content},
    failure::{Blame, Failure},
    handoff::Handoff,
    inbound::Inbound,
    prefill::PrefillLeg,
    seat::{Seat, WAIT_SLICE},
};
use crate::{
    Shared,
    account::Account,
    fleet::Wish,
    traces::{Kind, Span},
    transfers::Inquiry,
};

/// What lasts from one attempt to the next.
pub(super) struct Exchange<'a> {
    pub(super) shared: &'a Arc<Shared>,
    pub(super) inbound: Arc<Inbound>,
    pub(super) plan: Plan,
    pub(super) wish: Wish,
    pub(super) account: &'a mut Account,
    /// One that no decode has seen, so that the next attempt need not prefill again.
    pub(super) handoff: Option<Handoff>,
}

/// A decode worker's reply, which has begun well.
pub(super) struct Answer {
    pub(super) reply: Response<Content>,
    pub(super) seat: Seat,
    pub(super) correction: Option<Correction>,
}

impl Exchange<'_> {
    pub(super) async fn attempt(&mut self) -> Result<Answer, Failure> {
        let outcome = self.run().await;
        if let Err(failure) = &outcome
            && let Some(start) = self.account.decode_began.take()
        {
            self.account.span("decode", start, Some(failure.cause()));
        }
        if let Err(Failure::Error(error, blame)) = &outcome {
            self.assign(error.leg, *blame);
        }
        outcome
    }

    async fn run(&mut self) -> Result<Answer, Failure> {
        let queued = Instant::now();
        let seat = self.take_seat(queued).await;
        self.account.queue += queued.elapsed();
        self.account.span("slot", queued, seat.as_ref().err().map(Failure::cause));
        let mut seat = seat?;
        let rank = seat.worker.next_rank(self.shared.config.ranks).0;

        let (reply, correction) = match self.plan {
            Plan::DecodeAlone | Plan::InTurn => self.in_turn(&mut seat, rank).await?,
            Plan::Together => Box::pin(self.together(&mut seat, rank)).await?,
        };
        seat.partner = self.account.prefill_worker.as_ref().map(|prefill| prefill.key);
        Ok(Answer { reply, seat, correction })
    }

    async fn take_seat(&mut self, queued: Instant) -> Result<Seat, Failure> {
        // The first look does not wait, so that a full shim is passed over at once.
        let mut wait = std::time::Duration::ZERO;
        loop {
            self.handoff.take_if(|handoff| handoff.is_expired());
            let prefill = self.handoff.as_ref().map(|handoff| &**handoff.prefill());
            let worker = self.shared.fleet.pick_decode(&self.wish, prefill)?;
            self.account.decode_worker = Some(Arc::clone(&worker));
            if let Some(seat) = Seat::take(self.shared, worker, wait).await? {
                return Ok(seat);
            }
            let left = self.shared.config.timeouts.queue.checked_sub(queued.elapsed());
            wait = left.ok_or_else(Seat::none_free)?.min(WAIT_SLICE);
        }
    }

    fn prefill_leg(
        &mut self,
        seat: &Seat,
        decode_rank: Option<u32>,
    ) -> Result<PrefillLeg, Failure> {
        let worker = self.shared.fleet.pick_prefill(&self.wish, &seat.worker)?;
        self.account.prefill_worker = Some(Arc::clone(&worker));
        Ok(PrefillLeg::new(self.shared, &self.inbound, worker, decode_rank)?)
    }

    /// The prefill leg, unless decode is to compute the prompt itself.
    fn leg_in_turn(
        &mut self,
        seat: &Seat,
        rank: Option<u32>,
    ) -> Result<Option<PrefillLeg>, Failure> {
        let routing = &self.shared.config.routing;
        self.account.prefill_worker = None;
        let lacking = self.wish.query.tokens.saturating_sub(seat.worker.cached);
        let why = match self.plan {
            Plan::DecodeAlone if self.inbound.request.route == Route::Single => return Ok(None),
            Plan::DecodeAlone => "request",
            _ if lacking < routing.prefill_min_tokens => "short",
            _ => match self.prefill_leg(seat, rank) {
                Err(it) if it.cause() == "no_worker" && routing.decode_without_prefill => {
                    "no_prefill"
                }
                leg => return leg.map(Some),
            },
        };
        metrics::counter!("kvgate_prefills_skipped_total", "why" => why).increment(1);
        Ok(None)
    }

    async fn in_turn(
        &mut self,
        seat: &mut Seat,
        rank: Option<u32>,
    ) -> Result<(Response<Content>, Option<Correction>), Failure> {
        self.handoff.take_if(|handoff| handoff.is_expired());
        if self.handoff.is_none()
            && let Some(leg) = self.leg_in_turn(seat, rank)?
        {
            let start = Instant::now();
            let prefilled =
                timeout(self.shared.config.timeouts.first_token, leg.in_turn(self.shared)).await;
            let prefilled = prefilled.unwrap_or_else(|_| Err(Failure::too_slow(Leg::Prefill)));
            self.account.prefill = Some(start.elapsed());
            self.account.span("prefill", start, prefilled.as_ref().err().map(Failure::cause));
            self.handoff = prefilled?;
        }
        let began = *self.account.decode_began.insert(Instant::now());
        let reply =
            decode::run(self.shared, &self.inbound, seat, rank, self.handoff.as_mut()).await;
        // One that may have been used never serves again: its blocks may be another request's.
        let Some(handoff) = self.handoff.take_if(|handoff| handoff.sent().is_some()) else {
            return Ok((reply?, None));
        };
        let is_stream = reply.as_ref().is_ok_and(|it| matches!(it.body(), Content::Stream(_)));
        self.on_handed_off(&handoff, seat, began, is_stream);
        if self.shared.config.dialect.traits().release == Release::Ticket {
            let new =
                || Box::new(Inquiry { shared: Arc::clone(self.shared), handoffs: Vec::new() });
            self.account.inquiry.get_or_insert_with(new).handoffs.extend(handoff.members());
        }
        Ok((reply?, handoff.consumed()))
    }

    fn on_handed_off(&mut self, handoff: &Handoff, seat: &Seat, began: Instant, is_stream: bool) {
        let Some(sent) = handoff.sent() else { return };
        self.account.handoff = Some(sent - handoff.made());
        if let Some(trace) = &mut self.account.trace {
            trace.add(Span { length: sent - began, ..Span::since("offer", Kind::Internal, began) });
            trace.handed_off = Some(sent);
        }
        // The Responses API sends its first events before the engine has read any block.
        if is_stream && self.inbound.request.route != Route::Responses {
            seat.worker.on_first_event(
                handoff.prefill().key,
                sent.elapsed(),
                self.wish.query.tokens,
            );
        }
    }

    /// The client sees nothing of decode's until prefill has succeeded, and either's failure ends
    /// the other at once.
    async fn together(
        &mut self,
        seat: &mut Seat,
        rank: Option<u32>,
    ) -> Result<(Response<Content>, Option<Correction>), Failure> {
        let (leg, start) = (self.prefill_leg(seat, rank)?, Instant::now());
        let (mut handoff, prefill) = leg.together(&seat.worker)?;
        self.account.decode_began = Some(start);
        let prefill = async {
            let prefilled = timeout(self.shared.config.timeouts.first_token, prefill).await;
            let prefilled = prefilled.unwrap_or_else(|_| Err(Failure::too_slow(Leg::Prefill)));
            self.account.prefill = Some(start.elapsed());
            self.account.span("prefill", start, prefilled.as_ref().err().map(Failure::cause));
            prefilled
        };
        let decode = decode::run(self.shared, &self.inbound, seat, rank, Some(&mut handoff));
        let (correction, reply) = tokio::try_join!(biased; prefill, decode)?;
        handoff.consumed();
        Ok((reply, Some(correction)))
    }

    /// Tells the breakers, and keeps the next attempt away from the workers concerned.
    fn assign(&mut self, leg: Leg, blame: Blame) {
        let Account { prefill_worker, decode_worker, .. } = &*self.account;
        let Some(worker) = (if leg == Leg::Prefill { prefill_worker } else { decode_worker })
        else {
            return;
        };
        match blame {
            Blame::Final | Blame::StaleConnection => return,
            Blame::Load => {}
            Blame::Worker => worker.on_failure(None),
            Blame::Pair => {
                worker.on_failure(prefill_worker.as_ref().map(|prefill| prefill.key));
                if let Some(prefill) = prefill_worker {
                    prefill.suspected.notify_one();
                    self.wish.tried.push(Arc::clone(prefill));
                }
            }
        }
        self.wish.tried.push(Arc::clone(worker));
    }
}

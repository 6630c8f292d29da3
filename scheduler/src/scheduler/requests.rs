//! The events of a request's life, and the queue's turn after each.
//!
//! A request [arrives](Scheduler::arrive), is charged for its [body](Scheduler::buffer), is
//! [scheduled](Scheduler::schedule) once for each attempt, and [finishes](Scheduler::finish). Where
//! it has to wait, an [`Action::Wake`] ends the wait.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Duration,
};

use crate::{
    budget::{Budget, Buffer},
    config::Config,
    decision::{Action, Assignment, Decision, Load, Prefill, Refusal, SlotRequest},
    demand::{self, Demand},
    fleet::Fleet,
    ids::{ModelKey, RequestId, Role, Time, WorkerId},
    open_requests::OpenRequests,
    placement::{Admission, Placement},
    queue::{LineKey, Need, Queue, Waiter},
    request::{PrefillNeed, RoutingRequest},
};

/// Each turn counts for at least this many tokens, so that tiny requests are not free.
const TURN_TOKENS: u64 = 64;
/// A generated token costs an engine about as much as this many of a prompt.
const OUTPUT_TOKEN_WEIGHT: u64 = 2;

/// While requests are queued, the driver calls [`Scheduler::on_tick`] this often.
pub const TICK: Duration = Duration::from_millis(20);

/// What the scheduler holds at this moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The requests that have arrived and not finished, without those in the queue.
    pub open: usize,
    /// The requests in the queue.
    pub queued: usize,
    /// The queued requests other than retries, in the order of [`Class::ALL`](crate::Class::ALL).
    pub queued_by_class: [usize; 3],
    /// The requests that hold room at a decode worker.
    pub running: usize,
    /// The bytes of the requests and replies that are charged.
    pub buffered_bytes: usize,
}

/// Holds the workers and the queue, and binds a request to workers when they have room.
pub struct Scheduler {
    pub(super) fleet: Fleet,
    pub(super) placement: Placement,
    pub(crate) queue: Queue,
    pub(crate) open: OpenRequests,
    /// By [`Buffer`].
    pub(super) budgets: [Budget; 2],
    pub(super) actions: VecDeque<Action>,
    running: usize,
    /// The latest known time, for the calls that release bytes and pass no time. Ticks keep it
    /// fresh while any request waits.
    pub(super) now: Time,
    /// The generation of the pools that the queue's lines refer to.
    generation: u64,
}

impl Scheduler {
    /// With the same `seed` and the same events, it makes the same decisions.
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            placement: Placement::new(&config.routing, seed),
            fleet: Fleet::new(config),
            queue: Queue::default(),
            open: OpenRequests::default(),
            budgets: Default::default(),
            actions: VecDeque::new(),
            running: 0,
            now: Time::ZERO,
            generation: 0,
        }
    }

    /// The next thing for the driver to do. Take all of them after each event.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// What it holds at this moment.
    pub fn totals(&self) -> Totals {
        Totals {
            open: self.open.len() - self.queue.len(),
            queued: self.queue.len(),
            queued_by_class: self.queue.len_by_class(),
            running: self.running,
            buffered_bytes: self.budgets.iter().map(Budget::bytes).sum(),
        }
    }

    /// The demand for each role of each model that is or was served.
    pub fn demand(&mut self, now: Time) -> Vec<Demand> {
        self.refresh_pools();
        demand::of(&self.fleet, &self.queue, now)
    }

    /// The workers.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// The fleet, for the events of every request: leases, first events and successes. Unlike
    /// [`Self::update_fleet`], it does not serve the queue. That happens when the request's load is
    /// released.
    pub fn fleet_mut(&mut self) -> &mut Fleet {
        &mut self.fleet
    }

    /// Tells the fleet of other events, and then serves the requests that they let through.
    pub fn update_fleet<T>(&mut self, now: Time, update: impl FnOnce(&mut Fleet) -> T) -> T {
        let result = update(&mut self.fleet);
        self.serve_workers(now);
        result
    }

    /// Applies new settings. Requests that are open count against the new limits.
    pub fn set_config(&mut self, config: Config, now: Time) {
        self.placement.set_routing(&self.fleet.config.routing, &config.routing);
        self.fleet.set_config(config);
        self.queue.shorten_deadlines(self.deadline(None, now));
        self.serve_buffers(now);
        self.serve_workers(now);
    }

    /// Finds workers for one attempt at a request. `None` if it has to wait.
    pub fn schedule(
        &mut self,
        id: RequestId,
        request: &RoutingRequest,
        now: Time,
    ) -> Option<Decision> {
        self.try_schedule(id, request, now)
            .unwrap_or_else(|refusal| Some(Decision::Refused(refusal)))
    }

    fn try_schedule(
        &mut self,
        id: RequestId,
        request: &RoutingRequest,
        now: Time,
    ) -> Result<Option<Decision>, Refusal> {
        self.refresh_pools();
        let scope = self.fleet.pools.scope_for(request);
        self.fleet.pools.on_request(request.model, scope.ok(), now);
        let scope = scope?;
        self.open.take_prompt(id, request.prompt.tokens, now)?;
        let admission = self.begin_admission(id, request, now);
        let max_wait =
            request.max_wait.into_iter().chain(admission.and_then(|it| it.max_wait())).min();
        let deadline = self.deadline(max_wait, now);
        let line = || LineKey::of(scope, request, admission);
        if self.queue.len() == 0 || self.queue.head(line()).is_none() {
            let may_start = self.may_start();
            if let Some(decode) = self.placement.take_decode(
                &mut self.fleet,
                scope,
                request,
                admission,
                may_start,
                now,
            )? {
                return Ok(self.start(id, request, decode, deadline, now));
            }
        }
        // The estimate is rough, so refuse early only if it is over twice the queue's timeout.
        let timeout = self.fleet.config.limits.queue_timeout;
        let limit = max_wait.unwrap_or(Duration::MAX).min(timeout.saturating_mul(2));
        let wait = self.queue.expected_wait(line(), self.open.sender(id));
        if let Some(wait) = wait.filter(|&wait| wait > limit && !request.is_retry) {
            return Err(Refusal::TooLate(wait));
        }
        self.requeue(id, request.clone(), deadline);
        let decision = if request.is_retry { None } else { self.keep_to_queue_limit(id) };
        // Its body may now be shed for a higher class that waits for bytes.
        self.serve_bytes(Buffer::Body);
        Ok(decision)
    }

    /// A retry has been admitted already, and a request that runs no model takes no room.
    fn begin_admission(
        &mut self,
        id: RequestId,
        request: &RoutingRequest,
        now: Time,
    ) -> Option<Admission> {
        let targets =
            Some(self.fleet.config.routing.targets).filter(|targets| targets.are_set())?;
        let admission = (!request.is_retry && request.prefill != PrefillNeed::NoModel).then(|| {
            let is_in_progress = self.placement.is_in_progress(request);
            Admission::new(id, self.open.sender(id).class, is_in_progress, targets, now)
        });
        self.open.set_admission(id, admission);
        admission
    }

    /// Ends a request's wait without a decision. It keeps its place if it is scheduled again.
    pub fn cancel_wait(&mut self, id: RequestId, now: Time) {
        match self.queue.remove(id).map(|waiter| waiter.need) {
            Some(Need::Bytes { buffer, .. }) => self.serve_bytes(buffer),
            Some(Need::ShimSlot(_, decode)) => self.release(decode, now),
            Some(Need::Workers(..)) | None => {}
        }
    }

    /// Gives a worker's room back.
    pub fn release(&mut self, load: Load, now: Time) {
        let frees_slot =
            load.role.generates() || self.fleet.workers[load.worker].room.is_limited_by_engine();
        self.fleet.end_wait(&load, now);
        self.give_back(load);
        if frees_slot {
            self.serve_workers(now);
        }
    }

    /// The request has ended. Its loads and its body must be released separately.
    pub fn finish(&mut self, id: RequestId, output_tokens: u64, now: Time) {
        self.cancel_wait(id, now);
        if let Some(sender) = self.open.close(id, output_tokens, now) {
            let tokens = output_tokens.min(u32::MAX.into()) * OUTPUT_TOKEN_WEIGHT;
            self.queue.charge(sender, |served| served.saturating_add(tokens));
        }
    }

    /// Refuses the requests that have waited too long, and sees whether a cool-down has ended.
    pub fn on_tick(&mut self, now: Time) {
        while let Some(id) = self.queue.first_expired(now) {
            let need = self.queue.remove(id).map(|waiter| waiter.need);
            let lacks_slot = matches!(need, Some(Need::Workers(..))) && self.may_start();
            let refusal = if lacks_slot { Refusal::NoSlot } else { Refusal::QueueTimeout };
            self.wake(id, Decision::Refused(refusal));
        }
        self.serve_buffers(now);
        self.serve_workers(now);
    }

    /// A decode worker for a request that must not wait and needs no slot, such as one that only
    /// frees a hand-off's blocks.
    pub fn any_decode(&mut self, request: &RoutingRequest, now: Time) -> Option<WorkerId> {
        self.refresh_pools();
        let scope = self.fleet.pools.scope(request.model).ok()?;
        self.placement.any_decode(&self.fleet, scope, request, now)
    }

    /// The available workers of a role that could serve a request for `model`.
    pub fn workers_for(&mut self, model: Option<ModelKey>, role: Role) -> Vec<WorkerId> {
        self.refresh_pools();
        let Fleet { pools, workers, .. } = &self.fleet;
        let Ok(scope) = pools.scope(model) else { return Vec::new() };
        let ids = pools.models[scope.model].workers(role);
        ids.filter(|&id| workers[id].is_available() && scope.includes(id, &workers[id])).collect()
    }

    /// Offers workers to the lines' heads, in the queue's order. Once a line's head has to wait,
    /// the rest of that line is skipped.
    pub(super) fn serve_workers(&mut self, now: Time) {
        if self.queue.len() == 0 {
            return;
        }
        self.refresh_pools();
        let head = |queue: &Queue, line| Some(Reverse((queue.head(line)?, line)));
        let mut heads: BinaryHeap<_> =
            self.queue.lines_for_workers().filter_map(|line| head(&self.queue, line)).collect();
        while let Some(Reverse((rank, line))) = heads.pop() {
            let Some(taken) = self.try_waiter(rank.id(), now).transpose() else { continue };
            match taken {
                Ok(decode) => {
                    self.take_turn(rank.id(), decode, now);
                    // The turn may have changed the head of any line.
                    let lines = heads.into_iter().map(|Reverse((_, line))| line);
                    heads = lines.filter_map(|line| head(&self.queue, line)).collect();
                }
                Err(refusal) => {
                    self.queue.remove(rank.id());
                    self.wake(rank.id(), Decision::Refused(refusal));
                }
            }
            heads.extend(head(&self.queue, line));
        }
    }

    fn try_waiter(&mut self, id: RequestId, now: Time) -> Result<Option<Load>, Refusal> {
        let may_start = self.may_start();
        let Some(Waiter { need: Need::Workers(_, request), .. }) = self.queue.get(id) else {
            return Ok(None);
        };
        let scope = self.fleet.pools.scope_for(request)?;
        let admission = self.open.admission(id);
        self.placement.take_decode(&mut self.fleet, scope, request, admission, may_start, now)
    }

    /// A queued request has got room at `decode`.
    fn take_turn(&mut self, id: RequestId, decode: Load, now: Time) {
        let tokens = match self.queue.get(id).map(|waiter| &waiter.need) {
            Some(Need::Workers(_, request)) if !request.is_retry => request.prompt.tokens,
            _ => 0,
        } + TURN_TOKENS;
        let Fleet { workers, pools, config, .. } = &self.fleet;
        let is_last_allowed = self.running + 1 >= config.limits.requests;
        let model = pools.place_of(decode.worker).map(|place| place.model);
        let worker = &workers[decode.worker];
        let is_rival = |need: &Need| {
            let Need::Workers(LineKey::Workers { scope, .. }, request) = need else { return false };
            is_last_allowed
                || (Some(scope.model) == model
                    && scope.includes(decode.worker, worker)
                    && request.allows(decode.worker, worker.role, worker.pairing.revision))
        };
        if let Some(Waiter { need: Need::Workers(_, request), deadline, .. }) =
            self.queue.take_turn(id, tokens, is_rival, now)
        {
            self.open.on_turn(id, tokens);
            let decision = self.start(id, &request, decode, deadline, now);
            self.actions.extend(decision.map(|decision| Action::Wake(id, decision)));
        }
    }

    /// Goes on with a request that has room at `decode`. `None` if it needs the shim's answer first.
    fn start(
        &mut self,
        id: RequestId,
        request: &RoutingRequest,
        decode: Load,
        deadline: Time,
        now: Time,
    ) -> Option<Decision> {
        self.running += 1;
        let worker = decode.worker;
        let room = &mut self.fleet.workers[worker].room;
        let has_shim_slot = std::mem::take(&mut room.has_spare_slot);
        if has_shim_slot || room.shim.is_none() {
            return Some(self.assign(id, request, decode, has_shim_slot, now));
        }
        self.enqueue(id, Need::ShimSlot(request.clone(), decode), deadline);
        self.actions.push_back(Action::ReserveSlot(worker, SlotRequest::Now));
        None
    }

    /// Prefill is chosen last, so that it starts only when decode is sure to have room.
    pub(super) fn assign(
        &mut self,
        id: RequestId,
        request: &RoutingRequest,
        mut decode: Load,
        takes_shim_slot: bool,
        now: Time,
    ) -> Decision {
        let prefill = self.fleet.pools.scope_for(request).and_then(|scope| {
            let admission = self.open.admission(id);
            self.placement.take_prefill(&mut self.fleet, scope, request, admission, &decode, now)
        });
        match prefill {
            Ok(prefill) => {
                let partner = match (&prefill, request.prefill) {
                    (Prefill::On(load), _) => Some(load.worker),
                    (Prefill::Done, PrefillNeed::DoneBy(worker)) => Some(worker),
                    _ => None,
                };
                self.placement.remember(&self.fleet, request, &decode);
                if let Prefill::On(load) = &prefill {
                    self.placement.remember(&self.fleet, request, load);
                }
                self.open.set_has_reached_workers(id, true);
                self.fleet.begin_wait(request, &mut decode, partner, now);
                Decision::Assigned(Assignment { decode, prefill, takes_shim_slot })
            }
            Err(refusal) => {
                self.give_back(decode);
                Decision::Refused(refusal)
            }
        }
    }

    pub(super) fn give_back(&mut self, load: Load) {
        self.fleet.workers[load.worker].room.remove(&load);
        if let Some((decode, work)) = load.awaited_by
            && let Some(decode) = self.fleet.workers.get_mut(decode)
        {
            decode.room.end_prefill(work);
        }
        self.running -= usize::from(load.role.generates());
    }

    /// Puts a request back at its place. It has been let in, so the queue's limit does not apply.
    pub(super) fn requeue(&mut self, id: RequestId, request: RoutingRequest, deadline: Time) {
        // Refund the tenant for this request's earlier turns, since the next turn charges the
        // prompt. Those turns were for the body's bytes, or for a slot that a shim then refused.
        if !request.is_retry
            && let Some(tokens) = self.open.take_turn_tokens(id)
        {
            self.queue.charge(self.open.sender(id), |served| served.saturating_sub(tokens));
        }
        match self.line_of(id, &request) {
            Ok(line) => self.enqueue(id, Need::Workers(line, request), deadline),
            Err(refusal) => self.wake(id, Decision::Refused(refusal)),
        }
    }

    pub(super) fn enqueue(&mut self, id: RequestId, need: Need, deadline: Time) {
        let sender = self.open.sender(id);
        let body = self.budgets[Buffer::Body as usize].body(id, sender.class);
        // A body that got its bytes by promotion, to keep its class from starving, is not shed for
        // them.
        let held = if body.class == sender.class { body.upload.received } else { 0 };
        self.queue.insert(id, Waiter { need, sender, deadline, held });
    }

    /// After the pools have changed, sorts the queue into the new pools' lines.
    pub(super) fn refresh_pools(&mut self) {
        self.fleet.refresh_pools();
        if std::mem::replace(&mut self.generation, self.fleet.generation) == self.fleet.generation {
            return;
        }
        self.placement.on_pools_changed(&self.fleet);
        let moved = self
            .queue
            .requests()
            .filter(|(id, line, request)| self.line_of(*id, request) != Ok(*line));
        for id in Vec::from_iter(moved.map(|(id, ..)| id)) {
            if let Some(Waiter { need: Need::Workers(_, request), deadline, .. }) =
                self.queue.remove(id)
            {
                self.requeue(id, request, deadline);
            }
        }
    }

    fn line_of(&self, id: RequestId, request: &RoutingRequest) -> Result<LineKey, Refusal> {
        Ok(LineKey::of(self.fleet.pools.scope_for(request)?, request, self.open.admission(id)))
    }

    pub(super) fn wake(&mut self, id: RequestId, decision: Decision) {
        self.actions.push_back(Action::Wake(id, decision));
    }

    fn may_start(&self) -> bool {
        self.running < self.fleet.config.limits.requests
    }

    pub(super) fn deadline(&self, max_wait: Option<Duration>, now: Time) -> Time {
        let timeout = self.fleet.config.limits.queue_timeout;
        now.saturating_add(timeout.min(max_wait.unwrap_or(timeout)))
    }
}

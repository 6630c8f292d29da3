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
    budget::Budget,
    config::Config,
    decision::{Action, Assignment, Decision, Load, Prefill, Refusal, SlotRequest},
    demand::{self, Demand},
    fleet::Fleet,
    ids::{ModelKey, RequestId, Role, Time, WorkerId},
    placement::Placement,
    queue::{Line, Need, Queue, Waiter},
    quotas::Quotas,
    request::{PrefillNeed, RoutingRequest},
    tenant::{Quota, Sender, TenantKey},
};

/// While requests are queued, the driver calls [`Scheduler::on_tick`] this often.
pub const TICK: Duration = Duration::from_millis(20);

/// What the scheduler holds at this moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The requests that have arrived and not finished, without those in the queue.
    pub open: usize,
    /// The requests in the queue.
    pub queued: usize,
    /// Of those, the new ones that wait for workers, in the order of [`Class::ALL`](crate::Class::ALL).
    pub queued_by_class: [usize; 3],
    /// The requests that hold room at a decode worker.
    pub running: usize,
    /// The bytes of the requests and replies that are charged.
    pub buffered_bytes: usize,
}

/// Holds the workers and the queue, and binds a request to workers when they have room.
pub struct Scheduler {
    pub(super) fleet: Fleet,
    placement: Placement,
    pub(super) queue: Queue,
    pub(crate) quotas: Quotas,
    pub(super) budget: Budget,
    /// Large replies have a budget of their own, so that clients who do not read theirs keep no
    /// other request out.
    pub(super) replies: Budget,
    pub(super) actions: VecDeque<Action>,
    arrivals: u64,
    unfinished: usize,
    running: usize,
    /// The oldest request that waits because the budget is full. No younger body may grow.
    pub(super) first_without_buffer: Option<RequestId>,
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
            quotas: Quotas::default(),
            budget: Budget::default(),
            replies: Budget::default(),
            actions: VecDeque::new(),
            arrivals: 0,
            unfinished: 0,
            running: 0,
            first_without_buffer: None,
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
            open: self.unfinished - self.queue.len(),
            queued: self.queue.len(),
            queued_by_class: self.queue.len_by_class(),
            running: self.running,
            buffered_bytes: self.budget.bytes() + self.replies.bytes(),
        }
    }

    /// The demand for each role of each model that is or was served.
    pub fn demand(&mut self, now: Time) -> Vec<Demand> {
        self.refresh_pools();
        demand::of(&self.fleet, &self.queue, now)
    }

    /// Forgets idle tenants. Call it now and then.
    pub fn sweep(&mut self, now: Time) {
        self.quotas.sweep(now);
    }

    /// The workers.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// For the events that come with every request: leases, first events and successes. The queue
    /// gets its turn when the request's room is released.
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
        self.serve_buffers();
        self.serve_workers(now);
    }

    /// Gives a new request its place in the order, before its body is read.
    pub fn arrive(&mut self, sender: Sender) -> Result<RequestId, Refusal> {
        let limits = &self.fleet.config.limits;
        if self.unfinished >= limits.requests.saturating_add(limits.queue) && !self.shed_for(sender)
        {
            return Err(Refusal::QueueFull);
        }
        self.unfinished += 1;
        self.arrivals += 1;
        Ok(RequestId(self.arrivals))
    }

    /// Counts a call of any kind against its tenant's rates.
    pub fn take_request(
        &mut self,
        tenant: TenantKey,
        quota: Quota,
        now: Time,
    ) -> Result<(), Refusal> {
        self.quotas.take_request(tenant, quota, now)
    }

    /// [`Self::arrive`], for a request whose tokens and whose being open count against a quota.
    pub fn arrive_with_quota(
        &mut self,
        sender: Sender,
        quota: Quota,
    ) -> Result<RequestId, Refusal> {
        if !self.quotas.may_open(sender.tenant, quota) {
            return Err(Refusal::TooManyOpen);
        }
        let id = self.arrive(sender)?;
        self.quotas.open(id, sender.tenant, quota);
        Ok(id)
    }

    /// Refuses a queued request that has less of a claim than a newcomer, if there is one.
    fn shed_for(&mut self, newcomer: Sender) -> bool {
        let Some(victim) = self.queue.victim_for(newcomer) else { return false };
        self.queue.remove(victim);
        self.wake(victim, Decision::Refused(Refusal::Shed));
        true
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
        if !request.is_retry {
            self.quotas.take_prompt(id, request.prompt.tokens, now)?;
        }
        let timeout = self.fleet.config.limits.queue_timeout;
        let deadline = now.saturating_add(timeout.min(request.max_wait.unwrap_or(timeout)));
        if request.is_retry || self.queue.next_of(scope).is_none() {
            let may_start = self.may_start();
            if let Some(decode) =
                self.placement.take_decode(&mut self.fleet, scope, request, may_start, now)?
            {
                return Ok(self.start(id, request, decode, deadline, now));
            }
        }
        if !request.is_retry {
            // The estimate is rough, so the queue's own limit must be missed by far.
            let limit = request.max_wait.unwrap_or(Duration::MAX).min(timeout.saturating_mul(2));
            if let Some(wait) =
                self.queue.expected_wait(scope, request.sender).filter(|&wait| wait > limit)
            {
                return Err(Refusal::TooLate(wait));
            }
            if self.is_queue_full() && !self.shed_for(request.sender) {
                return Err(Refusal::QueueFull);
            }
        }
        self.requeue(id, request.clone(), deadline);
        Ok(None)
    }

    /// Ends a request's wait without a decision. It keeps its place if it is scheduled again.
    pub fn cancel_wait(&mut self, id: RequestId, now: Time) {
        match self.queue.remove(id).map(|waiter| waiter.need) {
            Some(Need::Buffer(_)) => self.serve_buffers(),
            Some(Need::ShimSlot(_, decode)) => self.release(decode, now),
            // The next one in its line may have to be refused.
            Some(Need::Workers(_)) => self.serve_workers(now),
            None => {}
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

    /// The request has ended. Its loads and its body are released apart from this.
    pub fn finish(&mut self, id: RequestId, output_tokens: u64, now: Time) {
        self.queue.on_finished(id, output_tokens);
        self.quotas.close(id, output_tokens, now);
        self.cancel_wait(id, now);
        self.unfinished -= 1;
    }

    /// Refuses the requests that have waited too long, and sees whether a cool-down has ended.
    pub fn on_tick(&mut self, now: Time) {
        while let Some(id) = self.queue.first_expired(now) {
            let line = self.queue.remove(id).map(|waiter| waiter.line);
            let lacks_slot = line != Some(Line::Buffer) && self.may_start();
            let refusal = if lacks_slot { Refusal::NoSlot } else { Refusal::QueueTimeout };
            self.wake(id, Decision::Refused(refusal));
        }
        self.serve_buffers();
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

    /// Retries go first. Then the lines' next requests go by class and by arrival, and a line is left
    /// as soon as its next request has to wait.
    pub(super) fn serve_workers(&mut self, now: Time) {
        if self.queue.len() == 0 {
            return;
        }
        self.refresh_pools();
        for id in Vec::from_iter(self.queue.line(Line::Retry)) {
            self.try_waiter(id, now);
        }
        let head = |queue: &Queue, scope| Some(Reverse((queue.next_of(scope)?, scope)));
        let mut heads: BinaryHeap<_> =
            self.queue.scopes().filter_map(|scope| head(&self.queue, scope)).collect();
        while let Some(Reverse(((_, id), scope))) = heads.pop() {
            if self.try_waiter(id, now) {
                heads.extend(head(&self.queue, scope));
            }
        }
    }

    /// Returns whether the request has left its line.
    fn try_waiter(&mut self, id: RequestId, now: Time) -> bool {
        let may_start = self.may_start();
        let Some(Waiter { need: Need::Workers(request), .. }) = self.queue.get(id) else {
            return false;
        };
        let taken = self.fleet.pools.scope_for(request).and_then(|scope| {
            self.placement.take_decode(&mut self.fleet, scope, request, may_start, now)
        });
        let Some(taken) = taken.transpose() else { return false };
        let Some(Waiter { need: Need::Workers(request), deadline, .. }) =
            self.queue.take_turn(id, now)
        else {
            return false;
        };
        let decision = match taken {
            Ok(decode) => self.start(id, &request, decode, deadline, now),
            Err(refusal) => Some(Decision::Refused(refusal)),
        };
        self.actions.extend(decision.map(|decision| Action::Wake(id, decision)));
        true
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
            return Some(self.assign(request, decode, has_shim_slot, now));
        }
        let need = Need::ShimSlot(request.clone(), decode);
        self.queue.insert(id, Waiter { need, line: Line::Shim(worker), deadline });
        self.actions.push_back(Action::ReserveSlot(worker, SlotRequest::Now));
        None
    }

    /// Prefill is chosen last, so that it starts only when decode is sure to have room.
    pub(super) fn assign(
        &mut self,
        request: &RoutingRequest,
        mut decode: Load,
        takes_shim_slot: bool,
        now: Time,
    ) -> Decision {
        let prefill = self.fleet.pools.scope_for(request).and_then(|scope| {
            self.placement.take_prefill(&mut self.fleet, scope, request, &decode, now)
        });
        match prefill {
            Ok(prefill) => {
                let partner = match (&prefill, request.prefill) {
                    (Prefill::On(load), _) => Some(load.worker),
                    (Prefill::Done, PrefillNeed::DoneBy(worker)) => Some(worker),
                    _ => None,
                };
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
        self.running -= usize::from(load.role.generates());
    }

    /// Puts a request back at its place. It has been let in, so the queue's limit does not apply.
    pub(super) fn requeue(&mut self, id: RequestId, request: RoutingRequest, deadline: Time) {
        match self.line_of(&request) {
            Ok(line) => {
                self.queue.insert(id, Waiter { need: Need::Workers(request), line, deadline })
            }
            Err(refusal) => self.wake(id, Decision::Refused(refusal)),
        }
    }

    /// After the pools have changed, sorts the queue into the new pools' lines.
    pub(super) fn refresh_pools(&mut self) {
        self.fleet.refresh_pools();
        if std::mem::replace(&mut self.generation, self.fleet.generation) == self.fleet.generation {
            return;
        }
        self.placement.on_pools_changed(&self.fleet);
        let waiting = self.queue.new_requests().map(|(id, ..)| id);
        for id in Vec::from_iter(waiting) {
            if let Some(Waiter { need: Need::Workers(request), deadline, .. }) =
                self.queue.remove(id)
            {
                self.requeue(id, request, deadline);
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn is_queued(&self, id: RequestId) -> bool {
        self.queue.get(id).is_some_and(|waiter| !matches!(waiter.line, Line::Shim(_)))
    }

    fn line_of(&self, request: &RoutingRequest) -> Result<Line, Refusal> {
        let scope = self.fleet.pools.scope_for(request)?;
        Ok(if request.is_retry { Line::Retry } else { Line::Decode(scope) })
    }

    pub(super) fn wake(&mut self, id: RequestId, decision: Decision) {
        self.actions.push_back(Action::Wake(id, decision));
    }

    fn may_start(&self) -> bool {
        self.running < self.fleet.config.limits.requests
    }

    pub(super) fn is_queue_full(&self) -> bool {
        self.queue.len() >= self.fleet.config.limits.queue
    }

    pub(super) fn deadline(&self, now: Time) -> Time {
        now.saturating_add(self.fleet.config.limits.queue_timeout)
    }
}

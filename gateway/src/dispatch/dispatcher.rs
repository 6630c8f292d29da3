//! Gives the scheduler its events and the time, and carries out its actions.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use kvgate_scheduler::{
    Action, Decision, Demand, Fleet, ModelKey, Outcome, Prefill, RequestId, Role, RoutingRequest,
    Scheduler, SlotReply, SlotRequest, TICK, Time, Totals, WorkerId,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::Notify,
    time::{sleep, sleep_until},
};

use crate::{
    config::Config,
    upstream::{ShimSlot, Worker},
};

/// How long a full shim may keep a [`SlotRequest::WhenFree`] before it answers.
const SLOT_WAIT: Duration = Duration::from_secs(1);

const MODEL_NAMES_MAX: usize = 4096;

pub(crate) struct Dispatcher {
    state: Mutex<State>,
    started: Instant,
    has_waiters: Notify,
    /// For guards that are dropped outside any runtime.
    runtime: Handle,
}

pub(super) struct State {
    pub(super) scheduler: Scheduler,
    pub(super) workers: HashMap<WorkerId, Arc<Worker>>,
    /// The scheduler knows models only by their hashes.
    model_names: HashMap<ModelKey, String>,
    pub(super) last_arrival: Option<Time>,
    waiters: HashMap<RequestId, Waiter>,
    /// The slot whose grant the scheduler is being told of.
    granted_slot: Option<ShimSlot>,
    /// A shim's slot must stay reserved until prefill has finished.
    slot_ttl: Duration,
}

#[expect(clippy::large_enum_variant, reason = "a box would be allocated under the lock")]
enum Waiter {
    Waiting(Option<Waker>),
    Decided(Decision, Option<ShimSlot>),
}

impl Dispatcher {
    pub(crate) fn new(config: &Config) -> Self {
        let state = State {
            scheduler: Scheduler::new(config.scheduler.clone(), rand::random()),
            workers: HashMap::new(),
            model_names: HashMap::new(),
            last_arrival: None,
            waiters: HashMap::new(),
            granted_slot: None,
            slot_ttl: slot_ttl(config),
        };
        let dispatcher = Self {
            state: Mutex::new(state),
            started: Instant::now(),
            has_waiters: Notify::new(),
            runtime: Handle::current(),
        };
        dispatcher.add_model_names(&config.routing.expect_model);
        dispatcher
    }

    pub(crate) fn reload(self: &Arc<Self>, config: &Config) {
        self.add_model_names(&config.routing.expect_model);
        self.update(|state, now| {
            state.slot_ttl = slot_ttl(config);
            state.scheduler.set_config(config.scheduler.clone(), now);
        });
    }

    pub(crate) fn totals(&self) -> Totals {
        self.state.lock().scheduler.totals()
    }

    pub(crate) fn add_model_names<'a>(&self, names: impl IntoIterator<Item = &'a String>) {
        let known = &mut self.state.lock().model_names;
        let room = MODEL_NAMES_MAX.saturating_sub(known.len());
        known.extend(names.into_iter().take(room).map(|name| (ModelKey::of(name), name.clone())));
    }

    /// See [`Scheduler::demand`]. Each comes with its model's name.
    pub(crate) fn demand(self: &Arc<Self>) -> Vec<(String, Demand)> {
        self.update(|state, now| {
            let all = state.scheduler.demand(now).into_iter();
            let name =
                |model: Option<_>| model.and_then(|model| state.model_names.get(&model)).cloned();
            all.map(|demand| (name(demand.model).unwrap_or_else(|| "unknown".into()), demand))
                .collect()
        })
    }

    pub(crate) fn has_had_request_within(&self, time: Duration) -> bool {
        let state = self.state.lock();
        !state.waiters.is_empty()
            || state.last_arrival.is_some_and(|last| self.started.elapsed() < last + time)
    }

    /// `None` once it has been removed.
    pub(crate) fn worker(&self, id: WorkerId) -> Option<Arc<Worker>> {
        self.state.lock().workers.get(&id).cloned()
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.state.lock().workers.len()
    }

    pub(crate) fn forget_idle_tenants(&self) {
        self.state.lock().scheduler.sweep(self.started.elapsed());
    }

    /// The decode and regular workers, including those that drain or are down.
    pub(crate) fn generating_workers(&self) -> Vec<Arc<Worker>> {
        self.state
            .lock()
            .workers
            .values()
            .filter(|worker| worker.role().generates())
            .cloned()
            .collect()
    }

    /// See [`Fleet::locked_workers`].
    pub(crate) fn locked_workers(&self) -> Vec<Arc<Worker>> {
        let mut state = self.state.lock();
        let locked = state.scheduler.fleet_mut().locked_workers();
        locked.into_iter().map(|id| state.worker(id)).collect()
    }

    /// Tells the scheduler what has happened to its workers.
    pub(crate) fn update_fleet<T>(
        self: &Arc<Self>,
        update: impl FnOnce(&mut Fleet, Time) -> T,
    ) -> T {
        self.update(|state, now| state.scheduler.update_fleet(now, |fleet| update(fleet, now)))
    }

    /// For reading, and for the events of [`Scheduler::fleet_mut`].
    pub(crate) fn with_fleet<T>(&self, work: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        work(self.state.lock().scheduler.fleet_mut(), self.started.elapsed())
    }

    /// A leg has failed at `worker`. With `prefill`, the fault may be either worker's.
    pub(crate) fn on_failure(self: &Arc<Self>, worker: &Worker, prefill: Option<&Worker>) {
        self.update_fleet(|fleet, now| match prefill {
            Some(prefill) => fleet.on_pair_outcome(prefill.id, worker.id, Outcome::Failure, now),
            None => fleet.on_outcome(worker.id, Outcome::Failure, now),
        });
        prefill.into_iter().chain([worker]).for_each(Worker::request_check);
    }

    /// See [`Scheduler::any_decode`].
    pub(crate) fn any_decode(self: &Arc<Self>, request: &RoutingRequest) -> Option<Arc<Worker>> {
        self.update(|state, now| {
            state.scheduler.any_decode(request, now).map(|id| state.worker(id))
        })
    }

    /// See [`Scheduler::workers_for`].
    pub(crate) fn workers_for(
        self: &Arc<Self>,
        model: Option<ModelKey>,
        role: Role,
    ) -> Vec<Arc<Worker>> {
        self.update(|state, _| {
            state
                .scheduler
                .workers_for(model, role)
                .into_iter()
                .map(|id| state.worker(id))
                .collect()
        })
    }

    /// Gives the scheduler its ticks, but only while any request waits.
    pub(crate) async fn run_ticks(self: Arc<Self>) {
        loop {
            self.has_waiters.notified().await;
            let mut has_waiters = true;
            while has_waiters {
                sleep(TICK).await;
                has_waiters = self.update(|state, now| {
                    state.scheduler.on_tick(now);
                    !state.waiters.is_empty()
                });
            }
        }
    }

    /// Runs `change` under the lock, and then the actions that follow from it.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut wakers = Vec::new();
        let mut slot_requests = Vec::new();
        let mut state = self.state.lock();
        let had_waiters = !state.waiters.is_empty();
        let result = change(&mut state, self.started.elapsed());
        while let Some(action) = state.scheduler.poll_action() {
            match action {
                Action::Wake(id, decision) => wakers.extend(state.decide(id, decision)),
                Action::ReserveSlot(id, asked) => {
                    let worker = state.workers.get(&id).cloned();
                    slot_requests.extend(worker.map(|worker| (worker, asked, state.slot_ttl)));
                }
            }
        }
        let unused_slot = state.granted_slot.take();
        let has_first_waiter = !had_waiters && !state.waiters.is_empty();
        drop(state);

        drop(unused_slot);
        wakers.into_iter().for_each(Waker::wake);
        for (worker, asked, ttl) in slot_requests {
            let runtime = Handle::try_current().unwrap_or_else(|_| self.runtime.clone());
            runtime.spawn(Arc::clone(self).reserve_slot(worker, asked, ttl));
        }
        if has_first_waiter {
            self.has_waiters.notify_one();
        }
        result
    }

    /// Runs in a task of its own, so that a slot that is granted after its request has gone is
    /// still given to another request, or cancelled.
    async fn reserve_slot(self: Arc<Self>, worker: Arc<Worker>, asked: SlotRequest, ttl: Duration) {
        let wait = if asked == SlotRequest::WhenFree { SLOT_WAIT } else { Duration::ZERO };
        let wait_ends = Instant::now() + wait;
        let (reply, slot) = match worker.shim() {
            // The engine has come back without a shim, so the request needs no slot.
            None => (SlotReply::Granted, None),
            Some(shim) => match ShimSlot::reserve(shim, ttl, wait).await {
                Ok(Some(slot)) => (SlotReply::Granted, Some(slot)),
                Ok(None) => (SlotReply::Full, None),
                Err(error) => {
                    tracing::warn!(worker = %worker.url, "a shim failed: {error}");
                    (SlotReply::Failed, None)
                }
            },
        };
        // A shim that refuses early must not be asked again without a pause.
        if asked == SlotRequest::WhenFree && reply != SlotReply::Granted {
            sleep_until(wait_ends.into()).await;
        }
        self.update(|state, now| {
            state.granted_slot = slot;
            state.scheduler.on_slot_reply(worker.id, asked, reply, now);
        });
    }
}

impl State {
    /// The worker must be one that the scheduler has just named. A worker leaves the scheduler and
    /// this table under the same lock.
    pub(super) fn worker(&self, id: WorkerId) -> Arc<Worker> {
        Arc::clone(&self.workers[&id])
    }

    pub(super) fn begin_wait(&mut self, id: RequestId) {
        self.waiters.insert(id, Waiter::Waiting(None));
    }

    pub(super) fn poll_wait(
        &mut self,
        id: RequestId,
        waker: &Waker,
    ) -> Poll<(Decision, Option<ShimSlot>)> {
        if let Some(Waiter::Decided(decision, slot)) = self.remove_waiter(id) {
            return Poll::Ready((decision, slot));
        }
        self.waiters.insert(id, Waiter::Waiting(Some(waker.clone())));
        Poll::Pending
    }

    /// Gives back any workers that were assigned just before the wait was cancelled. Returns the
    /// shim's slot, for the caller to drop after it has released the lock.
    pub(super) fn cancel_wait(&mut self, id: RequestId, now: Time) -> Option<ShimSlot> {
        self.scheduler.cancel_wait(id, now);
        let Waiter::Decided(Decision::Assigned(assignment), slot) = self.remove_waiter(id)? else {
            return None;
        };
        if let Prefill::On(load) = assignment.prefill {
            self.scheduler.release(load, now);
        }
        self.scheduler.release(assignment.decode, now);
        slot
    }

    fn remove_waiter(&mut self, id: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id);
        // Frees the memory of a burst, and keeps enough for ordinary traffic.
        if self.waiters.is_empty() {
            self.waiters.shrink_to(256);
        }
        waiter
    }

    fn decide(&mut self, id: RequestId, decision: Decision) -> Option<Waker> {
        let takes_slot =
            matches!(&decision, Decision::Assigned(assignment) if assignment.takes_shim_slot);
        let slot = self.granted_slot.take_if(|_| takes_slot);
        match self.waiters.insert(id, Waiter::Decided(decision, slot)) {
            Some(Waiter::Waiting(waker)) => waker,
            _ => None,
        }
    }
}

fn slot_ttl(config: &Config) -> Duration {
    config.timeouts.first_token + config.timeouts.connect
}

//! All workers, and the events that change them.

use twox_hash::XxHash3_64;

use crate::{
    config::Config,
    ids::{ModelKey, Revision, Role, Time, WorkerId},
    pools::{Group, ModelWorkers, Pool, Pools, Scope},
    request::RoutingRequest,
    worker::{
        CheckResult, DrainState, EngineLoad, EngineProgress, HealthChange, Listing, Membership,
        Model, Pairing, Peer, Shim, ShimPhase, Worker, WorkerStatus, Workers, may_drain,
    },
};

/// The kinds of worker that a model has.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerKinds {
    /// Regular workers.
    pub regular: bool,
    /// Decode workers that can also compute a prompt.
    pub decode: bool,
    /// A bit for the dialect of each decode worker.
    pub dialects: u32,
    /// Workers whose models are unknown, because listing them takes a client's key.
    pub locked: bool,
}

/// All workers. Change it through [`Scheduler::update_fleet`](crate::Scheduler::update_fleet).
pub struct Fleet {
    pub(crate) config: Config,
    pub(crate) workers: Workers,
    pub(crate) pools: Pools,
    /// The pools are rebuilt only when they are next needed, so that a burst of changes is cheap.
    pools_are_stale: bool,
    /// Counts the rebuilds of the pools. A scope is valid only within one generation.
    pub(crate) generation: u64,
    joined: u64,
    pub(crate) waits_begun: u64,
}

impl Fleet {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            workers: Workers::default(),
            pools: Pools::default(),
            pools_are_stale: true,
            generation: 0,
            joined: 0,
            waits_begun: 0,
        }
    }

    pub(crate) fn set_config(&mut self, config: Config) {
        if config.routing.policies() != self.config.routing.policies() {
            self.pools.models.clear();
        }
        self.config = config;
        self.pools_are_stale = true;
    }

    pub(crate) fn refresh_pools(&mut self) {
        if std::mem::take(&mut self.pools_are_stale) {
            self.pools.rebuild(&self.workers, &self.config);
            self.generation += 1;
        }
    }

    /// Adds a worker, which gets requests once it has passed a check. Replicas that give it the
    /// same `name` send it the same sessions.
    pub fn add_worker(&mut self, name: &str, role: Role) -> WorkerId {
        self.joined += 1;
        self.pools_are_stale = true;
        let key = XxHash3_64::oneshot(name.as_bytes());
        self.workers.insert(Worker { key, serial: self.joined, role, ..Worker::default() })
    }

    /// Sets which workers discovery lists now. Returns the workers that it has just stopped
    /// listing.
    pub fn set_named(&mut self, is_named: impl Fn(WorkerId) -> bool) -> Vec<WorkerId> {
        let awaited = self.roles_with_unchecked_workers();
        let mut leaving = Vec::new();
        for (id, worker) in &mut self.workers {
            if is_named(id) {
                worker.membership = Membership::Named;
            } else if worker.membership == Membership::Named {
                let stands_in = awaited.contains(&worker.role);
                worker.membership =
                    if stands_in { Membership::StandingIn } else { Membership::Leaving };
                leaving.push(id);
            }
        }
        leaving
    }

    /// Removes the workers that have left and have no open request or lease, and returns them.
    pub fn remove_drained_workers(&mut self) -> Vec<WorkerId> {
        let awaited = self.roles_with_unchecked_workers();
        let mut removed = Vec::new();
        self.workers.retain(|id, worker| {
            if worker.membership == Membership::StandingIn && !awaited.contains(&worker.role) {
                worker.membership = Membership::Leaving;
            }
            let is_drained = worker.membership == Membership::Leaving && worker.room.is_idle();
            removed.extend(is_drained.then_some(id));
            !is_drained
        });
        if !removed.is_empty() {
            self.workers.values_mut().for_each(|worker| worker.pairs.forget(&removed));
            self.pools_are_stale = true;
        }
        removed
    }

    fn roles_with_unchecked_workers(&self) -> Vec<Role> {
        let has_unchecked = |role: &Role| {
            self.workers.values().any(|worker| worker.role == *role && !worker.health.is_checked())
        };
        Role::ALL.into_iter().filter(has_unchecked).collect()
    }

    /// Sets what a worker lists in `/v1/models`, which is nothing if it has no such page.
    pub fn set_models(&mut self, id: WorkerId, models: Vec<Model>) {
        self.set_listing(id, Listing::Answered, models);
    }

    /// A worker is up, but the request for its models failed.
    pub fn on_listing_failed(&mut self, id: WorkerId) {
        self.set_listing(id, Listing::Failed, Vec::new());
    }

    /// A worker is up, but listing its models takes a key that the gateway does not have.
    pub fn on_listing_refused(&mut self, id: WorkerId) {
        self.set_listing(id, Listing::Locked, Vec::new());
    }

    /// The available workers whose models can be listed only with a client's key.
    pub fn locked_workers(&mut self) -> Vec<WorkerId> {
        self.refresh_pools();
        self.pools.locked.iter().copied().filter(|&id| self.is_available(id)).collect()
    }

    /// Sets whether a worker's engine answers requests for any model name.
    pub fn set_ignores_model_name(&mut self, id: WorkerId, ignores: bool) {
        if let Some(worker) = self.workers.get_mut(id) {
            self.pools_are_stale |= worker.ignores_model_name != ignores;
            worker.ignores_model_name = ignores;
        }
    }

    fn set_listing(&mut self, id: WorkerId, listing: Listing, models: Vec<Model>) {
        if let Some(worker) = self.workers.get_mut(id)
            && (worker.listing != listing || worker.models != models)
        {
            self.pools_are_stale = true;
            worker.names = models.iter().map(|model| model.name).collect();
            worker.listing = listing;
            worker.models = models;
        }
    }

    /// Sets a worker's number of data-parallel ranks, if it reports one.
    pub fn set_ranks(&mut self, id: WorkerId, ranks: Option<u32>) {
        if let Some(worker) = self.workers.get_mut(id) {
            self.pools_are_stale |= worker.reported_ranks != ranks;
            worker.reported_ranks = ranks;
        }
    }

    /// Sets a worker's dialect and revision.
    pub fn set_pairing(&mut self, id: WorkerId, pairing: Pairing) {
        if let Some(worker) = self.workers.get_mut(id) {
            self.pools_are_stale |= worker.pairing != pairing;
            worker.pairing = pairing;
        }
    }

    /// A worker's revision, unless it has been removed.
    pub fn revision_of(&self, id: WorkerId) -> Option<Revision> {
        Some(self.workers.get(id)?.pairing.revision)
    }

    /// This worker has begun the request's answer, so only its model and its revision may finish it.
    pub fn bind_to_weights_of(&self, id: WorkerId, request: &mut RoutingRequest) {
        let Some(worker) = self.workers.get(id) else { return };
        request.revision = Some(worker.pairing.revision);
        // Fill in the worker's model if the request names none that it lists. Otherwise a resumed
        // stream could go to another model after the fleet has changed.
        if request.model.is_none_or(|name| !worker.names.contains(&name)) {
            request.model = worker.base_names().next().or(request.model);
        }
    }

    /// Takes an engine's report on its load, or `None` if it has given none.
    pub fn on_engine_load(&mut self, id: WorkerId, load: Option<EngineLoad>) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.room.on_engine_load(load, self.config.waits_for_full_engines);
        }
    }

    /// Takes an engine's counters. Call it after [`Self::on_engine_load`], with the same scrape.
    pub fn on_engine_progress(&mut self, id: WorkerId, progress: EngineProgress, now: Time) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.room.on_engine_progress(progress, now);
        }
    }

    /// Takes an engine's report of how many tokens the cache of each of its ranks holds at most.
    pub fn set_cache_tokens(&mut self, id: WorkerId, tokens: Option<u64>) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.room.cache_tokens = tokens.filter(|&tokens| tokens > 0);
        }
    }

    /// The kinds of worker that serve a model.
    pub fn kinds_for(&mut self, model: Option<ModelKey>) -> WorkerKinds {
        self.refresh_pools();
        let locked = !self.pools.locked.is_empty();
        let Ok(scope) = self.pools.scope(model) else {
            return WorkerKinds { locked, ..WorkerKinds::default() };
        };
        let model = &self.pools.models[scope.model];
        let lists_it = |group: &Group| {
            let mut ids = group.targets.iter().map(|target| target.worker);
            ids.any(|id| scope.includes(id, &self.workers[id]))
        };
        let mut kinds =
            WorkerKinds { regular: lists_it(&model.regular), locked, ..Default::default() };
        for pool in model.pools.iter().filter(|pool| lists_it(&pool.decode)) {
            kinds.decode |= !pool.pairing.needs_prefill;
            kinds.dialects |= pool.pairing.dialect_bit;
        }
        kinds
    }

    /// Whether some request could be served: by a regular worker, or by a pool that has both roles.
    /// Locked workers count, because the key that unlocks them arrives only with a request.
    pub fn can_serve(&mut self) -> bool {
        let has_available = |fleet: &Self, role| {
            fleet.workers.values().any(|worker| worker.role == role && worker.is_available())
        };
        let has_locked = !self.locked_workers().is_empty();
        let may_skip = self.config.routing.decode_without_prefill;
        self.pools.models.iter().any(|model| self.is_whole(model, Scope::default()))
            || has_locked
                && (has_available(self, Role::Regular)
                    || has_available(self, Role::Decode)
                        && (may_skip || has_available(self, Role::Prefill)))
    }

    /// Whether the workers whose models are known could serve a request for `model`.
    pub fn can_serve_model(&mut self, model: Option<ModelKey>) -> bool {
        self.refresh_pools();
        let scope = self.pools.scope(model);
        scope.is_ok_and(|scope| self.is_whole(&self.pools.models[scope.model], scope))
    }

    fn is_whole(&self, model: &ModelWorkers, scope: Scope) -> bool {
        let is_up = |group: &Group| {
            let mut ids = group.targets.iter().map(|target| target.worker);
            ids.any(|id| self.is_available(id) && scope.includes(id, &self.workers[id]))
        };
        let is_whole = |pool: &Pool| {
            let may_skip =
                self.config.routing.decode_without_prefill && !pool.pairing.needs_prefill;
            is_up(&pool.decode) && (may_skip || is_up(&pool.prefill))
        };
        is_up(&model.regular) || model.pools.iter().any(is_whole)
    }

    /// Sets a decode worker's shim, if it has one.
    pub fn set_shim(&mut self, id: WorkerId, shim: Option<Shim>) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.room.shim = shim;
        }
    }

    /// An operator takes a worker out of service, or puts it back.
    pub fn set_drained(&mut self, id: WorkerId, is_drained: bool) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.is_drained_by_operator = is_drained;
        }
    }

    /// Takes the result of a health check.
    pub fn on_check(&mut self, id: WorkerId, result: CheckResult) -> Option<HealthChange> {
        let worker = self.workers.get_mut(id)?;
        let change = worker.health.on_check(result)?;
        // Another engine may come up at its address.
        worker.silence.clear();
        self.pools_are_stale |= worker.listing == Listing::NotAsked;
        Some(change)
    }

    /// Takes a shim's report, and grants its drain if it asks for one and may have it.
    /// Returns the worker's state before and after.
    pub fn on_shim_phase(
        &mut self,
        id: WorkerId,
        phase: ShimPhase,
        now: Time,
    ) -> (DrainState, DrainState) {
        let Some(worker) = self.workers.get(id) else {
            return (DrainState::Unknown, DrainState::Unknown);
        };
        let mut drain = worker.drain.after(phase, now);
        if matches!(drain, DrainState::Requested(_)) && may_drain(drain, &self.peers(id), now) {
            drain = DrainState::Granted;
        }
        (std::mem::replace(&mut self.workers[id].drain, drain), drain)
    }

    fn peers(&mut self, id: WorkerId) -> Vec<Peer> {
        self.refresh_pools();
        let order = |id| self.workers[id].room.shim.as_ref().map(|shim| &shim.incarnation);
        let others = self.in_pool_of(id, self.workers[id].role).filter(|&(other, _)| other != id);
        let peers = others.map(|(other, worker)| Peer {
            drain: worker.drain,
            is_available: worker.is_available(),
            goes_first: order(other) < order(id),
        });
        peers.collect()
    }

    pub(crate) fn in_pool_of(
        &self,
        id: WorkerId,
        role: Role,
    ) -> impl Iterator<Item = (WorkerId, &Worker)> {
        let pool = self.pools.place_of(id);
        let workers = self.workers.iter();
        workers.filter(move |&(id, worker)| worker.role == role && self.pools.place_of(id) == pool)
    }

    /// Whether no other available worker could take this worker's requests.
    pub fn is_last_of_its_role(&mut self, id: WorkerId) -> bool {
        self.refresh_pools();
        let Some(role) = self.workers.get(id).map(|worker| worker.role) else { return false };
        !self.in_pool_of(id, role).any(|(other, worker)| other != id && worker.is_available())
    }

    /// A prefill worker holds blocks for a hand-off. It is not drained until [`Self::end_lease`].
    pub fn begin_lease(&mut self, prefill: WorkerId) {
        if let Some(worker) = self.workers.get_mut(prefill) {
            worker.room.leases += 1;
        }
    }

    /// The blocks have been fetched or released.
    pub fn end_lease(&mut self, prefill: WorkerId) {
        if let Some(worker) = self.workers.get_mut(prefill) {
            worker.room.leases -= 1;
        }
    }

    /// Whether a worker is healthy and in service.
    pub fn is_available(&self, id: WorkerId) -> bool {
        self.workers.get(id).is_some_and(Worker::is_available)
    }

    /// A worker's state, unless it has been removed.
    pub fn status(&self, id: WorkerId, now: Time) -> Option<WorkerStatus> {
        Some(self.workers.get(id)?.status(now))
    }
}

//! Sorts the workers into pools. The prefill and decode workers of one pool have the same model,
//! dialect and revision, so any of them can be paired. A model's regular workers stand beside its pools.

mod catalog;
mod partition;

use rustc_hash::FxHashMap;
use twox_hash::XxHash3_64;

use self::{catalog::Catalog, partition::Member};
use crate::{
    config::Config,
    decision::Refusal,
    ids::{ModelKey, Role, Time, WorkerId},
    policy::{Policy, Target},
    request::{PrefillNeed, RoutingRequest},
    wait::UsualWaits,
    worker::{Listing, Model, Pairing, PrefillModel, Worker, Workers},
};

/// The workers that can serve some request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scope {
    /// An index into [`Pools::models`].
    pub(crate) model: usize,
    /// Set if only some of the model's prefill workers list the requested name, as with a LoRA
    /// adapter. Names listed by the same set of workers map to one representative, so that their
    /// requests share a line in the queue.
    prefill_must_list: Option<ModelKey>,
    decode_must_list: Option<ModelKey>,
    /// Set if the request can have no prefill leg, and some decode workers cannot do without one.
    must_serve_alone: bool,
    /// The one worker that may generate the answer.
    only: Option<WorkerId>,
}

impl Scope {
    /// Whether this worker of the model is in the scope.
    pub(crate) fn includes(&self, id: WorkerId, worker: &Worker) -> bool {
        let lists = |name| worker.names.contains(&name);
        match worker.role {
            Role::Prefill => self.prefill_must_list.is_none_or(lists),
            Role::Decode if self.must_serve_alone && worker.pairing.needs_prefill => false,
            _ => self.only.is_none_or(|only| only == id) && self.decode_must_list.is_none_or(lists),
        }
    }
}

/// Workers of one role, with the policy that chooses among them.
pub(crate) struct Group {
    pub(crate) targets: Vec<Target>,
    pub(crate) policy: Box<dyn Policy>,
}

impl Group {
    fn new(role: Role, config: &Config) -> Self {
        Self { targets: Vec::new(), policy: config.routing.policy(role).build() }
    }
}

pub(crate) struct Pool {
    pub(crate) pairing: Pairing,
    /// See [`Member::variant`].
    variant: Option<ModelKey>,
    pub(crate) prefill: Group,
    pub(crate) decode: Group,
    pub(crate) prefills: PrefillModel,
}

impl Pool {
    /// Tells a model's pools apart, and is the same in every replica.
    pub(crate) fn key(&self) -> u64 {
        self.pairing.key ^ self.variant.map_or(0, |name| name.0)
    }

    fn takes(&self, member: &Member<'_>) -> bool {
        member.worker.role != Role::Regular
            && (member.worker.pairing, member.variant) == (self.pairing, self.variant)
    }
}

/// All workers of one base model.
pub(crate) struct ModelWorkers {
    /// Identifies the model across rebuilds, so that its policies keep their state.
    base_model: Option<ModelKey>,
    /// The first name that its workers list.
    pub(crate) name: Option<ModelKey>,
    pub(crate) pools: Vec<Pool>,
    pub(crate) regular: Group,
    pub(crate) usual_waits: UsualWaits,
}

impl ModelWorkers {
    pub(crate) fn groups(&self, role: Role) -> impl Iterator<Item = &Group> {
        let pools = self.pools.iter().filter(move |_| role != Role::Regular);
        let groups =
            pools.map(move |pool| if role == Role::Prefill { &pool.prefill } else { &pool.decode });
        groups.chain((role == Role::Regular).then_some(&self.regular))
    }

    /// Each worker once, however many ranks it has.
    pub(crate) fn workers(&self, role: Role) -> impl Iterator<Item = WorkerId> {
        let targets = self.groups(role).flat_map(|group| &group.targets);
        targets.filter(|target| target.rank == 0).map(|target| target.worker)
    }

    fn set_members(&mut self, members: &[Member<'_>], config: &Config) {
        self.pools.retain(|pool| members.iter().any(|member| pool.takes(member)));
        self.groups_mut().for_each(|group| group.targets.clear());
        for member @ &Member { id, worker, .. } in members {
            let targets = (0..worker.ranks(config)).map(|rank| Target::new(id, worker.key, rank));
            self.group_for(member, config).targets.extend(targets);
        }
        // Round robin then goes through the workers before it comes to any worker's next rank.
        self.groups_mut().for_each(|group| group.targets.sort_by_key(|target| target.rank));
        let first_name = |generates| {
            let workers = members.iter().map(|member| member.worker);
            let mut workers = workers.filter(|worker| worker.role.generates() == generates);
            workers.find_map(|worker| worker.base_names().next())
        };
        self.name = first_name(true).or_else(|| first_name(false));
    }

    fn groups_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        let groups = self.pools.iter_mut().flat_map(|pool| [&mut pool.prefill, &mut pool.decode]);
        groups.chain([&mut self.regular])
    }

    fn pool_for(&self, member: &Member<'_>) -> Option<usize> {
        self.pools.iter().position(|pool| pool.takes(member))
    }

    fn group_for(&mut self, member: &Member<'_>, config: &Config) -> &mut Group {
        let worker = member.worker;
        if worker.role == Role::Regular {
            return &mut self.regular;
        }
        let index = self.pool_for(member).unwrap_or_else(|| {
            self.pools.push(Pool {
                pairing: worker.pairing,
                variant: member.variant,
                prefill: Group::new(Role::Prefill, config),
                decode: Group::new(Role::Decode, config),
                prefills: PrefillModel::default(),
            });
            self.pools.len() - 1
        });
        let pool = &mut self.pools[index];
        if worker.role == Role::Prefill { &mut pool.prefill } else { &mut pool.decode }
    }
}

/// Where a worker belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) model: usize,
    /// `None` for a regular worker.
    pub(crate) pool: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Pools {
    pub(crate) models: Vec<ModelWorkers>,
    pub(crate) catalog: Catalog,
    scopes: FxHashMap<ModelKey, Scope>,
    places: FxHashMap<WorkerId, Place>,
    /// The role of a worker whose model is unknown, if there is such a worker. An unlisted name may
    /// be that model's.
    unplaced: Option<Role>,
    /// The workers that list their models only to a client's key.
    pub(crate) locked: Vec<WorkerId>,
}

impl Pools {
    /// With one model, any name passes: SGLang ignores it, and vLLM may load an adapter by it.
    pub(crate) fn scope(&self, name: Option<ModelKey>) -> Result<Scope, Refusal> {
        if let Some(&scope) = name.and_then(|name| self.scopes.get(&name)) {
            return Ok(scope);
        }
        // The name may be that of a model with no worker left, or of a worker that has not listed it.
        let known = name.and_then(|name| self.catalog.model_named(name));
        let is_served =
            |model| self.models.iter().any(|workers| workers.name.is_none_or(|name| name == model));
        let base = known.or_else(|| self.catalog.base_of(name?));
        let is_gone = base.is_some_and(|model| !is_served(model));
        match name {
            Some(_) if let Some(role) = self.unplaced => Err(Refusal::NoWorker(role)),
            _ if is_gone || (known.is_some() && self.models.len() > 1) => {
                Err(Refusal::NoWorker(Role::Decode))
            }
            _ if self.models.len() == 1 => Ok(Scope::default()),
            Some(_) => Err(Refusal::UnknownModel),
            None => Err(Refusal::ModelRequired),
        }
    }

    pub(crate) fn scope_for(&self, request: &RoutingRequest) -> Result<Scope, Refusal> {
        let mut scope = match request.pinned {
            None => self.scope(request.model)?,
            Some(id) => {
                let place = self.place_of(id).ok_or(Refusal::NoWorker(Role::Decode))?;
                Scope { model: place.model, only: Some(id), ..Scope::default() }
            }
        };
        scope.must_serve_alone = request.prefill == PrefillNeed::None
            && self.models[scope.model].pools.iter().any(|pool| pool.pairing.needs_prefill);
        Ok(scope)
    }

    pub(crate) fn place_of(&self, worker: WorkerId) -> Option<Place> {
        self.places.get(&worker).copied()
    }

    /// Notes the demand for a model, whether it has workers or not.
    pub(crate) fn on_request(&mut self, name: Option<ModelKey>, scope: Option<Scope>, now: Time) {
        let served = scope.and_then(|scope| self.models[scope.model].name);
        let model = served.or_else(|| self.catalog.model_named(name?));
        self.catalog.on_request(model, now);
    }

    /// Rebuilds the pools from the workers. There is always at least one model afterwards.
    pub(crate) fn rebuild(&mut self, workers: &Workers, config: &Config) {
        let mut earlier: FxHashMap<_, _> =
            self.models.drain(..).map(|model| (model.base_model, model)).collect();
        self.scopes.clear();
        self.places.clear();
        for (index, (base_model, members)) in partition::by_model(workers).into_iter().enumerate() {
            let mut model = earlier.remove(&base_model).unwrap_or_else(|| ModelWorkers {
                base_model,
                name: None,
                pools: Vec::new(),
                regular: Group::new(Role::Regular, config),
                usual_waits: UsualWaits::default(),
            });
            model.set_members(&members, config);
            for member @ &Member { id, worker, .. } in &members {
                self.places.insert(id, Place { model: index, pool: model.pool_for(member) });
                self.catalog.add(model.name, Some(worker.role));
                for (&listed, &first_name) in worker.models.iter().zip(model.name.iter().cycle()) {
                    self.catalog.add_name(listed, first_name);
                }
            }
            self.models.push(model);
            self.add_scopes(index, &members);
        }
        for &name in &config.expected_models {
            let first_name = self.catalog.model_named(name).unwrap_or(name);
            self.catalog.add(Some(first_name), None);
            self.catalog.add_name(Model { name, is_adapter: false }, first_name);
        }
        self.catalog.add(None, None);
        // A worker that is still loading matters only if an engine that ignores model names could
        // answer that worker's requests with the wrong model.
        let any_name_is_answered = workers.values().any(|worker| worker.ignores_model_name);
        let has_names = !self.scopes.is_empty();
        let unplaced = workers.iter().find(|(id, worker)| match worker.listing {
            Listing::NotAsked => any_name_is_answered && has_names && worker.health.is_checked(),
            _ => !self.places.contains_key(id),
        });
        self.unplaced = unplaced.map(|(_, worker)| worker.role);
        let locked = workers.iter().filter(|(_, worker)| worker.listing == Listing::Locked);
        self.locked = locked.map(|(id, _)| id).collect();
    }

    fn add_scopes(&mut self, model: usize, members: &[Member<'_>]) {
        let [prefill, decode] = [false, true].map(|generates| Listings::of(members, generates));
        for (name, decode_must_list) in decode.must_list {
            let unlisted = (prefill.workers > 0).then_some(ModelKey::UNLISTED);
            let prefill_must_list = prefill.must_list.get(&name).copied().unwrap_or(unlisted);
            let scope = Scope { model, prefill_must_list, decode_must_list, ..Scope::default() };
            self.scopes.entry(name).or_insert(scope);
        }
    }
}

/// The model names that one side lists: the prefill workers, or the workers that generate.
struct Listings {
    /// Maps each name to a representative of all names that the same workers list, or to `None` if
    /// every worker lists it.
    must_list: FxHashMap<ModelKey, Option<ModelKey>>,
    /// The workers that list anything.
    workers: usize,
}

impl Listings {
    fn of(members: &[Member<'_>], generates: bool) -> Self {
        let listers = members.iter().filter(|Member { worker, .. }| {
            worker.role.generates() == generates && !worker.names.is_empty()
        });
        // How many workers list each name, and a hash of which they are.
        let mut sets = FxHashMap::<ModelKey, (usize, u64)>::default();
        for Member { worker, .. } in listers.clone() {
            let hash = XxHash3_64::oneshot(&worker.serial.to_le_bytes());
            for &name in &worker.names {
                let set = sets.entry(name).or_default();
                *set = (set.0 + 1, set.1 ^ hash);
            }
        }
        let workers = listers.count();
        let mut name_of_set = FxHashMap::default();
        let must_list = sets.into_iter().map(|(name, set)| {
            (name, (set.0 < workers).then(|| *name_of_set.entry(set).or_insert(name)))
        });
        Self { must_list: must_list.collect(), workers }
    }
}

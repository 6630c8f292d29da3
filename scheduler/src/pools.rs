//! Sorts the workers into pools. The workers of one pool serve the same base model, so any of its
//! prefill workers can hand off to any of its decode workers.

use std::collections::{HashMap, HashSet};

use crate::{
    config::Config,
    decision::Refusal,
    ids::{ModelKey, Role, WorkerId},
    policy::{Policy, Target},
    worker::{Listing, Worker, Workers},
};

/// The workers that can serve a request for some model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scope {
    pub(crate) pool: usize,
    /// Set if only some of the pool's prefill workers list the model, as with a LoRA adapter.
    prefill_must_list: Option<ModelKey>,
    decode_must_list: Option<ModelKey>,
}

impl Scope {
    /// Whether this worker of the pool is in the scope.
    pub(crate) fn includes(&self, worker: &Worker) -> bool {
        let required = match worker.role {
            Role::Prefill => self.prefill_must_list,
            Role::Decode => self.decode_must_list,
        };
        required.is_none_or(|name| worker.models.iter().any(|model| model.name == name))
    }
}

/// A pool's workers of one role, with the policy that chooses among them.
pub(crate) struct Group {
    pub(crate) targets: Vec<Target>,
    pub(crate) policy: Box<dyn Policy>,
}

pub(crate) struct Pool {
    /// Identifies the pool when the workers are sorted again, so that its policies keep their state.
    base_model: Option<ModelKey>,
    pub(crate) prefill: Group,
    pub(crate) decode: Group,
}

impl Pool {
    fn new(base_model: Option<ModelKey>, config: &Config) -> Self {
        let group =
            |role| Group { targets: Vec::new(), policy: config.routing.policy(role).build() };
        Self { base_model, prefill: group(Role::Prefill), decode: group(Role::Decode) }
    }

    pub(crate) fn group_mut(&mut self, role: Role) -> &mut Group {
        match role {
            Role::Prefill => &mut self.prefill,
            Role::Decode => &mut self.decode,
        }
    }

    fn set_members(&mut self, members: &[(WorkerId, &Worker)], config: &Config) {
        self.prefill.targets.clear();
        self.decode.targets.clear();
        for &(id, worker) in members {
            let targets = (0..worker.ranks(config)).map(|rank| Target::new(id, worker.key, rank));
            self.group_mut(worker.role).targets.extend(targets);
        }
        // Round robin then goes through the workers before it comes to any worker's next rank.
        self.prefill.targets.sort_by_key(|target| target.rank);
        self.decode.targets.sort_by_key(|target| target.rank);
    }
}

#[derive(Default)]
pub(crate) struct Pools {
    pub(crate) pools: Vec<Pool>,
    scopes: HashMap<ModelKey, Scope>,
    pool_of: HashMap<WorkerId, usize>,
    /// The role of a worker that is in no pool, because it is up and its models are unknown.
    unplaced: Option<Role>,
}

impl Pools {
    /// With one pool, any name passes: SGLang ignores it, and vLLM may load an adapter by it.
    pub(crate) fn scope(&self, model: Option<ModelKey>) -> Result<Scope, Refusal> {
        match model.and_then(|model| self.scopes.get(&model)) {
            Some(&scope) => Ok(scope),
            // The name may be that of the worker whose models are unknown.
            None if let Some(role) = self.unplaced.filter(|_| model.is_some()) => {
                Err(Refusal::NoWorker(role))
            }
            None if self.pools.len() == 1 => Ok(Scope::default()),
            None if model.is_some() => Err(Refusal::UnknownModel),
            None => Err(Refusal::ModelRequired),
        }
    }

    pub(crate) fn pool_of(&self, worker: WorkerId) -> Option<usize> {
        self.pool_of.get(&worker).copied()
    }

    /// Sorts the workers again. There is always at least one pool afterwards.
    pub(crate) fn rebuild(&mut self, workers: &Workers, config: &Config) {
        let mut earlier: HashMap<_, _> =
            self.pools.drain(..).map(|pool| (pool.base_model, pool)).collect();
        self.scopes.clear();
        self.pool_of.clear();
        for (index, (base_model, members)) in partition(workers).into_iter().enumerate() {
            let mut pool =
                earlier.remove(&base_model).unwrap_or_else(|| Pool::new(base_model, config));
            pool.set_members(&members, config);
            self.pools.push(pool);
            self.pool_of.extend(members.iter().map(|&(id, _)| (id, index)));
            self.add_scopes(index, &members);
        }
        let mut asked = workers.iter().filter(|(_, worker)| worker.listing != Listing::NotAsked);
        let unplaced = asked.find(|(id, _)| !self.pool_of.contains_key(id));
        self.unplaced = unplaced.map(|(_, worker)| worker.role);
    }

    fn add_scopes(&mut self, pool: usize, members: &[(WorkerId, &Worker)]) {
        let prefill = Listings::of(members, Role::Prefill);
        let decode = Listings::of(members, Role::Decode);
        for &name in decode.by_name.keys() {
            self.scopes.entry(name).or_insert(Scope {
                pool,
                prefill_must_list: prefill.is_partial(name).then_some(name),
                decode_must_list: decode.is_partial(name).then_some(name),
            });
        }
    }
}

/// How many workers of one role list each name.
#[derive(Default)]
struct Listings {
    by_name: HashMap<ModelKey, usize>,
    /// The workers that list anything.
    workers: usize,
}

impl Listings {
    fn of(members: &[(WorkerId, &Worker)], role: Role) -> Self {
        let mut listings = Self::default();
        for (_, worker) in members.iter().filter(|(_, worker)| worker.role == role) {
            listings.workers += usize::from(!worker.models.is_empty());
            for model in &worker.models {
                *listings.by_name.entry(model.name).or_default() += 1;
            }
        }
        listings
    }

    fn is_partial(&self, name: ModelKey) -> bool {
        self.by_name.get(&name).is_some_and(|&count| count < self.workers)
    }
}

type Members<'a> = Vec<(WorkerId, &'a Worker)>;

/// What to do with the workers of one role whose models are unknown. Some engines answer to any
/// name, so a guess could give a client the wrong model's answer.
#[derive(Clone, Copy)]
enum Unlisted {
    /// Nothing suggests that the fleet has several models.
    Admit,
    /// The other role's workers list their models, so those that have failed to will soon.
    AwaitFailed,
    /// Other workers of the role list their models.
    Exclude,
}

impl Unlisted {
    fn of(workers: &Workers, role: Role) -> Self {
        let of_role = || workers.values().filter(|worker| worker.role == role);
        if of_role().any(|worker| !worker.models.is_empty()) {
            Self::Exclude
        } else if of_role().count() > 1 && workers.values().any(|worker| !worker.models.is_empty())
        {
            Self::AwaitFailed
        } else {
            Self::Admit
        }
    }

    fn admits(self, worker: &Worker) -> bool {
        match self {
            Self::Admit => true,
            Self::AwaitFailed => worker.listing != Listing::Failed,
            Self::Exclude => !worker.models.is_empty(),
        }
    }
}

/// The members of each pool, in the order in which they joined.
fn partition(workers: &Workers) -> Vec<(Option<ModelKey>, Members<'_>)> {
    let unlisted = [Role::Prefill, Role::Decode].map(|role| Unlisted::of(workers, role));
    let is_placed = |worker: &Worker| unlisted[worker.role as usize].admits(worker);
    let mut all: Members<'_> = workers.iter().filter(|(_, worker)| is_placed(worker)).collect();
    all.sort_unstable_by_key(|(_, worker)| worker.serial);
    let names = BaseNames::of(workers);
    let has_several_models = |role| {
        let of_role = workers.values().filter(|worker| worker.role == role);
        of_role.filter_map(|worker| names.model_of(worker)).collect::<HashSet<_>>().len() > 1
    };
    // Prefill and decode may know their one model by different names, such as by two paths.
    if !has_several_models(Role::Prefill) && !has_several_models(Role::Decode) {
        return vec![(None, all)];
    }
    let mut pools = Vec::new();
    let mut index_of = HashMap::new();
    for (id, worker) in all {
        let Some(model) = names.model_of(worker) else { continue };
        let index = *index_of.entry(model).or_insert_with(|| {
            pools.push((Some(model), Vec::new()));
            pools.len() - 1
        });
        pools[index].1.push((id, worker));
    }
    pools
}

/// An engine can serve its model under several names. Names that any worker lists together stand
/// for one model, and each leads here to a smaller one, up to the smallest.
struct BaseNames(HashMap<ModelKey, ModelKey>);

impl BaseNames {
    fn of(workers: &Workers) -> Self {
        let mut names = Self(HashMap::new());
        for worker in workers.values() {
            let roots: Vec<_> = worker.base_names().map(|name| names.root(name)).collect();
            let Some(&smallest) = roots.iter().min() else { continue };
            let others = roots.into_iter().filter(|&root| root != smallest);
            names.0.extend(others.map(|root| (root, smallest)));
        }
        names
    }

    fn root(&self, mut name: ModelKey) -> ModelKey {
        while let Some(&smaller) = self.0.get(&name) {
            name = smaller;
        }
        name
    }

    fn model_of(&self, worker: &Worker) -> Option<ModelKey> {
        worker.base_names().next().map(|name| self.root(name))
    }
}
